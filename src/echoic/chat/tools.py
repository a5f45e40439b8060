"""A chat's tools: how the model is told of them, and the grammar that holds it to their calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from echoic.chat.replies import END_THINK, THINK, CallSyntax, ReplyParser
from echoic.errors import RequestError
from echoic.guided import GuidedDecodingParams, lark_for_schema
from echoic.inputs.tokenizer import Tokenizer
from echoic.sampling_params import SamplingParams
from echoic.settings.validation import check_flag

MAX_TOOLS, MAX_FORCED_CALLS = 128, 16

HERMES = CallSyntax("<tool_call>", "</tool_call>", "arguments")
LLAMA_3 = CallSyntax("", "", "parameters", "<|python_tag|>")
PLAIN = CallSyntax("", "", "arguments")
MARKS = (THINK, END_THINK, HERMES.opening, HERMES.closing, LLAMA_3.prefix)
"""They must reach the parser, even where they are special tokens."""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Tool = Mapping[str, Any]


def find_syntax(template: str) -> CallSyntax | None:
    if HERMES.opening in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    return LLAMA_3 if '"parameters": ' in template and "ipython" in template else None


class ToolUse:
    """A chat without tools has one too, for its reasoning."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, tools: Any, choice: Any, parallel: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._functions = read_functions(tools)
        self._parallel = check_flag("parallel_tool_calls", parallel)
        choice = ("auto" if self._functions else "none") if choice is None else choice
        self._forced = choice not in ("auto", "none")
        if choice not in ("auto", "none", "required"):
            name = _function_of(choice).get("name") if isinstance(choice, Mapping) else choice
            if not isinstance(name, str) or name not in self._functions:
                raise RequestError(
                    f"tool_choice must be auto, none, required or a tool, not {choice!r:.200}"
                )
            self._functions, self._parallel = {name: self._functions[name]}, False
        if self._forced and not self._functions:
            raise RequestError("tool_choice='required' needs tools")
        self._syntax = None
        if self._functions and choice != "none":
            self._syntax = find_syntax(template) or (PLAIN if self._forced else None)
            if self._syntax is None:
                raise RequestError(
                    "tool_choice='auto' needs a parser for this model's calls, and there are only "
                    "those for Qwen/Hermes and Llama 3; use tool_choice='required' or a name"
                )

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """With the grammar that the choice of tools needs, if it needs one."""
        guide, syntax = params.guided_decoding, self._syntax
        strict = any(function.get("strict") for function in self._functions.values())
        if syntax is None or not (self._forced or guide or strict or not self._parallel):
            return params
        if self._forced:
            rules = ["start: calls"]
        elif guide is None:
            rules = self._rules_for_text_or_calls(syntax)
        elif guide.kind == "JSON schema":
            rules = ["start: calls | answer", f"answer: {lark_for_schema(guide.schema)}"]
        else:
            raise RequestError(f"a {guide.kind} cannot go with tool_choice='auto'")
        opening, closing = (self._spell(mark) for mark in (syntax.opening, syntax.closing))
        gap = '"\\n"' if syntax.opening else ""
        more = f'("\\n" {opening} call){{0,{MAX_FORCED_CALLS - 1}}}' if self._parallel else ""
        rules += [f"calls: {opening} opened", f"opened: call {more}"]
        kinds = " | ".join(f"function{number}" for number in range(len(self._functions)))
        rules.append(f"call: {gap} ({kinds}) {gap} {closing}")
        for number, (name, function) in enumerate(self._functions.items()):
            head = json.dumps(f'{{"name": {json.dumps(name)}, "{syntax.arguments_key}": ')
            schema = {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}
            if _lists_all_arguments(schema):
                schema.setdefault("additionalProperties", False)  # A function would reject others.
            rules.append(f'function{number}: {head} arguments{number} "}}"')
            rules.append(f"arguments{number}: {lark_for_schema(schema)}")
        return params.replace(guided_decoding=GuidedDecodingParams(grammar="\n".join(rules)))

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode_keeping(tokens, MARKS if self._syntax else MARKS[:2])

    def parser(self, prompt: str | None, guided: bool) -> ReplyParser:
        """`guided`: the user has a grammar of their own, which leaves no room for reasoning."""
        opened = (prompt or "")[-100:].rstrip().endswith(THINK)
        thinking = False if guided or self._forced else opened or None
        return ReplyParser(self._syntax, self._functions.keys(), thinking=thinking)

    def _rules_for_text_or_calls(self, syntax: CallSyntax) -> list[str]:
        thoughts = [self._spell(m) for m in (THINK, END_THINK) if m in self._tokenizer.added_ids]
        anything = "TEXT: /(?s:.+)/"
        if not syntax.opening:  # The parser finds a call behind these characters too.
            lead = r"\s\x1c-\x1f;"
            return [f"start: /[{lead}]+/? (/[^{{{lead}](?s:.*)/ | calls)"]
        if syntax.opening in self._tokenizer.added_ids:
            return [f"start: ({' | '.join(['TEXT', *thoughts])})* calls?", anything]
        return ["start: TEXT? | lead opened", f'lead[lazy]: /(?s:.*)/ "{syntax.opening}"', anything]

    def _spell(self, mark: str) -> str:
        token = self._tokenizer.added_ids.get(mark)
        return f"<[{token}]>" if token is not None else json.dumps(mark) if mark else ""


