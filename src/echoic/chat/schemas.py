"""What a JSON schema allows, for the formats whose arguments are not written as JSON."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

_MOST_DEPTH, _MOST_TYPED = 16, 4096
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_BOUNDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), min),
}


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def alternatives(schema: Any, root: Schema, most: int) -> list[Schema]:
    """Schemas of one type or one constant each. What cannot be resolved keeps its keyword."""
    return list(islice(_expand(schema, root, 0), most))


def types_of_argument(parameters: Schema, name: str) -> set[str | None]:
    """None stands for any type."""

    def types() -> Iterator[str | None]:
        for whole in _expand(parameters, parameters, 0):
            listed = whole.get("properties")
            known = isinstance(listed, Mapping) and name in listed
            schema = whole["properties"][name] if known else whole.get("additionalProperties")
            for own in _expand(schema, parameters, 0):
                yield kind if isinstance(kind := own.get("type"), str) else None

    # References can multiply the alternatives beyond counting. The unread may have any type.
    found = list(islice(types(), _MOST_TYPED + 1))
    return {*found} if 0 < len(found) <= _MOST_TYPED else {*found, None}


def _expand(schema: Any, root: Schema, depth: int) -> Iterator[Schema]:
    if not isinstance(schema, Mapping):
        yield {}
    elif depth < _MOST_DEPTH and (branches := _branches(schema, root)):
        for branch in branches:
            yield from _expand(branch, root, depth + 1)
    elif "const" in schema:
        yield {"const": schema["const"], "type": type_of(schema["const"])}
    else:
        yield schema


def _branches(schema: Schema, root: Schema) -> list[Schema]:
    def merged(key: str, parts: list[Any]) -> list[Schema]:
        rest = {name: value for name, value in schema.items() if name != key}
        if key == "oneOf" and "discriminator" not in schema:
            rest["not"] = "two of oneOf"  # No grammar keeps the branches apart.
        return [_merge(rest, part) for part in parts if isinstance(part, Mapping)]

    if isinstance(listed := schema.get("enum"), list):
        return [{"const": value} for value in listed]
    if isinstance(listed := schema.get("type"), list):
        return merged("type", [{"type": kind} for kind in listed])
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(listed := schema.get(key), list) and (key != "allOf" or len(listed) == 1):
            return merged(key, listed)
    if str(schema.get("$ref")).startswith("#"):
        with suppress(LookupError, TypeError):
            target: Any = root
            for key in schema["$ref"].split("/")[1:]:
                target = target[key.replace("~1", "/").replace("~0", "~")]
            return merged("$ref", [target])
    return []


def _merge(outer: Schema, inner: Schema) -> Schema:
    merged = {**outer, **inner}
    for key, kind in ("properties", dict), ("required", list):
        first, second = outer.get(key), inner.get(key)
        if isinstance(first, kind) and isinstance(second, kind):
            both: Any = first, second
            merged[key] = both[0] | both[1] if kind is dict else both[0] + both[1]
    for key, tighter in _BOUNDS.items():
        if all(isinstance(own.get(key), int | float) for own in (outer, inner)):
            merged[key] = tighter(outer[key], inner[key])
    return merged
