"""What agents send, in each dialect: their loops, and what those cost."""

import json

import anthropic
import openai
import pytest

from echoic.chat.formats import find_format

from support.agents import scripted_server
from support.chats import real_template
from support.server import HELLO, about_picture, assert_conforms, png, thread_server
from support.tools import ASK

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside", "parameters": CITY}
TOOL = {"name": "weather", "description": "Looks outside", "input_schema": CITY}
CITIES = ["Oslo", "Köln"]
# It keeps a history as the model wrote it.
FAITHFUL = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}{% for m in messages %}"
    "{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}"
    "\n</tool_call>{% endfor %}</s>{% endfor %}assistant: "
)


def calling(name, **arguments):
    return find_format(FAITHFUL).write_calls([(name, arguments)])


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("agent"), FAITHFUL, length=2048) as server:
        yield server


# Each loop yields a step's arguments or answer, its prompt's tokens, its hit and its output's.


def chat_loop(server, stream, salt):
    messages, api = [{"role": "system", "content": "Help."}, *ASK], server.openai.chat.completions
    tools = [{"type": "function", "function": WEATHER}]
    while True:
        asked = {"model": "tiny", "messages": messages, "tools": tools, "extra_body": salt}
        if stream:
            with api.stream(**asked, stream_options={"include_usage": True}) as events:
                reply = events.get_final_completion()
        else:
            reply = api.create(**asked)
        message, usage = reply.choices[0].message, reply.usage
        call = (message.tool_calls or [None])[0]
        said = json.loads(call.function.arguments) if call else message.content
        hit = usage.prompt_tokens_details.cached_tokens
        yield said, usage.prompt_tokens, hit, usage.completion_tokens
        messages += message, {"role": "tool", "tool_call_id": call.id, "content": "Icy"}


def responses_loop(server, stream, salt, store=False):
    asked, api = {"model": "tiny", "input": [*ASK], "extra_body": salt}, server.openai.responses
    asked |= {"instructions": "Help.", "tools": [{"type": "function"} | WEATHER], "store": store}
    while True:
        if stream:
            with api.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = api.create(**asked)
        call, usage = reply.output[-1], reply.usage
        said = json.loads(call.arguments) if call.type == "function_call" else reply.output_text
        hit = usage.input_tokens_details.cached_tokens
        yield said, usage.input_tokens, hit, usage.output_tokens
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Icy"}
        if store:
            asked |= {"previous_response_id": reply.id, "input": [result]}
        else:
            asked["input"] += *reply.output, result


def stored_loop(server, stream, salt):
    return responses_loop(server, stream, salt, store=True)


def messages_loop(server, stream, salt):
    messages, api = [*ASK], server.anthropic.messages
    while True:
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)};"}
        asked = {"model": "tiny", "messages": messages, "tools": [TOOL], "extra_body": salt}
        asked |= {"system": [billing, {"type": "text", "text": "Help."}], "max_tokens": 300}
        if stream:
            with api.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = api.create(**asked)
        call, usage = reply.content[-1], reply.usage
        assert reply.stop_reason == ("tool_use" if call.type == "tool_use" else "end_turn")
        said, hit = (
            call.input if call.type == "tool_use" else call.text,
            usage.cache_read_input_tokens,
        )
        counted = api.count_tokens(**{k: v for k, v in asked.items() if k != "max_tokens"})
        assert counted.input_tokens == usage.input_tokens + hit
        yield said, counted.input_tokens, hit, usage.output_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Icy"}
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": [result]})


def assert_loops_agree(server, scripts, streams):
    prompts = []
    for loop in chat_loop, responses_loop, stored_loop, messages_loop:
        for stream in streams:
            steps, known = loop(server, stream, {"cache_salt": f"{len(prompts)}"}), 0
            for server.script, expected in zip(
                scripts, [*({"city": city} for city in CITIES), "Cold."], strict=True
            ):
                said, prompt, hit, output = next(steps)
                assert said == expected
                assert known - 32 <= hit <= known
                known = prompt + output
            prompts.append(server.prompts[-3:])
    assert prompts == [prompts[0]] * len(prompts)


def test_every_dialect_runs_the_same_loop_and_computes_only_what_is_new(agent):
    thought = f"<think>{'Hm. ' * 20}So.</think>"
    scripts = [f"{thought}I look.{calling('weather', city=city)}" for city in CITIES]
    assert_loops_agree(agent, [*scripts, "Cold."], (False, True))


THOUGHT = "Let me see. " * 5 + "Yes."


