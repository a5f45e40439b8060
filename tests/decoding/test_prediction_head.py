"""A checkpoint's own head guesses what its reference does, and changes no bit."""

import pytest

from echoic import ConfigError, MTPDecodingConfig
from echoic.engine.decoding import speculation

from support.commands import echoic
from support.families import family_model
from support.models import save_tiny, save_tokenizer, tokens
from support.prediction_head import head_errors, save_with_head
from support.runs import assert_all_cold, assert_same, exact

HEAD = {"speculative_config": MTPDecodingConfig()}
# So flat a distribution makes even a random head often right, as it draws the same numbers.
FLAT = {"temperature": 300, "seed": 1}


@pytest.fixture(autouse=True)
def always_guessing(monkeypatch):
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda self, streams: 0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_with_head("qwen3_5", folder := tmp_path_factory.mktemp("headed"))
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
@pytest.mark.every_backend
def test_its_logits_match_the_reference(make_llm, tmp_path, monkeypatch, interpreted, name):
    model, head = save_with_head(name, tmp_path)
    settings = HEAD | {"skip_tokenizer_init": True, "max_num_tokens": 23}
    params = exact(**FLAT, max_tokens=4 if interpreted else 12)
    for restart in range(2):
        with make_llm(
            tmp_path, **settings, kv_cache_config={"disk_cache_path": tmp_path / "kv"}
        ) as llm:
            for again in range(2):
                errors, output = head_errors(llm, model, head, monkeypatch, tokens(58), params)
                assert max(errors) < 2e-4
                assert output.cached_tokens == 32 * (restart or again)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_tokens": 8},
        {"kv_cache_config": {"max_attention_window": [21]}},
        {
            "kv_cache_config": {"tokens_per_block": 16, "max_tokens": 400},
            "scheduler_config": {"capacity_scheduler_policy": "MAX_UTILIZATION"},
        },
    ],
    ids=["plain", "small budget", "window", "tight"],
)
def test_every_bit_is_the_same(make_llm, settings):
    cases = [
        exact(max_tokens=70),
        exact(**FLAT, max_tokens=70, n=2),
        exact(**FLAT, max_tokens=70, stop_token_ids=list(range(9))),
        exact(max_tokens=9, n=2, use_beam_search=True),
        exact(max_tokens=70, ignore_eos=False, guided_decoding={"regex": "(ab?c){15}"}),
    ]
    prompts = [tokens(1 + 19 * number, number) for number in range(len(cases))]
    cache = settings.get("kv_cache_config", {}) | {"enable_block_reuse": False}
    plain, llm = make_llm(kv_cache_config=cache), make_llm(**HEAD, **settings)
    assert llm.fingerprint == plain.fingerprint
    expected = [plain.generate(*case) for case in zip(prompts, cases, strict=True)]
    for _ in range(2):
        for output, wanted in zip(llm.generate(prompts, cases), expected, strict=True):
            assert_same(output, wanted)
    steps = llm.get_stats()
    accepted, drafted = (
        sum(step["specDecodingStats"][key] for step in steps)
        for key in ("numAcceptedTokens", "numDraftTokens")
    )
    assert 0 < accepted < drafted
    assert steps[-1]["kvCacheStats"]["usedNumBlocks"] == 0
    longer = prompts[1] + expected[1].outputs[0].token_ids
    assert_all_cold(plain, [llm.generate(longer, exact())], exact())


@pytest.mark.parametrize("positions", range(288, 400, 16))
def test_guesses_take_no_page_that_was_promised(make_llm, positions):
    pool = {"tokens_per_block": 16, "max_attention_window": [16], "max_tokens": positions}
    llm, params = make_llm(kv_cache_config=pool, **HEAD), exact(**FLAT, max_tokens=70)
    outputs = llm.generate([tokens(5 + 3 * seed, seed) for seed in range(3)], params)
    assert [output.outputs[0].length for output in outputs] == [70] * 3


def test_a_disk_cache_serves_engines_with_and_without_it(make_llm, cold, tmp_path):
    for settings, hit in (({}, 0), (HEAD, 0), ({}, 64), (HEAD, 64)):
        with make_llm(kv_cache_config={"disk_cache_path": tmp_path}, **settings) as llm:
            output = llm.generate(tokens(70), exact())
            assert output.cached_tokens == hit
            assert_all_cold(cold, [output], exact())


@pytest.mark.parametrize("settings", [{}, HEAD])
def test_a_saved_model(make_llm, tmp_path, settings):
    (llm := make_llm(quantization="int8", **settings)).save(tmp_path / "saved")
    expected = llm.generate(tokens(9), exact())
    assert_same(make_llm(tmp_path / "saved").generate(tokens(9), exact()), expected)
    if settings:
        assert_same(make_llm(tmp_path / "saved", **HEAD).generate(tokens(9), exact()), expected)
    else:
        with pytest.raises(ConfigError, match="MTPDecodingConfig needs the model's own head"):
            make_llm(tmp_path / "saved", **HEAD)


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "lfm2"])
def test_a_model_without_one_is_refused(make_llm, tmp_path, name):
    save_tiny(tmp_path) if name == "llama" else family_model(name).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="MTPDecodingConfig needs the model's own head"):
        make_llm(tmp_path, skip_tokenizer_init=True, **HEAD)


def test_the_flag_and_tensorrt_llms_spelling(tiny):
    assert MTPDecodingConfig(num_nextn_predict_layers=2) == MTPDecodingConfig(max_draft_len=2)
    run = echoic("generate", tiny, "Hi", "--regex", "(ab){9}", "--speculate", "mtp")
    assert run.stdout == "ab" * 9 + "\n"


def test_automatic_speculation_takes_the_head_if_there_is_one(make_llm, tiny, tmp_path):
    family_model("qwen3_5").save_pretrained(tmp_path)
    for folder, drafter in (tiny, "HeadDrafter"), (tmp_path, "NGramDrafter"):
        llm = make_llm(
            folder, speculative_config={"decoding_type": "Auto"}, skip_tokenizer_init=True
        )
        assert type(llm._client._loop._engine._speculator.drafter).__name__ == drafter
        plain = make_llm(folder, skip_tokenizer_init=True)
        assert_same(*(own.generate(tokens(40), exact(max_tokens=20)) for own in (llm, plain)))
