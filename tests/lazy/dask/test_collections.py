"""Lazy arrays as Dask's arrays and collections, and Dask's arrays as sources."""

import operator
import pickle
import subprocess
import sys
import tracemalloc

import cubed
import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import torchcubed
from torchcubed import lazy
from torchcubed.lazy.lazy_array import LazyArray

VALUES = np.arange(48.0).reshape(8, 6)
calls = []


def counted(chunk):
    calls.append(chunk.shape)
    return chunk


@pytest.fixture
def x(lazy_spec):
    calls.clear()
    return lazy.from_array(VALUES, chunks=(2, 3), spec=lazy_spec())


def busy_dask_array(values=VALUES, chunks=(2, 3)):
    """One that does more than wrap its values."""
    return da.from_array(values, chunks).map_blocks(counted, meta=values[:0, :0])


def dask_reasons(report):
    return [each.reason for each in report.fallbacks if each.function == "dask"]


def test_an_array_made_before_dask_is_imported_passes_for_dasks_afterwards():
    program = """if True:
        import sys, torchcubed
        x = torchcubed.lazy.ones(4, chunks=2)
        assert float(x.map_blocks(abs).persist().sum()) == 4 and "dask" not in sys.modules
        import dask.array
        assert isinstance(x, dask.array.Array) and dask.compute(x)[0].tolist() == [1] * 4
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_it_inherits_nothing_from_dask_and_pickles_as_itself(x):
    assert isinstance(x, da.Array) and isinstance(x, cubed.Array) and dask.is_dask_collection(x)
    assert da.Array not in type(x).__mro__
    copy = pickle.loads(pickle.dumps(x + 1))
    assert type(copy) is LazyArray
    assert_array_equal(copy, VALUES + 1)
    assert not isinstance(cubed.ones(2), da.Array)


@pytest.mark.parametrize("how", ["compute", "persist", "delayed"])
def test_arrays_that_dask_computes_together_share_one_computation(x, how):
    shared = x.map_blocks(counted, dtype=x.dtype)
    arrays = [shared + 1, shared.mean(axis=0), shared.sum()]
    with torchcubed.Report() as report:
        if how == "delayed":
            results = dask.delayed(list)(arrays).compute()
        else:
            results = getattr(dask, how)(*arrays)
    assert len(report._runs) == 1 and not dask_reasons(report)
    kinds = LazyArray if how == "persist" else np.ndarray | np.float64
    assert all(isinstance(each, kinds) for each in results)
    for result, expected in zip(results, [VALUES + 1, VALUES.mean(0), VALUES.sum()], strict=True):
        assert_array_equal(result, expected)
    assert len(calls) == x.npartitions


@pytest.mark.parametrize("optimize_graph", [True, False])
def test_results_keep_their_order_among_dasks_own_and_other_specs(x, lazy_spec, optimize_graph):
    other = lazy.full(3, 7, spec=lazy_spec(allowed_mem="300MB"))
    text = lazy.asarray(np.array(["a", None], object), spec=x.spec)
    results = dask.compute(x, da.ones(2), other, x[:0], text, optimize_graph=optimize_graph)
    expected = VALUES, [1, 1], [7, 7, 7], VALUES[:0], ["a", None]
    for result, values in zip(results, expected, strict=True):
        assert_array_equal(result, values)


def test_a_graph_of_dasks_computes_only_the_chunks_that_it_reads_and_is_reported(x):
    theirs = da.blockwise(np.add, "ij", x.map_blocks(counted, dtype=float), "ij", x, "ij")
    x[:] = 0  # the graph keeps the values that it was given
    with torchcubed.Report() as report:
        assert_array_equal(theirs[2:4].compute(), 2 * VALUES[2:4])
    assert len(calls) == 2 and len(report._runs) == 1
    assert "outside allowed_mem" in dask_reasons(report)[0]


def test_a_result_beyond_allowed_mem_reaches_dask_through_the_work_directory(lazy_spec, tmp_path):
    big = lazy.arange(10**6, chunks=30_000, spec=lazy_spec(allowed_mem="4MB", reserved_mem=0))

    def stored(chunk):
        return np.array([len(list(tmp_path.glob("work/persisted-*"))), chunk.sum()])

    found = da.map_blocks(stored, big[1:], chunks=(2,), dtype=int).compute().reshape(-1, 2)
    assert found[:, 0].all() and found[:, 1].sum() == sum(range(10**6))


def test_delayed_chunks_compute_only_what_is_asked(x):
    parts = x.map_blocks(counted, dtype=x.dtype).to_delayed()
    assert parts.shape == x.numblocks
    first, second = dask.compute(parts[1, 0], parts[3, 0])
    assert_array_equal([first, second], [VALUES[2:4, :3], VALUES[6:, :3]])
    assert len(calls) == 2


COMBINATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "lt": operator.lt,
    "eq": operator.eq,
    "matmul": lambda a, b: a @ b.T,
    "ufunc": np.hypot,
    "where": lambda a, b: np.where(a > 9, a, b),
    "concatenate": lambda a, b: np.concatenate([a, b]),
    "stack": lambda a, b: np.stack((a, b), axis=1),
    "einsum": lambda a, b: np.einsum("ij,ij->i", a, b),
    "average": lambda a, b: np.average(a, axis=0, weights=b + 1),
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_a_dask_array_combines_with_ours_either_way_round(x, name):
    combine, d = COMBINATIONS[name], busy_dask_array(VALUES[::-1], ((3, 0, 5), (6,)))
    results = combine(x, d), combine(d, x)
    assert [type(each) for each in results] == [LazyArray] * 2 and not calls
    assert_allclose(results[0], combine(VALUES, VALUES[::-1]))
    assert_allclose(results[1], combine(VALUES[::-1], VALUES))


def test_a_dask_array_serves_as_an_index_and_as_a_value(x):
    d = busy_dask_array()
    rows = x[(d[:3, 0] // 6).astype(int)]

    x[d > 40] = -1
    x[0] = d[1]
    x += d
    assert not calls
    expected = np.where(VALUES > 40, -1, VALUES)
    expected[0] = VALUES[1]
    assert_array_equal(x, expected + VALUES)
    assert_array_equal(rows, VALUES[:3])


@pytest.mark.parametrize("allowed_mem", ["500MB", "2MB"], ids=["in memory", "on disk"])
def test_shared_tasks_of_dask_sources_run_once_and_are_reported(lazy_spec, allowed_mem, tmp_path):
    values = np.random.default_rng(0).random((200, 400))
    d, spec = busy_dask_array(values, (10, 400)), lazy_spec(allowed_mem=allowed_mem, reserved_mem=0)
    calls.clear()
    anomaly = lazy.from_array(d - d.mean(0), spec=spec)
    with torchcubed.Report() as report:
        result = ((anomaly - anomaly.max(0)) * d).sum(0).compute()
    expected = values - values.mean(0)
    assert_allclose(result, ((expected - expected.max(0)) * values).sum(0))
    assert len(calls) == 20 and "outside allowed_mem" in dask_reasons(report)[0]
    assert not list(tmp_path.glob("work/persisted-*"))


def test_dask_computes_only_the_chunks_that_are_read(x):
    part = (x + busy_dask_array())[2:4, 0]
    assert "runs on Dask" in str(torchcubed.explain(part)) and not calls
    assert_array_equal(part, 2 * VALUES[2:4, 0])
    assert len(calls) == 1


def test_a_dask_array_that_only_wraps_an_array_is_that_array(x, tmp_path):
    stored = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(4, 6))
    wrappers = da.from_array(VALUES, ((3, 5), 2)), da.from_zarr(stored), da.ones((8, 6)).persist()
    with torchcubed.Report() as report:
        assert_array_equal(sum(wrappers, x), 3 * VALUES + 1)
    assert not report.fallbacks
    assert lazy.asarray(wrappers[0]).chunks == wrappers[0].chunks
    doubling = da.from_array(stored, getitem=lambda array, key: 2 * array[key])
    assert_array_equal(x + doubling, 3 * VALUES)


def test_a_wrapped_array_in_memory_is_not_copied_again(lazy_spec):
    d, spec = da.from_array(np.ones((1000, 1000)), 250), lazy_spec()
    lazy.from_array(da.from_array(VALUES), spec=spec)  # which imports what is needed
    tracemalloc.start()
    ours = lazy.from_array(d, spec=spec)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < d.nbytes / 4 and float(ours.sum()) == 10**6
    swapped = da.from_array(VALUES, (4, 6)).blocks[::-1].persist()
    assert_array_equal(lazy.from_array(swapped, spec=spec), np.roll(VALUES, 4, axis=0))


def test_a_result_may_replace_the_store_that_its_dask_source_reads(x, tmp_path):
    stored = zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(2, 3))
    lazy.to_zarr(x + da.from_zarr(stored)[::-1], stored)
    assert_array_equal(stored[:], VALUES + VALUES[::-1])


def test_sources_that_are_masked_scalar_or_of_unknown_length(x):
    d = busy_dask_array()
    assert float(lazy.from_array(da.ma.masked_greater(d, 4), spec=x.spec).mean()) == 2
    assert_array_equal(x - d.max(), VALUES - 47)
    assert_array_equal(x[0] + d[:, 0][d[:, 0] > 6], VALUES[0] + VALUES[2:, 0])
    assert_array_equal(x + da.map_blocks(np.negative, x + d), -VALUES)


def test_a_source_with_another_dtype_than_it_declares_is_refused(x):
    with pytest.raises(TypeError, match="declares the dtype int64"):
        (x + busy_dask_array().map_blocks(np.sqrt, dtype="int64")).compute()


@pytest.mark.slow
def test_sources_and_graphs_cross_processes(lazy_spec):
    x = lazy.arange(10**6, chunks=50_000, spec=lazy_spec(allowed_mem="6MB", reserved_mem=0))
    total = (x + da.arange(10**6, chunks=50_000)).sum()
    assert total.compute(scheduler="processes", num_workers=1) == 2 * sum(range(10**6))
    theirs = da.map_blocks(np.negative, x).sum()
    assert theirs.compute(scheduler="processes", num_workers=1) == -sum(range(10**6))


def test_what_only_dask_can_fill_in_is_mapped_by_dask(x):
    two = dask.delayed(int)("2")
    assert_array_equal(x.map_blocks(np.multiply, two, dtype=float), VALUES * 2)
    scaled = x.map_overlap(lambda chunk, by: chunk * by, 1, by=two, dtype=float)
    assert_array_equal(scaled, VALUES * 2)
    da.store(x + 1, target := np.zeros(x.shape))
    assert_array_equal(target, VALUES + 1)


def test_from_delayed(x):
    row = lazy.from_delayed(dask.delayed(counted)(VALUES[0]), (6,), float, spec=x.spec)
    assert type(row) is LazyArray and not calls
    assert_array_equal(x - row, VALUES - VALUES[0])


def test_meta_may_be_set_but_cannot_change_the_dtype(x):
    x._meta = x._meta.astype(float)
    with pytest.raises(TypeError, match="astype"):
        x._meta = x._meta.astype(bool)


def test_an_overlap_of_integers_takes_nan_as_its_boundary_as_on_dask(x):
    with pytest.warns(RuntimeWarning, match="invalid value"):
        doubled = x.astype(int).map_overlap(lambda chunk: chunk * 2.0, 1, boundary=np.nan)
    assert_array_equal(doubled, VALUES * 2)


def test_dasks_masked_functions_keep_their_masks(x):
    expected = np.ma.masked_inside(VALUES, 7, 20)
    assert_allclose(da.ma.masked_inside(x, 7, 20).mean(axis=0), expected.mean(axis=0))
    masked = lazy.from_array(expected, (3, 4), spec=x.spec)
    assert_array_equal(da.ma.filled(masked, -1), expected.filled(-1))
    assert_array_equal(da.ma.getmaskarray(masked > 30), expected.mask)
    assert da.ma.count(da.ma.masked_where(x > 40, masked)).compute() == expected.count() - 7
    assert_array_equal(dask.compute(masked)[0].mask, expected.mask)