@pytest.mark.parametrize(
    ("name", "before_call", "after_call", "before_answer"),
    [
        ("Qwen3-0.6B", f"<think>\n{THOUGHT}\n</think>\n\n", "", ""),
        ("Qwen3.8-27B", f"{THOUGHT}\n</think>\n\n", "", "</think>"),
        ("gemma-4-E2B-it", f"<|channel>thought\n{THOUGHT}\n<channel|>", "<|tool_response>", ""),
        ("Ministral-3-3B-2512", "", "", ""),
        ("LFM2.5-350M", "", "", ""),
        (
            "gpt-oss-20b",
            f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
            "<|call|>",
            "<|channel|>final<|message|>",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_loops_on_real_templates(tmp_path, name, before_call, after_call, before_answer):
    format = find_format(template := real_template(name))
    calls = [format.write_calls([("weather", {"city": city})]) for city in CITIES]
    scripts = [*(before_call + call + after_call for call in calls), f"{before_answer}Cold."]
    with scripted_server(tmp_path, template, format.name, 4096) as server:
        assert_loops_agree(server, scripts, [True])


def test_a_picture_gives_the_same_tokens_in_every_dialect(server):
    messages, asked = about_picture(png(20, 20)), {"model": "seer", "seed": 1, "max_tokens": 9}
    chat = server.post("chat/completions", messages=messages, **asked)
    data = messages[0]["content"][0]["image_url"]["url"].partition(",")[2]
    messages[0]["content"][0] = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    }
    reply = server.post("messages", messages=messages, **asked)
    assert reply["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert reply["usage"]["cache_read_input_tokens"] == chat["usage"]["prompt_tokens"] - 1
    assert (reply["stop_reason"], reply["cache_miss"]) == ("max_tokens", None)


def test_hidden_thinking_comes_back_through_its_signature(agent):
    agent.script, asked = "<think>Secret</think>Yes. END", {"model": "tiny", "max_tokens": 99}
    with agent.anthropic.messages.stream(
        messages=ASK,
        stop_sequences=["END"],
        thinking={"type": "adaptive", "display": "omitted"},
        **asked,
    ) as events:
        reply = events.get_final_message()
    assert (reply.content[0].thinking, reply.content[1].text) == ("", "Yes. ")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")
    history = [*ASK, {"role": "assistant", "content": reply.content}, *HELLO]
    agent.anthropic.messages.create(messages=history, **asked)
    assert "<think>Secret</think>Yes. " in agent.prompts[-1]


def test_a_deferred_tool_is_described_where_it_is_found(agent):
    late = TOOL | {"name": "late", "defer_loading": True}
    agent.script, tools = calling("late", city="Oslo"), [TOOL, late]
    agent.post("messages", messages=ASK, tools=[TOOL | {"cache_control": {"type": "ephemeral"}}])
    found = [{"type": "tool_reference", "tool_name": "late"}]
    reply = agent.post("messages", messages=[*ASK, {"role": "user", "content": found}], tools=tools)
    before, after = agent.prompts[-2:]
    assert after.startswith(before.removesuffix("assistant: "))
    assert '"name": "late"' in after
    assert reply["content"][0]["name"] == "late"


def test_errors_are_anthropics(tiny):
    with thread_server(tiny, api_key="key") as server:
        asked = {"model": "tiny", "max_tokens": 1, "messages": HELLO}
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.messages.create(**asked)
        api = server.anthropic.with_options(api_key="key").messages
        assert api.create(**asked).usage.output_tokens == 1
        pdf = [{"type": "document", "source": {"type": "base64", "data": ""}}]
        for fields, message in [
            ({"model": "other"}, "not_found_error"),
            ({"system": "a" * 2000}, r"prompt is too long: \d+ tokens > 1024 maximum"),
            ({"messages": [{"role": "user", "content": pdf}]}, "of type 'document'"),
            ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "nope"}}, "nope"),
        ]:
            with pytest.raises(anthropic.APIStatusError, match=message):
                api.create(**asked | fields)


def test_the_tools_that_codex_offers(agent):
    tools = [
        {"type": "function"} | WEATHER,
        {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "RULES"}},
        {"type": "namespace", "name": "far", "tools": [{"type": "function"} | WEATHER]},
        {"type": "web_search"},
    ]
    agent.script = calling("patch", input="a\nb") + calling("far__weather", city="Oslo")
    events = agent.post("responses", input="Hi", tools=tools, stream=True)
    patch, far = output = events[-1]["response"]["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
    assert (far["namespace"], far["name"]) == ("far", "weather")
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"}
        for item in output
    ]
    agent.post("responses", input=[*HELLO, *output, *results], tools=tools)
    assert "RULES" in agent.prompts[-1]
    assert f"{agent.script}</s>tool: Done</s>tool: Done" in agent.prompts[-1]
    assert_conforms(patch, "OutputItem")


def test_a_broken_call_does_not_end_a_conversation(agent):
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Os'}
    result, agent.script = {"type": "function_call_output", "call_id": "1", "output": "Bad"}, "Oh."
    agent.post("responses", input=[*ASK, call, result])
    assert "tool: Bad" in agent.prompts[-1]


def test_no_text_of_a_request_is_dropped_in_silence(agent):
    agent.script = "Yes."
    thoughts = [{"type": "reasoning", "content": text} for text in ("One", "Two")]
    agent.post("responses", input=[*ASK, *thoughts, *ASK])
    assert "<think>One\nTwo</think>" in agent.prompts[-1]
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    assert "system" in agent.post("messages", 400, messages=ASK, system=[picture])["message"]


