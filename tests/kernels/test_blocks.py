"""The kernels for the blocks of quantized files."""

import numpy as np
import pytest

from echoic.backends.cpu import _native
from echoic.graph.encodings import BLOCKS, block_of, decode, row_bytes

from support.blocks import random_blocks
from support.native import NO_BIAS, NO_NORM, SETS, normal, padded, run_on_rows

NONE = _native.Activation.none


def pack(device, blocks, encoding, columns, *, gated=False, order=(), cuts=()):
    format, rows = _native.Format[encoding], len(blocks)
    matrix = device.new_matrix(format, rows // (1 + gated), columns, gated, NO_BIAS, order)
    for first, end in zip((0, *cuts), (*cuts, rows), strict=True):
        device.pack(matrix, blocks[first:end].reshape(-1), format, first, end - first)
    return matrix


def multiply(kernels, inputs, blocks, encoding, threads=2, norm=NO_NORM, **options):
    device = _native.Device(kernels, threads)
    matrix = pack(device, blocks, encoding, inputs.shape[1], **options)
    return run_on_rows(device, inputs, lambda p, x: p.linear(x, matrix, norm, NONE, 0, -1))


def on_the_grid(rows, columns):
    """Activations that lose nothing in 8 bits, with another scale for each run of 32."""
    numbers, runs = np.random.default_rng(0), -(-columns // 32)
    values = numbers.integers(-127, 128, (rows, runs, 32))
    values[..., 0] = 127
    values = values * 2.0 ** numbers.integers(-9, -4, (rows, runs, 1))
    return values.reshape(rows, -1)[:, :columns].astype(np.float32)


def error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def test_both_sides_know_the_same_blocks():
    assert [own.name for own in _native.Format][5:] == list(BLOCKS)
    for name in BLOCKS:
        assert _native.column_bytes(_native.Format[name], 1000) == row_bytes(name, 1000)


@pytest.mark.parametrize("encoding", BLOCKS)
@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 70, 1300), (2, 1, 1), (31, 130, 600)])
def test_every_set_equals_portable_which_multiplies_the_stored_values(
    encoding, rows, outputs, width
):
    width += -width % block_of(encoding).weights
    inputs, blocks = on_the_grid(rows, width), random_blocks(encoding, outputs, width)
    portable = multiply("portable", inputs, blocks, encoding)
    assert error(portable, inputs.astype(float) @ decode(blocks, encoding).T) < 1e-5
    noise = normal(rows, width)
    for inputs in (noise, noise * np.float32(1e-36)):
        portable = multiply("portable", inputs, blocks, encoding)
        for kernels in SETS[:-1]:
            assert np.array_equal(multiply(kernels, inputs, blocks, encoding), portable)


@pytest.mark.parametrize("encoding", BLOCKS)
@pytest.mark.parametrize("kernels", SETS)
def test_a_row_does_not_depend_on_its_batch_or_the_threads(kernels, encoding):
    inputs, blocks = normal(200, 768), random_blocks(encoding, 70, 768)
    inputs[3], inputs[4, 7] = 0, np.nan
    whole = multiply(kernels, inputs, blocks, encoding, threads=1)
    assert not whole[3].any()
    assert np.array_equal(np.isnan(whole).any(1), np.arange(200) == 4)
    for rows in (*range(1, 9), 13, 25):
        found = multiply(kernels, inputs[:rows], blocks, encoding, 3)
        assert np.array_equal(found, whole[:rows], equal_nan=True)


@pytest.mark.parametrize("encoding", BLOCKS)
@pytest.mark.parametrize("kernels", SETS)
def test_integer_sums_do_not_overflow(kernels, encoding):
    """Each row's levels are the extreme ones that one byte, repeated, can give."""
    blocks = random_blocks(encoding, 6, 256).reshape(6, -1, block_of(encoding).bytes)
    start, end = {"Q2_K": (16, 80), "Q3_K": (0, 96), "Q6_K": (0, 192), "NVFP4": (4, 36)}.get(
        encoding, (6 if encoding.startswith("affine") else 4, None)
    )
    blocks[..., start:end] = np.array([0, 0xFF, 0x77, 0x88, 0x7F, 0x80])[:, None, None]
    blocks = blocks.reshape(6, -1)
    inputs = np.array([[1], [-1]], np.float32).repeat(256, 1)
    expected = inputs.astype(float) @ decode(blocks, encoding).T
    for rows in (1, 2):
        assert error(multiply(kernels, inputs[:rows], blocks, encoding), expected[:rows]) < 1e-5


@pytest.mark.parametrize("encoding", BLOCKS)
@pytest.mark.parametrize("kernels", SETS)
def test_an_embedding_is_the_decoded_row(kernels, encoding):
    blocks, device = random_blocks(encoding, 70, 512), _native.Device(kernels, 2)
    program, rows, found = _native.Program(device), list(range(70)), padded(70, 512)
    program.finish([program.embed(pack(device, blocks, encoding, 512), 1)])
    program.run(rows, rows, [(0, 0, 70)], [], [], [found])
    assert error(found, decode(blocks, encoding)) < 2e-7


@pytest.mark.parametrize("encoding", ["Q5_0", "MXFP4", "affine4x32", "FP8"])
def test_gates_partial_blocks_and_rows_that_come_in_odd_runs(encoding):
    inputs, blocks = on_the_grid(3, 90), random_blocks(encoding, 2 * 37, 90)
    found = multiply(SETS[0], inputs, blocks, encoding, gated=True, cuts=(5, 40, 41))
    gate, up = np.split(inputs.astype(float) @ decode(blocks, encoding)[:, :90].T, 2, 1)
    assert error(found, gate * up) < 1e-5


@pytest.mark.parametrize("kernels", SETS)
def test_inputs_are_reordered_after_their_norm(kernels):
    inputs, blocks = normal(9, 96), random_blocks("affine4x32", 20, 96)
    order, scales = np.random.default_rng(0).permutation(96), normal(96, seed=1)
    norm = _native.Norm(scales, 0.1, NO_BIAS)
    found = multiply(kernels, inputs, blocks, "affine4x32", norm=norm, order=order.tolist())
    normed = inputs / np.sqrt((inputs**2).mean(1, keepdims=True) + 0.1) * scales
    assert error(found, normed[:, order] @ decode(blocks, "affine4x32").T) < 0.02
