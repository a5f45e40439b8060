"""Learns which repairs a template needs, by trying it on small conversations."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

from echoic.chat import repairs as r
from echoic.chat.formats.base import ReplyFormat
from echoic.chat.messages import Message, text_part
from echoic.chat.repairs import AS_PARTS, AS_STRING, Conversation, Repair

AS_PLAIN_TEXT = (r.calls_as_text, r.results_as_text, r.tools_as_text)

_Probe = tuple[list[Message], Any, Sequence[Sequence[Repair]]]
"""Messages, tools, and the sets of repairs that may help, the mildest first."""

USER, REPLY, SYSTEM = ({"role": role, "content": "Hi"} for role in ("user", "assistant", "system"))
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}
]


def find_repairs(format: ReplyFormat, renders: Callable[[Conversation], bool]) -> frozenset[Repair]:
    """`renders` says whether the template shows all of a conversation."""
    found: frozenset[Repair] = frozenset()
    for messages, tools, choices in (*_probes_of_text(), *_probes_of_tools()):
        conversation = Conversation(messages, tools, format)
        trials = (found.union(choice) for choice in ((), *choices))
        found = next((own for own in trials if renders(r.repaired(conversation, own))), found)
    return found


def _probes_of_text() -> Iterator[_Probe]:
    yield [USER], None, _subsets(AS_PARTS["user"], r.no_tools_as_list)
    yield [_in_parts(USER)], None, [[AS_STRING["user"]]]
    yield [USER, REPLY, USER], None, [[AS_PARTS["assistant"]]]
    yield [USER, _in_parts(REPLY), USER], None, [[AS_STRING["assistant"]]]
    yield [SYSTEM, USER], None, [[AS_PARTS["system"]], [r.system_as_user]]
    yield [_in_parts(SYSTEM), USER], None, [[AS_STRING["system"]]]
    yield [SYSTEM | {"role": "developer"}, USER], None, [[r.developer_as_system]]
    yield [SYSTEM, SYSTEM, USER], None, [[r.join_system_messages]]
    yield [USER, USER, REPLY, REPLY, USER], None, [[r.join_turns]]
    for messages in [USER, SYSTEM], [SYSTEM, USER, REPLY, SYSTEM, USER]:
        yield messages, None, [[r.late_system_in_place]]
    yield [SYSTEM, SYSTEM | {"role": "developer"}, USER], None, [[r.developer_as_system]]
    yield [REPLY, USER], None, [[r.user_before_reply]]
    yield [USER, REPLY | {"content": ""}, USER], None, [[r.drop_empty_replies]]


def _probes_of_tools() -> Iterator[_Probe]:
    yield [USER], _TOOLS, [[r.tools_as_text]]
    yield [USER], [{"type": "function", "function": {"name": "f"}}], [[r.complete_tools]]
    calls, result = _calls(1), _result(1)
    forms = r.label_results, r.arguments_as_string, r.no_content_beside_calls, AS_PARTS["tool"]
    as_text = _subsets(r.calls_as_text, r.results_as_text)
    splits = [r.text_before_calls], [r.text_before_calls, r.user_before_reply]
    spoken, picture = calls | {"content": "Hi"}, {"type": "image", "source": None}
    for turn, choices in (
        ([calls, result], _subsets(*forms)),
        ([calls, _in_parts(result)], [[AS_STRING["tool"]]]),
        ([_calls(1, 2), _result(2), result], [[r.one_call_a_turn]]),
        ([spoken, result, REPLY, USER], splits),
        ([spoken | {"thinking": "Hm", "reasoning_content": "Hm"}, result], splits),
        ([_calls(1, arguments="{"), result], [[r.arguments_as_object]]),
        ([calls, result, USER], [[r.reply_before_user]]),
    ):
        yield [USER, *turn], _TOOLS, [*choices, *as_text]
    yield [SYSTEM, USER, calls, result], _TOOLS, [[r.system_as_user]]
    shown = result | {"content": [text_part("Hi"), picture]}
    yield [USER, calls, shown], _TOOLS, [[r.media_after_results]]


def _subsets(*repairs: Repair) -> list[Sequence[Repair]]:
    return [own for size in range(1, len(repairs) + 1) for own in combinations(repairs, size)]


def _in_parts(message: Message) -> Message:
    return message | {"content": [text_part("Hi"), text_part("Hi")]}


def _calls(*numbers: int, arguments: Any = None) -> Message:
    function = {"name": "f", "arguments": arguments or {"a": "b"}}
    calls = [{"type": "function", "id": f"call_{n}", "function": function} for n in numbers]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Message:
    return {"role": "tool", "content": "Hi", "tool_call_id": f"call_{number}"}
