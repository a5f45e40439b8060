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
import triton
from triton.backends.compiler import GPUTarget

from echoic import KvCacheConfig
from echoic.backends.base import BackendPlan
from echoic.backends.torch import backend, toolchain
from echoic.backends.torch.kernels import matmul
from echoic.backends.torch.kernels.attention import MAX_FLOAT32_HEAD_SIZE
from echoic.backends.torch.warm_up import made_up_batch
from echoic.graph.attention import Full, Window
from echoic.graph.encodings import BLOCKS
from echoic.graph.graph import Graph
from echoic.graph.ops import (
    Attention,
    Convolution,
    Elementwise,
    Embed,
    Experts,
    Linear,
    Recurrence,
    Rope,
)
from echoic.graph.storage import KV, Recurrent
from echoic.graph.weights import Matrix, Norm, Weight

FORMATS = "int4", "int8", *BLOCKS


def matrix(rows, columns, biased=False, gated=False):
    return Matrix((Weight("", (rows, columns)),), (Weight("", (rows,)),) * biased, gated)


def norm(size, centred=False):
    return Norm(Weight("", (size,)), 1e-5, Weight("", (size,)) if centred else None)


def recurrent_layer(width):
    x, heads = Embed(matrix(1000, width)), Weight("", (16,))
    mixed = Convolution(x, 1, Weight("", (width, 1, 4)), Weight("", (width,)), "silu")
    gates = Linear(x, matrix(32, width)), Linear(x, matrix(16, width))
    delta = Recurrence(mixed, gates[0], 1, "delta", 16, 4, 128, heads, heads)
    mamba = Recurrence(mixed, gates[1], 1, "mamba2", 16, 4, 128, heads, heads, heads)
    share = Linear(x, matrix(1, width), activation="sigmoid")
    return Graph(logits=Elementwise(delta, multiplier=share, residual=mamba))


def quantized_layer(width, format):
    """With int4, also experts; with Q4_K, also a matrix of two formats."""

    def stored(rows, encoding=format if format in BLOCKS else "float16"):
        return Weight("", (rows, width), encoding)

    x = Embed(Matrix((stored(1000),)))
    x = Linear(x, Matrix((stored(2 * width),), gated=True), activation="silu")
    if format == "int4":
        first, second = (Matrix((stored(n * width),), gated=n > 1) for n in (2, 1))
        router = Linear(x, Matrix((stored(8),), precision="full"))
        x = Experts(x, router, (first,) * 8, (second,) * 8, 2, "softmax", "silu", x)
    if format == "Q4_K":
        x = Linear(x, Matrix((stored(width), stored(width, "Q6_K")), gated=True), None, "silu")
    return Graph(logits=x)


