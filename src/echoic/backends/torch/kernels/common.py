"""What the kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LAUNCH = {"enable_fp_fusion": False, "maxnreg": 255}
"""For every launch. The compiler gets no choice of where to round, and without a stated limit
ptxas spills a few registers to fit one more program."""
_TILE_ELEMENTS = 4096


def rows_per_tile(padded_width: int) -> int:
    return max(1, _TILE_ELEMENTS // padded_width)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        # There `tl.dot` is NumPy's, whose order depends on a row's place, and is wrong in bfloat16.
        # NumPy's sum goes by the order in memory, so a transposed operand is copied.
        right = tl.reshape(tl.reshape(right, (right.numel,)), right.shape)
        total += tl.sum(left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :], 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    return CAP - 2.0 * CAP / (tl.exp(x * (2.0 / CAP)) + 1.0)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x *= tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif ACTIVATION == "gelu_tanh":
        x /= 1.0 + tl.exp(x * (x * x * -0.0713548163 - 1.59576912))
    elif ACTIVATION == "quick_gelu":
        x /= 1.0 + tl.exp(x * -1.702)
    elif ACTIVATION == "clamped_gate":
        x = tl.where(x > 7.0, 7.0, x)
        x /= 1.0 + tl.exp(x * -1.702)
    else:
        tl.static_assert(ACTIVATION == "silu")
        x /= 1.0 + tl.exp(-x)
    return x
