"""Granite 3: `<|tool_call|>` and a JSON list of calls."""

from echoic.chat.formats.json_calls import JsonCalls


class Granite3(JsonCalls):
    name = "granite3"
    signs = ("<|tool_call|>", "<|start_of_role|>")
    marks = ("<|tool_call|>",)
    opening, separator, closing = "<|tool_call|>[", ", ", "]"
