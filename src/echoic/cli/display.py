"""What commands print."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from echoic.outputs import RequestOutput

# A model can be made to say anything, escape sequences included.
_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


def print_stream(output: "RequestOutput") -> None:
    """Prints a streaming reply as it comes."""
    controls = _CONTROLS if sys.stdout.isatty() else {}
    try:
        for update in output:
            print(update.outputs[0].text_diff.translate(controls), end="", flush=True)
    finally:
        output.abort()
    print()


def print_text(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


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
