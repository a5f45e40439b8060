"""What a client of OpenAI's API gets."""

import re
import shutil
import zlib

import numpy as np
import openai
import pytest
from openai.types import completion_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from echoic import SamplingParams, __version__
from echoic.serve import audio
from echoic.serve.dialects import schema

from support.data import downloaded
from support.models import edit_json, random_model, reference_logits, tokens
from support.server import HELLO, about_picture, assert_conforms, command_server, png, thread_server
from support.speech import RATE, babble, encoded, real_speech

SAMPLED = {"model": "tiny", "max_tokens": 12, "seed": 3, "temperature": 0.8}


def test_chat_equals_the_python_api(server, cold):
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    extra = {"return_token_ids": True, "top_k": 50, "cache_salt": "chat"}
    first, again = (
        server.openai.chat.completions.create(messages=messages, n=2, extra_body=extra, **SAMPLED)
        for _ in range(2)
    )
    params = SamplingParams(max_tokens=12, seed=3, temperature=0.8, top_k=50, n=2)
    expected = cold.chat([{"role": "system", "content": "Be brief."}, *HELLO], params)
    for reply in (first, again):
        assert [c.message.content for c in reply.choices] == [o.text for o in expected.outputs]
        assert [c.token_ids for c in reply.choices] == [o.token_ids for o in expected.outputs]
        assert reply.prompt_token_ids == expected.prompt_token_ids
        assert reply.system_fingerprint == cold.fingerprint
        assert reply.usage.completion_tokens == sum(o.length for o in expected.outputs)
    hits = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, again)]
    assert hits == [0, first.usage.prompt_tokens - 1]


