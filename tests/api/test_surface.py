"""Programs written against a release must keep working, so no line of the snapshot may go.

To add to it, run this file as a script.
"""

import dataclasses
import enum
import inspect
import json
import re
from pathlib import Path

import click
import pytest

import echoic
from echoic import cluster, llmapi
from echoic.cli.app import app
from echoic.cli.commands.generate import DEFAULT_MAX_TOKENS
from echoic.serve.app import make_app
from echoic.serve.dialects.schema import ChatRequest
from echoic.serve.models import Models
from echoic.serve.settings import ServerSettings
from echoic.speech.options import TranscribeOptions

SNAPSHOT = Path(__file__).with_name("surface.txt")
# Undocumented: what only echoic constructs, its own helpers, and `*args` and `**kwargs`.
INTERNAL = re.compile(
    r"[.(]_|^RequestOutput\(|\.(coerce|for_prompt)\b|\((args|kwargs|unknown|changes)\)"
    r"|^SamplingParams\.(bad_sequences|bad_strings|stop_strings|logits_processors)$"
)


def arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            position = f" at {place}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
            is_plain = isinstance(parameter.default, int | float | str | None)
            yield f"{name}({parameter.name}{f'={parameter.default!r}' * is_plain}){position}"


def defaults(name, value):
    """Of a dataclass, whose own signature its metaclass may hide."""
    for field in dataclasses.fields(value):
        if field.init and field.default is not dataclasses.MISSING:
            yield f"{name}({field.name}) defaults to {json.dumps(field.default)}"


def members(name, value):
    yield name
    if issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name}" for member in value)
    elif issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    else:
        yield from arguments(name, value)
        if dataclasses.is_dataclass(value):
            yield from defaults(name, value) if hasattr(value, "coerce") else ()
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
        default = parameter.to_info_dict()["default"]
        if isinstance(parameter, click.Option) and default not in (None, ()):
            yield f"{name} {parameter.opts[0]} defaults to {json.dumps(default)}"
    for own_name, own in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {own_name}", own)


def routes():
    settings = ServerSettings(**dict.fromkeys(ServerSettings.__dataclass_fields__))
    server = make_app(Models(), settings)
    for route in server.routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    described = server.openapi()
    schemas = described["components"]["schemas"]
    for name, schema in schemas.items():
        if "ValidationError" not in name:  # FastAPI's own, which no route sends.
            yield from (f"body {name}.{field}" for field in schema.get("properties", ()))
    for path, methods in described["paths"].items():
        for body in methods.get("post", {}).get("requestBody", {}).get("content", {}).values():
            schema = schemas[body["schema"]["$ref"].rpartition("/")[2]]
            for field, own in schema["properties"].items():
                optional = field not in schema.get("required", ())
                yield (
                    f"POST {path} {field}"
                    + f" defaults to {json.dumps(own.get('default'))}" * optional
                )


def surface():
    lines = [*flags("echoic", app), *routes(), *(f"llmapi.{name}" for name in llmapi.__all__)]
    lines += defaults("LLM.transcribe", TranscribeOptions)
    lines += [f"echoic generate --max-tokens defaults to {DEFAULT_MAX_TOKENS}"]
    for module in (echoic, cluster):
        for name in module.__all__:
            lines += members(name, getattr(module, name))
    return {line for line in lines if not INTERNAL.search(line)}


def test_the_public_surface_is_its_snapshot():
    found, recorded = surface(), set(SNAPSHOT.read_text().splitlines())
    assert recorded - found == set(), "this would break programs that use it"
    assert found - recorded == set(), f"to add to the snapshot, run {__file__}"


@pytest.mark.parametrize(
    ("owner", "lost"),
    [
        (echoic.SamplingParams.__dataclass_fields__["max_tokens"], "SamplingParams(max_tokens)"),
        (TranscribeOptions.__dataclass_fields__["beam_size"], "LLM.transcribe(beam_size)"),
        (next(p for p in app.commands["serve"].params if p.name == "port"), "echoic serve --port"),
        (ChatRequest.model_fields["n"], "POST /v1/chat/completions n"),
    ],
)
def test_a_changed_default_is_noticed(monkeypatch, request, owner, lost):
    request.addfinalizer(lambda: (monkeypatch.undo(), ChatRequest.model_rebuild(force=True)))
    monkeypatch.setattr(owner, "default", 77)
    ChatRequest.model_rebuild(force=True)
    missing = set(SNAPSHOT.read_text().splitlines()) - surface()
    assert [line.partition(" defaults")[0] for line in missing] == [lost]


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(surface() | {*SNAPSHOT.read_text().splitlines()})) + "\n")
