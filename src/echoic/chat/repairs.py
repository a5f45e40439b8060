"""Ways to rewrite a conversation, for a template that would refuse it or leave out some of it.

Each changes a message only by what came before it in the same turn, so that a conversation that
grows keeps the start of its prompt, and its cache.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from itertools import count, takewhile
from typing import Any

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.literals import to_json
from echoic.chat.messages import (
    REASONING_KEYS,
    Message,
    Tool,
    function_of,
    media_of,
    parts_of,
    read_functions,
    text_of,
    text_part,
)

ROLES = ("user", "assistant", "system", "tool")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Sequence[Tool] | None
    format: ReplyFormat


Repair = Callable[[Conversation], Conversation]
_IN_ORDER: list[Repair] = []


def repaired(conversation: Conversation, repairs: Collection[Repair]) -> Conversation:
    """They apply in the order of this file."""
    for repair in _IN_ORDER:
        conversation = repair(conversation) if repair in repairs else conversation
    return conversation


def _repair(repair: Repair) -> Repair:
    _IN_ORDER.append(repair)
    return repair


def _of_each(change: Callable[[Message], Message]) -> Repair:
    return _of_all(wraps(change)(lambda messages: map(change, messages)))


def _of_all(change: Callable[[list[Message]], Iterator[Message]]) -> Repair:
    return _repair(wraps(change)(lambda own: replace(own, messages=list(change(own.messages)))))


def _joined(first: Message, second: Message, gap: str = "\n\n") -> Message:
    """The first, with the second's content after its own."""
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        content: Any = gap.join(filter(None, (first["content"], second["content"])))
    else:
        head, *rest = parts_of(second) or [text_part("")]
        head = text_part(gap + head["text"]) if "text" in head and first["content"] else head
        content = [*parts_of(first), head, *rest]
    return first | {"content": content}


def _joining(
    messages: list[Message], joins: Callable[[Message, Message], bool], gap: str = "\n\n"
) -> Iterator[Message]:
    last = messages[0]
    for message in messages[1:]:
        if joins(last, message):
            last = _joined(last, message, gap)
        else:
            yield last
            last = message
    yield last


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _take_call(open_calls: list[dict[str, Any]], result: Message) -> dict[str, Any] | None:
    """The call that a result answers: that with its id, or else the first without a result."""
    places = [
        n for n, call in enumerate(open_calls) if call.get("id") == result.get("tool_call_id")
    ]
    return open_calls.pop(places[0] if places else 0) if open_calls else None


# Roles


@_of_each
def developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


@_of_all
def drop_empty_replies(messages: list[Message]) -> Iterator[Message]:
    for message in messages[:-1]:
        if message["role"] != "assistant" or message["content"] or "tool_calls" in message:
            yield message
    yield messages[-1]


@_of_all
def late_system_in_place(messages: list[Message]) -> Iterator[Message]:
    """It joins a result before it, since a new user's turn makes templates drop past reasoning."""
    leading = len(list(takewhile(lambda message: message["role"] == "system", messages)))
    yield from messages[:leading]
    if rest := messages[leading:]:
        for message in _joining(
            rest, lambda a, b: b["role"] == "system" and a["role"] != "assistant"
        ):
            yield message | {"role": "user"} if message["role"] == "system" else message


@_of_all
def join_system_messages(messages: list[Message]) -> Iterator[Message]:
    return _joining(messages, lambda a, b: a["role"] == b["role"] == "system")


@_of_all
def system_as_user(messages: list[Message]) -> Iterator[Message]:
    for message in _joining(
        messages, lambda a, b: a["role"] == "system" and b["role"] != "assistant"
    ):
        yield message | {"role": "user"} if message["role"] == "system" else message


# Calls and their results


@_of_each
def arguments_as_object(message: Message) -> Message:
    return _with_arguments(
        message, lambda own: own if isinstance(own, dict) else {"arguments": own}
    )


@_of_all
def label_results(messages: list[Message]) -> Iterator[Message]:
    """Each call gets an id of 9 letters and digits, and each result its call's id and name."""
    numbers, open_calls = count(), []
    for message in messages:
        if calls := message.get("tool_calls"):
            open_calls = [call | {"label": f"call{next(numbers):05}"} for call in calls]
            labelled = [_without(call, "label") | {"id": call["label"]} for call in open_calls]
            message = message | {"tool_calls": labelled}
        elif message["role"] == "tool" and (call := _take_call(open_calls, message)):
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["label"]}
        yield message


@_of_all
def media_after_results(messages: list[Message]) -> Iterator[Message]:
    media: list[dict[str, Any]] = []
    for message, following in zip(messages, [*messages[1:], {"role": ""}], strict=True):
        if message["role"] == "tool" and media_of(message):
            media += media_of(message)
            message = message | {"content": text_of(message)}
        yield message
        if media and following["role"] != "tool":
            yield {"role": "user", "content": media}
            media = []


