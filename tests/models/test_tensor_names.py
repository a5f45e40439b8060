"""Checkpoints that store their tensors under other names than the usual ones."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from echoic import CheckpointError

from support.encoder_decoder import request, save_model
from support.families import family_model
from support.models import edit_json, random_model, tokens
from support.runs import assert_same, context_logits, exact
from support.towers import save_tower_model
from support.vision import IMAGE, picture, save_vision_model


def renamed(folder, target, rename):
    """A copy in which `rename` gives each tensor's name, or None to drop it."""
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    changed = {new: own for name, own in tensors.items() if (new := rename(name))}
    assert changed.keys() != tensors.keys()
    save_file(changed, target / "model.safetensors", {"format": "pt"})
    return target


def assert_transformers_agrees(model, usual, other):
    """It reads the same values from both folders."""
    expected, found = (type(model).from_pretrained(own).state_dict() for own in (usual, other))
    assert all(torch.equal(found[name], own) for name, own in expected.items())


def tie(model, folder):
    """Saves it with one tensor for its table and its head."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = True
    model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.save_pretrained(folder)
    return folder


def save_decoder(name, folder):
    if name in ("idefics3", "qwen2_vl"):
        return save_vision_model(name, folder)
    if name in ("qwen3_vl", "gemma3, pictures", "gemma4, clamped"):
        return save_tower_model(name, folder)
    return random_model() if name == "llama" else family_model(name)


def logits_of(make_llm, folder, name):
    llm = make_llm(folder, skip_tokenizer_init=not (folder / "tokenizer.json").exists())
    prompt = {"prompt_token_ids": tokens(5)}
    if name in ("qwen2_vl", "gemma4, clamped"):
        prompt = {"prompt_token_ids": [1, IMAGE, 2], "multi_modal_data": {"image": [picture()]}}
    return context_logits(llm, prompt)


# One for each place where a family keeps its body.
@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("llama", "lm_head"),
        ("lfm2", "lm_head"),
        ("idefics3", "lm_head"),
        ("qwen2_vl", "lm_head"),
        ("qwen3_vl", "lm_head"),
        ("gemma3, pictures", "language_model.lm_head"),
        ("gemma3, pictures", "lm_head"),
    ],
)
def test_a_tied_table_stored_as_the_head(make_llm, tmp_path, name, head):
    model = save_decoder(name, tmp_path / "usual")
    usual = tie(model, tmp_path / "usual")
    other = renamed(
        usual, tmp_path / "other", lambda n: f"{head}.weight" if "embed_tokens." in n else n
    )
    assert_transformers_agrees(model, usual, other)
    assert np.array_equal(*(logits_of(make_llm, own, name) for own in (other, usual)))


@pytest.mark.parametrize(
    ("name", "table", "kept"),
    [
        ("whisper", "model.decoder.embed_tokens", "proj_out"),
        ("t5", "shared", "lm_head"),
        ("t5", "shared", "decoder.embed_tokens"),
        ("bart", "model.shared", "lm_head"),
        ("bart", "model.shared", "model.encoder.embed_tokens"),
    ],
)
def test_encoder_decoders_under_any_tied_name(make_llm, tmp_path, name, table, kept):
    model = save_model(name, usual := tmp_path / "usual")
    other = renamed(usual, tmp_path / "other", lambda own: own.replace(f"{table}.", f"{kept}."))
    assert_transformers_agrees(model, usual, other)
    assert_same(*(make_llm(own).generate(request(name, 0), exact()) for own in (other, usual)))


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen2_vl", "idefics3", "gemma4, clamped"])
def test_a_tied_base_model(make_llm, tmp_path, name):
    model = save_decoder(name, tmp_path / "usual")
    usual = tie(model, tmp_path / "usual")
    model.base_model.save_pretrained(base := shutil.copytree(usual, tmp_path / "base"))
    assert not any(own.startswith("model.") for own in load_file(base / "model.safetensors"))
    assert_transformers_agrees(model, usual, base)
    assert np.array_equal(*(logits_of(make_llm, own, name) for own in (base, usual)))


@pytest.mark.parametrize("name", ["whisper", "t5", "bart"])
def test_the_base_of_an_encoder_decoder(make_llm, tmp_path, name):
    model = save_model(name, usual := tmp_path / "usual")
    if name == "bart":
        model.final_logits_bias.zero_()
        model.save_pretrained(usual)
    base = shutil.copytree(usual, tmp_path / "base")
    transformers.AutoModel.from_pretrained(usual).save_pretrained(base)
    assert_transformers_agrees(model, usual, base)
    assert_same(*(make_llm(own).generate(request(name, 0), exact()) for own in (base, usual)))


def test_a_model_saved_inside_a_wrapper(make_llm, llm, tiny, tmp_path):
    wrapped = renamed(tiny, tmp_path / "wrapped", lambda name: f"model.{name}")
    assert_transformers_agrees(random_model(), tiny, wrapped)
    assert_same(make_llm(wrapped).generate("x", exact()), llm.generate("x", exact()))


@pytest.mark.parametrize("lost", ["lm_head", "model.embed_tokens"])
def test_an_untied_model_needs_both(make_llm, tiny, tmp_path, lost):
    folder = renamed(tiny, tmp_path / "part", lambda name: None if lost in name else name)
    with pytest.raises(CheckpointError, match=f"lacks the tensor {lost}.weight"):
        make_llm(folder)


def test_other_names_survive_quantizing_and_saving(make_llm, tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "tied") / "config.json", tie_word_embeddings=True)
    usual = renamed(tmp_path / "tied", tmp_path / "usual", lambda n: None if "lm_head" in n else n)
    other = renamed(
        usual, tmp_path / "other", lambda n: n[len("model.") :].replace("embed_tokens", "lm_head")
    )
    make_llm(other, quantization="int8").save(tmp_path / "saved")
    expected = make_llm(usual, quantization="int8").generate("x", exact())
    assert_same(make_llm(tmp_path / "saved").generate("x", exact()), expected)
