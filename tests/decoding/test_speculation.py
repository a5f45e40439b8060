"""Guesses change the speed, and not one bit."""

import pytest

from echoic import (
    LLM,
    AutoDecodingConfig,
    ConfigError,
    DraftTargetDecodingConfig,
    NGramDecodingConfig,
)
from echoic.cli.app import app
from echoic.engine.decoding import ngrams, speculation

from support import vision
from support.commands import echoic
from support.models import random_model, tokens
from support.runs import assert_same, exact, forcing

FEW_TOKENS = {"logit_bias": {97: 30, 98: 30}, "max_tokens": 70}


@pytest.fixture(params=["ngram", "model"])
def drafting(request, tiny, monkeypatch):
    """It always guesses, however little that pays."""
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda self, streams: 0.01)
    if request.param == "ngram":
        return NGramDecodingConfig(max_draft_len=7)
    return DraftTargetDecodingConfig(speculative_model=tiny, max_draft_len=5)


def guesses(llm):
    steps = [step["specDecodingStats"] for step in llm.get_stats()]
    return [sum(step[key] for step in steps) for key in ("numAcceptedTokens", "numDraftTokens")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_tokens": 8},
        {"kv_cache_config": {"max_attention_window": [21], "sink_token_length": 3}},
        {
            "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 160},
            "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        },
    ],
    ids=["plain", "small budget", "sinks", "preempted"],
)
def test_every_bit_is_the_same(make_llm, drafting, settings):
    cases = [
        exact(**FEW_TOKENS),
        exact(**FEW_TOKENS, temperature=1, seed=1, n=2),
        exact(**FEW_TOKENS, frequency_penalty=0.3, repetition_penalty=1.01),
        exact(**FEW_TOKENS, temperature=2, seed=2, stop="abbaab"),
        exact(max_tokens=70, ignore_eos=False, guided_decoding={"regex": "(ab?c){15}"}),
        exact(max_tokens=40, temperature=0.7, seed=3),
    ]
    prompts = [tokens(10 + 7 * number, number) for number in range(len(cases))]
    cache = settings.get("kv_cache_config", {}) | {"enable_block_reuse": False}
    plain, llm = make_llm(kv_cache_config=cache), make_llm(speculative_config=drafting, **settings)
    expected = [plain.generate(*case) for case in zip(prompts, cases, strict=True)]
    alone = [llm.generate(*case) for case in zip(prompts, cases, strict=True)]
    for output, wanted in zip([*alone, *llm.generate(prompts, cases)], expected * 2, strict=True):
        assert_same(output, wanted)
    accepted, drafted = guesses(llm)
    assert 0 < accepted < drafted
    # What the guesses left in the cache is right too.
    longer = prompts[0] + expected[0].outputs[0].token_ids
    assert_same(llm.generate(longer, exact()), plain.generate(longer, exact()))
    assert llm.get_stats()[-1]["kvCacheStats"]["usedNumBlocks"] == 0


@pytest.mark.every_backend(long=True)
def test_behind_a_picture(make_llm, drafting, tmp_path):
    vision.save_vision_model("qwen2_vl", tmp_path)
    prompt = vision.prompt("Look: [<image>] and say", vision.picture())
    llm, params = make_llm(tmp_path, speculative_config=drafting), exact(**FEW_TOKENS)
    assert_same(llm.generate(prompt, params), make_llm(tmp_path).generate(prompt, params))
    assert guesses(llm)[1]


def test_a_model_guesses_its_own_samples(make_llm, tiny, monkeypatch):
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda self, streams: 0)
    llm = make_llm(speculative_config=DraftTargetDecodingConfig(speculative_model=tiny))
    output = llm.generate("Hi", exact(max_tokens=51, temperature=1, seed=0))
    assert guesses(llm) == [40, 40]
    assert output.decoding_iter == 11


def test_guessing_stops_when_it_fails_and_resumes_when_it_would_pay(make_llm):
    llm = make_llm(speculative_config=NGramDecodingConfig())
    misleading = [token for number in range(100) for token in (0, number + 1)]
    llm.generate([200], forcing(misleading))
    assert guesses(llm)[1] <= 2
    output = llm.generate([200], forcing(misleading * 2))
    assert output.decoding_iter < 1.3 * len(misleading)
    assert output.outputs[0].token_ids == misleading * 2


def test_bad_settings(make_llm, tmp_path):
    random_model(vocab_size=5000).save_pretrained(tmp_path)
    for config, message in (
        (DraftTargetDecodingConfig(speculative_model=tmp_path), "share a tokenizer"),
        ({"decoding_type": "Eagle3"}, "'NGram', 'DraftTarget'"),
        ({"decoding_type": "NGram", "max_draft_len": 0}, "at least 1"),
    ):
        with pytest.raises(ConfigError, match=message):
            make_llm(speculative_config=config)


def test_the_flags(tiny):
    command = ("generate", tiny, "Hi", "--regex", "(ab){9}")
    for drafter in ("ngram", tiny):
        assert (
            echoic(*command, "--speculate", drafter, "--max-draft-len", 3).stdout == "ab" * 9 + "\n"
        )


def test_automatic_guesses_come_from_earlier_requests_under_the_same_salt(make_llm, cold):
    llm, params = (
        make_llm(speculative_config=AutoDecodingConfig()),
        exact(max_tokens=60, temperature=9, seed=1),
    )

    def accepted(salt):
        assert_same(
            llm.generate(tokens(20), params, cache_salt=salt), cold.generate(tokens(20), params)
        )
        return guesses(llm)[0]

    assert accepted("a") < 5
    assert accepted("b") < 5
    assert accepted("a") > 40
    llm.reset_prefix_cache()
    assert accepted("a") < 5
    llm = make_llm(
        speculative_config=AutoDecodingConfig(), kv_cache_config={"enable_block_reuse": False}
    )
    assert accepted("a") + accepted("a") < 10


def test_earlier_texts_are_bounded(monkeypatch):
    monkeypatch.setattr(ngrams, "_GENERATION", 10)
    earlier, texts = ngrams.EarlierTexts(), ["abcdefghij", "klmnopqrst", "0123456789"]
    for text in texts:
        earlier.add(None, text)
    assert [earlier.find(None, f"!{text[:5]}")[0] for text in texts] == [0, 5, 5]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"decoding_type": "Auto"}),
        (["--max-draft-len", "3"], {"decoding_type": "Auto", "max_draft_len": 3}),
        (["--speculate", "ngram"], {"decoding_type": "NGram"}),
        (["--speculate", "off"], None),
        (["--no-speculate"], None),
        (["--set", "speculative_config=null"], None),
    ],
)
@pytest.mark.parametrize(
    "command", [["generate", "M", "Hi"], ["chat", "M"], ["serve", "M", "--port", "0"]]
)
def test_the_commands_speculate_unless_they_are_told_not_to(monkeypatch, command, flags, expected):
    def refuse(self, model, **settings):
        raise LookupError(settings["speculative_config"])

    monkeypatch.setattr(LLM, "__init__", refuse)
    with pytest.raises(LookupError) as caught:
        app.main([*command, *flags], standalone_mode=False)
    assert caught.value.args == (expected,)
