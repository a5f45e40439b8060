"""Structured output, tools and reasoning, over both routes."""

import json
from typing import Literal

import pydantic
import pytest

from support.agents import scripted_server
from support.server import about_picture, assert_conforms, png, thread_server
from support.tools import ASK, HERMES_TEMPLATE, TOOLS

FLAT_TOOLS = [{"type": "function"} | tool["function"] for tool in TOOLS]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "Möwe"]
    tame: bool


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("hermes"), HERMES_TEMPLATE) as server:
        yield server


def test_the_parse_helpers(server):
    reply = server.openai.chat.completions.parse(model="tiny", messages=ASK, response_format=Pet)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    response = server.openai.responses.parse(model="tiny", input="A pet", text_format=Pet)
    assert isinstance(response.output_parsed, Pet)
    assert (response.text.format.type, response.text.format.name) == ("json_schema", "Pet")
    with server.openai.responses.stream(model="tiny", input="A pet", text_format=Pet) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    bad = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    assert (
        "colour"
        in server.post("chat/completions", 400, messages=ASK, response_format=bad)["message"]
    )


def test_two_forced_calls_through_the_stream_helper(hermes):  # Known fault: calls that merge.
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    hermes.script = "\n".join(call % city for city in ("Oslo", "Oslo"))
    asked = {"model": "tiny", "messages": ASK, "tools": TOOLS, "tool_choice": "required"}
    with hermes.openai.chat.completions.stream(**asked) as stream:
        choice = stream.get_final_completion().choices[0]
    calls = choice.message.tool_calls
    assert [(call.index, call.function.arguments) for call in calls] == [
        (index, '{"city": "Oslo"}') for index in (0, 1)
    ]
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)


def test_a_tool_loop_over_chat(hermes):
    hermes.script, asked = f"<think>Hm</think>{CALL}", {"model": "tiny", "tools": TOOLS}
    message = hermes.openai.chat.completions.create(messages=ASK, **asked).choices[0].message
    assert (message.content, message.reasoning_content) == (None, "Hm")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "9 °C"}
    hermes.script = "Cold."
    choice = hermes.openai.chat.completions.create(
        messages=[*ASK, message, result], **asked
    ).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Cold.", "stop")
    assert f"{CALL}<end>tool: 9 °C" in hermes.prompts[-1]


def test_a_tool_loop_over_responses(hermes):
    hermes.script = f"<think>Hm</think>One moment.{CALL}"
    asked = {"model": "tiny", "tools": FLAT_TOOLS, "instructions": "Help.", "store": False}
    with hermes.openai.responses.stream(input=ASK, **asked) as stream:
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("Hm", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Köln"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "9 °C"}
    hermes.script = "Cold."
    second = hermes.openai.responses.create(input=[*ASK, *first.output, result], **asked)
    assert (second.output_text, second.status) == ("Cold.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert hermes.prompts[-1] == (
        "weather clock system: Help.<end>user: Weather?<end>"
        f"assistant: One moment.{CALL}<end>tool: 9 °C<end>assistant: "
    )


def test_a_model_without_a_format_can_be_forced(server):
    choice = {"type": "function", "name": "clock"}
    call = server.post("responses", input="Hi", tools=FLAT_TOOLS, tool_choice=choice)["output"][0]
    assert (call["name"], call["arguments"]) == ("clock", "{}")


def test_allowed_tools_narrow_the_calls_and_keep_the_prompt(hermes):
    hermes.script, clock = CALL, TOOLS[1:]
    hermes.post("chat/completions", messages=ASK, tools=TOOLS)
    whole_prompt = hermes.prompts[-1]
    for mode in ("auto", "required"):
        chat = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": clock}}
        flat = {"type": "allowed_tools", "mode": mode, "tools": FLAT_TOOLS[1:]}
        hermes.script = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
        reply = hermes.post("chat/completions", messages=ASK, tools=TOOLS, tool_choice=chat)
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "clock"
        assert hermes.prompts[-1] == whole_prompt
        response = hermes.post("responses", input=ASK, tools=FLAT_TOOLS, tool_choice=flat)
        assert (response["output"][0]["name"], response["tool_choice"]) == ("clock", flat)
        hermes.script = '<tool_call>\n{"name": "weather", "arguments": {"city": "A"}}\n</tool_call>'
        asked = {"messages": ASK, "tools": TOOLS, "tool_choice": chat, "max_tokens": 28}
        said = hermes.post("chat/completions", **asked)["choices"][0]["message"]["content"]
        assert said == '<tool_call>\n{"name": "clock"'


def test_a_response_equals_the_chat(server):
    messages = about_picture(png(20, 20))
    sampling = {"model": "seer", "seed": 1}
    chat = server.post("chat/completions", messages=messages, max_tokens=5, **sampling)
    image = {"type": "input_image", "image_url": messages[0]["content"][0]["image_url"]["url"]}
    items = [{"role": "user", "content": [image, {"type": "input_text", "text": "What?"}]}]
    response = server.post("responses", input=items, max_output_tokens=5, **sampling)
    assert response["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "set store to false"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"role": "king", "content": "x"}], "instructions": "x"}, "input.0.role"),
        ({"input": [{"role": "user"}], "instructions": "x"}, "input.0 "),
        ({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}, "input.0.content.0"),
        ({"input": []}, "input: "),
        ({"text": {"format": "json"}}, "text.format: "),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format of type json_schema"),
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "custom", "name": "clock"}}, "custom"),
        ({"tool_choice": {"type": "allowed_tools"}}, "auto or required"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": FLAT_TOOLS}},
            "weather, which is not in tools",
        ),
    ],
)
def test_what_a_response_refuses(server, fields, named):
    assert named in server.post("responses", 400, **{"input": "Hi"} | fields)["message"]


def test_they_conform_to_the_specification(hermes):
    hermes.script = f"<think>Hm</think>One moment.{CALL}"
    chat, response = {"messages": ASK, "tools": TOOLS}, {"input": "Hi", "tools": FLAT_TOOLS}
    assert_conforms(hermes.post("chat/completions", **chat), "CreateChatCompletionResponse")
    for chunk in hermes.post("chat/completions", stream=True, **chat):
        assert_conforms(chunk, "CreateChatCompletionStreamResponse")
    assert_conforms(hermes.post("responses", **response), "Response")
    events = hermes.post("responses", stream=True, **response)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        assert_conforms(event, "ResponseStreamEvent")


def test_beams_and_guesses(tiny):
    with thread_server(tiny, {"speculative_config": {"decoding_type": "NGram"}}) as server:
        asked = {"prompt": "Hi", "max_tokens": 40}
        beams = server.post("completions", use_beam_search=True, n=3, **asked)["choices"]
        assert len({choice["text"] for choice in beams}) == 3
        chunks = server.post("completions", stream=True, logit_bias={"97": 99}, **asked)
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" * 40
        assert (
            0 < server.metric("accepted_draft_tokens_total") <= server.metric("draft_tokens_total")
        )
