"""The ways in which models write reasoning and tool calls: a file for each family."""

from echoic.chat.formats.base import ReplyFormat
from echoic.chat.formats.deepseek import DeepSeekV3, DeepSeekV31
from echoic.chat.formats.gemma4 import Gemma4
from echoic.chat.formats.glm import Glm45, Glm47
from echoic.chat.formats.granite import Granite3
from echoic.chat.formats.harmony import Harmony
from echoic.chat.formats.hermes import Hermes
from echoic.chat.formats.lfm2 import Lfm2
from echoic.chat.formats.llama import Llama3
from echoic.chat.formats.mistral import Mistral, MistralList
from echoic.chat.formats.nemotron import Nemotron2
from echoic.chat.formats.plain import Plain
from echoic.chat.formats.qwen_xml import QwenXml

# Where two have a sign in common, the one with more signs comes first.
_KINDS = (
    *(QwenXml, Glm45, Glm47, Hermes, Llama3, Gemma4, Harmony, Mistral, MistralList, Lfm2),
    *(DeepSeekV3, DeepSeekV31, Granite3, Nemotron2, Plain),
)
FORMATS: dict[str, ReplyFormat] = {kind.name: kind() for kind in _KINDS}


def find_format(template: str, name: str = "auto") -> ReplyFormat:
    suitable = (own for own in FORMATS.values() if own.suits(template))
    return FORMATS.get(name) or next(suitable, FORMATS["plain"])
