"""From each stored format's blocks, and from int8 and int4, to the layout in `kernels/levels.py`.

No weight changes: the levels and the factors only move. `docs/stored-formats.md` and GGUF's
specification have the fields.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from echoic.backends.cpu import _native
from echoic.backends.cpu.kernels import choose_kernels
from echoic.backends.torch.kernels.levels import ROTATED, Coding, Factors
from echoic.backends.torch.step import to_device
from echoic.graph.encodings import BLOCKS
from echoic.settings.machine import usable_cores

_E2M1_UNIT, _E4M3_UNIT = 2.0**15, 2.0**8  # GGUF's values, over those of the bits as float16.


class Coded(NamedTuple):
    levels: Tensor
    coding: Coding
    factors: Factors


def from_blocks(rows: Tensor, encoding: str) -> Coded:
    size, count = BLOCKS[encoding], len(rows)
    if size.weights < ROTATED:
        rows = torch.nn.functional.pad(rows, (0, rows.shape[1] % (2 * size.bytes)))
    levels, coding, factors = _READERS[encoding](rows.reshape(-1, size.bytes))
    own = Factors(*(None if x is None else x.reshape(count, -1) for x in factors))
    return Coded(_planes(levels.reshape(count, -1), coding), coding, own)


class Quantizer:
    """The CPU back end's, so that both run the same weights."""

    def __init__(self) -> None:
        self._host = _native.Device(choose_kernels(), usable_cores())

    def __call__(self, slab: NDArray[Any], dtype: str, format: str, device: torch.device) -> Coded:
        count, no_bias = len(slab), np.empty(0, np.float32)
        made = self._host.new_matrix(_native.Format[format], count, slab.shape[1], False, no_bias)
        self._host.pack(made, slab.reshape(-1).view(np.uint8), _native.Format[dtype], 0, count)
        # Each 64 outputs have a word in each line, and each 64 inputs have so many lines.
        shape = -(-count // 64), -1, 16 if format == "int8" else 9, 64, 4
        words = to_device(made.memory, device).view(shape).permute(0, 3, 1, 2, 4).flatten(0, 1)
        scales = to_device(made.scales[:count, None] * np.float32(ROTATED), device)
        levels, coding, factors = words[:count], Coding(8, zero=128), Factors(output_scales=scales)
        if format == "int4":
            grids = _field(levels[:, :, 0].flatten(1), 0, torch.int16, 2 * words.shape[1])
            factors = factors._replace(steps=(grids & 31).to(torch.int8), shifts=grids >> 5)
            levels, coding = _spread(levels[:, :, 1:].flatten(1), 4, 4), Coding(4)
        by_grid = levels.reshape(count, -1, 16, 2, 2).transpose(2, 3)
        return Coded(_planes(by_grid.reshape(count, -1), coding), coding, factors)


def _planes(levels: Tensor, coding: Coding) -> Tensor:
    def plane(values: Tensor, bits: int) -> Tensor:
        places = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
        return (values.view(len(values), -1, len(places)) << places).sum(2, dtype=torch.uint8)

    low = plane(levels & (1 << coding.low_bits) - 1, coding.low_bits)
    if not coding.high_bits:
        return low
    return torch.cat([low, plane(levels >> coding.low_bits, coding.high_bits)], 1)


def _spread(data: Tensor, bits: int, run: int) -> Tensor:
    """Of each run of bytes, the lowest bits of all, then the next, and so on."""
    places = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> places & (1 << bits) - 1).flatten(1)


def _field(
    blocks: Tensor, start: int, dtype: torch.dtype = torch.float16, count: int = 1
) -> Tensor:
    data = blocks[:, start : start + count * dtype.itemsize]
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _signed(values: Tensor, zero: int) -> Tensor:
    return values.to(torch.int8) - zero


def _legacy(blocks: Tensor, bits: int, has_offsets: bool) -> Coded:
    levels = _spread(blocks[:, -16:], 4, 16)
    if bits == 5:
        levels |= _spread(blocks[:, -20:-16], 1, 1) << 4
    factors = Factors(_field(blocks, 0), offsets=_field(blocks, 2) if has_offsets else None)
    return Coded(levels, Coding(4, bits - 4, 0 if has_offsets else 1 << bits - 1), factors)


