import numpy as np
import pytest

from echoic.backends.cpu import _native

from support.native import NO_NORM, SETS, normal, pack, run_on_rows

FORMATS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}  # With their relative errors.
SHAPES = [(1, 1, 1), (3, 17, 70), (13, 130, 33), (50, 200, 700), (400, 70, 1400)]


def multiply(kernels, inputs, weights, format, threads=2):
    device = _native.Device(kernels, threads)
    matrix = pack(device, weights, format)
    return run_on_rows(
        device, inputs, lambda p, x: p.linear(x, matrix, NO_NORM, _native.Activation.none, 0, -1)
    )


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "outputs", "width"), SHAPES)
def test_every_set_equals_portable_which_is_right(format, rows, outputs, width):
    inputs, weights = normal(rows, width), normal(outputs, width, seed=1)
    portable = multiply("portable", inputs, weights, format)
    assert relative_error(portable, inputs.astype(float) @ weights.T) < FORMATS[format]
    for kernels in SETS[:-1]:
        assert np.array_equal(multiply(kernels, inputs, weights, format), portable)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kernels", SETS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(kernels, format):
    inputs, weights = normal(70, 700), normal(130, 700, seed=1)
    whole = multiply(kernels, inputs, weights, format, threads=1)
    for rows in (*range(1, 18), 25, 49):
        assert np.array_equal(multiply(kernels, inputs[:rows], weights, format, 3), whole[:rows])


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_the_fused_norm_bias_gate_cap_and_residual(kernels, activation):
    inputs, weights = normal(5, 72), normal(144, 72, seed=1) / 4
    bias, scales = normal(144, seed=2), normal(72, seed=3)
    device = _native.Device(kernels, 2)
    matrix, norm = pack(device, weights, gated=True, bias=bias), _native.Norm(scales, 0.1)
    function = _native.Activation[activation]
    found = run_on_rows(device, inputs, lambda p, x: p.linear(x, matrix, norm, function, 9, x))

    normed = inputs / np.sqrt((inputs.astype(float) ** 2).mean(1, keepdims=True) + 0.1) * scales
    gate, up = np.split(normed @ weights.T + bias, 2, axis=1)
    if activation == "silu":
        gate = gate / (1 + np.exp(-gate))
    else:
        gate = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    assert relative_error(found, 9 * np.tanh(gate * up / 9) + inputs) < 1e-5
