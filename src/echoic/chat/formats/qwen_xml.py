"""Qwen3-Coder, Qwen3.5 and later, and Nemotron 3: `<function=f>` with `<parameter=k>` tags."""

from echoic.chat.formats.tagged_calls import TaggedCalls


class QwenXml(TaggedCalls):
    name = "qwen_xml"
    signs = ("<tool_call>", "<function=", "<parameter=")
    marks = ("<tool_call>", "</tool_call>")
    separator = "\n"
    before_name, after_name = "<tool_call>\n<function=", ">"
    before_key, after_key, after_value = "\n<parameter=", ">\n", "\n</parameter>"
    after_arguments = "\n</function>\n</tool_call>"
