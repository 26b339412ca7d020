"""xarray objects of ours in Dask's calls, beside Dask's objects, and under the one switch."""

from functools import partial

import cubed
import dask
import dask.array as da
import numba
import numpy as np
import pytest
import scipy.stats
import xarray as xr
from numpy.testing import assert_allclose

import torchcubed
from torchcubed.lazy.lazy_array import LazyArray

VALUES = np.random.default_rng(0).random((8, 6))
PLAIN = xr.DataArray(VALUES, {"time": np.arange(8)}, ("time", "x"), "t", {"units": "K"})
ODD = (PLAIN.time % 2).rename("odd")


@pytest.fixture
def ours(lazy_spec):
    return PLAIN.chunk(time=2, from_array_kwargs={"spec": lazy_spec()})


@pytest.fixture
def switched():
    with xr.set_options(chunk_manager="torchcubed"):
        yield


def test_dask_computes_and_persists_xarray_objects_in_one_computation(ours):
    def several(t):
        both = xr.Dataset({"a": t * 2, "b": t.max("x"), "c": PLAIN})
        return t.mean("time"), both, t.variable, xr.DataTree(both)["a"]

    for function, kind in (dask.compute, np.ndarray), (dask.persist, LazyArray):
        with torchcubed.Report() as report:
            results = function(*several(ours))
        assert len(report._runs) == 1 and not report.fallbacks
        assert type(results[0].data) is type(results[1].a.data) is type(results[2].data) is kind
        for result, expected in zip(results, several(PLAIN), strict=True):
            xr.testing.assert_allclose(result.compute(), expected)
    xr.testing.assert_identical(dask.delayed(lambda t: t)(ours).compute(), PLAIN)


MIXED = {
    "arithmetic": lambda a, b: a - b,
    "where": lambda a, b: a.where(b > 0.5, b),
    "xr.where": lambda a, b: xr.where(a > 0.5, 1, b),
    "fillna": lambda a, b: a.where(a > 0.5).fillna(b),
    "clip": lambda a, b: a.clip(b / 2),
    "concat": lambda a, b: xr.concat([a, b], "time"),
    "dot": lambda a, b: xr.dot(a, b, dim="x"),
    "corr": lambda a, b: xr.corr(a, b, "time"),
    "weighted": lambda a, b: a.weighted(b).mean("time"),
    "isel": lambda a, b: a.isel(x=b.argmax("x")),
    "apply_ufunc": lambda a, b: xr.apply_ufunc(np.hypot, a, b, dask="parallelized"),
    "map_blocks": lambda a, b: xr.map_blocks(np.add, a, [b], template=a),
    "groupby": lambda a, b: a.groupby(ODD) - b.groupby(ODD).mean(),
    "to_dataarray": lambda a, b: xr.Dataset({"a": a, "b": b}).to_dataarray(),
    "unify_chunks": lambda a, b: xr.unify_chunks(a, b)[0],
}


@pytest.mark.parametrize("name", MIXED)
def test_objects_on_dask_combine_with_ours_either_way_round(ours, name):
    theirs, call = PLAIN.chunk(time=2) ** 2, MIXED[name]
    for result, expected in [
        (call(ours, theirs), call(PLAIN, PLAIN**2)),
        (call(theirs, ours), call(PLAIN**2, PLAIN)),
    ]:
        assert type(result.data) is LazyArray
        xr.testing.assert_allclose(result.compute(), expected)


def test_a_dataset_with_variables_of_both_kinds_computes_and_is_written(ours, tmp_path):
    mixed = xr.Dataset({"a": ours, "b": PLAIN.chunk(time=3) * 2})
    mixed.to_zarr(tmp_path / "a.zarr", consolidated=False)
    mixed.to_netcdf(tmp_path / "a.nc")
    for result in (
        mixed.compute(),
        mixed.persist(),
        *dask.compute(mixed),
        xr.open_zarr(tmp_path / "a.zarr", consolidated=False),
        xr.load_dataset(tmp_path / "a.nc"),
    ):
        xr.testing.assert_equal(result, xr.Dataset({"a": PLAIN, "b": PLAIN * 2}))
    assert type(mixed.b.data) is da.Array


