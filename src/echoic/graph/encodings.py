"""How quantized weights are stored: each row is a run of blocks, and each block a run of bytes.

Most encodings are GGUF's. The others hold what quantized safetensors store, and begin or end with
a float32 scale. `docs/stored-formats.md` has their fields.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Block(NamedTuple):
    weights: int
    bytes: int


BLOCKS = {
    "Q4_0": Block(32, 18),
    "Q4_1": Block(32, 20),
    "Q5_0": Block(32, 22),
    "Q5_1": Block(32, 24),
    "Q8_0": Block(32, 34),
    "Q2_K": Block(256, 84),
    "Q3_K": Block(256, 110),
    "Q4_K": Block(256, 144),
    "Q5_K": Block(256, 176),
    "Q6_K": Block(256, 210),
    "IQ4_NL": Block(32, 18),
    "IQ4_XS": Block(256, 136),
    "MXFP4": Block(32, 17),
    "NVFP4": Block(64, 40),
    "affine4x32": Block(32, 22),
    "affine4x128": Block(128, 70),
    "affine8x32": Block(32, 38),
    "affine8x128": Block(128, 134),
    "FP8": Block(64, 68),
}
"""Those that have kernels, or that `decode` reads by itself. `block_of` knows more."""
_GGUF_NVFP4_BYTES = 36


def block_of(encoding: str) -> Block:
    if encoding in BLOCKS:
        return BLOCKS[encoding]
    import gguf

    return Block(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[encoding]])


def row_bytes(encoding: str, columns: int) -> int:
    """The last block of a row may be partly unused."""
    block = block_of(encoding)
    return -(-columns // block.weights) * block.bytes


def decode(rows: Bytes, encoding: str) -> NDArray[np.float32]:
    """All weights of the rows' blocks."""
    blocks = np.ascontiguousarray(rows).reshape(-1, block_of(encoding).bytes)
    values: NDArray[np.float32]
    with np.errstate(all="ignore"):  # A damaged scale shows as a logit that is not finite.
        if encoding == "FP8":
            values = e4m3(blocks[:, 4:]) * _field(blocks, 0, np.float32)
        elif encoding.startswith("affine"):
            levels: NDArray[Any] = blocks[:, 6:]
            if encoding.startswith("affine4"):
                levels = levels.reshape(len(blocks), -1, 16)
                levels = np.concatenate([levels & 15, levels >> 4], -1).reshape(len(blocks), -1)
            zero = _field(blocks, 4, np.float16).astype(np.float32)
            values = (levels - zero) * _field(blocks, 0, np.float32)
        elif encoding == "NVFP4":
            values = _decode_gguf(blocks[:, :_GGUF_NVFP4_BYTES], encoding)
            values = values * _field(blocks, _GGUF_NVFP4_BYTES, np.float32)
        else:
            values = _decode_gguf(blocks, encoding)
    return values.reshape(len(rows), -1)


def join_fields(*fields: NDArray[Any]) -> Bytes:
    """Rows of blocks, from fields that are [row, block] or [row, block, element]."""
    rows, blocks = fields[0].shape[:2]
    parts = [np.ascontiguousarray(own).view(np.uint8).reshape(rows, blocks, -1) for own in fields]
    return np.concatenate(parts, -1).reshape(rows, -1)


def join_nibbles(levels: Bytes, run: int) -> Bytes:
    """In each run of levels, the first half goes to the low nibbles and the second to the high."""
    words = np.ascontiguousarray(levels).view(np.uint64).reshape(-1, 2, run // 16)
    joined = np.empty_like(words[:, 0])
    for word in range(run // 16):  # numpy is slow over a short last axis.
        joined[:, word] = words[:, 0, word] | words[:, 1, word] << np.uint64(4)
    return joined.view(np.uint8).reshape(len(levels), -1)


def e4m3(stored: Bytes) -> NDArray[np.float32]:
    """The bits of such a float, moved into a float16, are that number over 256."""
    bits = stored.astype(np.uint16)
    halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16)
    return halves.astype(np.float32) * np.float32(256)


def _field(blocks: Bytes, start: int, kind: Any) -> NDArray[Any]:
    return np.frombuffer(blocks[:, start : start + np.dtype(kind).itemsize].tobytes(), kind)[
        :, None
    ]


def _decode_gguf(blocks: Bytes, encoding: str) -> NDArray[Any]:
    import gguf

    return gguf.quants.dequantize(blocks.copy(), gguf.GGMLQuantizationType[encoding])
