"""Each family's reasoning and calls are read back, however the stream is cut."""

import json
import random

import pytest

from echoic import SamplingParams
from echoic.chat.formats import FORMATS, find_format
from echoic.chat.schemas import types_of_argument

from support.chats import call, function, open_template, parse, real_template, render, turn

REAL = {
    "Qwen2.5-7B-Instruct": "hermes",
    "Qwen3-0.6B": "hermes",
    "Qwen3-VL-4B-Instruct": "hermes",
    "granite-4.0-h-tiny": "hermes",
    "Qwen3.5-0.8B": "qwen_xml",
    "Qwen3.8-27B": "qwen_xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen_xml",
    "Qwen3-Coder.jinja": "qwen_xml",
    "Llama-3.1-8B": "llama3",
    "gemma-4-E2B-it": "gemma4",
    "gemma-4-26B-A4B": "gemma4",
    "gpt-oss-20b": "harmony",
    "Ministral-3-3B-2512": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506.jinja": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407.jinja": "mistral_list",
    "LFM2.5-350M": "lfm2",
    "LFM2-8B-A1B.jinja": "lfm2",
    "GLM-4.6.jinja": "glm45",
    "GLM-4.7-Flash.jinja": "glm47",
    "DeepSeek-V3": "deepseek_v3",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja": "deepseek_v3",
    "deepseek-ai-DeepSeek-V3.1.jinja": "deepseek_v31",
    "granite-3.3-8b-instruct": "granite3",
    "NVIDIA-Nemotron-Nano-v2.jinja": "nemotron2",
    "gemma-3-4b-it": "plain",
    "Phi-4-mini-instruct": "plain",
}
PIECES = [*"ab \n\t\"'{}[]()<>:,=é😀", "  ", "12", "true", "null", "\\", "\\n", "</tool_call>"]
PIECES += ["</parameter>", "</arg_value>", "<|end|>", "```", "</think>"]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
ADD = [function("add", {"properties": {"a": {"type": "number"}, "s": {"type": "string"}}})]


def random_value(numbers, pieces, depth=0):
    def items():
        return [random_value(numbers, pieces, depth + 1) for _ in range(numbers.randrange(3))]

    def text():
        return "".join(numbers.choices(pieces, k=numbers.randrange(8)))

    plain = numbers.choice([True, False, None, 0, -17, 2**60, 0.25, -1.5e-9])
    kinds = [text, text, lambda: plain, items, lambda: dict(zip("xyz", items(), strict=False))]
    return numbers.choice(kinds[: 5 if depth < 2 else 3])()


def random_call(numbers, name, pieces):
    keys = numbers.sample(["path", "old_text", "n", "-v"], numbers.randrange(4))
    arguments = {key: random_value(numbers, pieces) for key in keys}
    types = {
        key: {"type": "null" if value is None else TYPES.get(type(value), "object")}
        for key, value in arguments.items()
    }
    return function(name, {"type": "object", "properties": types}), arguments


def assert_reads_back(format, text, tools, expected, numbers):
    everywhere, some = range(len(text)), numbers.choices(range(len(text)), k=5)
    whole = parse(format, text, tools)
    assert [(name, json.loads(arguments)) for name, arguments in whole[2]] == expected, text
    assert parse(format, text, tools, everywhere) == parse(format, text, tools, some) == whole
    return whole


@pytest.mark.parametrize("name", FORMATS)
def test_calls_read_back_as_they_were_written(name):
    numbers = random.Random(0)
    # GLM escapes nothing, so a value that holds both of these would end its call.
    pieces = [piece for piece in PIECES if not (piece == "</tool_call>" and "glm" in name)]
    for _ in range(40):
        names = ["f", "files.read-all"][: 1 if name == "harmony" else numbers.randrange(1, 3)]
        tools, arguments = zip(*(random_call(numbers, own, pieces) for own in names), strict=True)
        calls = list(zip(names, arguments, strict=True))
        text = FORMATS[name].write_calls(calls)
        assert assert_reads_back(name, text, tools, calls, numbers)[:2] == ("", "")


