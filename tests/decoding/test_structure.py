"""Structured output, tool calls and reasoning."""

import json
import re
import subprocess
import sys

import jsonschema
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echoic import EchoicError, GuidedDecodingParams, SamplingParams
from echoic.chat.replies import ReplyParser
from echoic.chat.tools import HERMES, LLAMA_3, find_syntax

from support.data import data_file, downloaded
from support.models import EOS, save_tiny, save_tokenizer
from support.runs import forcing
from support.tools import ASK, HERMES_TEMPLATE, TOOLS, record

TEXT = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]})
SCHEMAS = [
    TEXT,
    DIGIT,
    {"type": "boolean"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 2},
    {"enum": ["rot", "grün", "青", "🙂", None, 3]},
    {"const": {"ä": [1, 'a"b\n']}},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[\u03b1-\u03c9]{2,6}$"},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [TEXT, {"type": "null"}], "items": False},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": "integer", "multipleOf": 5, "minimum": 10, "maximum": 99},
    record(name=TEXT, age=DIGIT),
    record(größe=DIGIT, 名前=TEXT),
    record(a=record(b=record(c={"type": "array", "items": record(d=DIGIT), "maxItems": 2}))),
    record(x=DIGIT, y=TEXT) | {"required": ["y"]},
    {"anyOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, tricks=DIGIT)]},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"$defs": {"d": DIGIT}}
    | record(low={"$ref": "#/$defs/d"}, high={"allOf": [{"$ref": "#/$defs/d"}]}),
]


class Pet(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)
    tame: bool


def guided(llm, **guide):
    params = SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(**guide))
    return llm.generate("Say", params).outputs[0].text


@pytest.mark.parametrize("real", [False, True])
def test_200_samples_validate(make_llm, real):
    llm = make_llm(downloaded(), quantization="int8") if real else make_llm()
    params = [
        SamplingParams(
            max_tokens=150, temperature=1, seed=1, n=10, guided_decoding={"json": schema}
        )
        for schema in SCHEMAS
    ]
    ended = 0
    for schema, output in zip(SCHEMAS, llm.generate(["In JSON: "] * 20, params), strict=True):
        for choice in output.outputs:
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.text), schema)
                ended += 1
    assert ended >= 180


def test_every_kind_of_guide(llm):
    Pet.model_validate_json(guided(llm, json=Pet))
    assert guided(llm, json=json.dumps(DIGIT)).isdigit()
    assert guided(llm, json_object=True).startswith("{")
    assert re.fullmatch("é[a-c]{3}", guided(llm, regex="é[a-c]{3}"))
    assert guided(llm, grammar='root ::= "yes" | "no"') in ("yes", "no")
    assert guided(llm, grammar='start: "yes" | "no"') in ("yes", "no")
    assert llm._info.inputs._grammars._compile.cache_info().hits == 0
    guided(llm, json=Pet)
    assert llm._info.inputs._grammars._compile.cache_info().hits == 1


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"regex": "("}, "regex cannot be used"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "must be an object"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"$ref": "other.json"}}, "cannot be used"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json": {"enum": list(range(99_999))}}, "past the limit"),
        ({"json": {"items": {"enum": [1, 2**53 + 1]}}}, "9007199254740993 is past"),
        ({"json": {"const": -(2**60)}}, "1152921504606846976 is past"),
        ({"json": {"x-guidance": 1}}, "not JSON"),
        ({"json": {"format": "colour"}}, "Unknown format: colour$"),
        ({"regex": "(?=a)a"}, "look-ahead"),
        ({"grammar": "start: start"}, "no text can match it$"),
        ({"grammar": r'root ::= "\ud800"'}, "is no character"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_guide_is_refused_when_submitted(llm, guide, message):
    with pytest.raises(ValueError, match=message) as caught:
        llm.generate_async("Hi", SamplingParams(guided_decoding=guide))
    assert isinstance(caught.value, EchoicError)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (r'"\u00e9e\u0416\U0001F600"', "éeЖ😀"),
        (r"[\u00e0-\u00ff] [^\u0000-\u001F] [\U0001F600]", "éa😀"),
        (r'"\\u00e9" "\[.\]" [a\-z]', r"\u00e9[.]-"),
        ('"\t#" . . # "a comment\nother ::= "."', "\t#\n😀"),
        ("[a&&b] [~~a]", "&~"),
        ('start "start"\nstart ::= "a"', "astart"),
    ],
)
def test_gbnf_means_what_it_does_to_llama_cpp(llm, rule, text):
    params = forcing([*llm.tokenizer.encode(text, False), EOS])
    guide = {"grammar": f"root ::= {rule}"}
    assert llm.generate("Say", params.replace(guided_decoding=guide)).outputs[0].text == text


