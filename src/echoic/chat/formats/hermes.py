"""Hermes, Qwen up to 3, Granite 4 and SmolLM3: a JSON object between `<tool_call>` tags."""

from echoic.chat.formats.json_calls import JsonCalls


class Hermes(JsonCalls):
    name = "hermes"
    signs = ("<tool_call>",)
    marks = ("<tool_call>", "</tool_call>")
    before_name, after_arguments = '<tool_call>\n{"name": "', "}\n</tool_call>"
    separator = "\n"