@pytest.mark.parametrize(("name", "format"), REAL.items())
def test_a_call_that_the_real_template_renders_reads_back(name, format):
    template, numbers = real_template(name), random.Random(1)
    assert find_format(template).name == format
    # This template escapes nothing in a Python string, and others cut a text at `</think>`.
    lost = ("\\", "\\n", "'") if format == "lfm2" else ("</think>",)
    pieces = [piece for piece in PIECES if piece not in lost]
    for _ in range(25):
        count = 1 if format in ("harmony", "llama3") else numbers.randrange(1, 3)
        names = ["zebra", "yak"][:count]
        tools, arguments = zip(*(random_call(numbers, own, pieces) for own in names), strict=True)
        calls = list(zip(names, arguments, strict=True))
        reply = turn("assistant", "", tool_calls=[call(*own, own[0] * 3) for own in calls])
        results = [turn("tool", "RESULT", tool_call_id=own * 3) for own in names]
        prompt = render(template, [turn("user", "QUESTION"), reply, *results], tools=tools)
        text = prompt.partition("RESULT")[0]
        own = FORMATS[format]
        first = (own.opening + own.before_name).partition("\n")[0]
        start = text.index(first, text.index("QUESTION"))
        if format == "plain":
            start = text.index(f"{first}zebra{own.after_name}")
        elif own.example in text[start:]:
            start = text.index(first, text.index(own.example) + len(own.example))
        assert_reads_back(format, text[start:], tools, calls, numbers)


@pytest.mark.parametrize("name", FORMATS)
def test_text_that_is_no_call_stays_text(name):
    numbers, format = random.Random(2), FORMATS[name]
    written = format.write_calls([("add", {"s": "xyz"})])
    cut = written[: written.index("xyz") + 2]
    texts = [cut, f"Like {written[:9]}, you see. ", '{"name": "Rex"} ', "a < b\n{\n}", "to=x", " "]
    pieces = [*PIECES[:-1], *format.marks, "add"]
    texts += ["A" + "".join(numbers.choices(pieces, k=12)) + "Z" for _ in range(60)]
    for text in texts:
        found = parse(name, text, ADD)
        assert parse(name, text, ADD, range(len(text))) == found
        assert found == ("", text, []) or (found[2] and text is not cut)


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_as_they_come(name):
    text = FORMATS[name].write_calls([("add", {"s": "x" * 50})])
    feed = open_template("{{ 0 }}", name).tool_use(ADD, None, True).parser("", SamplingParams())
    early = feed(text[: text.index("xx") + 20], False)
    assert not early.tool_calls
    (delta,) = early.tool_call_deltas
    assert (delta.name, delta.arguments.replace(" ", "")) == ("add", '{"s":"' + "x" * 20)


def test_every_type_of_an_argument_is_known_after_a_long_enum():
    def types(count):
        zones = {"enum": [f"zone {n}" for n in range(count)]}
        return types_of_argument({"properties": {"a": {"anyOf": [zones, {"type": "null"}]}}}, "a")

    assert types(600) == {"string", "null"}
    assert types(5000) == {"string", None}


ARGUMENTS = '{"a": 1e999, "s": "</tool_call>"}'
CALL, ONE = f'{{"name": "add", "arguments": {ARGUMENTS}}}', [("add", ARGUMENTS)]
WRAPPED, BARE = f"<tool_call>\n{CALL}\n</tool_call>", CALL.replace("arguments", "parameters")
XML = "<tool_call>\n<function=add>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm <|end|> so<|end|><|start|>assistant"


def hermes(arguments):
    return f'<tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call>'


