"""Chat templates, the chat layer without an engine, and scripted replies."""

import json
import re
from itertools import pairwise

import tokenizers

from echoic import SamplingParams
from echoic.chat.formats import FORMATS
from echoic.chat.templates import ChatOptions, find_template
from echoic.inputs.tokenizer import Tokenizer

from support.data import DATA, data_file
from support.llama_cpp import HOME, SOURCE, peer_file
from support.models import EOS
from support.runs import forcing
from support.tools import ASK

PEERS = f"{SOURCE}/models/templates"
SHIPPED = [path.parent.name for path in sorted(DATA.glob("configs*/*/chat_template.jinja"))]
COLLECTED = [path.name for path in sorted((HOME / PEERS).glob("*.jinja"))]
_TOKENIZER = Tokenizer(
    tokenizers.Tokenizer(tokenizers.models.BPE()).to_str(),
    {"bos_token": "<s>", "eos_token": "</s>"},
    {},
)


def real_template(name):
    """A model's folder in the test data, or a file in llama.cpp's collection."""
    if name.endswith(".jinja"):
        return peer_file(f"{PEERS}/{name}").read_text()
    folder = "configs" if (DATA / "configs" / name).exists() else "configs-2026"
    return data_file(f"{folder}/{name}/chat_template.jinja").read_text()


def open_template(source, format="auto"):
    return find_template(_TOKENIZER, ChatOptions(chat_template=source), format)


def render(source, messages, **options):
    return open_template(source).prompt(messages, ChatOptions(**options), None)["prompt"]


def tokens_of(name):
    """All that a model of this format may have as special tokens."""
    format = FORMATS[name]
    marks = (*format.marks, *format.framing, *format.ends, *sum(format.thoughts, ()))
    return sorted({mark for mark in marks if re.fullmatch(r"<[^>]*>|\[[^]]*\]", mark)})


def parse(format, text, tools, cuts=(), prompt=""):
    """The reasoning, the content and the calls, whose streamed pieces must add up to them."""
    use = open_template("{{ 0 }}", format).tool_use(tools, None, True)
    feed, places = use.parser(prompt, SamplingParams()), [0, *sorted(cuts), len(text)]
    parts = [feed(text[start:end], False) for start, end in pairwise(places)]
    parts.append(feed("", True))
    calls = [call for part in parts for call in part.tool_calls]
    deltas = [delta for part in parts for delta in part.tool_call_deltas]
    for call in calls:
        assert "".join(d.arguments for d in deltas if d.id == call.id) == call.function.arguments
        assert isinstance(json.loads(call.function.arguments), dict)
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(call.function.name, call.function.arguments) for call in calls],
    )


def say(llm, text, messages=ASK, stop=None, **options):
    """The reply of a model that writes this text, as far as a grammar lets it."""
    params = forcing([*llm.tokenizer.encode(text, False), EOS], stop=stop)
    return llm.chat(messages, params, **options).outputs[0]


def function(name, parameters=None, **more):
    described = {"name": name, "description": f"Does {name}"} | more
    return {"type": "function", "function": described | {"parameters": parameters or {}}}


def call(name, arguments, id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def turn(role, content, **more):
    return {"role": role, "content": content} | more
