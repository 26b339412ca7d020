"""What shares writes with what, against NumPy."""

import copy
import gc
import operator
import pickle
import weakref

import cubed
import numpy as np
import pytest
import torch

from tests.support import LONG
from torchcubed import lazy
from torchcubed.lazy.write_through import owner_of

V = np.arange(12.0).reshape(4, 3)


def _key(random, shape):
    def part(n):
        ends = [None, *range(n + 1)]
        step = [1, 1, 2, -1][random.integers(4)]
        cut = slice(ends[random.integers(2)], ends[-random.integers(2)], step)
        return int(random.integers(-n, n)) if n and random.random() < 0.3 else cut

    parts = [part(n) for n in shape[: random.integers(len(shape) + 1)]]
    return (*[None] * (random.random() < 0.2), *parts, ...)


def _derivation(random, shape):
    """A view or a copy. NumPy's copies are put in C order, which is a lazy array's."""
    key, order = _key(random, shape), tuple(random.permutation(len(shape)).tolist())
    choices = [
        *[lambda a: a[key]] * 4,
        lambda a: a.transpose(order),
        lambda a: a.T,
        lambda a: a.reshape(-1),
        lambda a: a.reshape(shape[::-1]),
        lambda a: a.ravel(),
        lambda a: a.flatten(),
        lambda a: np.squeeze(a),
        lambda a: np.atleast_2d(a),
        lambda a: np.flip(a[None]),
        lambda a: np.rot90(np.atleast_2d(a), 3),
        lambda a: np.array_split(a[..., None], 2)[0],
        lambda a: a.view("uint64").view("int64"),
        lambda a: a.real,
        lambda a: a.copy(),
        lambda a: (a[None] + 0).copy(),
        lambda a: a[None][[0]].copy(),
    ]
    return choices[random.integers(len(choices))]


def _write(random, shape):
    key, values = _key(random, shape), random.integers(100, size=shape)
    choices = [
        lambda a: operator.setitem(a, key, values[key]),
        lambda a: operator.setitem(a, key, operator.iadd(a[key], 7)),
        lambda a: operator.setitem(a, a % 2 == 0, -1),
        lambda a: operator.isub(a[...], values),
        lambda a: a.fill(3),
        lambda a: np.copyto(a, np.flip(a)),
        lambda a: np.add(a, 1, out=a, where=values > 50),
        lambda a: a[None].sort(),
    ]
    return choices[random.integers(len(choices))]


@pytest.mark.parametrize("seed", range(500 if LONG else 25))
def test_random_views_and_writes(seed, lazy_spec):
    random = np.random.default_rng(seed)
    values = random.integers(100, size=(2, 4, 3)[random.integers(2) :])
    pairs = [(values, cubed.from_array(values, chunks=3, spec=lazy_spec()))]
    for _ in range(9):
        theirs, ours = pairs[random.integers(len(pairs))]
        if random.random() < 0.6:
            derive = _derivation(random, theirs.shape)
            pairs.append((derive(theirs), derive(ours)))
        else:
            write = _write(random, theirs.shape)
            write(theirs), write(ours)
    results = cubed.compute(*(ours for _, ours in pairs))
    for (theirs, ours), result in zip(pairs, results, strict=True):
        np.testing.assert_array_equal(np.asarray(result), theirs, strict=True)
        assert np.shares_memory(ours, pairs[-1][1]) == np.shares_memory(theirs, pairs[-1][0])


