"""A text's vector depends on that text alone, and what is refused."""

import json

import numpy as np
import pytest

from echoic import CheckpointError, EchoicError, PromptTooLongError
from echoic.measure.verify import verify

from support.embedders import TEXTS, add_modules, save_decoder, save_encoder
from support.native import SETS
from support.runs import per_step

NO_REUSE = {"enable_block_reuse": False}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("bert")), dense=[(40, "Tanh")])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return add_modules(save_decoder(tmp_path_factory.mktemp("qwen")), ["lasttoken"])


def alone(llm, texts, **options):
    return np.concatenate([llm.embed(text, **options) for text in texts])


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("kind", ["bert", "mpnet", "decoder"])
def test_any_batch_threads_and_kernels(make_llm, tmp_path, monkeypatch, kind, quantization):
    save_decoder(tmp_path) if kind == "decoder" else save_encoder(tmp_path, kind)
    add_modules(tmp_path, ["mean", "weightedmean", "cls"], [(40, "Tanh")])
    cold = make_llm(tmp_path, quantization=quantization, kv_cache_config=NO_REUSE)
    expected, order = alone(cold, TEXTS), np.random.default_rng(0).integers(len(TEXTS), size=150)
    for number, kernels in enumerate(SETS):
        monkeypatch.setenv("ECHOIC_KERNELS", kernels)
        shape = {"num_threads": 1 + number % 3, "max_num_tokens": (700, 37)[number % 2]}
        llm = make_llm(tmp_path, quantization=quantization, **shape)
        chosen = order[: 20 if kind == "decoder" else None]
        assert np.array_equal(llm.embed([TEXTS[n] for n in chosen]), expected[chosen])
        assert llm.fingerprint == cold.fingerprint


@pytest.mark.every_backend
def test_a_batch_equals_each_alone(make_llm, bert, qwen):
    for folder in bert, qwen:
        cold = make_llm(folder, kv_cache_config=NO_REUSE)
        assert np.array_equal(make_llm(folder).embed(TEXTS[:4]), alone(cold, TEXTS[:4]))


def test_a_shared_instruction_is_a_hit(make_llm, qwen):
    llm, prompt = make_llm(qwen), "Instruct: find the passage that answers it. " * 3
    found = llm.embed(["abc", "de", "f"], prompt=prompt)
    assert sum(per_step(llm.get_stats(), "numCtxTokens")) == len(prompt) + 9
    cold = make_llm(qwen, kv_cache_config=NO_REUSE)
    assert np.array_equal(found, alone(cold, ["abc", "de", "f"], prompt=prompt))


def test_dimensions_token_ids_and_nothing(make_llm, bert):
    llm = make_llm(bert)
    whole, short = llm.embed(["abc"]), llm.embed("abc", dimensions=8)
    assert np.allclose(short, whole[:, :8] / np.linalg.norm(whole[:, :8]))
    assert np.array_equal(llm.embed([256, *b"abc", 257]), whole)
    assert llm.embed([]).shape == (0, 40)
    assert np.array_equal(*llm.embed(["a" * 300, "a" * 10**7], truncate=True))


@pytest.mark.parametrize("name", ["bert", "qwen"])
def test_a_saved_model_keeps_its_recipe(make_llm, request, tmp_path, name):
    llm = make_llm(request.getfixturevalue(name), quantization="int8")
    llm.save(tmp_path)
    saved = make_llm(tmp_path)
    assert np.array_equal(saved.embed(TEXTS), llm.embed(TEXTS))
    assert (saved.fingerprint, saved.max_seq_len) == (llm.fingerprint, 290)


def test_a_whole_language_model_still_generates(make_llm, tmp_path):
    before = make_llm(save_decoder(tmp_path, whole=True))
    after = make_llm(add_modules(tmp_path, ["lasttoken"]))
    assert after.generate("Hi").outputs == before.generate("Hi").outputs
    assert (after.fingerprint, after.embed("Hi").shape) == (before.fingerprint, (1, 72))


def test_new_weights_are_not_answered_from_the_cache(make_llm, bert):
    llm = make_llm(bert)
    before = llm.embed("abc")
    llm.update_weights({"2_Dense/linear.bias": np.ones(40)})
    assert not np.array_equal(llm.embed("abc"), before)
    llm.update_weights(bert)
    assert np.array_equal(llm.embed("abc"), before)


def test_what_is_refused(make_llm, bert, qwen, llm):
    for folder in bert, qwen:
        embedder = make_llm(folder)
        with pytest.raises(PromptTooLongError, match=r"input 1: .* 30[12] tokens.* 290 tokens"):
            embedder.embed(["a", "a" * 300])
        for call, message in [
            (lambda e: e.embed("a" * 10**7), "10000000 characters"),
            (lambda e: e.embed(["a", None]), "input 1"),
            (lambda e: e.embed([[300]]), "outside the vocabulary"),
            (lambda e: e.embed("\ud800"), "not valid Unicode"),
            (lambda e: e.embed("a", dimensions=73), "dimensions must be at most"),
            (lambda e: e.embed("a", prompt_name="query"), "no prompt named 'query'"),
            (lambda e: e.embed("a", truncated=True), "did you mean 'truncate'"),
            (lambda e: e.chat([{"role": "user", "content": "Hi"}]), "can embed, .* such as Llama"),
            (lambda e: e.generate("Hi"), "such as Llama"),
            (lambda e: e.rerank("a", ["b"]), "cross-encoder"),
            (lambda e: llm.embed("Hi"), "can generate, .* sentence-transformers"),
        ]:
            with pytest.raises(ValueError, match=message) as caught:
                call(embedder)
            assert isinstance(caught.value, EchoicError)
        assert embedder.embed("a").any()


def test_folders_that_cannot_run(make_llm, tmp_path):
    with pytest.raises(CheckpointError, match="one label, and this classifier has 3"):
        make_llm(save_encoder(tmp_path / "three", labels=3))
    folder = save_encoder(tmp_path / "other")
    for modules, message in [
        ([{"type": "a.LSTM", "path": "1"}], "LSTM"),
        ([{"type": "a.Pooling", "path": "../x"}], "not its own"),
        ([{"type": "a.Pooling", "path": "1"}], "1/config.json is missing"),
        ({"a": 1}, "must list modules"),
    ]:
        (folder / "modules.json").write_text(json.dumps(modules))
        with pytest.raises(CheckpointError, match=message):
            make_llm(folder)


def test_verify_checks_what_cannot_generate(bert, qwen, tmp_path):
    mean = add_modules(save_decoder(tmp_path / "mean"))  # It pools all rows, so it cannot hit.
    for folder, count in (bert, 3), (qwen, 4), (mean, 3), (save_encoder(tmp_path, labels=1), 3):
        checks = verify(str(folder), kv_cache_config={"max_tokens": 2048})
        assert [own.passed and own.compared > 0 for own in checks] == [True] * count


def test_the_keys_of_a_dict_are_not_taken_for_texts(make_llm, bert, tmp_path):
    with pytest.raises(TypeError, match="no dict"):
        make_llm(bert).embed({"prompt": "The tide rises."})
    with pytest.raises(TypeError, match="a document must be a string"):
        make_llm(save_encoder(tmp_path, labels=1)).rerank("Tides?", {"first": "The Moon."})
