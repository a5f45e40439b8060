"""Native code checks every index that Python hands it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echoic.backends.cpu import _native

from support.native import NO_BIAS, NO_NORM, SETS, as_logits, normal, pack, padded

F32 = _native.Format.float32
DEVICE = _native.Device(SETS[0], 2)
PAGES = _native.Pages(F32, 3, 1, 1, 16, 16)
PROGRAM = _native.Program(DEVICE)
_x = PROGRAM.embed(pack(DEVICE, normal(5, 48)), 1)
_rotation = PROGRAM.rotation([1.0] * 8, [], 1, 0, 1, 0)
_x = PROGRAM.attention(
    _x, _rotation, PAGES, 0, 0, 1, 1, 0, NO_NORM, NO_NORM, NO_BIAS, NO_BIAS, False
)
PROGRAM.finish([PROGRAM.output_rows(_x)])

GOOD = {
    "token": 4,
    "position": 20,
    "first_row": 0,
    "slot": 20,
    "rows": 1,
    "lead_end": 0,
    "begin": 0,
    "end": 21,
    "lead_position": 0,
    "page": 2,
    "gap_start": 0,
    "gap": 0,
    "pages_per_block": 1,
    "output": 0,
}


def run(*features, **changes):
    n = GOOD | changes
    keys = [(n["lead_end"], n["begin"], n["end"], n["lead_position"])]
    kinds = [(keys, [([0, n["page"]], n["gap_start"], n["gap"])], n["pages_per_block"])]
    spans = [(n["first_row"], n["slot"], n["rows"])]
    return PROGRAM.run(
        [n["token"]], [n["position"]], spans, kinds, [n["output"]], [padded(1, 16)], *features
    )


@pytest.mark.parametrize("name", GOOD)
@pytest.mark.parametrize("value", [-1, -(2**31), 2**31 - 1])
def test_a_batch_with_a_wild_number(name, value):
    assert run()
    if name == "lead_position" and value > 0:
        assert run(lead_position=value)  # Only an angle.
        return
    with pytest.raises(ValueError, match=r"range|order|match|cover|short|gap"):
        run(**{name: value})


@settings(max_examples=500)
@given(st.dictionaries(st.sampled_from(list(GOOD)), st.integers(-1, 50), max_size=4))
def test_a_batch_near_the_bounds_runs_or_is_refused(changes):
    """Under the sanitizers, this finds a check that is off by one."""
    try:
        assert run(**changes)
    except ValueError:
        assert changes


def record_experts(count, chosen, width=4, groups=(1, 1)):
    program = _native.Program(DEVICE)
    x = program.embed(pack(DEVICE, normal(2, 3)), 1)
    first, second = pack(DEVICE, normal(8, 3), gated=True), pack(DEVICE, normal(3, width))
    how = (chosen, _native.Routing.softmax, _native.Activation.silu)
    return program.experts(
        x, x, [first] * count, [second] * count, *how, NO_BIAS, 0, 1, NO_BIAS, *groups, x
    )


def join(rows, width):
    program = _native.Program(DEVICE)
    program.finish([program.join_rows(program.features(5), 2)])
    result, features = padded(rows // 2, 10), normal(rows, width)
    program.start([0] * rows, [0] * rows, [(0, 0, rows)], [], [], [result], features)
    while not program.resume(0):
        pass
    return result[:, :10], features


def record(op, width=4, keys=None):
    """Runs `op(program, features)` on three rows."""
    program = _native.Program(DEVICE)
    program.finish([op(program, program.features(width))])
    result, features = padded(3, program.result_width(0)), normal(3, width)
    kinds = [([(0, 0, keys, 0)] * 3, [([0, 1], 0, 0)], 1)] if keys else []
    program.run([0] * 3, [0, 1, 2], [(0, 0, 3)], kinds, [], [result], features)
    return result[:, : program.result_width(0)], features


def cross(program, x):
    rotation = program.rotation([0.0] * 8, [], 1, 0, 1, 0)
    return program.attention(
        x, rotation, PAGES, 0, 0, 1, 1, 0, NO_NORM, NO_NORM, NO_BIAS, NO_BIAS, True
    )


def test_well_formed_signals_and_cross_attention():
    found, features = record(lambda p, x: p.unfold(x, -3, 9))
    signal = np.pad(features.reshape(-1), (3, 2))
    assert np.array_equal(found, [signal[4 * row :][:9] for row in range(3)])
    assert record(lambda p, x: p.log_mel(x, [1.0] * 201), width=320)[0].shape == (3, 2)
    assert record(cross, width=16, keys=32)[0].shape == (3, 16)


def test_well_formed_rows_are_joined_slice_by_slice():
    joined, features = join(rows=3000, width=5)
    assert np.array_equal(joined, features.reshape(-1, 10))


def test_well_formed_experts_are_recorded():
    assert record_experts(count=3, chosen=3) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: run(normal(1, 48), [1]),
        lambda: run(normal(1, 47), [0]),
        lambda: run(normal(1, 48), [0, 0]),
        lambda: run(None, [0]),
        lambda: PROGRAM.resume(1),
        lambda: _native.Program(DEVICE).rotation([1.0], [3], 1, 0, 1, 0),
        lambda: record(lambda p, x: p.log_mel(x, [1.0] * 201)),
        lambda: record(lambda p, x: p.log_mel(x, [1.0] * 200), width=320),
        lambda: record(lambda p, x: p.unfold(x, 0, 0)),
        lambda: record(lambda p, x: p.embed_positions(pack(DEVICE, normal(3, 4)), 1)),
        lambda: record(cross, width=16, keys=33),
        lambda: join(rows=3, width=5),
        lambda: join(rows=4, width=6),
        lambda: run(token=5),
        lambda: run(page=3),
        lambda: run(slot=32),
        lambda: run(end=22),
        lambda: PAGES.copy(0, 3),
        lambda: PAGES.memory(-1),
        lambda: PAGES.memory(10**6),
        lambda: _native.Pages(F32, 1, 1, 1, 578, 16),
        lambda: _native.Pages(F32, 1, 1, 1, 16, 24),
        lambda: _native.Device(SETS[0], 0),
        lambda: DEVICE.new_matrix(F32, 0, 4, False, NO_BIAS),
        lambda: DEVICE.new_matrix(F32, 4, 4, False, normal(3)),
        lambda: DEVICE.pack(pack(DEVICE, normal(2, 2)), np.zeros(8, np.uint8), F32, 2, 1),
        lambda: DEVICE.pack(pack(DEVICE, normal(2, 2)), np.zeros(7, np.uint8), F32, 0, 1),
        lambda: DEVICE.sample(as_logits(normal(1, 9)), [(1, 0.0, 0, 1.0, 0.0, 0, 0, 0, False)]),
        lambda: DEVICE.score(as_logits(normal(1, 9)), [0], [9], [0]),
        lambda: DEVICE.score(normal(2, 9), [0], [0], [0]),
        lambda: record_experts(count=2, chosen=1),
        lambda: record_experts(count=3, chosen=4),
        lambda: record_experts(count=3, chosen=1, width=5),
        lambda: record_experts(count=3, chosen=1, groups=(2, 1)),
        lambda: record_experts(count=3, chosen=1, groups=(3, 4)),
        lambda: record(lambda p, x: p.pick(x, [4])),
        lambda: record(lambda p, x: p.pick(x, [-1])),
        lambda: record(lambda p, x: p.constant(x, [])),
        lambda: record(lambda p, x: p.media_columns(-1, 2)),
        lambda: _native.Program(DEVICE).output_rows(0),
        lambda: PROGRAM.run([], [], [], [([], [], 1)], [], [padded(1, 16)]),
        lambda: PROGRAM.run([], [], [], [([], [], 1)], [], []),
        lambda: PROGRAM.run([], [], [], [([], [], 1)], [], [padded(0, 16)] * 2),
        lambda: PROGRAM.run([], [], [], [], [], [padded(0, 16)]),
        lambda: PAGES.view(2, 1, 16),
        lambda: record(lambda p, x: p.columns(x, 3, 2)),
        lambda: record(lambda p, x: p.columns(x, -1, 2)),
        lambda: record(
            lambda p, x: p.elementwise(x, NO_NORM, 3, _native.Activation.none, 1, -1, -1)
        ),
        lambda: record(
            lambda p, x: p.elementwise(
                x, NO_NORM, 1, _native.Activation.none, 1, p.columns(x, 0, 2), -1
            )
        ),
    ],
)
def test_other_calls(call):
    with pytest.raises(ValueError, match=r"\w"):
        call()