def test_the_stream_helper_adds_up_to_the_reply(server):
    asked = SAMPLED | {"messages": HELLO, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = server.openai.chat.completions.create(**asked)
    with server.openai.chat.completions.stream(
        **asked, stream_options={"include_usage": True}
    ) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot
    for streamed, choice in zip(joined.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == (
            "assistant",
            choice.message.content,
        )
        assert (streamed.logprobs, streamed.finish_reason) == (
            choice.logprobs,
            choice.finish_reason,
        )
        data = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert data.decode(errors="replace") == choice.message.content
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_langchain(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", **SAMPLED)
    expected = server.post("chat/completions", messages=HELLO, **SAMPLED)["choices"][0]["message"]
    assert model.invoke("Hello").content == expected["content"]
    assert "".join(chunk.content for chunk in model.stream("Hello")) == expected["content"]


@pytest.mark.parametrize("temperature", [0, 1])
def test_lists_of_prompts_with_several_choices(server, temperature):
    asked = SAMPLED | {"n": 2, "temperature": temperature, "logprobs": 1, "echo": True}
    prompts = ["One", "Two é"]
    choices = server.post("completions", prompt=prompts, **asked)["choices"]
    alone = [c for p in prompts for c in server.post("completions", prompt=p, **asked)["choices"]]
    assert choices == [choice | {"index": index} for index, choice in enumerate(alone)]
    assert (choices[0]["text"] == choices[1]["text"]) == (temperature == 0)
    chunks = [
        c["choices"][0] for c in server.post("completions", prompt=prompts, stream=True, **asked)
    ]
    for choice in choices:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        scores = [score for chunk in own for score in chunk["logprobs"]["token_logprobs"]]
        assert scores == choice["logprobs"]["token_logprobs"]
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == [choice["finish_reason"]]


@pytest.mark.parametrize("more", [0, 1])
def test_echo_scores_the_prompt(server, more):  # Known fault: multiple choice at chance.
    prompt = [256, *b"a\xc3\xa9 b"]
    reply = server.openai.completions.create(
        model="tiny", prompt="aé b", echo=True, logprobs=1, max_tokens=more, temperature=0
    )
    found = reply.choices[0].logprobs
    assert found.tokens[:6] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", " ", "b"]
    assert found.text_offset == [0, 0, 1, 1, 2, 3, 4][: 6 + more]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    logits = reference_logits(random_model().bfloat16().float(), prompt)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    expected = logprobs[range(5), prompt[1:]].sum()
    assert sum(found.token_logprobs[1:6]) == pytest.approx(expected, abs=0.1)
    assert (reply.usage.completion_tokens, reply.choices[0].text[:4]) == (more, "aé b")


def test_limits_stops_and_biases(server):  # Known fault: a limit that was ignored.
    def say(**fields):
        reply = server.post("chat/completions", messages=HELLO, logit_bias={"65": 100}, **fields)
        return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]

    assert say(max_completion_tokens=10) == ("A" * 10, "length")
    assert say(stop=["AAA"], min_tokens=3) == ("A", "stop")
    assert len(say()[0]) == 1024 - server.post("/tokenize", messages=HELLO)["count"]


def test_penalties_count_only_the_output(server):
    asked = {"prompt": "AAAA", "temperature": 0, "max_tokens": 1, "logprobs": 100}
    asked |= {"logprobs_mode": "processed", "logit_bias": {"65": 3}}
    plain = server.post("completions", **asked)["choices"]
    asked["frequency_penalty"] = 2
    assert server.post("completions", **asked)["choices"] == plain
    assert server.post("completions", prompt_ignore_length=0, **asked)["choices"] != plain


def test_unset_sampling_follows_the_checkpoint(tiny, tmp_path, server):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=5, do_sample=True)
    asked = {"prompt": "Hi", "seed": 1, "max_tokens": 20}
    with thread_server(folder) as own:
        for given, meant in (({}, {"temperature": 0.6, "top_k": 5}), ({"temperature": 0},) * 2):
            expected = server.post("completions", **asked, **meant)["choices"]
            assert own.post("completions", **asked, **given)["choices"] == expected
    unset = server.post("completions", **asked)["choices"]
    assert unset == server.post("completions", temperature=1, **asked)["choices"]


def test_salts_share_nothing(server):  # Known fault: timing reveals another tenant's prompt.
    def hit(salt):
        messages = about_picture(png(40, 40))
        reply = server.post(
            "chat/completions", model="seer", messages=messages, max_tokens=1, cache_salt=salt
        )
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    def heard(salt):
        files = {"file": encoded(babble(0.5), RATE)}
        reply = server.http.post("/v1/audio/transcriptions", files=files, data={"cache_salt": salt})
        return int(reply.headers["X-Echoic-Cached-Tokens"]) > 0

    assert list(map(hit, "aba")) == list(map(heard, "aba")) == [False, False, True]


def test_odd_pictures(server):  # Known fault: a photo kills the server.
    for size in ((4000, 3000), (500, 19), (1, 1)):
        messages = about_picture(png(*size))
        count = server.post("/tokenize", model="seer", messages=messages)["count"]
        reply = server.post("chat/completions", model="seer", messages=messages, max_tokens=1)
        assert reply["usage"]["prompt_tokens"] == count
    small = png(1, 1)
    header = b"IHDR" + (50_000).to_bytes(4) * 2 + small[24:29]
    bomb = small[:12] + header + zlib.crc32(header).to_bytes(4) + small[33:]
    for data in (bomb, b"no picture", png(99, 99)[:-40]):
        server.post("chat/completions", 400, model="seer", messages=about_picture(data))


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "gpt-4"}, 404, "gpt-4.*tiny, seer"),
        ({"model": "listener"}, 400, "only audio"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "no content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "(?i)unicode"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            400,
            "input_audio",
        ),
        ({"messages": about_picture(b"")}, 400, "takes no image input; a vision model in GGUF"),
        ({"model": "seer", "messages": about_picture(b"") * 17}, 400, "17 images.*16"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"n": 129}, 400, "n: .*128"),
        ({"logit_bias": {"300": 1}}, 400, "outside the vocabulary"),
        ({"top_logprobs": 1}, 400, "needs logprobs"),
        ({"prediction": {"type": "content"}}, 400, "prediction is not supported"),
        ({"modalities": ["text", "audio"]}, 400, "modalities"),
        ({"moderation": {"model": "strict"}}, 400, "moderation is not supported"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"best_of": 3, "stream": True}, 400, "cannot stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(server, body, status, named):
    error = server.post("chat/completions", status, **{"messages": HELLO} | body)
    assert re.search(named, error["message"])