def test_a_schema_may_set_the_options_that_an_error_recommends(llm):
    schema = {"oneOf": [DIGIT, DIGIT | {"minimum": 5}]}
    with pytest.raises(ValueError, match="coerce_one_of"):
        guided(llm, json=schema)
    assert guided(llm, json=schema | {"x-guidance": {"coerce_one_of": True}}).isdigit()


def test_long_chains_of_rules_do_not_overflow_the_stack(tiny):
    """In a process of its own, which an overflow would kill."""
    refs = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {"const": 7}}
    rules = [f"r{n}: r{n + 1}" for n in range(15_000)]
    terminals = [f"T{n}: {'(' * 28}T{n + 1}{')' * 28}" for n in range(3600)]
    guides = [
        {"json": {"$defs": refs, "$ref": "#/$defs/0"}},
        {"grammar": "\n".join(["start: r0", *rules, 'r15000: "r"'])},
        {"grammar": "\n".join(["start: T0", *terminals, 'T3600: "t"'])},
    ]
    code = (
        "import echoic, json, sys, threading\n"
        "llm = echoic.LLM(sys.argv[1], device='cpu')\n"
        "for guide in json.load(sys.stdin):\n"
        "    params = echoic.SamplingParams(guided_decoding=guide)\n"
        "    print(llm.generate('Say', params).outputs[0].text)\n"
        "print(threading.stack_size())"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", code, tiny], input=json.dumps(guides), text=True
    )
    assert said.split() == ["7", "r", "t", "0"]


CALL = '{"name": "add", "arguments": {"a": 1e999, "s": "</tool_call>"}}'
ADD = ("add", '{"a": 1e999, "s": "</tool_call>"}')
WRAPPED = f"<tool_call>\n{CALL}\n</tool_call>"
BARE = CALL.replace("arguments", "parameters")


@pytest.mark.parametrize(
    ("syntax", "text", "reasoning", "content", "calls"),
    [
        (None, " a <think> b \n", "", " a <think> b \n", []),
        (None, "<thin", "", "<thin", []),
        (None, "<think>\nhm < m\n</think>\n\nSo. ", "hm < m", "So. ", []),
        (None, "<think>cut sho", "cut sho", "", []),
        (HERMES, f"<think>a</think>Sure.\n{WRAPPED}\n{WRAPPED}\n", "a", "Sure.", [ADD, ADD]),
        (HERMES, f"<tool_call>{CALL}", "", "", [ADD]),
        (
            HERMES,
            f"x <tool_call>no</tool_call> {WRAPPED}",
            "",
            "x <tool_call>no</tool_call>",
            [ADD],
        ),
        (HERMES, '<tool_call>\n{"name": "ad', "", '<tool_call>\n{"name": "ad', []),
        (HERMES, "1 <tool", "", "1 <tool", []),
        (LLAMA_3, f"<|python_tag|>{BARE}; {BARE}", "", "", [ADD, ADD]),
        (LLAMA_3, '{"name": "add"}', "", "", [("add", "{}")]),
        (LLAMA_3, '{"name": "Rex"} ', "", '{"name": "Rex"} ', []),
        (LLAMA_3, f" Like {BARE}", "", f" Like {BARE}", []),
    ],
)
@given(size=st.integers(1, 200))
def test_a_reply_has_the_same_parts_however_it_is_cut(
    syntax, text, reasoning, content, calls, size
):
    parser = ReplyParser(syntax, ["add"], thinking=None)
    parts = [parser.feed(text[at : at + size], False) for at in range(0, len(text), size)]
    parts.append(parser.feed("", True))
    assert "".join(part.reasoning for part in parts) == reasoning
    assert "".join(part.content for part in parts) == content
    found = [call.function for part in parts for call in part.tool_calls]
    assert [(function.name, function.arguments) for function in found] == calls


