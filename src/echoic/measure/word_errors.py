"""The word error rate of a speech model."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jiwer

from echoic.errors import ConfigError
from echoic.llm import LLM

Reference = tuple[Path, str]

_HEADINGS = ("file", "filename", "file_name", "path", "audio")


def parse_references(table: str, source: Path) -> list[Reference]:
    """Lines of `file<TAB>text`, perhaps under a heading. Paths start at the table."""
    references: list[Reference] = []
    for number, line in enumerate(table.split("\n"), 1):
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        name, tab, text = line.partition("\t")
        name = name.strip()
        if name.startswith('"') and name.endswith('"'):  # As a spreadsheet saves it.
            name = name[1:-1].replace('""', '"')
        path = source.parent / name
        if not tab or "\t" in text.strip():
            raise ConfigError(f"{source}, line {number}: expected a file, one tab and the text")
        if os.path.isfile(path):
            references.append((path, text))
        elif references or name.lower() not in _HEADINGS:
            raise ConfigError(f"{source}, line {number}: there is no file {path}")
    if not any(normalize(text) for _, text in references):
        raise ConfigError(f"{source} holds no words to compare with")
    return references


def normalize(text: str) -> str:
    """In lower case, and with no punctuation but apostrophes inside words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    spaced = "".join(c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join(filter(None, (word.strip("'") for word in spaced.split())))


def count_errors(references: Sequence[str], heard: Sequence[str]) -> dict[str, Any]:
    counts = jiwer.process_words(list(map(normalize, references)), list(map(normalize, heard)))
    return {
        "wer": counts.wer,
        "words": counts.hits + counts.substitutions + counts.deletions,
        "substitutions": counts.substitutions,
        "deletions": counts.deletions,
        "insertions": counts.insertions,
    }


def word_error_rate(llm: LLM, references: Sequence[Reference], **options: Any) -> dict[str, Any]:
    heard = [result.text for result in llm.transcribe([path for path, _ in references], **options)]
    counts = count_errors([text for _, text in references], heard)
    return counts | {"files": len(references), "replies": heard}
