"""GBNF, spelled so that llguidance's converter reads it as llama.cpp does."""

import re

_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
# A comment, a literal, a class, a name or a dot. An unclosed one runs to the end, in linear time.
_PIECE = re.compile(r'#[^\r\n]*|"(?:\\.|[^"\\])*"?|\[(?:\\.|[^]\\])*]?|[\w-]+|\.', re.DOTALL)
_CHARACTER = re.compile(r"\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[\0-\x1f&~]", re.DOTALL)
# The converter's dot leaves out the line feed, and `start` is its name for the root.
_WHOLE_PIECES = {".": "[\\x00-\U0010ffff]", "start": "start--rule"}


def respelled(grammar: str) -> str:
    """Any other grammar comes back as it is."""
    return _PIECE.sub(_piece, grammar) if _ROOT.search(grammar) else grammar


def _piece(found: re.Match[str]) -> str:
    piece = found[0]
    return (
        _CHARACTER.sub(_character, piece) if piece[0] in '"[' else _WHOLE_PIECES.get(piece, piece)
    )


def _character(found: re.Match[str]) -> str:
    """The converter drops an escape's leading zeros, and lets `&&` and `~~` act on classes."""
    spelling = found[0]
    if len(spelling) == 2 and spelling[1] not in "[]-":
        return spelling
    code = int(spelling[2:], 16) if len(spelling) > 2 else ord(spelling[-1])
    if code > 0x10FFFF or 0xD800 <= code < 0xE000:
        raise ValueError(f"{spelling} is no character")
    return f"\\x{code:02x}" if code < 0x100 else chr(code)
