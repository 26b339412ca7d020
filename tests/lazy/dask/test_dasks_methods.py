"""The methods that lazy arrays share with Dask's give Dask's answers."""

from types import SimpleNamespace

import cubed
import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from torchcubed import lazy
from torchcubed.lazy.lazy_array import LazyArray
from torchcubed.runtime.execution import start_of

VALUES = np.random.default_rng(0).random((7, 6, 4))
CHUNKS = (3, 4, 2)


def smoothed(block):
    return block + np.roll(block, 1, 0) - block.mean()


CALLS = {
    "map_blocks": lambda x: x.map_blocks(smoothed, name="smooth"),
    "map_blocks of two": lambda x: x.map_blocks(np.add, x * 2, dtype=float),
    "map_blocks dropping": lambda x: x.map_blocks(np.sum, axis=0, drop_axis=0),
    "map_blocks with a list": lambda x: x.map_blocks(lambda c, s: c * s.index("b"), [None, "b"]),
    "map_blocks with a grid": lambda x: x.map_blocks(
        lambda c, grid: c * grid.step, SimpleNamespace(shape=(9, 9), step=3)
    ),
    "map_blocks with a table": lambda x: x[0, 0].map_blocks(
        lambda c, table: c * table[1, 2], VALUES[0], dtype=float
    ),
    "map_overlap": lambda x: x.map_overlap(smoothed, 1),
    "map_overlap reflecting": lambda x: x.map_overlap(smoothed, {0: 1, 1: 2}, "reflect"),
    "map_overlap on one axis": lambda x: x.map_overlap(smoothed, (1, 1, 0), {0: "periodic"}),
    "map_overlap filling": lambda x: x.map_overlap(smoothed, depth=1, boundary=0, token="t"),
    "blocks": lambda x: x.blocks[1:, 0],
    "partitions": lambda x: x.partitions[[2, 0]],
    "vindex": lambda x: x.vindex[[0, 6], [5, 1]],
    "vindex after a slice": lambda x: x.vindex[1:, [0, 5, 2], [1, 1, 3]],
    "vindex with a number": lambda x: x.vindex[2, :, [[1], [3]]],
    "vindex with an ellipsis": lambda x: x.vindex[..., [3, 0, 0]],
    "persist": lambda x: x.persist(),
    "topk": lambda x: x.topk(2, axis=0),
    "argtopk": lambda x: x.argtopk(-2),
    "moment": lambda x: x.moment(3, axis=1, ddof=1),
    "shuffle": lambda x: x.shuffle([[4, 0], [1, 6, 2]], axis=0),
    "compute_chunk_sizes": lambda x: x[x > 0.5].compute_chunk_sizes().sum(),
}


@pytest.fixture
def x(lazy_spec):
    return lazy.from_array(VALUES, CHUNKS, spec=lazy_spec())


@pytest.mark.parametrize("name", CALLS)
def test_a_method_stays_ours_and_gives_dasks_answer(x, name):
    result, expected = CALLS[name](x), CALLS[name](da.from_array(VALUES, CHUNKS)).compute()
    assert type(result) is LazyArray and result.shape == expected.shape
    assert_allclose(result, expected)


def test_store_writes_a_region_of_any_target_now_or_later(x):
    in_memory, stored = np.zeros((9, 6, 4)), zarr.zeros((9, 6, 4), chunks=(2, 2, 2))
    x.store(in_memory, regions=(slice(-8, None),))
    later = x.store(stored, regions=(slice(1, 8),), compute=False)
    assert not stored[:].any()
    dask.compute(later)
    assert_array_equal(in_memory, np.pad(VALUES, [(1, 1), (0, 0), (0, 0)]))
    assert_array_equal(stored[:], in_memory)
    assert_array_equal(x.store(np.zeros(x.shape), return_stored=True), VALUES)
    with pytest.raises(ValueError, match="does not fit"):
        x.store(in_memory, regions=(slice(0, 3),))


def test_to_zarr_takes_dasks_arguments(x, tmp_path):
    path = tmp_path / "a.zarr"
    assert_array_equal(x.to_zarr(path, "rain", return_stored=True), VALUES)
    later = x[0].to_zarr(path, component="rain", overwrite=True, compute=False)
    assert zarr.open_array(path, path="rain").shape == x.shape
    assert later.compute() is None
    assert_array_equal(da.from_zarr(path, "rain"), VALUES[0])


def test_scheduler_and_num_workers_choose_the_executor(x):
    workers = []

    class Noting(cubed.Callback):
        def on_compute_start(self, event):
            workers.append(start_of(event).workers_here)

    with Noting():
        assert_array_equal((x + 1).compute(scheduler="threads", num_workers=3), VALUES + 1)
        (x + 1).persist(scheduler="synchronous")
    assert workers == [3, 1]
    with pytest.raises(ValueError, match="neither a Dask Client"):
        x.compute(scheduler="thraeds")


def test_chunks_of_unknown_length_are_left_to_dask(x):
    large = x[:, 0, 0].map_blocks(lambda c: c[c > 0.5], chunks=(np.nan,), dtype=float)
    assert_array_equal(large.compute(), VALUES[:, 0, 0][VALUES[:, 0, 0] > 0.5])
