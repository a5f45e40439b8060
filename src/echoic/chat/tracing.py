"""Finds out what a template leaves out, by rendering a conversation with a marker for each text.

Searching the real prompt would not do: a short text may be in it by chance, and a long one escaped.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from echoic.chat.messages import Message, function_of, media_of, parts_of
from echoic.chat.repairs import Conversation

_MARKER = re.compile(r"(?i)zq(\d+)qz")
_RAW = "zqrawqz"


class Trace:
    """Reasoning has no marker, since templates drop that of past turns on purpose."""

    def __init__(self, conversation: Conversation, render: Callable[[Conversation], str]) -> None:
        self._render = render
        self._described: list[str] = []
        tools = conversation.tools and [self._mark_tool(tool) for tool in conversation.tools]
        messages = [self._mark_message(message) for message in conversation.messages]
        self._marked = replace(conversation, messages=messages, tools=tools)
        self._text = render(self._marked)
        self.shown = [int(number) for number in _MARKER.findall(self._text)]
        """The numbers of the texts, in the prompt's order."""

    def find_fault(self) -> str | None:
        shown = set(self.shown)
        for number, described in enumerate(self._described):
            if number not in shown:
                return f"leaves out {described}"
        if _RAW in self._text:
            return "prints a list of parts in place of their texts"
        for role in {own["role"] for own in self._marked.messages if media_of(own)} - {"user"}:
            messages = [
                _without_media(m) if m["role"] == role else m for m in self._marked.messages
            ]
            if self._render(replace(self._marked, messages=messages)) == self._text:
                return f"leaves out a picture or a video of the {role}"
        return None

    def _mark(self, what: str, text: Any) -> Any:
        if not text or (isinstance(text, str) and text.isspace()):
            return text
        self._described.append(f"{what} {text[:60]!r}" if isinstance(text, str) else what)
        return f"zq{len(self._described) - 1}qz"

    def _mark_tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        function = function_of(tool)
        marked = {**function, "name": self._mark("the tool", function.get("name"))}
        return marked if function is tool else tool | {"function": marked}

    def _mark_message(self, message: Message) -> Message:
        what, content = f"the {message['role']}'s text", message["content"]
        if isinstance(content, list):
            content = [
                part | {"text": self._mark(what, part["text"]), _RAW: ""}
                if "text" in part
                else part
                for part in content
            ]
        else:
            content = self._mark(what, content)
        calls = [self._mark_call(call) for call in message.get("tool_calls", ())]
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})

    def _mark_call(self, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        marker = self._mark("the arguments of a call", arguments)
        if arguments and isinstance(arguments, dict):
            marker = {"key": marker}
        elif arguments and isinstance(arguments, list):
            marker = [marker]
        return call | {"function": {"name": self._mark("the call of", name), "arguments": marker}}


def _without_media(message: Message) -> Message:
    return message | {"content": [part for part in parts_of(message) if "source" not in part]}
