"""The tokenizer sees no more of a text than the context needs."""

import random

import pytest

from echoic import PromptTooLongError, SamplingParams
from echoic.inputs import long_texts
from echoic.inputs.tokenizer import PIECE_CHARACTERS, Tokenizer
from echoic.models.loader import Model

from support.data import downloaded


@pytest.fixture
def sizes(monkeypatch):
    """Of the texts that were tokenized."""
    seen, encode = [], Tokenizer.encode

    def noting(self, text, *more):
        seen.append(len(text))
        return encode(self, text, *more)

    monkeypatch.setattr(Tokenizer, "encode", noting)
    return seen


def test_a_hopeless_text_is_refused_early(llm, sizes):
    with pytest.raises(PromptTooLongError, match="200000 tokens"):
        long_texts.encode_within(llm.tokenizer, "é" * 700_000, 200_000, True)
    with pytest.raises(PromptTooLongError, match="a bad word"):
        llm.generate("a", SamplingParams(bad="word " * 10**6))
    assert sum(sizes) <= PIECE_CHARACTERS + 1


def test_truncation_reads_only_the_end(llm, sizes):
    text = "word " * 10**6 + "last"
    output = llm.generate(text, SamplingParams(truncate_prompt_tokens=6, max_tokens=1))
    assert bytes(output.prompt_token_ids) == b"d last"
    assert sum(sizes) < 3 * PIECE_CHARACTERS


@pytest.mark.parametrize("seed", range(6))
def test_pieces_give_the_whole_texts_tokens(monkeypatch, seed):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 4000)
    numbers, runs = random.Random(seed), ("a", " ", "12", "\n", "the cat ", "é", "=", "漢")
    text = "".join(numbers.choice(runs) * int(9000 ** numbers.random()) for _ in range(40))
    tokenizer = Model(downloaded(), None, True).load_tokenizer(None)
    whole = tokenizer.encode(text)
    assert long_texts.encode_within(tokenizer, text, len(whole), True) == whole
    for count in 1, 16, 999:
        assert long_texts.encode_end(tokenizer, text, count, True) == whole[-count:]