def test_a_number_that_a_response_cannot_repeat_is_refused(agent):
    tool = {"type": "function", "name": "f", "parameters": {"maximum": float("inf")}}
    assert agent.post("responses", 400, input="Hi", tools=[tool])["param"] == "tools"


def test_allowed_tools_may_list_one_that_is_not_offered(agent):
    agent.script = calling("weather", city="Oslo")
    tools = [{"type": "custom", "custom": {"name": "p"}}, {"type": "function", "function": WEATHER}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}
    reply = agent.post("chat/completions", messages=ASK, tools=tools, tool_choice=choice)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


def test_stored_responses_are_bounded_and_kept_apart(tiny):
    with thread_server(tiny, response_store_size=9000) as server:
        asked = {"input": "Hi", "max_output_tokens": 4, "cache_salt": "a", "temperature": 0}
        first = server.post("responses", **asked)
        item, path = first["output"][0], f"/v1/responses/{first['id']}"
        reference = [*HELLO, {"type": "item_reference", "id": item["id"]}, *HELLO]
        server.post("responses", **asked | {"input": [*HELLO, item, *HELLO], "store": False})
        assert server.post("responses", **asked | {"input": reference})["cache_miss"] is None
        assert server.http.get(path, params={"cache_salt": "a"}).json() == first
        assert server.http.get(path).status_code == server.http.delete(path).status_code == 404
        follows = asked | {"previous_response_id": first["id"]}
        plain = {"cache_salt": "a", "max_output_tokens": 1, "store": False}
        again = server.post("responses", **plain, previous_response_id=first["id"])
        spelled = server.post("responses", **plain, input=[{"role": "user", "content": "Hi"}, item])
        assert again["usage"]["input_tokens"] == spelled["usage"]["input_tokens"]
        for fields in follows, asked | {"input": reference}:
            server.post("responses", 400, **fields | {"cache_salt": "b"})
        for _ in range(4):
            last = server.post("responses", **asked)
        assert server.post("responses", 400, **follows)["code"] == "previous_response_not_found"
        assert server.http.delete(f"/v1/responses/{last['id']}?cache_salt=a").json()["deleted"]
        server.post("responses", 400, **asked, previous_response_id=last["id"])


def test_the_spellings_of_other_clients(agent):
    agent.script, usage = "Yes.", {"include_usage": True, "continuous_usage_stats": True}
    chunks = agent.post(
        "chat/completions", messages=ASK, max_tokens=-1, stream=True, stream_options=usage
    )
    assert all("usage" in chunk for chunk in chunks)
    assert chunks[-1]["usage"]["completion_tokens"] == 5
    agent.post("chat/completions", messages=[*ASK, {"role": "assistant", "reasoning": "Hm"}, *ASK])
    assert "<think>Hm</think>" in agent.prompts[-1]
    error = agent.post("chat/completions", 400, messages=[{"role": "user", "content": "a" * 3000}])
    assert "This model's maximum context length is 2048" in error["message"]
    assert error["code"] == "context_length_exceeded"


def test_misses_are_in_replies_and_metrics(tiny):
    with thread_server(tiny) as server:
        misses = [
            server.post("completions", prompt=f"{'a' * 40}{time}{'b' * 40}", max_tokens=1)
            for time in "121"
        ]
        assert [reply["cache_miss"] for reply in misses] == [
            {"reason": "new", "position": 0},
            {"reason": "diverged", "position": 41},
            None,
        ]
        assert server.metric("cache_misses_total", reason="diverged") == 1
        assert server.metric("missed_tokens_total", reason="diverged") == 41


def test_no_field_of_a_message_is_dropped_in_silence(agent):
    agent.script, asked = "One. Two.", {"messages": ASK}
    for name, value in (
        ("thread", {"type": "continue", "previous_message_id": "msg_1"}),
        ("compaction", {"type": "summarize"}),
    ):
        assert name in agent.post("messages", 400, **asked, **{name: value})["message"]
    both = agent.post("messages", **asked, stop=".", stop_sequences=["Two"])
    assert both["stop_sequence"] == "."
    result = {"type": "tool_result", "tool_use_id": "1", "content": "Icy", "status": "failed"}
    agent.post("messages", messages=[*ASK, {"role": "user", "content": [result]}])
    assert "tool: Error: " in agent.prompts[-1]


def test_a_message_says_which_limit_it_has_reached(agent):
    agent.script, asked = "a" * 99, {"messages": [{"role": "user", "content": "a" * 2020}]}
    for most, reason in (1, "max_tokens"), (99, "model_context_window_exceeded"):
        assert agent.post("messages", **asked, max_tokens=most)["stop_reason"] == reason


def test_a_stored_response_is_found_in_every_spelling_but_is_no_stream(agent):
    agent.script = "Yes."
    first = agent.post("responses", input="Hi")
    agent.post("responses", input=[*ASK, {"id": first["output"][0]["id"], "type": None}, *ASK])
    assert "assistant: Yes." in agent.prompts[-1]
    assert agent.openai.responses.retrieve(first["id"], stream=False).output_text == "Yes."
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        agent.openai.responses.retrieve(first["id"], stream=True)
