"""Views and writes in place, over deferred evaluation."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import torchcubed as xp
from tests.array_api.compare import assert_same, tier
from torchcubed.array_api.array import node_of, wrap
from torchcubed.kernels import record

DEFERRED_OR_NOT = pytest.mark.parametrize("mode", ["at once", "eager"])
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)

VIEWS = {
    "slice": lambda m, x: x[1:, ::2],
    "reversed": lambda m, x: x[::-1, 2::-2],
    "row": lambda m, x: x[1],
    "0-d": lambda m, x: x[1, 2, ...],
    "transpose": lambda m, x: x.T[1:],
    "reshape": lambda m, x: m.reshape(x, (2, 6))[1],
    "reshape of reversed": lambda m, x: m.reshape(m.flip(x), (-1,))[2:7],
    "reshape that copies": lambda m, x: m.reshape(x.T, (-1,)),
    "new axis": lambda m, x: m.expand_dims(x, 1),
    "imag": lambda m, x: m.imag(x[::-1]),
    "gather": lambda m, x: x[[0, 2]],
    "copy": lambda m, x: copy.copy(x),
}


@DEFERRED_OR_NOT
@pytest.mark.parametrize("name", VIEWS)
def test_views_share_writes_as_numpys_do(mode, name):
    def program(m):
        x = m.reshape(m.arange(12), (3, 4)) * (1 + 2j)
        part = VIEWS[name](m, x)
        before = part + 0
        part += 100
        midway = x + 0
        x[1] = -1
        x *= 2
        return x, part, before, midway

    with tier(mode):
        for ours, theirs in zip(program(xp), program(np), strict=True):
            assert_same(ours, theirs)


@st.composite
def shapes_and_keys(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3))
    key = []
    for n in shape[: draw(st.integers(0, len(shape)))]:
        positions = st.integers(-n - 1, n)
        parts = [
            st.slices(n),
            positions,
            st.lists(positions, min_size=1, max_size=2),
            arrays.arrays("int8", st.sampled_from([(), (2, 1)]), elements=positions),
            arrays.arrays(bool, n),
        ]
        key.append(draw(st.one_of(parts)))
    for extra in draw(st.lists(st.sampled_from([None, ..., True, False]), max_size=2)):
        key.insert(draw(st.integers(0, len(key))), extra)
    return shape, tuple(key)


@QUICK
@given(shapes_and_keys(), st.booleans())
def test_any_index_reads_and_writes_as_in_numpy(shape_and_key, fill):
    shape, key = shape_and_key
    a = np.arange(np.prod(shape, dtype=int), dtype="uint16").reshape(shape)
    with tier("eager"):
        x = xp.asarray(a)
        try:
            expected = a[key].copy()
        except IndexError:
            with pytest.raises(IndexError):
                x[key]
            return
        assert_same(x[key], expected)
        value = 99 if fill else 100 + np.arange(expected.size).reshape(expected.shape)
        x[key] = value
        a[key] = value
        assert_same(x, a)


@DEFERRED_OR_NOT
def test_elements_and_overlapping_parts_are_read_before_they_are_written(mode):
    with tier(mode):
        x = xp.arange(5)
        x[0], x[4] = x[4], x[0]
        x[1:] = x[:-1]
        assert_same(x, [4, 4, 1, 2, 3])


def test_of_repeated_writes_the_last_stays():
    x = xp.zeros(2)
    x[np.arange(100_000) % 2] = xp.arange(100_000)
    assert_same(x, [99_998.0, 99_999.0])


def test_a_masked_write_is_deferred():
    with tier("eager") as task:
        x = xp.asarray([1.0, -2.0])
        x[x < 0] = 0
        assert not task.modes
        assert_same(x, [1.0, 0.0])


def test_filling_an_empty_array_is_in_place_and_computes_nothing():
    with tier("eager") as task:
        out = xp.empty((4, 3), dtype="int64")
        address = node_of(out).tensor.data_ptr()
        for row in range(4):
            out[row : row + 1] = xp.asarray([[row] * 3])
        assert node_of(out).tensor.data_ptr() == address
    assert task.mode == "copy"
    assert_same(out, np.repeat(np.arange(4), 3).reshape(4, 3))


WRITES = {
    "item": lambda x: x.__setitem__(0, 9),
    "operator": lambda x: x.__iadd__(8),
    "tensor": lambda x: x.tensor.fill_(9),
    "numpy": lambda x: np.asarray(x).fill(9),
    "dlpack": lambda x: np.from_dlpack(x).fill(9),
}


@pytest.mark.parametrize("name", WRITES)
def test_no_write_reaches_a_shared_node_or_a_pending_result(name):
    shared = record.from_host(np.ones(3), copy=True)
    with tier("eager"):
        owned = xp.empty(3)
        owned[:2], owned[2] = 1, 1
        for x in (wrap(shared), owned):
            pending, snapshot = x * 2, xp.asarray(x[:2], copy=True)
            WRITES[name](x)
            assert float(x[0]) == 9
            assert_same(pending, [2.0] * 3)
            assert_same(snapshot, [1.0] * 2)
    assert shared.tensor.tolist() == [1] * 3


@pytest.mark.parametrize("export", [np.asarray, lambda x: x.tensor])
def test_exported_memory_stays_shared_but_pending_results_do_not(export):
    with tier("eager"):
        x = xp.zeros(2)
        outside = export(x)
        pending = x + 1
        outside[0] = 5
        x += 1
        assert outside.tolist() == [6, 1]
        assert_same(pending, [1.0, 1.0])


def test_numpy_operands_are_read_at_the_call():
    with tier("eager"):
        values = np.ones(2)
        pending = xp.zeros(2) + values
        values[:] = 7
        assert_same(pending, [1.0, 1.0])


def test_a_broadcast_view_follows_its_source_and_is_read_only():
    x = xp.zeros(2)
    wide = xp.broadcast_to(x, (2, 2))
    x[0] = 1
    assert_same(wide, [[1.0, 0.0]] * 2)
    with pytest.raises(ValueError, match="read-only"):
        wide[0] = 3


def test_an_operator_in_place_rebinds_what_numpy_gives_as_a_scalar():
    total = first = xp.sum(xp.arange(4))
    total /= 4
    assert (float(total), int(first)) == (1.5, 6)
    array = alias = xp.asarray(1)
    array += 1
    assert int(alias) == 2


def test_asarray_shares_memory_outside_a_task():
    tensor, values = torch.zeros(2), np.zeros(2)
    xp.asarray(tensor)[0] = xp.asarray(values)[0] = 1
    assert tensor.tolist() == values.tolist() == [1, 0]
    with pytest.raises(ValueError, match="copy"):
        xp.asarray(values, dtype="int8", copy=False)


@pytest.mark.parametrize("dtype", ["uint64", "bfloat16", "complex64"])
def test_a_pending_view_pickles(dtype):
    with tier("eager"):
        x = (xp.ones((2, 3), dtype=dtype) + xp.asarray([0, 1, 2], dtype=dtype))[:, ::-1]
        assert_same(pickle.loads(pickle.dumps(x)), np.array([[3, 2, 1]] * 2).astype(dtype))
