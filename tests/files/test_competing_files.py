"""Where two of a model's files give one setting, the same wins as in `transformers`."""

import itertools
import json
import shutil

import pytest
from transformers import AutoTokenizer, Qwen2VLProcessor

from echoic.inputs.tokenizer import Tokenizer

from support.models import edit_json, save_tokenizer
from support.vision import save_vision_model

PLACES = (
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/rag.jinja",
)
MIXES = [mix for count in range(5) for mix in itertools.combinations(PLACES, count)]
NAMED = [{"name": name, "template": f"the config's {name}"} for name in ("default", "tool_use")]


def with_templates(folder, config, places):
    """Each place's template is its name."""
    (folder / "additional_chat_templates").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, NAMED)
    for name in places:
        is_json = name.endswith(".json")
        (folder / name).write_text(json.dumps({"chat_template": name}) if is_json else name)
    return folder


def assert_templates(folder, expected):
    """Where `transformers` is left without a default, echoic goes on looking for one."""
    expected = {"default": expected} if isinstance(expected, str) else expected
    assert (
        Tokenizer.from_folder(folder).chat_templates == {"default": NAMED[0]["template"]} | expected
    )


def test_a_text_model_has_its_tokenizers_templates(tmp_path):
    for number, places in enumerate(MIXES):
        folder = with_templates(tmp_path / str(number), {"model_type": "llama"}, places)
        assert_templates(folder, AutoTokenizer.from_pretrained(folder).chat_template)


def test_a_vision_model_has_its_processors_templates(tmp_path):
    config = {"model_type": "qwen2_vl", "vision_config": {"depth": 1}}
    for number, places in enumerate(MIXES):
        if PLACES[1] in places and PLACES[3] in places:  # `transformers` refuses these.
            continue
        folder = with_templates(tmp_path / str(number), config, places)
        expected = Qwen2VLProcessor.get_processor_dict(folder)[0].get("chat_template")
        assert_templates(folder, expected or {own["name"]: own["template"] for own in NAMED})


def test_the_processors_template_is_used_and_saved(make_llm, tmp_path):
    save_vision_model("qwen2_vl", folder := tmp_path / "model")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    (llm := make_llm(folder)).save(tmp_path / "saved")
    for own in (llm, make_llm(tmp_path / "saved")):
        assert own.apply_chat_template([{"role": "user", "content": "x"}]) == "the processor's"


@pytest.mark.parametrize(
    ("changes", "end", "ids"),
    [({}, "<end>", [256, 300]), ({"added_tokens_decoder": {}}, "</s>", [256, *b"<x>"])],
)
def test_older_token_files_count_until_the_config_lists_tokens(tiny, tmp_path, changes, end, ids):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", image_token="<s>", **changes)
    older = {"eos_token": "<end>", "image_token": "<end>"}
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    (folder / "added_tokens.json").write_text(json.dumps({"<x>": 300}))
    tokenizer, reference = Tokenizer.from_folder(folder), AutoTokenizer.from_pretrained(folder)
    assert tokenizer.special_tokens == reference.special_tokens_map
    assert tokenizer.special_tokens["eos_token"] == end
    assert tokenizer.encode("<x>") == reference.encode("<x>") == ids
