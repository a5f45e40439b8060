"""What a template is given: every text of a conversation reaches the prompt, or it is refused."""

import re
from contextlib import suppress

import pytest

from echoic import RequestError
from echoic.chat.sandbox import environment
from echoic.chat.templates import ChatOptions

from support.chats import (
    COLLECTED,
    SHIPPED,
    call,
    function,
    open_template,
    real_template,
    render,
    turn,
)

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [function("WEATHER", CITY)]
ASK, RULES = turn("user", "QUESTION"), turn("system", "RULES")
REPLY, AGAIN = turn("assistant", "ANSWER"), turn("user", "AGAIN")
OSLO, BONN = (
    call("WEATHER", f'{{"city": "{c}"}}', f"call_{c.lower() * 6}") for c in ("OSLO", "BONN")
)
NEMO = "mistralai-Mistral-Nemo-Instruct-2407.jinja"
R1 = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*calls, content=None, **more):
    return turn("assistant", content, tool_calls=list(calls), **more)


def result(of, content):
    return turn("tool", content, tool_call_id=of["id"])


ROUND = [calling(OSLO), result(OSLO, "ICY")]
PARALLEL = [calling(OSLO, BONN), result(BONN, "WARM"), result(OSLO, "ICY")]
TALKS = [
    [ASK],
    [RULES, ASK, REPLY, AGAIN],
    [
        turn(m["role"], parts(m["content"], f"MORE{m['content']}"))
        for m in (RULES, ASK, REPLY, AGAIN)
    ],
    [RULES, turn("developer", "DEVELOPER"), ASK, AGAIN],
    [RULES, ASK, turn("system", "LATE"), REPLY, turn("system", "LATER"), AGAIN],
    [REPLY, ASK, turn("assistant", None, reasoning_content="Hm"), AGAIN],
    [ASK, REPLY | {"reasoning": "Hm"}, AGAIN],
]
LOOPS = [
    [RULES, ASK, *ROUND],
    [ASK, *PARALLEL, REPLY, AGAIN],
    [ASK, calling(OSLO), result(OSLO, parts("ICY", "WINDY")), turn("system", "LATE")],
    [ASK, calling(OSLO, content="WAIT", reasoning_content="Hm"), ROUND[1], REPLY, AGAIN],
    [ASK, *ROUND, calling(BONN, content="WAIT"), result(BONN, "WARM"), AGAIN],
    [ASK, calling(call("WEATHER", '{"city": "OSL')), turn("tool", "BROKEN", tool_call_id="call_1")],
]
# These are for speech or translation, or fail in the sandbox or without variables of their own.
MAY_REFUSE = re.compile("tts|translate|ASR|Kimi-K2-|firefunction|rwkv|IFM-K2")

# It has the habits of several real ones.
FUSSY = """{% for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("one system") }}{% endif %}
{%- if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception("one call") }}{% endif %}
{%- if m.role == "user" %}U:{% for part in m.content %}{{ part.text }}{% endfor %}
{%- elif m.content is none %}C:{% for c in m.tool_calls %}
{%- if c.id | length != 9 %}{{ raise_exception("ids") }}{% endif %}
{{- c.id + c.function.name + c.function.arguments }}{% endfor %}
{%- elif m.role != "developer" %}{{ m.role }}:{{ m.tool_call_id }}{{ m.content }}{% endif %}
{% endfor %}"""


@pytest.mark.parametrize("name", ["fussy", *SHIPPED, *COLLECTED])
def test_no_text_is_lost(name):
    template = FUSSY if name == "fussy" else real_template(name)
    for messages, tools in [(own, None) for own in TALKS] + [(own, TOOLS) for own in LOOPS]:
        with suppress(*[RequestError] * bool(MAY_REFUSE.search(name))):
            prompt = render(template, messages, tools=tools)
            for word in re.findall("[A-Z]{3,}", str([messages, tools])):
                assert word in prompt, (messages, prompt)
            assert not re.search("""['"]type['"]: ['"]text['"]""", prompt)


