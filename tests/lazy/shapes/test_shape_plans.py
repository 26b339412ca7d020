"""What the plans of indexing and reshaping read, and that they keep within the bound."""

import itertools
import math

import cubed
import numpy as np
import pytest

from tests.support import random, stored
from torchcubed import lazy
from torchcubed.plan.declared import Declared

RNG = np.random.default_rng(0)


def operations(x):
    pipelines = (pipeline for _, pipeline in x._plan.dag.nodes(data="pipeline") if pipeline)
    functions = (getattr(p.config.function, "func", p.config.function) for p in pipelines)
    return [each for each in functions if isinstance(each, Declared)]


def elements_read(x, source=None):
    """By all the tasks of all its operations, from every array or just from `source`."""
    return sum(
        math.prod(its.grid.shape(coords))
        for op in operations(x)
        for read, its in zip(op.reads, op.sources, strict=True)
        if source is None or read.name == source.name
        for position in itertools.product(*map(range, op.counts))
        for coords in read.chunks(position)
    )


@pytest.fixture
def from_store(tmp_path, lazy_spec):
    names = itertools.count()

    def make(values, chunks, allowed_mem="500MB"):
        path = stored(tmp_path / str(next(names)), values, chunks)
        return cubed.from_zarr(path, spec=lazy_spec(allowed_mem=allowed_mem))

    return make


def test_a_slice_of_millions_of_chunks_reads_only_its_own(lazy_spec):
    x = cubed.ones((20_000, 20_000), chunks=10, spec=lazy_spec())
    part = x[15:25, -1:-11:-3]
    assert elements_read(part) == 200
    assert part.tolist() == [[1] * 4] * 10


def test_points_read_only_the_chunks_that_hold_them(from_store):
    values = random((60, 60))
    x = from_store(values, (10, 10))
    assert elements_read(np.diagonal(x), x) == 6 * 100
    np.testing.assert_array_equal(np.diagonal(x), values.diagonal())


@pytest.mark.parametrize("repeats", [False, True])
def test_a_shuffle_does_not_read_every_chunk_for_every_chunk(from_store, repeats):
    values = random((3000, 16))
    x = from_store(values, (60, 16), "60kB")
    index = RNG.choice(3000, 2990, replace=repeats)
    assert elements_read(x[index]) < 12 * x.size  # one stage would read 35 times the array
    np.testing.assert_array_equal(x[index], values[index])


def test_a_sparse_selection_in_any_order_reads_the_array_about_once(from_store):
    values, index = random((20_000,)), RNG.integers(0, 20_000, 1000)
    x = from_store(values, (500,))
    assert elements_read(x[index], x) <= 2 * x.size
    np.testing.assert_array_equal(x[index], values[index])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_gather_is_built_in_the_chunks_of_what_it_meets(from_store, reverse):
    values, means, months = random((100, 3, 4)), random((12, 4, 3)), np.arange(100) // 7 % 12
    x, spread = from_store(values, (8, 3, 4)), from_store(means, (5, 4, 3))[months].mT
    total = spread + x if reverse else x + spread
    assert total.chunks == x.chunks
    assert "rechunk" not in [op.label for op in operations(total)]
    np.testing.assert_array_equal(total, values + means[months].mT)


def test_a_rechunked_slice_is_one_operation(from_store):
    values = random((100, 4))
    part = from_store(values, (10, 4))[3:].rechunk((25, 4))
    assert len(operations(part)) == 1 and part.chunksize == (25, 4)
    np.testing.assert_array_equal(part, values[3:])


@pytest.mark.parametrize("shape", [(48, 2, 6, 8), (96, 48), (-1,), (2, 48, 2, 3, 8)])
def test_a_reshape_that_the_chunks_allow_moves_nothing(lazy_spec, shape):
    x = cubed.ones((96, 6, 8), chunks=(48, 6, 8), spec=lazy_spec())
    assert not any(read.is_streamed for op in operations(x.reshape(shape)) for read in op.reads)


