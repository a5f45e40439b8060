"""Cuts a request into blocks without a tokenizer, so that equal prefixes have equal blocks."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import xxhash

from echoic.serve.bodies import parse_json
from echoic.serve.errors import ApiError

_CHARACTERS = 256
_MEDIA_BLOCKS = 16  # A picture or a clip costs about as much as so many blocks of text.
_MOST_BLOCKS = 4096
BLOCK_TOKENS = 64
"""About so many tokens make a block."""

_ROOT_FIELDS = ("model", "cache_salt")
_PROMPT_FIELDS = ("tools", "multi_modal_data", "messages", "prompt", "prompt_token_ids", "query")
_LABELS = ("role", "type", "id", "tool_call_id", "name", "detail")  # Clients differ in these.
_MEDIA = ("image", "image_url", "url", "video", "audio", "path")


def blocks_of_fields(fields: Mapping[str, Any]) -> list[int]:
    """Each number stands for a block and all before it."""
    last, blocks = _digest(ascii([fields.get(name) for name in _ROOT_FIELDS]), 0), []
    pieces = (piece for name in _PROMPT_FIELDS for piece in _pieces(fields.get(name), False))
    for piece in islice(pieces, _MOST_BLOCKS):
        blocks.append(last := _digest(piece, last))
    return blocks


def blocks_of_body(content_type: str, body: bytes) -> list[int]:
    """They are only a hint, so a body that is not understood has none."""
    if content_type.lower().startswith("multipart/"):
        boundary = body.partition(b"\r\n")[0] or b"--"
        file = max(body.split(boundary, 64), key=len).partition(b"\r\n\r\n")[2]
        return blocks_of_fields({"multi_modal_data": {"audio": file}})
    with suppress(ApiError):
        if isinstance(fields := parse_json(body), dict):
            return blocks_of_fields(fields)
    return []


def _pieces(value: Any, is_medium: bool) -> Iterator[str | bytes]:
    if isinstance(value, dict):
        for name in sorted(value.keys() - _LABELS, key=str):
            yield from _pieces(value[name], is_medium or name in _MEDIA)
    elif isinstance(value, list) and value and isinstance(value[0], int):
        yield from (
            ascii(value[at : at + BLOCK_TOKENS]) for at in range(0, len(value), BLOCK_TOKENS)
        )
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item, is_medium)
    elif isinstance(value, bytes) or (is_medium and isinstance(value, str)):
        yield from (value, *[""] * (_MEDIA_BLOCKS - 1))
    elif isinstance(value, str):
        yield from (value[at : at + _CHARACTERS] for at in range(0, len(value), _CHARACTERS))


def _digest(piece: str | bytes, before: int) -> int:
    data = piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
    return xxhash.xxh3_64_intdigest(data, before)
