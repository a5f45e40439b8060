"""Embeddings and scores equal those of sentence-transformers."""

import numpy as np
import pytest

from echoic import CheckpointError

from support.data import downloaded
from support.embedders import ENCODERS, TEXTS, add_modules, save_decoder, save_encoder
from support.models import edit_json, random_model, reference_logits, save_tokenizer

reference = pytest.importorskip("sentence_transformers")  # The GPU report runs without it.
CrossEncoder, SentenceTransformer = reference.CrossEncoder, reference.SentenceTransformer

PROMPTS = {"prompts": {"query": "Find: ", "passage": "Text: "}, "default_prompt_name": "passage"}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PARAGRAPHS = [
    "What causes the tides?",
    "  Die Gezeiten entstehen durch den Mond. 潮汐は月によって起こる。\n",
    "",
    "The Moon pulls harder on the side of the Earth that faces it than on the centre. " * 40,
]


@pytest.mark.every_backend
@pytest.mark.parametrize("kind", ENCODERS)
def test_encoders(make_llm, tmp_path, kind):
    folder, texts = add_modules(save_encoder(tmp_path, kind)), [*TEXTS, "a\x01b"]
    expected = SentenceTransformer(str(folder)).encode(texts)
    assert np.abs(make_llm(folder).embed(texts) - expected).max() < 1e-5


@pytest.mark.parametrize("save", [save_encoder, save_decoder])
@pytest.mark.parametrize(
    "recipe",
    [
        {"modes": ["cls"], "normalize": False},
        {"modes": ["lasttoken"]} | PROMPTS,
        {"modes": ALL_MODES, "include_prompt": False, "normalize": False} | PROMPTS,
        {"dense": [(50, "Tanh"), (30, "Identity")]},
    ],
    ids=["cls", "last", "all", "dense"],
)
def test_recipes(make_llm, tmp_path, save, recipe):
    folder = add_modules(save(tmp_path), **recipe)
    llm, reference = make_llm(folder, max_num_tokens=70), SentenceTransformer(str(folder))
    named = [{"prompt_name": "query"}] * ("prompts" in recipe)
    for options in {}, {"prompt": "So: "}, *named:
        texts = [*TEXTS[1:], "y" * 400]
        found, expected = (
            llm.embed(texts, truncate=True, **options),
            reference.encode(texts, **options),
        )
        assert found.dtype == np.float32
        assert np.abs(found - expected).max() < 1e-5 * max(1, np.abs(expected).max())


def test_a_folder_as_it_is_saved_today_and_one_without_modules(make_llm, tmp_path):
    reference = SentenceTransformer(str(save_encoder(tmp_path / "plain")))
    reference.save(str(tmp_path / "saved"))
    for name in "plain", "saved":
        assert np.abs(make_llm(tmp_path / name).embed(TEXTS) - reference.encode(TEXTS)).max() < 1e-5


def test_a_saved_width_is_the_default(make_llm, tmp_path):
    SentenceTransformer(str(save_encoder(tmp_path)), truncate_dim=9).save(str(tmp_path / "cut"))
    llm, reference = make_llm(tmp_path / "cut"), SentenceTransformer(str(tmp_path / "cut"))
    assert np.abs(llm.embed(TEXTS) - reference.encode(TEXTS)).max() < 1e-5
    assert llm.embed("a", dimensions=72).shape == (1, 72)


def test_texts_that_the_reference_would_prepare_otherwise_are_refused(make_llm, tmp_path):
    folder, options = save_encoder(tmp_path / "base"), {"text": {"add_special_tokens": False}}
    edit_json(add_modules(folder) / "sentence_bert_config.json", processing_kwargs=options)
    with pytest.raises(CheckpointError, match="processing_kwargs"):
        make_llm(folder)
    (folder / "modules.json").unlink()
    (folder / "sentence_bert_config.json").unlink()
    (folder / "chat_template.jinja").write_text("user: {{ messages[0].content }}")
    SentenceTransformer(str(folder)).save(str(tmp_path / "chat"))
    with pytest.raises(CheckpointError, match="without the chat template"):
        make_llm(tmp_path / "chat")


@pytest.mark.every_backend
@pytest.mark.parametrize("kind", ENCODERS)
def test_cross_encoders(make_llm, tmp_path, kind):
    llm = make_llm(save_encoder(tmp_path, kind, labels=1))
    for query in "Tides?", "q" * 200:
        expected = CrossEncoder(str(tmp_path)).predict([(query, own) for own in TEXTS[1:]])
        assert np.abs(llm.rerank(query, TEXTS[1:], truncate=True) - expected).max() < 1e-5
        assert len(set(expected)) > 3


def test_a_decoder_that_judges_shares_its_query(make_llm, tmp_path):
    (model := random_model("qwen3")).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, extra=("<|im_start|>", "<|im_end|>", "yes", "no"))
    llm, documents = make_llm(tmp_path), ["The Moon.", "Cheese."]
    scores = llm.rerank("Tides?", documents, instruction="Find it")
    computed = sum(step["inflightBatchingStats"]["numCtxTokens"] for step in llm.get_stats())
    for document, score in zip(documents, scores, strict=True):
        prompt = llm.tokenizer.encode(
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n<Instruct>: Find it\n<Query>: Tides?\n<Document>: "
            f"{document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
            False,
        )
        yes, no = reference_logits(model, prompt)[-1, 261:263]
        assert abs(score - (yes - no)) < 1e-4
    assert computed < len(prompt) + 50
    cut = llm.rerank("Tides?", ["a" * 2000, "a" * 3000], truncate=True)
    assert cut[0] == cut[1]
    with pytest.raises(ValueError, match="the query and the instruction alone"):
        llm.rerank("a" * 2000, documents, truncate=True)
    assert llm.generate("Hi").outputs[0].token_ids
    (tmp_path / "modules.json").write_text('[{"type": "a.LogitScore", "path": "1"}]')
    with pytest.raises(ValueError, match="but to rerank"):
        make_llm(tmp_path).rerank("Tides?", documents)


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.slow
        ),
    ],
)
def test_real_embedders(make_llm, name):
    expected = SentenceTransformer(downloaded(name)).encode(PARAGRAPHS)
    assert np.abs(make_llm(name).embed(PARAGRAPHS, truncate=True) - expected).max() < 1e-5
    small = make_llm(name, quantization="int8").embed(PARAGRAPHS, truncate=True)
    lengths = np.linalg.norm(small, axis=1) * np.linalg.norm(expected, axis=1)
    assert ((small * expected).sum(1) / lengths).min() >= 0.995


def test_a_real_cross_encoder(make_llm):
    name, query = downloaded("cross-encoder/ms-marco-MiniLM-L6-v2"), PARAGRAPHS[0]
    expected = CrossEncoder(name).predict([(query, own) for own in PARAGRAPHS])
    assert np.abs(make_llm(name).rerank(query, PARAGRAPHS, truncate=True) - expected).max() < 1e-5
