"""What a request's output must match."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from echoic.errors import ArgumentError, ConfigError
from echoic.settings.identity import stored_as
from echoic.settings.validation import Settings, check_flag, check_type

MAX_GRAMMAR_CHARACTERS = 256 << 10
# With free white space, a model that is unsure writes it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@stored_as("GuidedDecodingParams", "json regex grammar json_object")
@dataclass(frozen=True, kw_only=True)
class GuidedDecodingParams(Settings):
    """Set exactly one field."""

    json: Any = None
    """A JSON schema: its text, a dict, or a pydantic model."""
    regex: str | None = None
    grammar: str | None = None
    """In GBNF, or in llguidance's Lark."""
    json_object: bool = False

    def __post_init__(self) -> None:
        given = [
            self.json,
            self.regex,
            self.grammar,
            check_flag("json_object", self.json_object) or None,
        ]
        if sum(value is not None for value in given) != 1:
            raise ConfigError(
                "guided_decoding needs exactly one of json, regex, grammar and json_object"
            )
        for name in ("regex", "grammar"):
            if (text := getattr(self, name)) is not None:
                _check_size(name, check_type(name, text, str, "a string"))
        if self.grammar == "":
            raise ConfigError("the grammar is empty")
        lark_for_schema(self.schema)

    @property
    def kind(self) -> str:
        """The name of the field that is set."""
        return "regex" if self.regex is not None else "grammar" if self.grammar else "JSON schema"

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON schema as a dict, however it was given."""
        schema = {"type": "object"} if self.json is None else self.json
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            _check_size("JSON schema", schema)
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"the JSON schema is not valid JSON: {error}") from None
        if not isinstance(schema, Mapping):
            raise ArgumentError(f"a JSON schema must be an object, not {type(schema).__name__}")
        return schema


def lark_for_schema(schema: Mapping[str, Any]) -> str:
    """An expression of a Lark grammar."""
    try:
        options = {**_SPACING, **schema.get("x-guidance", {})}
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"the JSON schema is not JSON: {error}") from None
    _check_size("JSON schema", text)
    json.loads(text, object_hook=_check_constants)
    return f"%json {text}"


def _check_constants(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance reads numbers as doubles, and would enforce a rounded one."""
    listed = schema.get("enum")
    for value in (schema.get("const"), *(listed if isinstance(listed, list) else ())):
        if isinstance(value, int) and abs(value) > 2**53:
            raise ConfigError(f"the JSON schema's constant {value} is past 2**53; use a string")
    return schema


def _check_size(name: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ConfigError(
            f"the {name} has {len(text):,} characters, past the limit of {MAX_GRAMMAR_CHARACTERS:,}"
        )