def _q2_k(blocks: Tensor) -> Coded:
    pairs = blocks[:, :16]
    factors = Factors(_field(blocks, 80), pairs & 15, -_field(blocks, 82), pairs >> 4)
    return Coded(_spread(blocks[:, 16:80], 2, 32), Coding(2, 0, 0, 256, 16), factors)


def _q3_k(blocks: Tensor) -> Coded:
    levels = _spread(blocks[:, 32:96], 2, 32) | _spread(blocks[:, :32], 1, 32) << 2
    steps = _spread(blocks[:, 96:104], 4, 8) | _spread(blocks[:, 104:108], 2, 4) << 4
    return Coded(levels, Coding(2, 1, 4, 256, 16), Factors(_field(blocks, 108), _signed(steps, 32)))


def _q4_or_q5_k(blocks: Tensor, bits: int) -> Coded:
    levels = _spread(blocks[:, -128:], 4, 32)
    if bits == 5:
        levels |= _spread(blocks[:, 16:48], 1, 32) << 4
    first, second, third = blocks[:, 4:16].split(4, 1)
    steps = torch.cat([first & 63, third & 15 | first >> 6 << 4], 1)
    shifts = torch.cat([second & 63, third >> 4 | second >> 6 << 4], 1)
    factors = Factors(_field(blocks, 0), steps, -_field(blocks, 2), shifts)
    return Coded(levels, Coding(4, bits - 4, coarse=256), factors)


def _q6_k(blocks: Tensor) -> Coded:
    levels = _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) << 4
    factors = Factors(_field(blocks, 208), _field(blocks, 192, torch.int8, 16))
    return Coded(levels, Coding(4, 2, 32, 256, 16), factors)


def _q8_0(blocks: Tensor) -> Coded:
    return Coded(blocks[:, 2:] ^ 128, Coding(8, zero=128), Factors(_field(blocks, 0)))


def _iq4_nl(blocks: Tensor) -> Coded:
    return Coded(_spread(blocks[:, 2:], 4, 16), Coding(4, code="IQ4"), Factors(_field(blocks, 0)))


def _iq4_xs(blocks: Tensor) -> Coded:
    steps = _spread(blocks[:, 4:8], 4, 1) | _spread(blocks[:, 2:4], 2, 1) << 4
    factors = Factors(_field(blocks, 0), _signed(steps, 32))
    return Coded(_spread(blocks[:, 8:], 4, 16), Coding(4, coarse=256, code="IQ4"), factors)


def _mxfp4(blocks: Tensor) -> Coded:
    """A scale is 2 to the power of its byte less 128, and then times the unit."""
    scales = ((blocks[:, :1].to(torch.int16) + 14).clamp(max=255) << 7).view(torch.bfloat16)
    return Coded(_spread(blocks[:, 1:], 4, 16), Coding(4, code="E2M1"), Factors(scales))


def _nvfp4(blocks: Tensor) -> Coded:
    bits = torch.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F).to(torch.int16)
    scales = _field(blocks, 36, torch.float32) * (_E2M1_UNIT * _E4M3_UNIT / 2)
    factors = Factors(scales, (bits << 7).view(torch.float16))
    return Coded(_spread(blocks[:, 4:36], 4, 8), Coding(4, 0, 0, 64, 16, "E2M1"), factors)


def _affine(blocks: Tensor, bits: int, group: int) -> Coded:
    levels = _spread(blocks[:, 6:], 4, 16) if bits == 4 else blocks[:, 6:]
    scales = _field(blocks, 0, torch.float32)
    factors = Factors(scales, offsets=-scales * _field(blocks, 4))
    return Coded(levels, Coding(bits, coarse=group, fine=group), factors)


def _fp8(blocks: Tensor) -> Coded:
    factors = Factors(_field(blocks, 0, torch.float32) * _E4M3_UNIT)
    return Coded(blocks[:, 4:], Coding(8, 0, 0, 64, 64, "E4M3"), factors)


_READERS: dict[str, Callable[[Tensor], Coded]] = {
    **{f"Q{n}_{m}": partial(_legacy, bits=n, has_offsets=m > 0) for n in (4, 5) for m in (0, 1)},
    **{f"Q{n}_K": partial(_q4_or_q5_k, bits=n) for n in (4, 5)},
    **{f"affine{n}x{m}": partial(_affine, bits=n, group=m) for n in (4, 8) for m in (32, 128)},
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q6_K": _q6_k,
    "Q8_0": _q8_0,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "FP8": _fp8,
}
