"""When output ends, and what text it becomes."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from echoic import SamplingParams
from echoic.engine.decoding.detokenizer import Detokenizer

from support.models import END_OF_TURN, EOS, edit_json, tokens
from support.runs import forcing

AB, CD, EF = 297, 298, 299


def say(llm, script, **fields):
    """Runs it streaming and not, and checks that the two agree."""
    whole = llm.generate("x", forcing(script, logprobs=0, return_generation_logits=True, **fields))
    stream = llm.generate_async("x", forcing(script, logprobs=0, **fields), streaming=True)
    pieces = [(u.outputs[0].text_diff, u.outputs[0].token_ids_diff) for u in stream]
    choice = whole.outputs[0]
    assert stream.outputs[0] == choice
    assert "".join(text for text, _ in pieces) == choice.text
    assert [token for _, ids in pieces for token in ids] == choice.token_ids
    assert len(choice.logprobs) == len(choice.generation_logits) == choice.length
    return choice


def test_an_emoji_over_four_tokens(llm):  # Known fault: streamed as U+FFFD.
    script = list("a😀字".encode())
    assert say(llm, script).text == "a😀字"
    assert say(llm, script[:3]).text == "a\ufffd"


@pytest.mark.parametrize(
    ("fields", "text", "kept", "reason"),
    [
        ({"stop": "bcde"}, "a", [AB], "bcde"),
        ({"stop": "efg"}, "abcdef", [AB, CD, EF], None),
        ({"stop": ["de", "cd"]}, "ab", [AB], "cd"),
        ({"stop": "ab"}, "", [], "ab"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "abc", [AB, CD], "bc"),
        ({"stop": "b", "min_tokens": 1}, "abcdef", [AB, CD, EF], None),
        ({"stop_token_ids": [CD]}, "ab", [AB], CD),
        ({"stop_token_ids": [CD], "include_stop_str_in_output": True}, "abcd", [AB, CD], CD),
    ],
)
def test_stops(llm, fields, text, kept, reason):  # Known fault: a stop's start leaks.
    choice = say(llm, [AB, CD, EF], **fields)
    assert (choice.text, choice.token_ids, choice.stop_reason) == (text, kept, reason)
    assert choice.finish_reason == ("stop" if reason else "length")


def test_special_tokens(llm):
    script = [AB, END_OF_TURN, CD]
    assert say(llm, script).text == "abcd"
    assert say(llm, script, skip_special_tokens=False).text == "ab<end>cd"
    assert say(llm, script, stop="<end>").stop_reason == "<end>"
    assert say(llm, script, detokenize=False).text == ""


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_every_eos_of_the_generation_config_ends_output(make_llm, tiny, tmp_path, end):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[EOS, END_OF_TURN], temperature=0.6)
    llm, script = make_llm(folder), [AB, end, CD]
    choice = say(llm, script)
    assert (choice.token_ids, choice.finish_reason, choice.stop_reason) == ([AB, end], "stop", None)
    assert say(llm, script, ignore_eos=True).token_ids == script
    assert say(llm, script, end_id=CD).token_ids == script
    assert say(llm, script, min_tokens=2).token_ids[1] != end


@pytest.mark.parametrize(
    ("settings", "prompt", "length"),
    [
        ({"max_seq_len": 50}, 40, 10),
        ({"max_seq_len": 50}, 50, 0),
        ({"kv_cache_config": {"max_tokens": 128}}, 96, 33),
    ],
)
def test_output_ends_where_room_does(make_llm, settings, prompt, length):
    params = SamplingParams(max_tokens=10**6, ignore_eos=True)
    choice = make_llm(**settings).generate(tokens(prompt), params).outputs[0]
    assert (choice.length, choice.finish_reason) == (length, "length")


def sentencepiece():
    pieces = ["▁a", "b", "▁", *(f"<0x{byte:02X}>" for byte in "😀".encode())]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@given(
    st.lists(st.sampled_from([[0], [1], [2], [3, 4, 5, 6], [3], [5]]), max_size=12),
    st.sampled_from([[0], []]),
)
def test_text_is_the_same_however_tokens_are_fed(groups, prompt):
    decode, output = sentencepiece().decode, [token for group in groups for token in group]
    at_once, one_by_one = Detokenizer(decode, prompt), Detokenizer(decode, prompt)
    at_once.feed(output)
    for token in output:
        one_by_one.feed([token])
    at_once.flush()
    one_by_one.flush()
    assert at_once.text == one_by_one.text
    if [3] not in groups and [5] not in groups:
        assert decode(prompt) + at_once.text == decode(prompt + output)