@pytest.mark.parametrize("name", SHIPPED or ["Qwen3-0.6B"])
def test_what_a_template_shows_in_full_keeps_its_prompt(name):
    template, checked = real_template(name), 0
    plain_call = call("WEATHER", {"city": "OSLO"}, "abcdefghi")
    loop = [ASK, calling(plain_call, content=""), result(plain_call, "ICY")]
    for messages, tools in (TALKS[0], None), (TALKS[1], None), (TALKS[4], None), (loop, TOOLS):
        given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        try:
            direct = (
                environment().from_string(template).render(given, bos_token="<s>", eos_token="</s>")
            )
        except Exception:
            continue
        if all(word in direct for word in re.findall("[A-Z]{3,}", str(given))):
            assert render(template, messages, tools=tools) == direct
            checked += 1
    assert checked


def test_what_cannot_be_shown_is_refused_with_its_cause():
    with pytest.raises(RequestError, match="leaves out the user's text 'QUESTION'"):
        render("{{ messages[-1].content }}", [ASK, REPLY, AGAIN])


@pytest.mark.parametrize(
    "name", ["Llama-3.1-8B", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja"]
)
def test_empty_values_are_not_given_ones(name):
    template = real_template(name)
    empty = REPLY | {"tool_calls": [], "reasoning_content": ""}
    assert render(template, [ASK, empty, AGAIN], tools=[]) == render(template, [ASK, REPLY, AGAIN])


def test_empty_reasoning_reaches_a_template_that_asks_for_it():
    template = "{{ messages[0].reasoning_content is defined }}"
    assert render(template, [REPLY | {"reasoning_content": ""}]) == "True"
    both = REPLY | {"reasoning_content": "", "reasoning": "Hm"}
    assert render("{{ messages[0].reasoning_content }}", [both]) == "Hm"


@pytest.mark.parametrize("arguments", [r'{"city": "O\ud83d"}', {"city": "O\ud83d"}], ids=type)
def test_half_a_surrogate_pair_in_a_call_does_not_end_a_conversation(arguments):
    assert "O\ufffd" in render(FUSSY, [ASK, calling(call("WEATHER", arguments))], tools=TOOLS)


def test_arguments_that_nest_too_deeply_are_refused():
    with pytest.raises(RequestError, match="nests too deeply"):
        render(FUSSY, [ASK, calling(call("WEATHER", "[" * 600 + "]" * 600))])


def test_a_system_message_does_not_cost_a_template_its_own_form_of_tools():
    before, after = (
        render(real_template(NEMO), [RULES, ASK, *more], tools=TOOLS) for more in ([], ROUND)
    )
    assert after.startswith(before)
    assert "[TOOL_RESULTS]" in after


def test_a_rewrite_leaves_a_whole_tool_as_it_was():
    template = real_template("NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja")
    tools = [function("WEATHER", {"$schema": "x", **CITY}, strict=None)]
    spoken = [calling(OSLO, content="WAIT"), ROUND[1]]
    assert render(template, [ASK, *spoken], tools=tools).startswith(
        render(template, [ASK], tools=tools)
    )


def test_arguments_in_python_are_mended():
    template = real_template("Qwen3.5-0.8B")
    mended = [calling(call("WEATHER", "{'city': 'OSLO'}")), ROUND[1]]
    assert render(template, [ASK, *mended], tools=TOOLS) == render(
        template, [ASK, *ROUND], tools=TOOLS
    )


@pytest.mark.parametrize("name", ["fussy", NEMO])
def test_ids_are_made_to_fit_and_keep_their_results(name):
    template = FUSSY if name == "fussy" else real_template(name)
    prompt = render(template, [ASK, *PARALLEL], tools=TOOLS)
    for city, weather, id in ("OSLO", "ICY", "call00000"), ("BONN", "WARM", "call00001"):
        for text in city, weather:
            assert re.search(f'{text}[^A-Z]{{0,20}}{id}|{id}(WEATHER.."?city.. .)?{text}', prompt)


@pytest.mark.parametrize("name", ["fussy", "Llama-3.1-8B", "gpt-oss-20b"])
def test_each_call_comes_before_its_result(name):
    prompt = render(
        FUSSY if name == "fussy" else real_template(name), [ASK, *PARALLEL], tools=TOOLS
    )
    assert re.findall("OSLO|ICY|BONN|WARM", prompt) == ["OSLO", "ICY", "BONN", "WARM"]


@pytest.mark.parametrize(
    "name", ["fussy", "unsloth-mistral-Devstral-Small-2507.jinja", "Ministral-3-3B-2512"]
)
def test_one_part_equals_a_string(name):
    template = FUSSY if name == "fussy" else real_template(name)
    in_parts = [turn("user", parts("QUESTION")), ROUND[0], result(OSLO, parts("ICY"))]
    assert render(template, in_parts, tools=TOOLS) == render(template, [ASK, *ROUND], tools=TOOLS)


def test_tools_are_described_in_the_familys_own_syntax():
    prompt = render(real_template(R1), [ASK, *ROUND], tools=TOOLS)
    assert "Does WEATHER" in prompt
    assert prompt.count("tool\u2581call\u2581begin") == 2


@pytest.mark.parametrize(
    "name", ["Qwen3.5-27B", "gemma-4-E2B-it", "Ministral-3-3B-2512", "gpt-oss-20b"]
)
def test_a_late_system_message_keeps_the_prompts_start(name):
    template, messages = real_template(name), [RULES, ASK, turn("system", "LATE")]
    for own in OSLO, BONN:
        before = render(template, messages, tools=TOOLS)
        messages += [
            calling(own, reasoning_content="THOUGHT"),
            result(own, "ICY"),
            turn("system", "NOTE"),
        ]
        after = render(template, messages, tools=TOOLS)
        assert after.startswith(before)
        assert "THOUGHT" in after[len(before) :]


def test_a_late_system_message_can_be_kept_from_moving_to_the_top():
    template = real_template("DeepSeek-V3")
    for keeps_order, first in (False, "LATE"), (True, "QUESTION"):
        prompt = render(template, [ASK, turn("system", "LATE")], keeps_order=keeps_order)
        assert re.search("LATE|QUESTION", prompt)[0] == first


@pytest.mark.parametrize(
    "name", ["Qwen3.5-27B", "gemma-4-E2B-it", "gemma-3-4b-it", "Qwen2.5-VL-7B-Instruct"]
)
def test_a_picture_in_a_result_is_shown(name):
    shown = [*parts("ICY"), {"type": "image", "image": b"second"}]
    messages = [turn("user", [{"type": "image", "image": b"first"}]), ROUND[0], result(OSLO, shown)]
    prompt = open_template(real_template(name)).prompt(messages, ChatOptions(tools=TOOLS), None)
    assert len(re.findall(r"<\|image(_pad)?\|>|<start_of_image>", prompt["prompt"])) == 2
    assert prompt["multi_modal_data"] == {"image": [b"first", b"second"]}


@pytest.mark.parametrize(
    ("name", "options", "variables"),
    [
        ("Qwen3-0.6B", {"thinking": False}, {"enable_thinking": False}),
        ("Qwen3-0.6B", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        ("Qwen3.5-0.8B", {"reasoning_effort": "low"}, {"enable_thinking": True}),
        ("Qwen3.8-27B", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("gemma-4-E2B-it", {"thinking": True}, {"enable_thinking": True}),
        ("granite-3.3-8b-instruct", {"thinking": True}, {"thinking": True}),
        ("gpt-oss-20b", {"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ("gpt-oss-20b", {"thinking": False}, {"reasoning_effort": "low"}),
    ],
)
def test_thinking_reaches_the_templates_own_switch(name, options, variables):
    template = real_template(name)
    expected = render(template, [ASK], chat_template_kwargs=variables)
    assert render(template, [ASK], **options) == expected != render(template, [ASK])


def test_an_effort_becomes_the_nearest_that_the_template_takes():
    template = """{{ messages[0].content }}{{ reasoning_effort }}
    {%- if reasoning_effort not in ("low", "xhigh") %}{{ raise_exception("no") }}{% endif %}"""
    assert render(template, [ASK], reasoning_effort="high") == "QUESTIONxhigh"
    with pytest.warns(UserWarning, match="no switch"):
        render(FUSSY, [ASK], reasoning_effort="high")
    with pytest.raises(ValueError, match="reasoning_effort"):
        render(template, [ASK], reasoning_effort="huge")
