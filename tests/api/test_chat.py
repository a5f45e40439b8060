import shutil

import numpy as np
import pytest
from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from echoic import RequestError, SamplingParams

from support.data import DATA, data_file, downloaded
from support.models import BOS, edit_json

NOTHING = SamplingParams(max_tokens=0)
QUESTION = [{"role": "user", "content": " Is 1 < 2 & é ≠ e?\n"}]
TALK = [*QUESTION, {"role": "assistant", "content": "Yes "}, {"role": "user", "content": "Why?"}]
SYSTEM = [{"role": "system", "content": "Be brief."}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "<°C>",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
TEMPLATES = [
    str(own.parent.relative_to(DATA)) for own in sorted(DATA.glob("configs*/*/chat_template.jinja"))
]


def assert_like_transformers(llm, reference, messages, **options):
    variables = options.pop("chat_template_kwargs", {})
    asks = {"add_generation_prompt": not options.get("continue_final_message")} | options
    try:
        expected = reference.apply_chat_template(messages, **asks, **variables)["input_ids"]
    except TemplateError:
        prompt = llm.apply_chat_template(messages, **options)
        assert all(message["content"].strip() in prompt for message in messages)
        return
    found = llm.chat(
        messages, NOTHING, tool_choice="none", **options, chat_template_kwargs=variables
    )
    assert found.prompt_token_ids == expected


@pytest.mark.filterwarnings("ignore:the chat template does not use")
@pytest.mark.parametrize("name", TEMPLATES or ["configs/Qwen3-0.6B"])
def test_real_templates(make_llm, tiny, tmp_path, name):
    template = data_file(f"{name}/chat_template.jinja").read_text()
    reference = PreTrainedTokenizerFast.from_pretrained(tiny)
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    llm = make_llm(tmp_path)
    cases = [
        (QUESTION, {}),
        (TALK, {}),
        (SYSTEM + TALK, {}),
        (TALK, {"add_generation_prompt": False}),
    ]
    cases += [(TALK[:2], {"continue_final_message": True})]
    cases += [(QUESTION, {"chat_template_kwargs": {"enable_thinking": False}})]
    cases += [(QUESTION, {"tools": TOOLS})] * ("tools" in template and "Phi-4" not in name)
    for messages, options in cases:
        assert_like_transformers(llm, reference, messages, chat_template=template, **options)


@pytest.mark.parametrize(
    "template",
    [
        "{{ {'b': 'é', 'a': 1}|tojson(true, 2, (',', '='), true) }}",
        "{{ strftime_now(format='%%') }}",
        "{{ messages[0].reasoning_content }} {{ messages[0].thinking }}",
        "{{ messages[0].more|tojson }}",
    ],
)
def test_a_template_has_what_transformers_gives_it(llm, tiny, template):
    messages = [QUESTION[0] | {"reasoning": "Hm.", "more": [np.int64(3), np.False_, ("a",)]}]
    reference = PreTrainedTokenizerFast.from_pretrained(tiny)
    expected = reference.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert llm.apply_chat_template(messages, chat_template=template) == expected


@pytest.mark.filterwarnings("ignore:the chat template does not use")
@pytest.mark.parametrize("holder", ["messages[0].file", "file", "tools[0].file"])
def test_a_template_cannot_call_the_methods_of_what_it_is_given(llm, tmp_path, holder):
    extra = {"file": tmp_path / "made"}
    options = {"tools": [TOOLS[0] | extra], "chat_template_kwargs": extra}

    def render(template):
        source = f"{{# tools #}}{{{{ {template} }}}}"
        return llm.apply_chat_template([QUESTION[0] | extra], chat_template=source, **options)

    assert render(holder) == str(extra["file"])
    with pytest.raises(RequestError, match="template failed"):
        render(f"{holder}.touch()")
    assert not extra["file"].exists()


def test_smollm(make_llm):
    model = downloaded()
    llm, reference = make_llm(model), AutoTokenizer.from_pretrained(model)
    for messages in (QUESTION, SYSTEM + TALK):
        assert_like_transformers(llm, reference, messages)
    answer = llm.chat([{"role": "user", "content": "What is the capital of France?"}]).outputs[0]
    assert "Paris" in answer.text


def test_there_is_one_bos(llm):  # Known fault: template and tokenizer both add it.
    outputs = [llm.generate("hi", NOTHING), llm.chat(QUESTION, NOTHING)]
    outputs += [*llm.chat([QUESTION, TALK], NOTHING), llm.chat(TALK, streaming=True).result()]
    assert [output.prompt_token_ids.count(BOS) for output in outputs] == [1] * 5
    assert BOS not in llm.generate("hi", NOTHING.replace(add_special_tokens=False)).prompt_token_ids


def test_text_parts_equal_a_string(llm):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert llm.apply_chat_template(parts) == llm.apply_chat_template(QUESTION)


def test_a_message_is_never_run_as_a_template(llm):
    assert "{{ 6 * 7 }}" in llm.apply_chat_template([{"role": "user", "content": "{{ 6 * 7 }}"}])


def test_a_tokenizer_object_brings_its_template(make_llm, llm, tiny):
    other = make_llm(tokenizer=PreTrainedTokenizerFast.from_pretrained(tiny))
    assert other.chat(TALK).outputs == llm.chat(TALK).outputs


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([], {}, "at least one"),
        ("hello", {}, "at least one"),
        ([{"content": "x"}], {}, "role"),
        ([{"role": "user"}], {}, "no content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "image_url"),
        (QUESTION, {"chat_template": "chat.jinja"}, "neither"),
        (QUESTION, {"chat_template": "{% if %}"}, "template failed"),
        (QUESTION, {"chat_template": "{{ messages.append(1) }}"}, "unsafe"),
    ],
)
def test_bad_conversations(llm, messages, options, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(messages, **options)
