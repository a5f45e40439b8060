"""Writes the grammar of a reply's calls, in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from echoic.chat.schemas import Schema, alternatives
from echoic.errors import RequestError
from echoic.guided import lark_for_schema

ANY_TEXT = "/(?s:.*)/"

_MOST_ALTERNATIVES = 1024
_END_ANCHOR = re.compile(r"(?<!\\)(\\\\)*\$\Z")
_DATE = (
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
    ")|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29"
)
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z]+",
}
_UNENFORCED = (
    "$ref allOf anyOf oneOf not if contains uniqueItems prefixItems patternProperties "
    "propertyNames minProperties maxProperties dependencies dependentRequired dependentSchemas"
)
_AS_IN_JAVASCRIPT = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


class Grammar:
    """A list of rules. Its methods return expressions."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the marks that the model writes as one token."""
        self.tokens = tokens
        self._marks = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._terminals: dict[str, str] = {}

    def text(self, start: str) -> str:
        rules = {"start": start} | self._rules | {v: k for k, v in self._terminals.items()}
        return "\n".join(f"{name}: {expression}" for name, expression in rules.items())

    def rule(self, expression: str = "", name: str = "", *, lazy: bool = False) -> str:
        """Given the `name` of an earlier one, it replaces that, so that rules can recur."""
        name = name or f"rule{len(self._rules)}"
        self._rules[name + "[lazy]" * lazy] = expression or '""'
        return name

    def terminal(self, expression: str) -> str:
        return self._terminals.setdefault(expression, f"TEXT{len(self._terminals)}")

    def spell(self, text: str) -> str:
        pieces = filter(None, self._marks.split(text))
        return " ".join(f"<[{self.tokens[p]}]>" if p in self.tokens else _quote(p) for p in pieces)

    def text_until(self, closing: str, body: str = ANY_TEXT) -> str:
        """A text without its closing mark, and then that mark."""
        lead = self._marks.split(closing)[0]
        without = self.terminal(f"{ANY_TEXT} {_quote(closing.strip())} {ANY_TEXT}")
        text = self.terminal(f"({body} & ~{without}) {_quote(lead) if lead else ''}")
        return f"{text} {self.spell(closing.removeprefix(lead))}"

    def joined(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Items in order, each with whether it is required."""
        first = rest = ""
        for item, required in reversed(items):
            first = f"{item} {rest}" + (f" | {first}" if first and not required else "")
            first = self.rule(first)
            rest = self.rule(f"({self.spell(separator)} {item}){'' if required else '?'} {rest}")
        return first if not items or any(required for _, required in items) else f"{first}?"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Arguments:
    """The rules for one function's arguments. They may allow less than its schema, never more,
    unless it is not `strict` and has a keyword that they cannot enforce."""

    def __init__(self, grammar: Grammar, schema: Schema, strict: bool) -> None:
        self.grammar, self.schema, self.strict = grammar, schema, strict
        self._known: dict[str, str] = {}

    def json(self, schema: Schema) -> str:
        shared = {key: self.schema[key] for key in ("$defs", "definitions") if key in self.schema}
        options = schema.get("x-guidance")
        if not self.strict:
            options = {"lenient": True} | (options if isinstance(options, dict) else {})
        whole = {**shared, **schema} | ({"x-guidance": options} if options else {})
        return self.grammar.rule(lark_for_schema(whole))

    def any_of(self, schema: Any, build: Callable[[Schema], str]) -> str:
        """A rule with what `build` makes of each of the schema's alternatives."""
        key = json.dumps([build.__name__, schema], default=str)
        if key not in self._known:
            name = self._known[key] = self.grammar.rule()
            found = alternatives(schema, self.schema, _MOST_ALTERNATIVES + 1)
            if len(found) > _MOST_ALTERNATIVES:
                raise _unenforceable(f"choice among over {_MOST_ALTERNATIVES:,} values or schemas")
            built = [build(own).strip() or '""' for own in found]
            self.grammar.rule(" | ".join(built), name)
        return self._known[key]

    def check(self, schema: Schema) -> None:
        for keyword in _UNENFORCED.split() if self.strict else ():
            if value := schema.get(keyword):
                raise _unenforceable("oneOf" if value == "two of oneOf" else keyword)

    def members(
        self, schema: Schema, member: Callable[[str | None, Any], str], separator: str
    ) -> str:
        """An object's. `member` makes the rule for a name, or for any name, and its schema."""
        self.check(schema)
        required, others = schema.get("required") or (), schema.get("additionalProperties", True)
        listed = dict(schema.get("properties") or {})
        listed |= {name: others for name in required if name not in listed}
        if listed or others is False:
            named = self.in_order([name for name in listed if listed[name] is not False])
            items = [(member(name, listed[name]), name in required) for name in named]
            return self.grammar.joined(items, separator)
        one = self.grammar.rule(member(None, others))
        return f"({one} ({self.grammar.spell(separator)} {one})*)?"

    def in_order(self, names: list[str]) -> list[str]:
        return names

    def characters(self, schema: Schema) -> str:
        """Those of a string, without quotes or escapes."""
        self.check(schema)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        patterns = [f"(?s:.{{{least},{most}}})"] if least or most != "" else []
        if (format := schema.get("format")) in _FORMATS:
            patterns.append(_FORMATS[format])
        elif format and self.strict:
            raise _unenforceable(f"format {format}")
        if isinstance(pattern := schema.get("pattern"), str):
            inner = pattern.removeprefix("^")
            before = "" if pattern.startswith("^") else "(?s:.*)"
            inner, after = (inner[:-1], "") if _END_ANCHOR.search(inner) else (inner, "(?s:.*)")
            patterns.append(f"{before}(?:{inner}){after}")
        spelled = [
            re.sub(r"(?s)\\.|[/\n]", lambda found: _AS_IN_JAVASCRIPT.get(found[0], found[0]), own)
            for own in patterns
        ]
        return " & ".join(f"/{own}/" for own in spelled) or ANY_TEXT


def _unenforceable(keyword: str) -> RequestError:
    return RequestError(f"a strict tool's {keyword} cannot be enforced in this model's calls")


class NestedArguments(Arguments):
    """For a notation that nests as JSON does, with spellings of its own."""

    comma = ", "

    def spellings(self, constant: Any) -> list[str]:
        raise NotImplementedError

    def string(self, characters: str) -> str:
        raise NotImplementedError

    def key(self, name: str | None) -> str:
        """With what lies between it and its value."""
        raise NotImplementedError

    def value(self, schema: Any) -> str:
        return self.any_of(schema, self._one_value)

    def constant(self, value: Any) -> str:
        """One terminal if it can be, since the parser bounds the rules that are open at once."""
        spellings = dict.fromkeys(self.spellings(value))
        choice = " | ".join(map(self.grammar.spell, spellings))
        has_tokens = any(mark in own for own in spellings for mark in self.grammar.tokens)
        return f"({choice})" if has_tokens else self.grammar.terminal(choice)

    def _one_value(self, schema: Schema) -> str:
        kind = schema.get("type")
        if "const" in schema or kind == "null":
            return self.constant(schema.get("const"))
        if kind == "boolean":
            return f"{self.constant(True)} | {self.constant(False)}"
        if kind == "string":
            return self.string(self.characters(schema))
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        if kind == "object":
            inside = self.members(schema, lambda k, v: f"{self.key(k)} {self.value(v)}", self.comma)
            return f'"{{" {inside} "}}"'
        if kind is not None:
            return self.json(schema)
        kinds = ["string", "number", "boolean", "null", "array", "object"]
        return self.value({**schema, "type": kinds})

    def _items(self, schema: Schema) -> str:
        self.check(schema)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        item = self.value(schema.get("items"))
        count = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        more = f"({self.grammar.spell(self.comma)} {item}){count}" * (most != 1)
        return "" if most == 0 else f"({item} {more}){'' if least else '?'}"
