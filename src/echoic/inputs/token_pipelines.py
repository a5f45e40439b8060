"""The steps around a vocabulary, as the `tokenizers` library spells them in tokenizer.json."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

SPACE = "\u2581"
ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Splitting(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    byte_level: bool = True


def words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{ENDINGS}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


QWEN2 = Splitting((words(r"\p{N}"),))
QWEN35 = Splitting((words(r"\p{N}", r"\p{L}\p{M}"),))


def bpe_pipeline(splitting: Splitting, prefixed: bool) -> dict[str, Any]:
    """All but the tokens and merges. If `prefixed`, a space goes before each run of text."""

    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    splits: list[dict[str, Any]] = [
        {"type": "Split", "pattern": {"Regex": own}, "behavior": "Isolated", "invert": False}
        for own in splitting.patterns
    ]
    normalizers: list[dict[str, Any]] = []
    if splitting.byte_level:
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        splits.append(decoder := {"type": "ByteLevel", **flags})
    else:
        normalizers = [*[{"type": "Prepend", "prepend": SPACE}] * prefixed, replace(" ", SPACE)]
        decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
        decoder = {"type": "Sequence", "decoders": decoders}
    options = {"byte_fallback": not splitting.byte_level, "ignore_merges": splitting.whole_words}
    return {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits} if splits else None,
        "decoder": decoder,
        "model": {"type": "BPE", **options},
    }


def merges_of(pieces: Iterable[str], known: Container[str]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best piece. `pieces` has the best first."""
    return [
        (left, right)
        for piece in pieces
        for at in range(1, min(len(piece), 256))
        if (left := piece[:at]) in known and (right := piece[at:]) in known
    ]


def framing(
    before: Mapping[str, tuple[int, str]], after: Mapping[str, tuple[int, str]]
) -> dict[str, Any]:
    """The step that puts tokens around a text. Each has a name, with its id and its text."""
    pieces = [{"SpecialToken": {"id": name, "type_id": 0}} for name in (*before, *after)]
    pieces.insert(len(before), {"Sequence": {"id": "A", "type_id": 0}})
    special = {
        name: {"id": name, "ids": [token], "tokens": [text]}
        for name, (token, text) in {**before, **after}.items()
    }
    fields = {"single": pieces, "pair": pieces, "special_tokens": special}
    return {"type": "TemplateProcessing", **fields}
