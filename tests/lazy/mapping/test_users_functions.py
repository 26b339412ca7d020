import cubed
import numpy as np
import pytest

from tests.lazy.algebra.cases import check
from tests.support import random
from torchcubed import lazy

X = random((5, 6), "float64")


@pytest.fixture
def x(lazy_spec):
    return cubed.from_array(X, chunks=(4, 4), spec=lazy_spec())


def test_several_outputs_come_from_one_call_for_each_chunk(x):
    calls = []

    def split(block, scale):
        calls.append(block.shape)
        return block.mean(-1), (block * scale).astype("f4")

    mean, scaled = lazy.apply_gufunc(split, "(i)->(),(i)", x, output_dtypes=["f8", "f4"], scale=2)
    check([("mean", mean, X.mean(-1)), ("scaled", scaled, (X * 2).astype("f4"))])
    assert sorted(calls) == [(1, 6), (4, 6)]


def test_core_dimensions_may_be_anywhere(x):
    gufunc = lazy.apply_gufunc
    first = gufunc(lambda v: v[..., :2] > 0.5, "(i)->(j)", x, axes=[0, 0])
    kept = gufunc(lambda v: v.sum(-1), "(i)->()", x, axis=0, keepdims=True)
    dots = gufunc(np.dot, "(i),(i)->()", x, X[0], vectorize=True)
    low, high = gufunc(lambda v: (min(v, 0.5), v > 0.5), "()->(),()", x, vectorize=True)
    along = lazy.apply_along_axis(lambda v, k: np.outer(v[:2], [1, k, 3]), 0, x, 2)
    pairs = [
        ("first", first, X[:2] > 0.5),
        ("kept", kept, X.sum(0, keepdims=True)),
        ("dots", dots, X @ X[0]),
        ("low", low, np.minimum(X, 0.5)),
        ("high", high, X > 0.5),
        ("along", along, np.apply_along_axis(lambda v: np.outer(v[:2], [1, 2, 3]), 0, X)),
    ]
    check(pairs, on_torch=False)


def test_a_core_that_cannot_fit_is_refused(lazy_spec):
    x = cubed.ones((2, 10**6), chunks=(2, 1000), spec=lazy_spec(allowed_mem="1MB"))
    with pytest.raises(ValueError, match=r"shape \(1000000,\) at once.*would fit"):
        lazy.apply_gufunc(np.sort, "(i)->(i)", x, output_dtypes=float)


def test_map_blocks_serves_any_chunks(x):
    blocks, other = lazy.map_blocks, cubed.from_array(X, chunks=(2, 5), spec=x.spec)
    rows = cubed.from_array(X, chunks=(4, 6), spec=x.spec)
    sums = blocks(lambda b: b.sum(1, keepdims=True), rows, dtype="f8", chunks=(4, 1))
    place = blocks(lambda b, block_id: b[0] * 0 + block_id[1], x, dtype="f8", drop_axis=0)
    made = blocks(lambda _, block_id: block_id[0], dtype=int, chunks=((2, 1),), spec=x.spec)
    table = blocks(lambda b, t: b * 0 + t.sum(), x, X[0], dtype="f8")
    pairs = [
        ("short last chunk", sums, X.sum(1, keepdims=True)),
        ("unlike chunks", blocks(lambda a, b: a + b, x, other, dtype="f8"), 2 * X),
        ("ufunc", blocks(np.add, x, X, dtype="f8"), 2 * X),
        ("dropped", blocks(lambda b: b.sum(0), x, dtype="f8", drop_axis=0), X.sum(0)),
        ("new", blocks(lambda b: b[:, None], x, dtype="f8", new_axis=1), X[:, None]),
        ("block_id", place, [0.0, 0, 0, 0, 1, 1]),
        ("no inputs", made, [0, 0, 1]),
        ("one chunk", table, np.full_like(X, X[0].sum())),
    ]
    check(pairs)


def test_map_blocks_names_the_right_chunks(x):
    halved = lazy.map_blocks(lambda b: b[::2], x, dtype="f8", chunks=(2, 4))
    with pytest.raises(ValueError, match="length 1 along axis 0 for the short chunk 1, not 2"):
        halved.compute()


@pytest.mark.parametrize("then", [lambda y: y, lambda y: lazy.map_blocks(np.negative, y)])
def test_map_blocks_refuses_a_tuple(x, then):
    with pytest.raises(ValueError, match="apply_gufunc"):
        then(lazy.map_blocks(lambda b: (b, b + 1), x, dtype="f8")).compute()


@pytest.mark.parametrize("vectorize", [False, True])
def test_output_sizes_may_change_an_inputs_dimension(vectorize, lazy_spec):
    a = np.arange(20).reshape(4, 5)
    x, how = cubed.from_array(a, chunks=3, spec=lazy_spec()), {"vectorize": vectorize}
    result = cubed.apply_gufunc(lambda v: v[..., :2], "(i)->(i)", x, output_sizes={"i": 2}, **how)
    np.testing.assert_array_equal(result.compute(), a[:, :2])
