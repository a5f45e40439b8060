"""Programs written against a release must keep working, so no line of the snapshot may go.

To add to it, run this file as a script.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import echoic
from echoic import cluster, llmapi
from echoic.cli.app import app
from echoic.serve.app import make_app
from echoic.serve.models import Models
from echoic.serve.settings import ServerSettings

SNAPSHOT = Path(__file__).with_name("surface.txt")


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            position = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
            is_plain = isinstance(parameter.default, int | float | str | None)
            yield f"{name}({parameter.name}{f'={parameter.default!r}' * is_plain}){position}"


def members(name, value):
    yield name
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    else:
        yield from arguments(name, value)
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        else:
            source = inspect.getsource(value.__init__)
            yield from (f"{name}.{own}" for own in re.findall(r"self\.(\w+)(?::.*)? =", source))
        for member_name, member in inspect.getmembers(value):
            is_own = str(getattr(member, "__module__", "")).startswith("echoic")
            if not member_name.startswith("_") and (is_own or isinstance(member, property)):
                yield f"{name}.{member_name}"
                if inspect.isfunction(member):
                    yield from arguments(f"{name}.{member_name}", member)


def flags(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
    for own_name, own in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {own_name}", own)


def routes():
    settings = ServerSettings(**dict.fromkeys(ServerSettings.__dataclass_fields__))
    server = make_app(Models(), settings)
    for route in server.routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    for name, schema in server.openapi()["components"]["schemas"].items():
        yield from (f"body {name}.{field}" for field in schema.get("properties", ()))


def surface():
    lines = [*flags("echoic", app), *routes(), *(f"llmapi.{name}" for name in llmapi.__all__)]
    for module in (echoic, cluster):
        for name in module.__all__:
            lines += members(name, getattr(module, name))
    return {line for line in lines if "._" not in line and "(_" not in line}


def test_the_public_surface_is_its_snapshot():
    found, recorded = surface(), set(SNAPSHOT.read_text().splitlines())
    assert recorded - found == set(), "this would break programs that use it"
    assert found - recorded == set(), f"to add to the snapshot, run {__file__}"


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(surface() | {*SNAPSHOT.read_text().splitlines()})) + "\n")
