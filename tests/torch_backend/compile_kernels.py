"""Compiles every kernel that some full-width models launch, for a GPU that need not exist.

The models run on PyTorch's `meta` device, whose tensors have no values. So a decode step that
passes here reads nothing back from the device, as a CUDA graph demands.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from echoic.backends.torch import toolchain
from echoic.backends.torch.kernels import matmul
from echoic.backends.torch.recorder import Recorder
from echoic.backends.torch.step import Step
from echoic.graph.attention import Full, PageLayout, Window
from echoic.graph.ops import Batch, Norm, Rope, Weight

META = torch.device("meta")


def layer(ops, width, heads, kv_heads, size, activation, variant):
    def matrix(rows, columns, biased=False, gated=False):
        bias = np.ones(rows, np.float32) if biased else None
        return ops.matrix([Weight(rows, columns, "float32", list)], bias=bias, gated=gated)

    def norm(size, centred=False):
        return Norm(np.ones(size, np.float32), 1e-5, np.ones(size, np.float32) if centred else None)

    encoder = variant == "encoder"
    rope = Rope((0.5,) * (size // 2), query_growth=0.1 * (variant == "experts"))
    options = {
        "plain": {},
        "experts": {"query_norm": norm(size), "key_norm": norm(size)},
        "sinks": {"soft_cap": 50.0},
        "encoder": {"bias": np.ones((heads, 257), np.float32), "rope": Rope.none(size)},
    }[variant]
    x = ops.embed(matrix(1000, width))
    qkv = ops.linear(
        x, matrix((heads + 2 * kv_heads) * size, width, encoder), norm=norm(width, encoder)
    )
    mixed = ops.attention(qkv, 0, heads=heads, scale=0.1, **{"rope": rope} | options)
    x = ops.linear(mixed, matrix(width, heads * size), residual=x)
    if encoder:
        ops.write_keys(ops.linear(x, matrix(2 * heads * size, width)), 0)
        ops.cross_attention(x, 0, heads=heads, scale=0.1)
    if variant == "experts":
        first = [matrix(1536, width, True, gated=True) for _ in range(128)]
        second = [matrix(width, 768) for _ in range(128)]
        router, how = ops.linear(x, matrix(128, width)), {"activation": activation, "residual": x}
        for routing in ("softmax", "softmax_of_chosen", "sigmoid_input"):
            x = ops.experts(x, router, first, second, top_k=8, routing=routing, **how)
        return x
    wide = matrix(14336 * (2 - encoder), width, encoder, not encoder)
    x = ops.linear(ops.norm(x, norm(width), residual=x), wide, activation=activation)
    return ops.linear(x, matrix(50257, 14336), soft_cap=30.0) if variant == "sinks" else x


MODELS = [
    (4096, 32, 8, 128, "silu", "plain"),
    (960, 15, 5, 64, "silu", "plain"),
    (2048, 32, 4, 128, "silu", "experts"),
    (2304, 8, 4, 256, "gelu_tanh", "sinks"),
    (1280, 16, 16, 80, "gelu", "encoder"),
]


def resources(kernel):
    """Registers, and the bytes of a thread's stack, where spilled registers go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}


def main(capability, dtype):
    target, compiled = GPUTarget("cuda", int(capability), 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run = triton.JITFunction.run

    def compile_only(self, *arguments, **keywords):
        kernel = run(self, *arguments, **keywords | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.JITFunction.run, matmul.tiles_agree = compile_only, lambda *_: True
    counts = []
    for rows in (2, 300, 1, 16, 33, 512):
        for model in MODELS:
            _, _, kv_heads, size, _, variant = model
            kind = Window(100, 4) if variant == "sinks" else Full()
            layout, slots = PageLayout([kind], 32), list(range(rows))
            recorder = Recorder(lambda ops, m=model: layer(ops, *m), META, dtype, size, layout)
            pool = torch.empty((100, 1, 2, kv_heads, 32, size), dtype=dtype, device=META)
            kinds = [(list(map(kind.keys, slots)), [(list(range(20)), 0, 0)], 1)]
            batch = Batch(slots, slots, [(0, 0, rows)], kinds, slots)
            recorder.program.run(Step.of(batch, pool, 8))
        counts.append(len(compiled))
    kernels = [
        {
            "name": kernel.name,
            "constants": str([v for v in kernel.src.constants.values() if v is not None]),
            "shared": kernel.metadata.shared,
            "products": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
            **resources(kernel),
        }
        for kernel in compiled.values()
    ]
    tools = toolchain.describe(int(capability))
    print(json.dumps({"kernels": kernels, "counts": counts, "toolchain": tools}))


if __name__ == "__main__":
    main(sys.argv[1], getattr(torch, sys.argv[2]))
