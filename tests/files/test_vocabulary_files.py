"""Tokenizers that were saved without a tokenizer.json."""

import io
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer as Trainee
from tokenizers import models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from echoic import CheckpointError, GuidedDecodingParams, SamplingParams
from echoic.inputs.tokenizer import Tokenizer

from support.data import data_file, downloaded
from support.models import byte_symbols, edit_json
from support.runs import assert_same, exact

TEXTS = [
    "Hello world, it's 12345 o'clock. WE'LL see:\n\n  the   end\t",
    " Café déjà vu, and cafe\u0301 in नमस्ते दुनिया",
    "\ufb01ne 日本語 \U0001f642",
    "<s>one</s> two <s> three<|endoftext|>four <mask> <extra_id_0> five<extra_id_99>",
    "a <tool> b<tool>c <turn> d<turn>e",
    "",
]
CORPUS = [own for own in TEXTS[:2] for own in own.split("\n")] * 3 + ["one two three four five"]


def write(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def save_merges(folder):
    """Some merges cross the places where a class splits text, so that a wrong rule shows."""
    tokenizer = Trainee(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    special += ["<|startoftranscript|>", "<|notimestamps|>"]
    options = {"initial_alphabet": byte_symbols(), "special_tokens": special}
    trainer = trainers.BpeTrainer(vocab_size=360, show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.model.save(str(folder))
    return tokenizer.get_vocab_size()


def save_pieces(folder, name="tokenizer.model", **changes):
    options = {"model_type": "bpe", "vocab_size": 360, "byte_fallback": True}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    file = io.BytesIO()
    options |= {"sentence_iterator": iter(CORPUS), "model_writer": file}
    sentencepiece.SentencePieceTrainer.train(**options | changes)
    (folder / name).write_bytes(file.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).vocab_size()


def save_gemma_pieces(folder):
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}
    return save_pieces(folder, add_dummy_prefix=False, user_defined_symbols=["<mask>"], **names)


def save_t5_pieces(folder):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    options = {"model_type": "unigram", "byte_fallback": False, "normalization_rule_name": "nfkc"}
    return save_pieces(folder, "spiece.model", **ids, **options) + 100


def save_cleaning_pieces(folder):
    return save_pieces(folder, normalization_rule_name="nmt_nfkc", remove_extra_whitespaces=True)


def assert_same_tokens(tokenizer, reference):
    for text in TEXTS:
        assert tokenizer.encode(text) == (ids := reference.encode(text))
        assert tokenizer.encode(text, False) == reference.encode(text, add_special_tokens=False)
        for skips in (True, False):
            assert tokenizer.decode(ids, skips) == reference.backend_tokenizer.decode(ids, skips)


BOS = {"add_bos_token": True}
STRIPPING_MASK = {"mask_token": {"__type": "AddedToken", "content": "<mask>", "lstrip": True}}


@pytest.mark.parametrize(
    ("model_type", "name", "save", "settings"),
    [
        ("whisper", "Whisper", save_merges, {}),
        ("llama", "GPT2", save_merges, {}),
        ("llama", "GPT2", save_merges, BOS | {"add_prefix_space": True}),
        ("bart", None, save_merges, STRIPPING_MASK),
        ("qwen2", "Qwen2", save_merges, {}),
        ("qwen3_5", "Qwen2", save_merges, {}),
        ("llama", "Llama", save_pieces, BOS),
        ("llama", "Llama", save_pieces, {"legacy": True, "add_eos_token": True}),
        ("llama", "Llama", save_pieces, {"add_prefix_space": False}),
        ("mistral", "Llama", save_pieces, BOS),
        ("mistral", "Llama", save_cleaning_pieces, {}),
        ("phi3", "Llama", save_pieces, {"legacy": False}),
        ("gemma2", "Gemma", save_gemma_pieces, BOS),
        ("t5", None, save_t5_pieces, {}),
    ],
)
def test_each_class_gives_the_ids_of_transformers(tmp_path, model_type, name, save, settings):
    size = save(tmp_path)
    added = {
        size: {"content": "<tool>", "special": False, "normalized": False},
        size + 1: {"content": "<turn>", "special": True, "normalized": False, "rstrip": True},
    }
    if model_type == "t5":
        sentinels = {size - 1 - n: f"<extra_id_{n}>" for n in range(100)}
        added |= {n: {"content": text, "special": True} for n, text in sentinels.items()}
    settings = settings | {"added_tokens_decoder": added}
    settings |= {"tokenizer_class": f"{name}Tokenizer"} if name else {}
    write(tmp_path, config={"model_type": model_type}, tokenizer_config=settings)
    # Qwen3.5's class does not find the two files by itself.
    files = {"vocab": str(tmp_path / "vocab.json"), "merges": str(tmp_path / "merges.txt")}
    reference = AutoTokenizer.from_pretrained(tmp_path, **files if model_type == "qwen3_5" else {})
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert_same_tokens(tokenizer, reference)
    assert tokenizer.eos_token_id == reference.eos_token_id


def test_pieces_join_by_score_and_not_by_id(tmp_path):
    """Llama 2's runs of spaces have low ids and the worst score."""
    model = ModelProto(trainer_spec={"model_type": "BPE"}, normalizer_spec={"name": "identity"})
    model.normalizer_spec.remove_extra_whitespaces = False
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    for piece, score in {"__": -1e9, "_a": -1, "_": -2, "a": -3}.items():
        model.pieces.add(piece=piece.replace("_", "\u2581"), score=score)
    (tmp_path / "tokenizer.model").write_bytes(data := model.SerializeToString())
    write(tmp_path, config={"model_type": "llama"})
    expected = sentencepiece.SentencePieceProcessor(model_proto=data).encode("a  a")
    assert Tokenizer.from_folder(tmp_path).encode("a  a") == expected == [2, 3, 2]


def test_added_tokens_in_the_older_files(tmp_path):
    size = save_merges(tmp_path)
    settings = {"tokenizer_class": "GPT2TokenizerFast", "additional_special_tokens": ["<turn>"]}
    write(tmp_path, config={"model_type": "llama"}, tokenizer_config=settings)
    write(tmp_path, added_tokens={"<turn>": size + 1, "<tool>": size})
    write(tmp_path, special_tokens_map={"eos_token": "</s>"})
    assert_same_tokens(Tokenizer.from_folder(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


def test_an_added_token_keeps_its_id_after_a_gap(tmp_path):
    save_merges(tmp_path)
    write(tmp_path, config={"model_type": "qwen2"}, added_tokens={"<tool>": 999})
    assert Tokenizer.from_folder(tmp_path).encode("<tool>") == [999]


@pytest.mark.parametrize(
    ("model_type", "files", "message"),
    [
        ("llama", {"tokenizer_config.json": '{"tokenizer_class": "Bert"}'}, "class='Bert' needs"),
        ("granite", {}, "no tokenizer.json, which tokenizer_class=None needs"),
        ("bart", {"merges.txt": None}, "no tokenizer.json, and no merges.txt"),
        ("bart", {"merges.txt": "no such"}, "vocabulary of .* is damaged.*`no`"),
        ("bart", {"vocab.json": '{"a": []}'}, "vocabulary of .* is damaged"),
        ("bart", {"added_tokens.json": '{"a": "b"}'}, "vocabulary of .* is damaged"),
        ("llama", {"tokenizer.model": "IQ== 0\nIg== 1\n"}, "is no SentencePiece model"),
        ("llama", {"tokenizer.model": ""}, "is no SentencePiece model"),
        ("t5", {}, "spiece.model is a BPE model, and .* needs UNIGRAM"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, model_type, files, message):
    save_merges(tmp_path)
    save_pieces(tmp_path, "spiece.model")
    write(tmp_path, config={"model_type": model_type})
    for name, text in files.items():
        (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        Tokenizer.from_folder(tmp_path)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    save_pieces(tmp_path)
    write(tmp_path, config={"model_type": "llama"})
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(CheckpointError, match="needs the packages sentencepiece and protobuf"):
        Tokenizer.from_folder(tmp_path)


@pytest.fixture
def folder(tiny, tmp_path):
    """`tiny`, with its tokenizer in the older files."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    Trainee.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **BOS)
    write(folder, added_tokens={"<end>": 258})
    return folder


def test_such_a_model_runs_saves_and_lends_its_tokenizer(make_llm, llm, folder, tmp_path):
    (older := make_llm(folder)).save(tmp_path / "saved")
    assert older.fingerprint == llm.fingerprint
    for own in (older, make_llm(tmp_path / "saved"), make_llm(tokenizer=folder)):
        assert_same(own.generate("é<end>", exact()), llm.generate("é<end>", exact()))


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "LlamaTokenizer"])
def test_a_grammar_can_use_the_vocabulary(make_llm, folder, name):
    save_pieces(folder, vocab_size=300, sentence_iterator=iter(["é one two"]))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name, added_tokens_decoder={})
    for config in ("config.json", "generation_config.json"):
        edit_json(folder / config, eos_token_id=None)
    params = SamplingParams(guided_decoding=GuidedDecodingParams(regex="é one"))
    assert make_llm(folder).generate("x", params).outputs[0].text == "é one"


@pytest.mark.parametrize("argument", ["model", "tokenizer"])
def test_the_files_are_downloaded_once(make_llm, folder, tmp_path, monkeypatch, argument):
    repository = tmp_path / "models--owner--older"

    def download(model, file, **options):
        if not (folder / file).exists():
            response = Mock(headers={}, status_code=404)
            raise huggingface_hub.errors.HfHubHTTPError("missing", response=response)
        for name in ("refs", "snapshots/commit"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text("commit")
        return shutil.copy(folder / file, repository / "snapshots/commit")

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", Mock(return_value=[]))
    for is_first in (True, False):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", asked := Mock(wraps=download))
        assert make_llm(**{argument: "owner/older"}).tokenizer.encode("a<end>") == [256, 97, 258]
        assert asked.called == is_first


def without_definition(model, folder, *names):
    """A real model's files, but for its tokenizer.json."""
    downloaded(model)
    for name in ("config.json", "tokenizer_config.json", *names):
        (folder / name).symlink_to(hf_hub_download(model, name))
    return Path(hf_hub_download(model, "tokenizer.json")).parent


def test_real_t5_pieces(tmp_path):
    whole = Tokenizer.from_folder(
        without_definition("google-t5/t5-small", tmp_path, "spiece.model")
    )
    tokenizer = Tokenizer.from_folder(tmp_path)
    assert tokenizer.added_ids == whole.added_ids
    assert [*map(tokenizer.encode, TEXTS)] == [*map(whole.encode, TEXTS)]


def test_a_real_whisper_transcribes_as_with_the_file(make_llm, tmp_path):
    clip, model = data_file("speech/1089-134686-0001.flac"), "openai/whisper-tiny"
    names = ["vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"]
    without_definition(model, tmp_path, *names, "generation_config.json", "model.safetensors")
    older, whole = make_llm(tmp_path), make_llm(model)
    assert older.tokenizer.added_ids == whole.tokenizer.added_ids
    assert [*map(older.tokenizer.encode, TEXTS)] == [*map(whole.tokenizer.encode, TEXTS)]
    found, expected = (own.transcribe(clip, prompt="Café déjà vu") for own in (older, whole))
    assert "belly" in found.text
    assert found == expected