def test_a_prompt_past_the_context(server):  # Known fault: its front was dropped in silence.
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=r"1025 tokens.*1024") as caught:
            server.openai.completions.create(model="tiny", prompt=tokens(1025), stream=stream)
        assert caught.value.code == "context_length_exceeded"
    reply = server.post("completions", prompt=tokens(1025), truncate_prompt_tokens=9, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == 9


def test_hints_pass_and_unknown_fields_are_logged_once(server):
    quiet = {"user": "u", "store": True, "metadata": {}, "reasoning_effort": "low", "audio": None}
    quiet |= {"prompt_cache_key": "k", "modalities": ["text"], "response_format": {"type": "text"}}
    quiet |= {"verbosity": "low", "prompt_cache_options": {"ttl": "30m"}, "echo": False}
    messages = [{"role": "user", "content": "a secret"}]
    for _ in range(2):
        server.post("chat/completions", messages=messages, max_tokens=1, flavour=1, **quiet)
    assert server.log().count("flavour") == 1
    assert not [word for word in ("a secret", *quiet) if f"'{word}'" in server.log()]


@pytest.mark.slow  # A new release of the client can fail it, which should hold up no merge.
@pytest.mark.parametrize(
    ("body", "theirs"),
    [
        (schema.CompletionRequest, completion_create_params.CompletionCreateParamsBase),
        (schema.ChatRequest, chat_create_params.CompletionCreateParamsBase),
        (schema.ResponsesRequest, response_create_params.ResponseCreateParamsBase),
        (audio.AudioForm, transcription_create_params.TranscriptionCreateParamsBase),
    ],
)
def test_each_field_of_the_client_is_read_refused_or_a_hint(body, theirs):
    assert set(theirs.__annotations__) - {*body.model_fields, *body.refused, *schema.HINTS} == set()


@pytest.mark.parametrize(
    ("route", "own", "name", "value", "neutral"),
    [
        ("completions", {"prompt": "a"}, "max_completion_tokens", 1, None),
        ("completions", {"prompt": "a"}, "tools", [{"name": "a"}], []),
        ("chat/completions", {"messages": HELLO}, "instructions", "Be brief.", None),
        ("responses", {"input": "a"}, "response_format", {"type": "json_object"}, {"type": "text"}),
        ("responses", {"input": "a"}, "return_token_ids", True, False),
    ],
)
def test_another_routes_field_is_refused(server, route, own, name, value, neutral):
    assert server.post(route, 400, max_tokens=1, **own, **{name: value})["param"] == name
    server.post(route, max_tokens=1, **own, **{name: neutral})


def test_errors_ask_only_for_what_the_route_takes(server):
    error = server.post("completions", 400, prompt="Hi", prompt_logprobs_start=1)
    assert "needs echo and logprobs" in error["message"]
    asked = {"prompt": "Hi", "temperature": 0, "max_tokens": 3}
    ranked = server.post("completions", best_of=3, length_penalty=1, **asked)
    assert ranked["choices"] == server.post("completions", **asked)["choices"]


def test_a_search_that_finds_fewer_keeps_each_prompts_indices(server):
    asked = {"n": 3, "use_beam_search": True, "guided_decoding": {"regex": "x|y"}}
    choices = server.post("completions", prompt=["a", "b"], **asked)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 3, 4]


def test_a_translation_is_in_english(server):
    reply = server.openai.audio.translations.create(
        file=encoded(babble(1), RATE), model="listener", response_format="verbose_json"
    )
    assert reply.language == "english"