@_of_all
def reply_before_user(messages: list[Message]) -> Iterator[Message]:
    """For a user who speaks straight after a result."""
    for before, message in zip([{"role": ""}, *messages], messages, strict=False):
        if (before["role"], message["role"]) == ("tool", "user"):
            yield {"role": "assistant", "content": "..."}
        yield message


@_repair
def calls_as_text(conversation: Conversation) -> Conversation:
    def change(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        calls = [call["function"] for call in message["tool_calls"]]
        text = conversation.format.write_calls([(own["name"], own["arguments"]) for own in calls])
        return _joined(_without(message, "tool_calls"), {"content": text}, "\n")

    return replace(conversation, messages=list(map(change, conversation.messages)))


@_of_all
def results_as_text(messages: list[Message]) -> Iterator[Message]:
    def as_user(result: Message) -> Message:
        text = "The function returned: " + "".join(p.get("text", "") for p in parts_of(result))
        content = [text_part(text), *media_of(result)] if media_of(result) else text
        return {"role": "user", "content": content, "is_result": True}

    renamed = [as_user(own) if own["role"] == "tool" else own for own in messages]
    for message in _joining(renamed, lambda a, b: a["role"] == "user" and "is_result" in b, "\n"):
        yield _without(message, "is_result")


# Turns


@_of_all
def join_turns(messages: list[Message]) -> Iterator[Message]:
    def joins(first: Message, second: Message) -> bool:
        is_alike = first["role"] == second["role"] in ("user", "assistant")
        return is_alike and "tool_calls" not in first | second

    return _joining(messages, joins)


@_of_all
def one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each is followed by its result."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        open_calls = [call | {"number": number} for number, call in enumerate(calls)]
        results = {}
        while open_calls and messages[place:][:1] and messages[place]["role"] == "tool":
            answered: Any = _take_call(open_calls, messages[place])
            results[answered["number"]], place = messages[place], place + 1
        for number, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if number else message
            yield turn | {"tool_calls": [call]}
            yield from filter(None, [results.get(number)])


@_of_all
def text_before_calls(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield _without(message, "tool_calls", *REASONING_KEYS)
            message = message | {"content": ""}
        yield message


@_of_all
def user_before_reply(messages: list[Message]) -> Iterator[Message]:
    for before, message in zip([{"role": "system"}, *messages], messages, strict=False):
        if message["role"] == "assistant" and before["role"] in ("system", "assistant"):
            yield {"role": "user", "content": "..."}
        yield message


# Tools


@_repair
def complete_tools(conversation: Conversation) -> Conversation:
    """With all that OpenAI's API lets a tool leave out. A whole one reads as it did before."""

    def filled(given: Tool, **defaults: Any) -> Tool:
        return {**given, **{key: own for key, own in defaults.items() if given.get(key) is None}}

    def complete(tool: Tool) -> Tool:
        function = filled(function_of(tool), name="", description="", parameters={})
        parameters = filled(function["parameters"], type="object", properties={})
        whole = _without({**function, "parameters": parameters}, "type")
        if function_of(tool) is tool:
            return {"type": "function", "function": whole}
        return {**filled(tool, type="function"), "function": whole}

    read_functions(conversation.tools)  # It names what is wrong with a malformed one.
    return replace(conversation, tools=conversation.tools and [*map(complete, conversation.tools)])


@_repair
def tools_as_text(conversation: Conversation) -> Conversation:
    first, *rest = conversation.messages
    if functions := read_functions(conversation.tools).values():
        listed = "\n".join(to_json(dict(function)) for function in functions)
        text = f"You can call these functions, by replying {conversation.format.example}:\n{listed}"
        first = _joined(first, {"content": text})
    return replace(conversation, messages=[first, *rest], tools=None)


@_repair
def no_tools_as_list(conversation: Conversation) -> Conversation:
    return replace(conversation, tools=conversation.tools or [])


# The forms of values


@_of_each
def arguments_as_string(message: Message) -> Message:
    return _with_arguments(message, lambda own: own if isinstance(own, str) else to_json(own))


def _content_as_string(role: str) -> Repair:
    def change(message: Message) -> Message:
        if message["role"] != role:
            return message
        text, media = text_of(message), media_of(message)
        return message | {"content": [*media, text_part(text)] if media else text}

    return _of_each(change)


def _content_as_parts(role: str) -> Repair:
    def change(message: Message) -> Message:
        return message | {"content": parts_of(message)} if message["role"] == role else message

    return _of_each(change)


AS_STRING = {role: _content_as_string(role) for role in ROLES}
AS_PARTS = {role: _content_as_parts(role) for role in ROLES}


@_of_each
def reasoning_as_part(message: Message) -> Message:
    if not (thought := message.get("reasoning_content")):
        return message
    return message | {"content": [{"type": "thinking", "thinking": thought}, *parts_of(message)]}


@_of_each
def no_content_beside_calls(message: Message) -> Message:
    is_bare = "tool_calls" in message and not message["content"]
    return message | {"content": None} if is_bare else message
