"""The text from which fingerprints, disk keys and journals' identities are hashed.

Users' stored results depend on every character of it. So a class states its spelling with
`stored_as`, and may then be renamed or extended freely. `docs/stored-formats.md` has the rules.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_TEMPLATES: dict[type, tuple[str, list[str]]] = {}


def stored_as(name: str, fields: str = "") -> Callable[[Class], Class]:
    """Spells instances as `name(label=value, ...)`. Never edit a call that has been released.

    Each of `fields` is `attribute`, `label=attribute`, or `=attribute` for a value without a label.
    """

    def register(cls: Class) -> Class:
        _TEMPLATES[cls] = name, fields.split()
        return cls

    return register


def digest(*values: object, prefix: bytes = b"") -> bytes:
    return hashlib.sha256(prefix + spell(values).encode()).digest()


def spell(value: Any) -> str:
    """Python's own types are spelled as their ASCII literals."""
    if type(value) is tuple:
        return f"({', '.join(map(spell, value))}{',' * (len(value) == 1)})"
    if type(value) is list:
        return f"[{', '.join(map(spell, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{spell(k)}: {spell(v)}" for k, v in value.items()) + "}"
    if not type(value).__module__.startswith("echoic"):
        return ascii(value)
    name, fields = next(filter(None, map(_TEMPLATES.get, type(value).__mro__)), ("", []))
    if not name:
        raise TypeError(f"{type(value).__name__} needs stored_as to be part of a stored identity")
    pairs = [(field.partition("=")[0], field.rpartition("=")[2]) for field in fields]
    spelled = (f"{label}{label and '='}{spell(getattr(value, own))}" for label, own in pairs)
    return f"{name}({', '.join(spelled)}){_later_fields(value, {own for _, own in pairs})}"


def _later_fields(value: Any, spelled: set[str]) -> str:
    """A field that the template lacks counts only where it is not at its default."""
    later = {
        field.name: spell(own)
        for field in (dataclasses.fields(value) if dataclasses.is_dataclass(value) else ())
        if field.name not in spelled and (own := getattr(value, field.name)) != field.default
    }
    return json.dumps(later, sort_keys=True) if later else ""
