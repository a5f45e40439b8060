"""Forced and strict calls keep to their schemas, in each family's own syntax."""

import json
from functools import partial

import jsonschema
import pytest

from echoic import RequestError, SamplingParams
from echoic.chat.formats import FORMATS
from echoic.chat.schemas import alternatives

from support.chats import function, say, tokens_of
from support.data import data_file
from support.models import EOS, save_tiny, save_tokenizer
from support.runs import forcing
from support.tools import ASK, DIGIT, HERMES_TEMPLATE, TEXT, TOOLS, TREE, record

ARGUMENTS = [
    record(name=TEXT, age=DIGIT, tame={"type": "boolean"}),
    record(x=DIGIT, y=TEXT, z={"type": "null"}) | {"required": ["y"]},
    record(colour={"enum": ["rot", "青", None, 3]}, fixed={"const": {"ä": [1, "a b"]}}),
    record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    record(day={"type": "string", "format": "date"}, note={"type": ["string", "null"]} | TEXT),
    record(ratio={"type": "number", "exclusiveMinimum": -1.5, "maximum": 2}),
    record(rows={"type": "array", "items": record(d=DIGIT, t=TEXT), "minItems": 1, "maxItems": 2}),
    record(pet={"anyOf": [record(kind={"const": "cat"}), DIGIT]}),
    {"$defs": {"tree": TREE}} | record(tree={"$ref": "#/$defs/tree"}),
    record(),
]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture(params=[(name, way) for name in FORMATS for way in ("text", "tokens")], ids=str)
def family(request, make_llm, tiny, tmp_path):
    name, way = request.param
    save_tokenizer(tmp_path, HERMES_TEMPLATE, tokens_of(name) if way == "tokens" else ())
    return make_llm(tiny, tokenizer=tmp_path, reply_format=name)


def written(llm, *calls):
    return FORMATS[llm.args.reply_format].write_calls(list(calls))


def arguments_of(reply):
    return [json.loads(call.function.arguments) for call in reply.tool_calls]


def test_forced_calls_validate(family):
    tools = [function(f"f{n}", schema, strict=True) for n, schema in enumerate(ARGUMENTS)]
    params = SamplingParams(max_tokens=400, temperature=1, seed=1, n=24)
    output = family.chat(
        ASK, params, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    ended = [choice for choice in output.outputs if choice.finish_reason != "length"]
    assert len(ended) >= 20
    for choice in ended:
        assert (choice.content, len(choice.tool_calls)) == ("", 1), choice.text
        schema = ARGUMENTS[int(choice.tool_calls[0].function.name[1:])]
        jsonschema.validate(arguments_of(choice)[0], schema)


def test_only_a_strict_tool_is_held_to_its_schema(family):
    tools = [function("strict", record(n=DIGIT), strict=True), function("weather", WEATHER)]
    for name, arguments in ("strict", {"n": 7}), ("weather", {"city": "Oslo", "unit": "C"}):
        assert arguments_of(say(family, written(family, (name, arguments)), tools=tools)) == [
            arguments
        ]
    assert {"n": 77} not in arguments_of(
        say(family, written(family, ("strict", {"n": 77})), tools=tools)
    )
    is_harmony = family.args.reply_format == "harmony"
    text = "<|channel|>final<|message|>" * is_harmony + "No < need."
    assert say(family, text, tools=tools).content == "No < need."


@pytest.mark.filterwarnings("ignore:a tool's schema cannot be enforced")
def test_only_a_strict_tool_is_refused_for_a_keyword(family):
    schema = record(days={"type": "array", "items": DIGIT, "uniqueItems": True})
    text = written(family, ("f", {"days": [1, 2]}))
    for options in {"tool_choice": "required"}, {"parallel_tool_calls": False}:
        reply = say(family, text, tools=[function("f", schema)], **options)
        assert arguments_of(reply) == [{"days": [1, 2]}]
    with pytest.raises(RequestError, match="uniqueItems"):
        say(family, text, tools=[function("f", schema, strict=True)])


@pytest.mark.parametrize("name", ["Qwen2.5-0.5B-Instruct", "Qwen3-0.6B", "Llama-3.2-1B-Instruct"])
def test_real_templates_take_a_round_of_calls(llm, name):
    template = data_file(f"configs/{name}/chat_template.jinja").read_text()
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

    said = partial(say, hermes, tools=tools)
    reply = said(f"<think>Hm.</think>I look.\n{call}\n{call}")
    assert (reply.reasoning_content, reply.content) == ("Hm.", "I look.")
    assert [c.function.arguments for c in reply.tool_calls] == ['{"city": "Oslo"}'] * 2
    assert said("No < need.").content == "No < need."
    assert said(call, tool_choice="none").tool_calls == []
    assert len(said(f"{call}\n{call}", parallel_tool_calls=False).tool_calls) == 1
    assert ("Bonn" in said(call.replace("Oslo", "Bonn")).text) != strict


@pytest.mark.parametrize("lead", ["", "\n", " ;"])
def test_space_does_not_take_a_bare_call_past_its_grammar(llm, lead):
    template = f'{{# ipython "parameters": #}}{HERMES_TEMPLATE.replace("tool_call>", "call>")}'
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]

    def said(text):
        return say(llm, lead + text, tools=tools, chat_template=template)

    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert [c.function.arguments for c in said(call).tool_calls] == ['{"city": "Oslo"}']
    assert not any(
        "Bonn" in c.function.arguments for c in said(call.replace("Oslo", "Bonn")).tool_calls
    )
    assert said("No {need}.").content == f"{lead}No {{need}}."