@pytest.mark.parametrize(
    ("name", "syntax"),
    [("Qwen2.5-0.5B-Instruct", HERMES), ("Qwen3-0.6B", HERMES), ("Llama-3.2-1B-Instruct", LLAMA_3)],
)
def test_real_templates_take_a_round_of_calls(llm, name, syntax):
    template = data_file(f"configs/{name}/chat_template.jinja").read_text()
    assert find_syntax(template) is syntax
    params = SamplingParams(max_tokens=99, truncate_prompt_tokens=500)
    options = {"tools": TOOLS, "chat_template": template}
    reply = llm.chat(ASK, params, tool_choice="weather", **options).outputs[0]
    call = {"id": "1", "type": "function", "function": vars(reply.tool_calls[0].function)}
    history = [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "9"}]
    assert reply.text in llm.apply_chat_template(history, **options)


@pytest.fixture(
    params=[(), ("<tool_call>", "</tool_call>", "<think>", "</think>")], ids=["text", "tokens"]
)
def hermes(request, make_llm, tmp_path):
    save_tokenizer(save_tiny(tmp_path), HERMES_TEMPLATE, request.param)
    return make_llm(tmp_path)


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_may_think_speak_and_call(hermes, strict):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    tools = [{"type": "function", "function": t["function"] | {"strict": strict}} for t in TOOLS]

    def say(text, **options):
        script = [*hermes.tokenizer.encode(text, False), EOS]
        return hermes.chat(ASK, forcing(script), tools=tools, **options).outputs[0]

    reply = say(f"<think>Hm.</think>I look.\n{call}\n{call}")
    assert (reply.reasoning_content, reply.content) == ("Hm.", "I look.")
    assert [c.function.arguments for c in reply.tool_calls] == ['{"city": "Oslo"}'] * 2
    assert say("No < need.").content == "No < need."
    assert say(call, tool_choice="none").tool_calls == []
    assert len(say(f"{call}\n{call}", parallel_tool_calls=False).tool_calls) == 1
    assert ("Bonn" in say(call.replace("Oslo", "Bonn")).text) != strict


@pytest.mark.parametrize("lead", ["", "\n", " ;"])
def test_space_does_not_take_a_bare_call_past_its_grammar(llm, lead):
    template = f'{{# ipython "parameters": #}}{HERMES_TEMPLATE.replace("tool_call>", "call>")}'
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

    def say(text):
        params = forcing([*llm.tokenizer.encode(lead + text, False), EOS])
        return llm.chat(ASK, params, tools=tools, chat_template=template).outputs[0]

    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert [c.function.arguments for c in say(call).tool_calls] == ['{"city": "Oslo"}']
    assert not any(
        "Bonn" in c.function.arguments for c in say(call.replace("Oslo", "Bonn")).tool_calls
    )
    assert say("No {need}.").content == f"{lead}No {{need}}."


def test_calls_can_be_forced_on_any_chat_model(llm):
    with pytest.raises(ValueError, match="use tool_choice='required'"):
        llm.chat(ASK, tools=TOOLS)
    params = SamplingParams(max_tokens=600, temperature=1, seed=0, n=8)
    output = llm.chat(ASK, params, tools=TOOLS, tool_choice="required")
    assert '"name": "clock"' in output.prompt
    schemas = {t["function"]["name"]: t["function"].get("parameters", record()) for t in TOOLS}
    calls = [call.function for choice in output.outputs for call in choice.tool_calls]
    assert {call.name for call in calls} == set(schemas)
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])
    for options, message in (
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "nope"}}}, "nope"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS * 2, "tool_choice": "none"}, "name of its own"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.chat(ASK, **options)


@pytest.mark.parametrize(
    "more", [{"required": ["b"]}, {"oneOf": [{"properties": {"b": DIGIT}, "required": ["b"]}]}]
)
def test_an_argument_need_not_be_among_the_properties(llm, more):
    tools = [{"name": "f", "parameters": {"properties": {"a": DIGIT}} | more}]
    script = llm.tokenizer.encode('{"name": "f", "arguments": {"a": 1, "b": 2}}', False)
    reply = llm.chat(ASK, forcing([*script, EOS]), tools=tools, tool_choice="f").outputs[0]
    assert reply.tool_calls[0].function.arguments == '{"a": 1, "b": 2}'


def test_a_function_with_empty_properties_takes_no_arguments(llm):
    tools = [{"name": "f", "parameters": {"type": "object", "properties": {}}}]
    script = llm.tokenizer.encode('{"name": "f", "arguments": {"a": 1}}', False)
    reply = llm.chat(ASK, forcing([*script, EOS]), tools=tools, tool_choice="f").outputs[0]
    assert json.loads(reply.tool_calls[0].function.arguments) == {}
