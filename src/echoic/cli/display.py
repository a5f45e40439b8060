"""What commands print."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from echoic.inputs.tokenizer import Tokenizer
    from echoic.outputs import RequestOutput

# A model can be made to say anything, escape sequences included.
_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}
_QUOTED_TOKENS = 16
_MISSES = {
    "diverged": "it differs from what is cached",
    "evicted": "the rest was evicted",
    "no_snapshot": "the last snapshot is",
    "no_room": "the pool had no room for more",
}


def print_stream(output: "RequestOutput") -> None:
    """Prints a streaming reply as it comes."""
    try:
        for update in output:
            print_text(update.outputs[0].text_diff)
    finally:
        output.abort()
    print()


def describe_reuse(output: "RequestOutput", tokenizer: "Tokenizer | None") -> str:
    """How much was cached, and why no more, with the prompt's own text at that place."""
    prompt, miss = output.prompt_token_ids, output.cache_miss
    text = f"{output.cached_tokens} of {len(prompt)} prompt tokens cached"
    if miss is None or miss.reason not in _MISSES or tokenizer is None:
        return text
    at = miss.position
    sides = prompt[max(0, at - _QUOTED_TOKENS) : at], prompt[at : at + _QUOTED_TOKENS]
    before, after = (tokenizer.decode(side, False) for side in sides)
    return f"{text}; {_MISSES[miss.reason]} at token {at}, between {before!r} and {after!r}"


def harmless(text: str) -> str:
    """For a terminal."""
    return text.translate(_CONTROLS)


def print_text(text: str) -> None:
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_table(rows: Sequence[Sequence[object]], align: str) -> None:
    """The first row is the heading. `align` has `<` or `>` for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        parts = zip(row, align, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in parts).rstrip())


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
