"""DeepSeek: calls between pairs of tokens, with JSON arguments. Up to V3 and R1, in a fence."""

from echoic.chat.formats.base import ReplyFormat


def _token(words: str) -> str:
    return "<\uff5c{}\uff5c>".format(words.replace(" ", "\u2581"))


_BEGIN, _SEPARATOR, _END = map(_token, ("tool call begin", "tool sep", "tool call end"))


class DeepSeekV31(ReplyFormat):
    name = "deepseek_v31"
    signs: tuple[str, ...] = (_BEGIN,)
    opening, closing = _token("tool calls begin"), _token("tool calls end")
    marks = (opening, closing, _BEGIN, _SEPARATOR, _END)
    before_name, after_name, after_arguments = _BEGIN, _SEPARATOR, _END


class DeepSeekV3(DeepSeekV31):
    name = "deepseek_v3"
    signs = (_BEGIN, "```json")
    separator = "\n"
    before_name, after_name = f"{_BEGIN}function{_SEPARATOR}", "\n```json\n"
    after_arguments = f"\n```{_END}"