PROGRAMS = [
    "for row in x: row += 1",
    "x[0], x[1] = x[1], x[0]",
    "y = x[0, 0]; y += 1",
    "y = x[:, 0]\nfor i, each in enumerate(y[:3]): y[i + 1] += each",
    "y = np.broadcast_to(x, (2, 4, 3)); x[0] = 9",
    "y = x.diagonal(); x += 1",
    "y = np.lib.stride_tricks.sliding_window_view(x, 2, 0); x[1] = 0",
    "np.einsum('ii->i', x[1:])[:] = -1",
    "y = np.einsum('ij->i', x); y[0] = -1",
    "y = x * 1j; y.real[0] = 4; y.imag += 1; y[1].imag = 0",
    "np.unstack(x, axis=1)[1][2] = 0; np.atleast_3d(x, x + 1)[0][0] = 7",
    "np.fill_diagonal(x[1:], 0); np.add.at(x.T, 0, 1)",
    "np.put_along_axis(x.T, np.zeros((3, 1), int), 5, 1)",
    "x.T.reshape(-1, order='F')[1] = 8; x.T.reshape(-1)[2] = 8",
    "y = x.T[::-1].ravel('K'); x.T.ravel('K')[1] = 8; x.T.reshape(-1, order='A')[2] = 7",
    "y = np.squeeze(x[:1, :1]); y += 1",
    "y = x.sum(); z = y; z += 1",
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(program, lazy_spec):
    theirs, ours = {"x": V.copy()}, {"x": cubed.asarray(V, chunks=2, spec=lazy_spec())}
    for names in (theirs, ours):
        exec(program, {"np": np}, names)
    for name in theirs.keys() & {"x", "y"}:
        np.testing.assert_array_equal(np.asarray(ours[name]), theirs[name])


def test_fields_of_records(lazy_spec):
    x = cubed.asarray(np.zeros(3, [("a", "i4"), ("b", "f8")]), chunks=2, spec=lazy_spec())
    x["a"][1] = 5
    x["b"] = 2
    assert x.tolist() == [(0, 2), (5, 2), (0, 2)]


def test_torchs_views_and_copies(lazy_spec):
    x = cubed.zeros((1, 2), spec=lazy_spec())
    torch.transpose(x, 0, 1)[0] = 1
    torch.flip(x, [1])[0] = 2
    assert x.tolist() == [[1, 0]]


def test_a_write_that_a_view_cannot_hold_is_refused(lazy_spec):
    row = cubed.ones((2, 2), dtype=int, spec=lazy_spec())[0]
    with pytest.raises(TypeError, match="view"):
        row /= 2


def test_a_write_to_a_read_only_view_changes_it_alone(lazy_spec):
    x = cubed.zeros(2, spec=lazy_spec())
    wide = np.broadcast_to(x, (2, 2))
    wide[0, 0] = 1
    x[1] = 2
    assert (x.tolist(), wide.tolist()) == ([0, 2], [[1, 0], [0, 0]])


@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_duplicate_of_a_view_has_its_values_and_no_tie(duplicate, lazy_spec):
    x = cubed.zeros((2, 2), spec=lazy_spec())
    row = x[0]
    x[0] = 1
    twin = duplicate(row)
    twin[0] = 2
    assert (twin.tolist(), row.tolist()) == ([2, 1], [1, 1])


def test_a_base_does_not_keep_its_views_alive(lazy_spec):
    x = cubed.zeros((2, 2), spec=lazy_spec())
    row = weakref.ref(x[0])
    gc.collect()
    assert row() is None


# Arguments with which a function may have nothing to do.
IDLE = [(), (0,), (1,), (-1,), ([],), ((),), (None,), (0, 0), (1, 0), ([], 0), (V.dtype,)]
# NumPy hands back the operand itself where there is nothing to do, though it promises a new array.
NEW_ALL_THE_SAME = {"diff", "fft2", "fftn", "ifft2", "ifftn", "matrix_power"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("chapter", ["", "fft", "linalg"])
def test_every_function_shares_just_where_numpys_does(chapter, lazy_spec, monkeypatch):
    ours, theirs = (getattr(each, chapter) if chapter else each for each in (lazy, np))
    values = np.eye(2)
    x, compared = cubed.asarray(values, spec=lazy_spec()), 0
    monkeypatch.setattr(cubed.core.plan.FinalizedPlan, "execute", None)
    for name in sorted(set(ours.__all__) - NEW_ALL_THE_SAME):
        function = getattr(theirs, name, None)
        if not callable(function) or isinstance(function, type | np.ufunc):
            continue
        for is_listed, rest in [(True, ()), *((False, each) for each in (*IDLE, (x.shape,)))]:
            try:
                wanted = function([values] if is_listed else values, *rest)
                got = getattr(ours, name)([x] if is_listed else x, *rest)
            except Exception:  # not a call of this function, or one that computes
                continue
            wanted, got = (r if isinstance(r, list | tuple) else [r] for r in (wanted, got))
            for array, result in zip(wanted, got, strict=False):
                if isinstance(result, cubed.Array) and result.size:
                    compared += 1
                    assert (owner_of(result) is x) == np.shares_memory(array, values), (name, rest)
    assert compared > 10
