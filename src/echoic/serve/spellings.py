"""How clients of other servers write sampling fields, in bodies and in batch rows alike."""

from collections.abc import Collection
from typing import Any

from echoic.errors import RequestError

OTHER_NAMES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    **dict.fromkeys(("bad_words", "banned_strings"), "bad"),
    **dict.fromkeys(("grammar", "ebnf"), "guided_decoding.grammar"),
    "json_schema": "guided_decoding.json",
    "regex": "guided_decoding.regex",
}
"""For what limits or constrains the output."""


def respelled(fields: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Under the names that are `known`."""
    fields = fields.copy()
    for other in [name for name in OTHER_NAMES if name in fields and name not in known]:
        own, _, inner = OTHER_NAMES[other].partition(".")
        if own in known and (value := fields.pop(other)) not in (None, "", []):
            value = {inner: value} if inner else value
            if fields.get(own) in (None, [], value) or (own == "max_tokens" and fields[own] == -1):
                fields[own] = value
            elif value != -1:
                raise RequestError(f"{other} and {own} are one setting, and they differ")
    return fields


def with_own_neutrals(sampling: dict[str, Any]) -> dict[str, Any]:
    """Clients switch a field off with -1 or an empty string."""
    found = sampling.copy()
    for name, neutral in (("top_k", 0), ("max_tokens", None)):
        if found.get(name) == -1:
            found[name] = neutral
    if isinstance(stop := found.get("stop"), list):
        found["stop"] = [own for own in stop if own != ""]
    elif stop == "":
        found["stop"] = None
    return found
