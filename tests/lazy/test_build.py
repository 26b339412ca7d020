import cubed
import numpy as np
import pytest
from cubed.core.optimization import multiple_inputs_optimize_dag

from tests.support import random
from torchcubed.lazy.blockwise import pointwise, reduce
from torchcubed.lazy.build import Block, Picks, Spans, Stream, chunk_ranges, operation
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.plan.reduction import Reduction

X = random((23, 10), "float64")
WAYS = [{}, {"optimize_graph": False}, {"optimize_function": multiple_inputs_optimize_dag}]


@pytest.fixture
def x(make_spec):
    return cubed.from_array(X, chunks=(4, 3), spec=make_spec(executor_name="single-threaded"))


@pytest.mark.parametrize("options", WAYS)
def test_declared_operations_hold_under_any_optimiser(x, options):
    starts, stops = chunk_ranges(22, 4)
    like = {"dtype": x.dtype, "chunks": (4, 3)}
    steps = operation(
        "diff",
        lambda block: block[1:] - block[:-1],
        Block(x, [Spans(0, starts, stops + 1), 1]),
        shape=(22, 10),
        **like,
    )
    picked = operation(
        "pick", sum, Stream(x, [Picks(0, [[0, 2], [4, 4, 1]]), 1]), shape=(8, 10), **like
    )
    weighted = Reduction(
        lambda a, w: {"total": (a * w[:, None]).sum(0), "weight": w.sum()},
        lambda a, b: {key: a[key] + b[key] for key in a},
        lambda state: state["total"] / state["weight"],
    )
    fields = [("total", "f8"), ("weight", "f8")]
    mean = reduce("mean", weighted, "j", (x, "ij"), (X[:, 0], "i"), state_dtype=fields, dtype="f8")
    mixed = pointwise("fma", lambda a, b, c: a * b + c, x, 2, rechunked(x, (23, 1)), dtype="f8")
    expected = [
        np.diff(X, axis=0),
        np.concatenate([X[:4] + X[8:12], 2 * X[16:20] + X[4:8]]),
        np.average(X, 0, X[:, 0]),
        3 * X,
    ]
    results = cubed.compute(steps, picked, mean, mixed, **options)
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right)


def test_whole_axes_are_given_within_the_bound_or_refused(make_spec):
    x = cubed.ones((1000, 1000), chunks=(10, 1000), spec=make_spec(allowed_mem="1MB"))
    y = with_whole_axes("sort", x, [0])
    assert y.chunksize[0] == 1000 and 6 * y.chunkmem <= 1e6
    with pytest.raises(ValueError, match=r"sort needs a block of shape.*would fit"):
        with_whole_axes("sort", x, [0, 1])