def test_other_routes(server):
    models = server.openai.models.list().data
    assert [(m.id, m.max_model_len) for m in models][::2] == [("tiny", 1024), ("listener", 448)]
    assert server.openai.models.retrieve("seer").input_modalities == ["text", "image"]
    assert server.http.get("/version").json() == {"version": __version__}
    assert server.post("/tokenize", prompt="hi")["tokens"] == [256, *b"hi"]
    assert "/v1/moderations is not supported" in server.post("moderations", 404)["message"]
    assert server.http.get("/v1/completions").status_code == 405


def test_replies_conform_to_the_specification(server):
    chat = SAMPLED | {"messages": HELLO, "logprobs": True, "top_logprobs": 1}
    assert_conforms(server.post("chat/completions", **chat), "CreateChatCompletionResponse")
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in server.post("chat/completions", **chat, **usage):
        assert_conforms(chunk, "CreateChatCompletionStreamResponse")
    completion = SAMPLED | {"prompt": "Hi", "logprobs": 1}
    assert_conforms(server.post("completions", **completion), "CreateCompletionResponse")
    # The specification has no shape for a completion that has not ended, so only the last ones.
    for chunk in server.post("completions", **completion, stream=True)[-1:]:
        assert_conforms(chunk, "CreateCompletionResponse")
    assert_conforms(server.http.get("/v1/models").json(), "ListModelsResponse")
    assert_conforms({"error": server.post("completions", 400)}, "ErrorResponse")
    files = {"file": encoded(babble(1), RATE)}
    verbose = {"response_format": "verbose_json", "timestamp_granularities[]": ["word", "segment"]}
    for route, kind in (("transcriptions", "Transcription"), ("translations", "Translation")):
        for data, name in (({}, "Json"), (verbose, "VerboseJson")):
            reply = server.http.post(f"/v1/audio/{route}", files=files, data=data)
            assert_conforms(reply.json(), f"Create{kind}Response{name}")


def test_bad_uploads(server):
    sound = encoded(babble(1), RATE)
    for file, fields, message in (
        (b"text", {}, "not audio"),
        (encoded(babble(21), RATE), {}, "limit of 20 s"),
        (sound, {"language": "xx"}, "none of the model's"),
        (sound, {"stream": True}, "stream is not supported"),
        (sound, {"include": ["logprobs"]}, "include"),
        (sound, {"languages": ["de", "fr"]}, "languages is not supported"),
        (sound, {"chunking_strategy": {"threshold": 1}}, "chunking_strategy is not supported"),
        (sound, {"extra_body": {"beam_size": 0}}, "beam_size"),
        (sound, {"timestamp_granularities": ["word"]}, "verbose_json"),
        (sound, {"model": "tiny"}, "takes no audio"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            server.openai.audio.transcriptions.create(file=file, **{"model": "listener"} | fields)
    for name, status in (("cache_salt", 400), ("language", 200), ("seed", 200)):
        reply = server.http.post("/v1/audio/transcriptions", files={"file": sound}, data={name: ""})
        assert reply.status_code == status
    broken = {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}
    assert server.http.post("/v1/audio/transcriptions", **broken).status_code == 400
    assert server.post("audio/transcriptions", 400)["param"] == "file"


def test_a_recording_in_all_five_formats():  # Known fault: no timestamps.
    sound = encoded(real_speech("long/columbia.flac")[: 65 * RATE], RATE, "mp3", "libmp3lame")
    with command_server(downloaded("openai/whisper-tiny"), "--served-model-name=whisper-1") as own:

        def hear(format, **more):
            return own.openai.audio.transcriptions.create(
                file=("a.wav", sound), model="whisper-1", response_format=format, **more
            )

        words = hear("json").text.split()
        assert len(words) > 80
        assert hear("text").split() == words
        for format in ("srt", "vtt"):
            assert " ".join(re.findall("-->.*\n(.*)", hear(format))).split() == words
        verbose = hear("verbose_json", timestamp_granularities=["word"])
    assert [word.word for word in verbose.words] == verbose.text.split() == words
    assert verbose.duration == pytest.approx(65, abs=0.1)
    for parts in (verbose.words, verbose.segments):
        times = [0, *(time for part in parts for time in (part.start, part.end)), verbose.duration]
        assert times == sorted(times)
