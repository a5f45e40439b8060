"""Tokenizer files that are unusual or damaged."""

import json

import pytest
import tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from echoic import CheckpointError, RequestError
from echoic.inputs.tokenizer import Tokenizer

from support.models import edit_json


def saved(folder, config, **options):
    vocabulary = {piece: number for number, piece in enumerate(["a", "b", "ab", *"<s>", "<s>"])}
    model = BPE(vocabulary, [("a", "b")], **options)
    tokenizers.Tokenizer(model).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": "<s>"},
        {"additional_special_tokens": ["<s>"]},
        {"extra_special_tokens": {"image_token": "<s>"}},
        {"added_tokens_decoder": {"6": {"content": "<s>", "special": True, "__type": "Old"}}},
    ],
)
def test_tokens_that_only_the_config_calls_special(tmp_path, capfd, config):
    tokenizer = Tokenizer.from_folder(saved(tmp_path, config))
    assert capfd.readouterr().out == ""
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert tokenizer.encode("ab<s>") == reference.encode("ab<s>") == [2, 6]
    assert tokenizer.decode([2, 6]) == "ab"


def test_dropout_is_only_for_training(tmp_path):
    assert Tokenizer.from_folder(saved(tmp_path, {}, dropout=0.5)).encode("ab" * 40) == [2] * 40


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": [1]},
        {"added_tokens_decoder": {"x": {}}},
        {"added_tokens_decoder": {"7": "X"}},
        {"additional_special_tokens": [1]},
        {"chat_template": 3},
        {"chat_template": [{}]},
        {"chat_template": {"default": 3}},
    ],
)
def test_a_damaged_config(tmp_path, config):
    with pytest.raises(CheckpointError, match="damaged"):
        Tokenizer.from_folder(saved(tmp_path, config))


def test_a_file_that_makes_the_library_panic(tmp_path):
    normalizer = {"type": "Precompiled", "precompiled_charsmap": None}
    edit_json(saved(tmp_path, {}) / "tokenizer.json", normalizer=normalizer)
    with pytest.raises(CheckpointError, match="damaged: Precompiled"):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize("length", [1, 30_000])
def test_text_that_cannot_be_encoded(tmp_path, length):
    with pytest.raises(RequestError, match="cannot encode the text: Unk token"):
        Tokenizer.from_folder(saved(tmp_path, {}, unk_token="?")).encode("z" * length)


def test_an_empty_template_file_is_no_template(make_llm, tmp_path):
    (saved(tmp_path, {}) / "chat_template.jinja").write_text("\n")
    with pytest.raises(RequestError, match="no chat template"):
        make_llm(tokenizer=tmp_path).apply_chat_template([{"role": "user", "content": "a"}])
