"""Calling single kernels."""

import numpy as np

from echoic.backends.cpu import _native

SETS = _native.supported_sets()
NO_NORM = _native.Norm()
NO_BIAS = np.empty(0, np.float32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pack(device, values, format="float32", *, gated=False, bias=NO_BIAS):
    rows, columns = values.shape
    matrix = device.new_matrix(_native.Format[format], rows // (1 + gated), columns, gated, bias)
    device.pack(matrix, values.reshape(-1).view(np.uint8), _native.Format.float32, 0, rows)
    return matrix


def padded(rows, width):
    """An array for results, full of NaN so that a missed element shows."""
    return np.full((rows, -(-width // 64) * 64), np.nan, np.float32)


def as_logits(values):
    logits = padded(*values.shape)[:, : values.shape[1]]
    logits[:] = values
    return logits


def run_on_rows(device, inputs, record, format="float32"):
    """Runs `record(program, x)`, where x is `inputs`."""
    program = _native.Program(device)
    x = program.output_rows(program.embed(pack(device, inputs, format), 1))
    program.finish([record(program, x)])
    rows = list(range(len(inputs)))
    result = padded(len(rows), program.result_width(0))
    program.run(rows, rows, [(0, 0, len(rows))], [], rows, [result])
    return result[:, : program.result_width(0)]