@pytest.mark.parametrize("name", ["llama3", "plain"])
def test_reasoning_does_not_take_a_bare_call_past_its_grammar(make_llm, tiny, name):
    llm, tools = make_llm(tiny, reply_format=name), [function("f", record(n=DIGIT), strict=True)]
    for n in 7, 77:
        reply = say(llm, f"<think>Hm.</think> {written(llm, ('f', {'n': n}))}", tools=tools)
        assert ({"n": n} in arguments_of(reply)) == (n == 7)


def test_a_forced_name_is_spelled_in_ascii(llm):
    text = r'{"name": "w\u00f6", "arguments": {}}'
    reply = say(llm, text, tools=[function("wö")], tool_choice="required")
    assert (reply.text, reply.tool_calls[0].function.name) == (text, "wö")


def test_calls_can_be_forced_on_any_chat_model(llm):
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


def test_auto_works_on_any_chat_model(llm):
    reply = say(llm, 'I look.\n{"name": "clock", "arguments": {}}', tools=TOOLS)
    assert (reply.content, reply.tool_calls[0].function.name) == ("I look.", "clock")


def test_stop_strings_leave_the_reasoning_alone(hermes):
    text = "<think>The Question: is easy.</think>Yes. Question: more"
    reply = say(hermes, text, stop="Question:")
    assert (reply.reasoning_content, reply.content.strip()) == ("The Question: is easy.", "Yes.")
    assert say(hermes, text, stop="</think>").content == ""


def test_a_continued_message_may_end_in_its_reasoning(hermes):
    begun = [*ASK, {"role": "assistant", "content": "<think>\nIt is winter,"}]
    reply = say(hermes, " so yes.</think>Yes.", begun, continue_final_message=True)
    assert (reply.reasoning_content.strip(), reply.content) == ("so yes.", "Yes.")


@pytest.mark.parametrize("name", ["qwen_xml", "gemma4", "lfm2"])
def test_a_long_enum_is_whole_or_refused(make_llm, tiny, name):
    llm = make_llm(tiny, reply_format=name)

    def ask(count):
        tool = function("f", record(zone={"enum": [f"z{n}." for n in range(count)]}), strict=True)
        text = written(llm, ("f", {"zone": f"z{count - 1}."}))
        return arguments_of(say(llm, text, tools=[tool], chat_template=HERMES_TEMPLATE))

    assert ask(1000) == [{"zone": "z999."}]
    with pytest.raises(RequestError, match="over 1,024"):
        ask(1025)


@pytest.mark.parametrize(("pattern", "value"), [("^$", ""), (r"^a\\$", "a\\"), (r"^a\$", "a$x")])
def test_a_pattern_ends_where_its_anchor_is(make_llm, tiny, pattern, value):
    llm = make_llm(tiny, reply_format="qwen_xml")
    tools = [function("f", record(s={"type": "string", "pattern": pattern}), strict=True)]

    def allows(text):
        call = written(llm, ("f", {"s": text}))
        reply = say(llm, call, tools=tools, chat_template=HERMES_TEMPLATE)
        return arguments_of(reply) == [{"s": text}]

    assert allows(value)
    assert allows(f"{value}x") == value.endswith("x")


def test_the_tighter_bound_holds_beside_a_reference():
    root = {"$defs": {"n": {"type": "integer", "minimum": 0, "maximum": 9}}}
    (found,) = alternatives({"$ref": "#/$defs/n", "minimum": -5, "maximum": 3}, root, 2)
    assert (found["minimum"], found["maximum"]) == (0, 3)
