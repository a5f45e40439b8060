import numpy as np
import pytest

from echoic.backends.cpu import _native
from echoic.graph.attention import Chunked, Full, Window

from support.native import NO_BIAS, NO_NORM, SETS, normal, pack, padded
from support.references import attention as reference
from support.references import frequencies

BLOCK = 32


def attend(kernels, qkv, kind, heads, kv_heads, cuts, *, format="float16", start=0, threads=2):
    """Runs the rows in chunks that end at `cuts`, on shuffled pages that were full of NaN."""
    length, size = len(qkv), qkv.shape[1] // (heads + 2 * kv_heads)
    device = _native.Device(kernels, threads)
    table = np.random.default_rng(0).permutation(-(-length // BLOCK)).tolist()
    pages = _native.Pages(_native.Format[format], len(table), 1, kv_heads, size, BLOCK)
    for page in table:
        pages.memory(page)[:] = 0xFF
    program = _native.Program(device)
    x = program.embed(pack(device, qkv), 1)
    rotation = program.rotation(frequencies(size).tolist(), [], 1, 0, 1, 0)
    x = program.attention(
        x, rotation, pages, 0, 0, heads, size**-0.5, 0, NO_NORM, NO_NORM, NO_BIAS, NO_BIAS, False
    )
    program.finish([program.output_rows(x)])
    result = padded(length, heads * size)
    for first, end in zip([0, *cuts], [*cuts, length], strict=True):
        slots = list(range(first, end))
        kinds = [(list(map(kind.keys, slots)), [(table, 0, 0)], 1)]
        positions, rows = [start + slot for slot in slots], list(range(len(slots)))
        program.run(slots, positions, [(0, first, len(slots))], kinds, rows, [result[first:end]])
    return result[:, : heads * size]


@pytest.mark.parametrize("kind", [Full(), Window(70), Window(270, 3), Chunked(100)], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(1, 1, 2), (6, 2, 64), (7, 1, 20)])
def test_every_set_and_every_cut_equals_portable_which_is_right(kind, heads, kv_heads, size):
    qkv, shape = normal(330, (heads + 2 * kv_heads) * size), (kind, heads, kv_heads)
    expected = reference(qkv, *shape)
    for format, error in (("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2), ("int8", 6e-2)):
        portable = attend("portable", qkv, *shape, [], format=format, threads=1)
        assert np.abs(portable - expected).max() < error
        for kernels in SETS:
            cuts = [1, 15, 33, 255, 256, 257, 300, 328, 329]
            assert np.array_equal(attend(kernels, qkv, *shape, cuts, format=format), portable)


def test_rotation_is_right_at_position_a_million():
    qkv = normal(20, 3 * 64)
    far = attend(SETS[0], qkv, Full(), 1, 1, [], format="float32", start=10**6)
    assert np.abs(far - reference(qkv, Full(), 1, 1)).max() < 1e-5