def layer(width, heads, kv_heads, size, activation, variant):
    if variant in FORMATS:
        return quantized_layer(width, variant)
    if variant == "hybrid":
        return recurrent_layer(width)
    encoder, effects = variant == "encoder", []
    rope = Rope((0.5,) * (size // 2), query_growth=0.1 * (variant == "experts"))
    options = {
        "plain": {},
        "experts": {"query_norm": norm(size), "key_norm": norm(size)},
        "sinks": {"soft_cap": 50.0},
        "encoder": {"bias": Weight("", (heads, 257)), "rope": None},
    }[variant]
    x = Embed(matrix(1000, width))
    qkv = Linear(x, matrix((heads + 2 * kv_heads) * size, width, encoder), norm(width, encoder))
    mixed = Attention(qkv, 0, heads, size, 0.1, **{"rope": rope} | options)
    x += Linear(mixed, matrix(width, heads * size))
    if encoder:
        stored = Linear(x, matrix(2 * heads * size, width))
        effects = [
            Attention(stored, 0, 0, size, pages="cross"),
            Attention(x, 0, heads, size, 0.1, pages="cross"),
        ]
    if variant == "experts":
        first, second = (matrix(1536, width, True, True),) * 128, (matrix(width, 768),) * 128
        router = Linear(x, matrix(128, width))
        for routing in ("softmax", "softmax_of_chosen", "sigmoid_input"):
            x = Experts(x, router, first, second, 8, routing, activation, x)
        bias = Weight("", (128,))
        x = Experts(
            x, router, first, second, 8, "sigmoid_of_chosen", activation, x, bias, 1e-6, 2.5
        )
        return Graph(logits=Elementwise(x, norm(width), 8, activation, x, 0.5, x))
    wide = matrix(14336 * (2 - encoder), width, encoder, not encoder)
    x = Linear(x + x.normalized(norm(width)), wide, activation=activation)
    x = Linear(x, matrix(50257, 14336), soft_cap=30.0) if variant == "sinks" else x
    return Graph(*effects, logits=x)


def load(model, dtype):
    if dtype == "float32":
        model = *model[:3], min(model[3], MAX_FLOAT32_HEAD_SIZE), *model[4:]
    width, _, kv_heads, size, _, variant = model
    storage = [KV(Window(100, 4) if variant == "sinks" else Full(), kv_heads, size)]
    storage += [Recurrent(width, 4, 16, 128, 64)] * (variant == "hybrid")
    cache = KvCacheConfig(max_tokens=64)
    own = variant if variant in ("int8", "int4") else None
    plan = BackendPlan(storage, dtype, cache, variant == "encoder", "meta", own)
    loaded = backend.TorchBackend(plan)
    no_values = SimpleNamespace(read=lambda w: np.zeros(np.prod(w.size), "f"), is_packed=False)
    no_values.slabs = no_values.blocks = lambda *_: ()
    no_values.scheme = variant * (variant in BLOCKS)
    program = loaded.compile(layer(*model), no_values)
    loaded._allocate(2, 0)
    return program, loaded.layout


MODELS = [
    (4096, 32, 8, 128, "silu", "plain"),
    (960, 15, 5, 64, "silu", "plain"),
    (2048, 32, 4, 128, "silu", "experts"),
    (2304, 8, 4, 256, "gelu_tanh", "sinks"),
    (2048, 8, 2, 256, "silu", "hybrid"),
    (1536, 8, 1, 512, "gelu_tanh", "plain"),
    (2048, 20, 1, 576, "clamped_gate", "experts"),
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


def sums_start_from_constants(kernel):
    """Triton folds `total + dot(a, b)` into the product's own chain. Had it done so with the merge
    of pieces, the loop over a piece's keys would start from the sums so far."""
    before = kernel.asm["ttir"].partition("tt.dot")[0]
    starts = re.findall(r"scf\.for .* iter_args\((.*?)\) ->", before)[-1]
    constants = re.findall(r"(%[\w#]+) = arith\.constant", before)
    return all(value in constants for value in re.findall(r"= (%[\w#]+)", starts))


def main(capability, dtype, chosen):
    """`chosen` is `all`, or `some` for one model of each kind of kernel."""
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

    triton.JITFunction.run, matmul.gives_same_bits = compile_only, lambda *_: True
    backend._check = lambda plan: "meta"
    models = [*MODELS, *((4096, 1, 1, 16, "silu", format) for format in FORMATS)]
    models = models if chosen == "all" else [models[number] for number in (0, 2, 4, len(MODELS))]
    counts, programs = [], [load(model, dtype) for model in models]
    for rows in (2, 33, 100, 300, 600, 2500, 5000, 1, 16, 48, 512):
        for program, layout in programs:
            program._run_whole(program._step(made_up_batch(program, layout, rows)))
        counts.append(len(compiled))
    kernels = [
        {
            "name": kernel.name,
            "constants": str([v for v in kernel.src.constants.values() if v is not None]),
            "shared": kernel.metadata.shared,
            "products": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
            "apart": kernel.name != "_attend" or sums_start_from_constants(kernel),
            **resources(kernel),
        }
        for kernel in compiled.values()
    ]
    tools = toolchain.describe(int(capability))
    print(json.dumps({"kernels": kernels, "counts": counts, "toolchain": tools}))


if __name__ == "__main__":
    main(*sys.argv[1:])
