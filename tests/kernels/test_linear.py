import math

import numpy as np
import pytest

from echoic.backends.cpu import _native

from support.native import NO_BIAS, NO_NORM, SETS, normal, pack, run_on_rows

# With their relative errors.
FORMATS = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3, "int8": 0.02, "int4": 0.1}
SHAPES = [(1, 1, 1), (3, 17, 70), (13, 130, 33), (50, 200, 700), (400, 70, 2200)]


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
    matrix, norm = pack(device, weights, gated=True, bias=bias), _native.Norm(scales, 0.1, NO_BIAS)
    function = _native.Activation[activation]
    found = run_on_rows(device, inputs, lambda p, x: p.linear(x, matrix, norm, function, 9, x))

    normed = inputs / np.sqrt((inputs.astype(float) ** 2).mean(1, keepdims=True) + 0.1) * scales
    gate, up = np.split(normed @ weights.T + bias, 2, axis=1)
    if activation == "silu":
        gate = gate / (1 + np.exp(-gate))
    else:
        gate = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    assert relative_error(found, 9 * np.tanh(gate * up / 9) + inputs) < 1e-5


@pytest.mark.parametrize("kernels", SETS)
@pytest.mark.parametrize("activation", ["gelu", "quick_gelu"])
def test_layer_norm_and_the_towers_activations(kernels, activation):
    inputs, scales, bias = normal(5, 150) + 3, 2 * normal(150, seed=1), normal(150, seed=2)
    device = _native.Device(kernels, 2)
    matrix, norm = pack(device, np.eye(150, dtype=np.float32)), _native.Norm(scales, 0.1, bias)
    function = _native.Activation[activation]
    found = run_on_rows(device, inputs, lambda p, x: p.linear(x, matrix, norm, function, 0, -1))

    centred = inputs.astype(float) - inputs.mean(1, keepdims=True)
    x = centred / np.sqrt(centred.var(1, keepdims=True) + 0.1) * scales + bias
    exact = x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2)))
    assert (
        np.abs(found - (exact if activation == "gelu" else x / (1 + np.exp(-1.702 * x)))).max()
        < 1e-5
    )


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("kernels", SETS)
def test_integer_sums_do_not_overflow(kernels, format):
    """A spike is flat once rotated, so every value has the largest size."""
    spikes = np.eye(64, dtype=np.float32)
    weights = np.concatenate([spikes, -spikes, spikes + spikes[::-1] * 0.5])
    assert relative_error(multiply(kernels, spikes, weights, format), weights.T) < 0.03


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kernels", SETS)
def test_zero_tiny_huge_and_nan_rows_keep_to_themselves(kernels, format):
    inputs = normal(5, 100) * np.array([[0], [1e-38], [1e-15], [1e20], [1]], np.float32)
    inputs[4, 7] = np.nan
    weights = normal(20, 100, seed=1)
    weights[3] = 0
    found = multiply(kernels, inputs, weights, format)
    assert np.array_equal(found, multiply("portable", inputs, weights, format), equal_nan=True)
    assert not found[0].any()
    assert not found[:4, 3].any()
    assert np.isfinite(found[:4]).all()
    assert np.isnan(found[4]).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kernels", SETS)
def test_an_embedding_reads_back_what_was_packed(kernels, format):
    table, device = normal(70, 100), _native.Device(kernels, 2)
    found = run_on_rows(device, table, lambda program, x: x, format)
    assert relative_error(found, table) < FORMATS[format]
