"""The kernels beside cuBLAS and SDPA on Llama-3.1-8B's shapes, and a sweep over tiles."""

import sys
from collections.abc import Callable
from functools import partial
from timeit import timeit

import numpy as np
import torch
import triton.testing
from torch.nn.functional import linear, scaled_dot_product_attention

from echoic.backends.choice import place
from echoic.backends.torch.kernels.attention import attend, attending_rows
from echoic.backends.torch.kernels.matmul import TILES, WIDE, DeviceMatrix, Tile, matmul
from echoic.backends.torch.kernels.norm import Operand
from echoic.backends.torch.kernels.paging import LayerPages
from echoic.backends.torch.recoding import Quantizer
from echoic.backends.torch.sampling import DeviceLogits, sample
from echoic.backends.torch.step import Step
from echoic.graph.attention import Full
from echoic.graph.batch import Batch, KindBatch, PageTable, SampleParams, Span

from gpu_report.rows import add_row

_BLOCK = 32
# The interpreter has no room for the widest tile's products.
_TILES = *TILES.values(), WIDE, *[Tile(128, 256, 8, 3)] * torch.cuda.is_available()
_PRODUCTS = {  # Inputs, rows of weights, and whether half of those are a gate.
    "qkv": (4096, 6144, False),
    "o": (4096, 4096, False),
    "gate and up": (4096, 28_672, True),
    "down": (14_336, 4096, False),
}

Random = Callable[..., torch.Tensor]


def microseconds(work: Callable[[], object]) -> float:
    """On a GPU, the median with a cold L2 cache."""
    if torch.cuda.is_available():
        return 1e3 * triton.testing.do_bench(work, warmup=2, rep=10, return_mode="median")
    return 1e6 * timeit(work, number=1)


def time_attention(random: Random, heads: tuple[int, int, int], rows: int, depth: int) -> None:
    """The last `rows` positions of `depth`."""
    (query_heads, kv_heads, size), blocks = heads, depth // _BLOCK
    pool, queries = random(blocks, 1, 2, kv_heads, _BLOCK, size), random(rows, 1, query_heads, size)
    slots = list(range(depth - rows, depth))
    kinds = [KindBatch(list(map(Full().keys, slots)), [PageTable(list(range(blocks)))], 1)]
    batch = Batch(slots, slots, [Span(0, slots[0], rows)], kinds, [])
    step = Step.of(
        batch, pool, _BLOCK, {0: attending_rows(query_heads, kv_heads, pool.shape[-1], pool.dtype)}
    )
    ours = microseconds(partial(attend, queries, LayerPages(pool, step.kinds[0], 0), size**-0.5))
    dense = random(1, query_heads, rows, size), *random(2, 1, kv_heads, depth, size)
    sdpa = partial(scaled_dot_product_attention, *dense, is_causal=rows > 1, enable_gqa=True)
    add_row(
        "Attention, µs", {"Rows": rows, "Depth": depth, "echoic": ours, "SDPA": microseconds(sdpa)}
    )


def time_product(name: str, x: torch.Tensor, matrix: DeviceMatrix) -> None:
    """Also lists the tiles whose bits differ from those of the engine's own choice."""
    ours = partial(matmul, Operand(x), matrix, activation="silu" if matrix.gated else "none")
    row = {"Product": name, "Rows": len(x), "echoic": microseconds(ours)}
    row["cuBLAS"] = None if matrix.coding else microseconds(partial(linear, x, matrix.weights))
    expected, differing = ours(), []
    for tile in _TILES:
        label = f"{tile.rows}x{tile.columns}"
        try:
            differing += [label] * (not torch.equal(ours(tile=tile), expected))
            row[label] = microseconds(partial(ours, tile=tile))
        except triton.OutOfResources:
            row[label] = "too large"
    add_row("Products, µs", row | {"Other bits": ", ".join(differing)})


def time_sampling(random: Random, rows: int, vocabulary: int) -> None:
    logits = DeviceLogits(3 * random(rows, vocabulary).float())
    row: dict[str, object] = {"Rows": rows}
    for name, how in ("Greedy", (0.0, 0, 1.0)), ("Top-k and top-p", (1.0, 50, 0.9)):
        draws = [SampleParams(number, *how, 0.0, 0, 0, 0) for number in range(rows)]
        row[name] = microseconds(partial(sample, logits, draws, lambda own, *_: own.tolist()))
    add_row("Sampling, µs", row)


def main(shrunk: bool) -> None:
    device = place("auto" if shrunk else "cuda", "torch").device
    random = partial(torch.randn, device=device, dtype=torch.float16 if shrunk else torch.bfloat16)
    heads, depths = ((2, 1, 64), [32]) if shrunk else ((32, 8, 128), [2048, 32_768])
    for depth in depths:
        for rows in (1, depth):
            time_attention(random, heads, rows, depth)
    for name, (inputs, outputs, gated) in (
        {"tiny": (64, 64, True)} if shrunk else _PRODUCTS
    ).items():
        matrix = DeviceMatrix(random(outputs, inputs) / inputs**0.5, gated=gated)
        for rows in (2,) if shrunk else (1, 32, 256, 2048):
            time_product(name, random(rows, inputs), matrix)
    for rows in (1,) if shrunk else (1, 32):
        time_sampling(random, rows, 300 if shrunk else 128_256)
    inputs, outputs, _ = (64, 64, False) if shrunk else _PRODUCTS["qkv"]
    weights = np.random.default_rng(0).standard_normal((outputs, inputs), np.float32)
    for format in ("int4",) if shrunk else ("int8", "int4"):
        levels, coding, factors = Quantizer()(weights, "float32", format, torch.device(device))
        matrix = DeviceMatrix(levels, coding=coding, factors=factors, inputs=inputs)
        for rows in (2,) if shrunk else (1, 2048):
            time_product(f"qkv, {format}", random(rows, inputs), matrix)


if __name__ == "__main__":
    main("--shrunk" in sys.argv)