def _lists_all_arguments(schema: Mapping[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", ())
    if not isinstance(listed, Mapping) or not isinstance(required, list | tuple):
        return False
    has_others = schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "minProperties"}
    return not has_others and all(str(name) in listed for name in required)


def read_functions(tools: Any) -> dict[str, Tool]:
    if not isinstance(tools or (), list | tuple) or len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS}")
    functions: dict[str, Tool] = {}
    for number, tool in enumerate(tools or ()):
        kind = tool.get("type", "function") if isinstance(tool, Mapping) else type(tool).__name__
        if kind != "function" or not isinstance(tool, Mapping):
            raise RequestError(
                f"tool {number} is of type {kind!r:.50}; only functions are supported"
            )
        function = _function_of(tool)
        name = function.get("name")
        if not isinstance(name, str) or not name or name in functions:
            raise RequestError(f"tool {number} needs a name of its own")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"the parameters of the tool {name} must be a JSON schema")
        functions[name] = function
    return functions


def _function_of(described: Mapping[str, Any]) -> Tool:
    inner = described.get("function")
    return inner if isinstance(inner, Mapping) else described


def read_calls(number: int, calls: Any) -> list[dict[str, Any]]:
    """Those of an earlier message. Templates want their arguments parsed."""
    found = []
    listed: Any = calls if isinstance(calls, list | tuple) else [None]
    for call in listed:
        function = dict(_function_of(call)) if isinstance(call, Mapping) else {}
        if not isinstance(function.get("name"), str):
            raise RequestError(f"message {number} must have a list of tool calls with names")
        if isinstance(arguments := function.get("arguments") or {}, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError):
                raise RequestError(
                    f"a tool call's arguments in message {number} are not JSON"
                ) from None
        function = {"name": function["name"], "arguments": arguments}  # In the model's own order.
        found.append({"type": "function", **call, "function": function})
    return found


def as_plain_chat(
    messages: list[dict[str, Any]], tools: Sequence[Tool] | None
) -> list[dict[str, Any]]:
    """For a template that has no place for tools: they, their calls and their results as text."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        for call in message.pop("tool_calls", ()):
            fields = {key: call["function"][key] for key in ("name", "arguments")}
            _append(message, json.dumps(fields, ensure_ascii=False), "\n")
        if message["role"] != "tool":
            plain.append(message)
            continue
        if not plain or plain[-1]["role"] != "user":
            plain.append({"role": "user", "content": ""})
        content = message["content"]
        text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
        _append(plain[-1], f"The function returned: {text}", "\n")
    if functions := read_functions(tools).values():
        listed = "\n".join(json.dumps(dict(f), ensure_ascii=False, default=str) for f in functions)
        form = '{"name": ..., "arguments": {...}}'
        _append(plain[0], f"You can call these functions, by replying {form}:\n{listed}", "\n\n")
    return plain


def _append(message: dict[str, Any], text: str, gap: str) -> None:
    if isinstance(content := message["content"], str):
        message["content"] = content + gap * bool(content) + text
    else:
        content.append({"type": "text", "text": gap + text})