@pytest.mark.parametrize("chunks", [(200, 4, 5), (200, 1, 2), (7, 40, 3), (1, 4, 5)])
@pytest.mark.parametrize("allowed_mem", ["400kB", "500MB"])
def test_maps_become_time_series_with_each_chunk_read_once(
    lazy_spec, tmp_path, chunks, allowed_mem
):
    path = stored(tmp_path / "maps", np.zeros((200, 40, 50), "f4"), (8, 40, 50))
    x = cubed.from_zarr(path, spec=lazy_spec(allowed_mem=allowed_mem))
    series = x.rechunk(chunks)
    assert series.chunksize == chunks
    assert elements_read(series, x) == x.size or chunks[0] == 7  # which straddles the old chunks
    series.plan().validate()


def test_an_array_in_memory_is_given_other_chunks_with_no_copy(lazy_spec):
    values, spec = random((40, 40)), lazy_spec(allowed_mem="5kB")
    for x in (cubed.from_array(values, -1, spec=spec), cubed.asarray(values, spec=spec)):
        assert not operations(x.rechunk((40, 4)))
        np.testing.assert_array_equal(x.rechunk((40, 4)), values)


def test_many_parts_are_joined_with_few_operands_to_an_operation(lazy_spec):
    spec = lazy_spec(allowed_mem="20kB")
    parts = [random((1 + seed % 4, 50), seed=seed) for seed in range(150)]
    joined = np.concatenate([cubed.asarray(part, spec=spec) for part in parts])
    assert max(len(op.reads) for op in operations(joined)) <= 32
    np.testing.assert_array_equal(joined, np.concatenate(parts))


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


ROWS, COLUMNS = RNG.integers(0, 200, (2, 6000))
LARGE = {
    "ravel": lambda x, i: x.ravel(),
    "long rows": lambda x, i: x.reshape(2, -1),
    "many long rows": lambda x, i: x.reshape(10, -1),
    "other rows": lambda x, i: x.reshape(125, -1, order="F"),
    "mask": lambda x, i: x[x > 0.3],
    "nonzero": lambda x, i: np.flatnonzero(x > 0.9),
    "points": lambda x, i: x[ROWS, COLUMNS],
    "lazy rows": lambda x, i: x[i],
    "lazy lanes": lambda x, i: np.take_along_axis(x, i[None], 0),
    "repeat": lambda x, i: np.repeat(x[:3], 60, axis=0),
    "tile": lambda x, i: np.tile(x[:5], (3, 9)),
    "roll": lambda x, i: np.roll(x, (7, -50), (0, 1)),
    "assign mask": lambda x, i: assigned(x, x > 0.5, -x[x > 0.5]),
    "assign points": lambda x, i: assigned(x, (ROWS % 20, COLUMNS), np.arange(6000)),
    "assign lazy rows": lambda x, i: assigned(x, i, x[::-1]),
}


@pytest.mark.parametrize("name", LARGE)
def test_an_array_larger_than_the_bound(from_store, name):
    values, index = random((200, 200), "f8"), ROWS[:200]
    x = from_store(values, (30, 36), "150kB")
    result = LARGE[name](x, cubed.from_array(index, chunks=64, spec=x.spec))
    np.testing.assert_array_equal(result, LARGE[name](values, index))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.reshape(-1),
        lambda x: x.reshape(50, -1, 125),
        lambda x: x.T.reshape(10_000, -1),
        lambda x: np.repeat(x, 1000, axis=1),
        lambda x: np.tile(x, 100),
        lambda x: np.broadcast_to(x[0], (1000, 10_000, 50_000)),
        lambda x: np.concatenate([x.astype("i1"), x[3:].astype("c16")]),
        lambda x: x[RNG.permutation(20_000)],
        lambda x: x[lazy.arange(20_000, spec=x.spec)[::-1]],
        lambda x: np.diag(x[0]),
    ],
)
def test_plans_for_gigabytes_fit(lazy_spec, call):
    x = cubed.ones((20_000, 50_000), chunks=(1500, 1500), spec=lazy_spec(allowed_mem="200MB")) + 1
    pipelines = call(x)._plan.dag.nodes(data="primitive_op")
    assert max(op.projected_mem for _, op in pipelines if op) <= 200e6
