"""Jinja as `transformers` sets it up for chat templates, in a sandbox."""

import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

from echoic.settings.patience import check_wanted


def inert(value: Any) -> Any:
    """As plain data. The sandbox would let a template call any method, such as a path's."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.generic):
        return inert(value.item())
    if isinstance(value, str):  # Of an enum, its value.
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {inert(key): inert(item) for key, item in value.items()}
    if isinstance(value, list | set | frozenset | range):
        return [inert(item) for item in value]
    if isinstance(value, tuple):
        return tuple(map(inert, value))
    if hasattr(value, "model_dump"):
        return inert(value.model_dump())
    return inert(vars(value)) if is_dataclass(value) else str(value)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it does nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Some templates are quadratic in the messages, so each look at one may end the work."""

    def getitem(self, obj: Any, argument: Any) -> Any:
        check_wanted()
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        check_wanted()
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def environment() -> jinja2.Environment:
    made = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    made.filters["tojson"] = _to_json
    made.globals["raise_exception"] = _raise_exception
    made.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return made
