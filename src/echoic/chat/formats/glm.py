"""GLM: `<tool_call>f` with `<arg_key>` and `<arg_value>` tags. Up to 4.6, on lines of their own."""

from echoic.chat.formats.tagged_calls import TaggedCalls


class Glm47(TaggedCalls):
    name = "glm47"
    signs: tuple[str, ...] = ("<tool_call>", "<arg_key>")
    marks = (
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    )
    ends = ("<|observation|>",)
    before_name, after_arguments = "<tool_call>", "</tool_call>"
    before_key, after_key, after_value = "<arg_key>", "</arg_key><arg_value>", "</arg_value>"


class Glm45(Glm47):
    name = "glm45"
    signs = ("<tool_call>", "</arg_key>\n<arg_value>")
    separator = "\n"
    before_key, after_key = "\n<arg_key>", "</arg_key>\n<arg_value>"
    after_arguments = "\n</tool_call>"