@pytest.mark.parametrize(
    ("format", "text", "reasoning", "content", "calls"),
    [
        ("plain", " a <think> b \n", "", " a <think> b \n", []),
        ("plain", "<thin", "", "<thin", []),
        ("plain", "<think>\nhm < m\n</think>\n\nSo. ", "hm < m", "So. ", []),
        ("plain", "<think>cut sho", "cut sho", "", []),
        ("plain", f"I look.\n```json\n{CALL}\n```", "", "I look.", ONE),
        ("plain", f"I look.\n{CALL}\n{CALL}", "", "I look.", ONE * 2),
        ("hermes", f"<think>a</think>Sure.\n{WRAPPED}\n{WRAPPED}\n", "a", "Sure.", ONE * 2),
        ("hermes", f"<tool_call>{CALL}", "", "", ONE),
        (
            "hermes",
            f"x <tool_call>no</tool_call> {WRAPPED}",
            "",
            "x <tool_call>no</tool_call>",
            ONE,
        ),
        ("hermes", '<tool_call>\n{"name": "ad', "", '<tool_call>\n{"name": "ad', []),
        ("hermes", "1 <tool", "", "1 <tool", []),
        ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "add"}}', "", "", ONE),
        ("hermes", f"<think>Look it up.{hermes('{}')}", "Look it up.", "", [("add", "{}")]),
        ("hermes", f"<think>{WRAPPED} No.</think>Yes.", f"{WRAPPED} No.", "Yes.", []),
        ("hermes", f"<think>{WRAPPED} No, rath", f"{WRAPPED} No, rath", "", []),
        ("hermes", f"<think>{WRAPPED} No:\n{WRAPPED}", f"{WRAPPED} No:", "", ONE),
        ("hermes", hermes('{"s": "a\nb\\d"}'), "", "", [("add", '{"s": "a\\nb\\\\d"}')]),
        ("hermes", hermes("{'a': None,}"), "", "", [("add", '{"a": null}')]),
        ("hermes", hermes(json.dumps(ARGUMENTS)), "", "", ONE),
        *(("hermes", hermes(bad), "", hermes(bad), []) for bad in ('{"a": NaN}', "[1]", '"no"')),
        ("llama3", f"<|python_tag|>{BARE}; {BARE}", "", "", ONE * 2),
        ("llama3", f"Let me look.<|python_tag|>{BARE}", "", "Let me look.", ONE),
        ("llama3", '{"name": "add"}', "", "", [("add", "{}")]),
        ("llama3", f" Like {BARE}", "", f" Like {BARE}", []),
        ("qwen_xml", XML.format("s", "12"), "", "", [("add", '{"s": "12"}')]),
        ("qwen_xml", XML.format("a", "12"), "", "", [("add", '{"a": 12}')]),
        ("qwen_xml", XML.format("a", "many"), "", "", [("add", '{"a": "many"}')]),
        ("qwen_xml", XML.format("b", "[True]"), "", "", [("add", '{"b": [true]}')]),
        ("gemma4", "<|channel>thought\nHm\n<channel|>Yes.", "Hm", "Yes.", []),
        ("mistral", "[THINK]Hm[/THINK]So[TOOL_CALLS]add[ARGS]{}", "Hm", "So", [("add", "{}")]),
        ("lfm2", "<|tool_call_start|>[add(s='it's')]", "", "", [("add", '{"s": "it\'s"}')]),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes.", "Hm <|end|> so", "Yes.", []),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>"
            f"commentary to=functions.add <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
            "Hm <|end|> so",
            "Wait.",
            ONE,
        ),
        ("harmony", f"{ANALYSIS}<|channel|>fin", "Hm <|end|> so", "", []),
    ],
)
def test_replies(format, text, reasoning, content, calls):
    for cuts in ((), range(len(text)), range(0, len(text), 7)):
        assert parse(format, text, ADD, cuts) == (reasoning, content, calls)


def test_a_prompt_may_open_the_reasoning():
    assert parse("glm47", "Hm</think>Yes", ADD, prompt="<|assistant|><think>") == ("Hm", "Yes", [])


def test_a_syntax_that_is_only_alike_is_not_mistaken():
    assert find_format(real_template("MiniMax-M2.jinja")).name == "plain"