def test_a_dataset_with_variables_of_both_kinds_takes_arithmetic_by_group(ours):
    def anomalies(a, b):
        groups = xr.Dataset({"a": a, "b": b}).groupby((PLAIN.time // 2).rename("pair"))
        return groups - groups.mean()

    xr.testing.assert_allclose(anomalies(ours, PLAIN.chunk(time=2)), anomalies(PLAIN, PLAIN))


def test_helpers_that_dask_only_chunked_or_opened_never_run_on_dask(ours, tmp_path):
    PLAIN.to_zarr(tmp_path / "a.zarr", consolidated=False)
    opened = xr.open_zarr(tmp_path / "a.zarr", consolidated=False).t
    with torchcubed.Report() as report:
        assert_allclose(PLAIN.chunk(x=4) * ours + opened, VALUES**2 + VALUES)
    assert not report.fallbacks


def test_chunk_moves_an_object_between_dask_and_torchcubed(ours):
    theirs = ours.chunk(chunked_array_type="dask")
    back = (theirs + 1).chunk(x=3, chunked_array_type="torchcubed")
    assert (type(theirs.data), type(back.data)) == (da.Array, LazyArray)
    assert back.chunks == ((2,) * 4, (3, 3))
    assert_allclose(back, VALUES + 1)


def test_the_switch_makes_all_that_is_opened_or_chunked_ours(tmp_path, switched, ours):
    store, file = tmp_path / "a.zarr", tmp_path / "a.nc"
    PLAIN.chunk(time=2).to_zarr(store, consolidated=False)
    PLAIN.to_netcdf(file)
    for each in (
        PLAIN.chunk(),
        xr.full_like(PLAIN, 1, chunks={"time": 4}) * PLAIN,
        xr.open_zarr(store, consolidated=False).t,
        xr.open_dataset(file).t,
        xr.open_dataarray(file, chunks={"time": 4}),
        xr.open_mfdataset([file], parallel=True).t,
        xr.open_datatree(store, engine="zarr", consolidated=False)["t"],
    ):
        assert type(each.data) is LazyArray
        assert_allclose(each + ours, 2 * VALUES)
    assert type(xr.open_dataarray(file, chunks=None).data) is np.ndarray
    assert type(PLAIN.chunk(chunked_array_type="dask").data) is da.Array
    with cubed.config.set({"spec.allowed_mem": "321MB"}):
        assert PLAIN.chunk().data.spec.allowed_mem == 321_000_000
    with pytest.raises(ValueError, match="plain Cubed's"):
        PLAIN.chunk(from_array_kwargs={"spec": cubed.Spec()})


def test_appending_and_regions_work_under_the_switch(tmp_path, switched):
    store, data = (
        tmp_path / "a.zarr",
        PLAIN.assign_coords(label=("x", np.array(list("abcdef"), object))).to_dataset(),
    )
    data.isel(time=slice(4)).chunk(time=2).to_zarr(store, consolidated=False)
    (0 * data.isel(time=slice(4, 8))).to_zarr(store, append_dim="time", consolidated=False)
    late = data.isel(time=slice(4, 8)).drop_vars("label").chunk(time=2)
    late.to_zarr(store, region="auto", consolidated=False)
    xr.testing.assert_identical(xr.load_dataset(store, engine="zarr", consolidated=False), data)


def test_a_gufunc_of_numbas_stays_lazy(ours):
    @numba.guvectorize(["(float64[:], float64, float64[:])"], "(n),()->(n)")
    def running(row, start, out):
        out[:] = start + np.cumsum(row)

    dims = {"input_core_dims": [["time"], []], "output_core_dims": [["time"]]}
    result = xr.apply_ufunc(running, ours, 2.0, dask="allowed", **dims)
    assert type(result.data) is LazyArray
    assert_allclose(result.T, 2 + VALUES.cumsum(0))
    assert_allclose(running(ours.data, 0.0, axes=[(0,), (), (0,)]), VALUES.cumsum(0))


def square(x):
    return (x.T @ x + np.eye(6)).rechunk(3)


FUNCTIONS = {
    "map_blocks": lambda x: da.map_blocks(np.subtract, x, x * 3, name="less"),
    "map_overlap": lambda x: da.map_overlap(np.cumsum, x, depth=1, boundary=0, axis=0),
    "apply_gufunc": lambda x: da.apply_gufunc(np.sum, "(i)->()", x, axis=-1, vectorize=True),
    "where": lambda x: da.where(x > 0.5, x, da.ones(6, chunks=2)),
    "concatenate": lambda x: da.concatenate([x, x], axis=1),
    "stack": lambda x: da.stack([x, x]),
    "take": lambda x: da.take(x, [3, 1]),
    "nanstd": lambda x: da.nanstd(x, axis=0, ddof=1, split_every=2),
    "median": lambda x: da.median(x, axis=1),
    "cumsum": lambda x: da.cumsum(x, axis=0),
    "sin": lambda x: da.sin(x),
    "pad": lambda x: da.pad(x, 1, mode="wrap"),
    "roll": lambda x: da.roll(x, 2),
    "coarsen": lambda x: da.coarsen(np.max, x, {0: 2}),
    "einsum": lambda x: da.einsum("ij,ik->jk", x, x),
    "tensordot": lambda x: da.tensordot(x, x),
    "histogram": lambda x: da.histogram(x, 4, (0, 1))[0],
    "zeros_like": lambda x: da.zeros_like(x),
    "reshape": lambda x: da.reshape(x, (2, 4, 6)),
    "fft": lambda x: da.fft.rfft(x),
    "fftshift": lambda x: da.fft.fftshift(x),
    "cholesky": lambda x: da.linalg.cholesky(square(x)),
    "svd": lambda x: da.linalg.svd(x)[0],
    "lstsq": lambda x: da.linalg.lstsq(x.rechunk((8, 6)), x[:, 0].rechunk(8) + 1)[0],
    "percentile": lambda x: da.percentile(x[0], 30),
    "norm": lambda x: da.linalg.norm(x, axis=0),
    "windows": lambda x: da.lib.stride_tricks.sliding_window_view(x, 3, axis=0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dasks_functions_give_dasks_answers_and_under_the_switch_stay_ours(ours, name):
    call = FUNCTIONS[name]
    with xr.set_options(chunk_manager="torchcubed"):
        result, theirs = call(ours.data), call(da.from_array(VALUES, ours.chunks))
    assert (type(result), type(theirs)) == (LazyArray, da.Array)
    assert_allclose(result, theirs.compute())
    assert_allclose(call(ours.data).compute(), theirs.compute())


def test_after_the_switch_dasks_functions_are_dasks_again(ours):
    with xr.set_options(chunk_manager="torchcubed"):
        assert type(da.stack([ours.data])) is LazyArray
    assert type(da.stack([ours.data])) is da.Array


def test_dasks_functions_take_a_data_array_for_its_values(switched):
    shifted = da.fft.fftshift(PLAIN.chunk(time=2), axes=0)
    assert type(shifted) is LazyArray
    assert_allclose(shifted, np.fft.fftshift(VALUES, axes=0))


def test_a_function_may_return_nan_where_integers_were_declared(ours):
    def ranks(t):
        lowest = partial(scipy.stats.rankdata, method="min", axis=-1)
        options = {"dask": "parallelized", "output_dtypes": [int]}
        return xr.apply_ufunc(
            lowest, t.where(t > 0.1), input_core_dims=[["x"]], output_core_dims=[["x"]], **options
        )

    assert 0 < ranks(PLAIN).isnull().sum() < PLAIN.size
    xr.testing.assert_equal(ranks(ours).compute(), ranks(PLAIN))
    counts = xr.apply_ufunc(lambda v: v > 0.5, ours, dask="parallelized", output_dtypes=["int8"])
    assert counts.dtype == "int8"


def test_the_example_for_a_dtype_has_the_operands_in_memory_and_may_be_short(ours):
    def counts(v, edges):
        return np.histogram(v, edges)[0].max()

    def large(v):
        first = np.full(5, np.nan)
        first[: len(v[v >= 0.5])] = v[v >= 0.5]
        return np.nansum(first)

    def calls(t):
        options = {"vectorize": True, "dask": "parallelized"}
        edges = xr.DataArray([0, 0.3, 0.5, 0.6, 0.8, 1], dims="edge")
        yield xr.apply_ufunc(counts, t, edges, input_core_dims=[["x"], ["edge"]], **options)
        yield xr.apply_ufunc(large, t.where(t.x > 0), input_core_dims=[["x"]], **options)

    for found, expected in zip(calls(ours), calls(PLAIN), strict=True):
        xr.testing.assert_allclose(found.compute(), expected)


def test_dasks_functions_of_unknown_length_stay_lazy_under_the_switch(switched):
    x = (PLAIN.chunk(time=2) * 4).astype(int).data
    with cubed.raise_if_computes():
        found = da.unique(x), da.bincount(x.ravel()), da.extract(x > 1, x)
    whole = (VALUES * 4).astype(int)
    expected = np.unique(whole), np.bincount(whole.ravel()), whole[whole > 1]
    for pair in zip(dask.compute(*found), expected, strict=True):
        assert_allclose(*pair)
