"""xarray through cubed-xarray and flox, compared with xarray on NumPy."""

import cubed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import torchcubed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Consolidated metadata")

CHUNKS = {"time": 20, "y": 4}
PACKED = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 0.5, "_FillValue": -999}
# Plain Cubed computes these too, though some only with the default Spec.
ON_PLAIN_CUBED = [
    "np.sqrt(ds.heat) * 2 + np.maximum(ds.rain, ds.days) - ds.x",
    "ds.mean('time')",
    "ds.sum(['x', 'y'])",
    "ds.max('time') - ds.min()",
    "ds.heat.std('time') + ds.rain.var('time', ddof=1) + ds.count('time')",
    "ds.heat.mean('time', skipna=False)",
    "ds.days.argmax('time')",
    "(ds.heat > 0.9).any('time')",
    "ds.rain.sum('time', min_count=1)",
    "ds.rain.where(ds.heat > 0.5)",
    "xr.where(ds.heat > 0.5, ds.heat, ds.days)",
    "ds.fillna(-1)",
    "ds.heat.clip(0.2, 0.6).astype('float64')",
    "ds.sel(time='2000-03').isel(x=[5, 2]).transpose('x', ...)",
    "xr.concat([ds.diff('time'), xr.zeros_like(ds)], 'time')",
    "ds.coarsen(time=4).mean()",
    "ds.coarsen(x=3, boundary='trim').max()",
    "ds.groupby('time.month').mean(method='map-reduce')",
    "ds.groupby('time.month') - ds.groupby('time.month').mean(method='map-reduce')",
    "ds.resample(time='QS').sum(method='map-reduce')",
    "ds.rain.groupby('time.year').median(method='blockwise')",
    "xr.apply_ufunc(np.hypot, ds.heat, ds.days, dask='parallelized', output_dtypes=['float32'])",
    "xr.apply_ufunc(np.nanmedian, ds.heat, kwargs={'axis': -1}, input_core_dims=[['x']], "
    "dask='parallelized', output_dtypes=['float32'])",
]
BEYOND_PLAIN_CUBED = [
    "ds.where(ds.heat > 0.5)",
    "ds.heat.sum('time', min_count=1)",
    "ds.sortby('x', ascending=False)",
    "ds.reindex(x=[0.0, 2.0, 3.0])",
    "ds.groupby('time.month').mean()",
    "ds.groupby('time.season').max()",
    "ds.groupby('time.dayofyear').count()",
    "ds.groupby_bins('x', [0, 5, 9]).mean()",
    "ds.resample(time='5D').mean()",
    "ds.resample(time='5D').sum()",
    "ds.resample(time='5D').count()",
    "ds.resample(time='5D').max()",
    "ds.rain.groupby_bins('x', [0, 0.01, 0.02, 9]).prod()",
    "ds.isel(time=slice(21)).groupby('time.month').max()",
    "ds.groupby('time.year').sum(min_count=20)",
    "ds.groupby('time.year').mean(skipna=False)",
    "ds.fillna(1).isel(x=1, y=1).groupby('time.season').mean()",
    "xr.concat([ds.fillna(0)[['rain']], ds[['rain']]], 'time').groupby('time.month').mean()",
]


@pytest.fixture(scope="module")
def dataset():
    rng, dims = np.random.default_rng(0), ("time", "y", "x")
    rain = np.where(rng.random((48, 6, 8)) < 0.1, np.nan, rng.random((48, 6, 8)))
    rain[:, 0, 0] = np.nan
    variables = {
        "rain": (dims, rain),
        "heat": (dims, rain[::-1].astype("float32")),
        "days": (dims, rng.integers(0, 9, rain.shape, "int16")),
    }
    time = pd.date_range("2000-01-01", periods=48, freq="13D")
    return xr.Dataset(variables, {"time": time, "y": np.arange(6.0), "x": np.arange(8) * 2.0})


def on_cubed(spec):
    return {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}


def evaluate(code, ds):
    return eval(code, {"np": np, "xr": xr, "ds": ds}).compute()


def assert_same(actual, expected):
    xr.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    pairs = [(actual, expected)]
    if isinstance(actual, xr.Dataset):
        pairs = [(actual[name], expected[name]) for name in expected]
    assert all(type(ours.data) is np.ndarray and ours.dtype == its.dtype for ours, its in pairs)


def evaluate_on_torch(code, dataset, spec):
    with torchcubed.Report() as report:
        result = evaluate(code, dataset.chunk(CHUNKS, **on_cubed(spec)))
    assert report.chunks
    assert "numpy" not in {chunk.mode for chunk in report.chunks}
    assert report.fallbacks == []
    return result


@pytest.mark.parametrize("code", ON_PLAIN_CUBED)
def test_operations_match_plain_cubed_and_numpy(dataset, make_spec, code):
    result = evaluate_on_torch(code, dataset, make_spec())
    assert_same(result, evaluate(code, dataset.chunk(CHUNKS, **on_cubed(None))))
    xr.testing.assert_allclose(result, evaluate(code, dataset), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("code", BEYOND_PLAIN_CUBED)
def test_operations_that_plain_cubed_fails_match_numpy(dataset, make_spec, code):
    assert_same(evaluate_on_torch(code, dataset, make_spec()), evaluate(code, dataset))


def test_the_spec_may_come_from_the_configuration(dataset):
    code = "ds.fillna(0).where(ds.days > 2).groupby('time.month').mean()"
    with cubed.config.set({"spec.array_namespace": "torchcubed", "spec.compile": False}):
        assert_same(evaluate_on_torch(code, dataset, None), evaluate(code, dataset))


def test_arithmetic_compiles(dataset, make_spec):
    code = "ds.heat.where(ds.heat > 0.5) * 2 - ds.rain.fillna(0)"
    with torchcubed.Report() as report:
        result = evaluate_on_torch(code, dataset, make_spec(compile=True))
    assert_same(result, evaluate(code, dataset))
    assert "compiled" in {chunk.mode for chunk in report.chunks}


@pytest.mark.parametrize("engine", ["zarr", "h5netcdf"])
def test_a_packed_file_is_read_and_written(dataset, make_spec, tmp_path, engine):
    source, target = tmp_path / "source", tmp_path / "target"
    if engine == "zarr":
        dataset.to_zarr(source, encoding={"heat": PACKED})
        opened = xr.open_zarr(source, chunks=CHUNKS, **on_cubed(make_spec()))
    else:
        dataset.to_netcdf(source, engine=engine, encoding={"heat": PACKED})
        opened = xr.open_dataset(source, engine=engine, chunks=CHUNKS, **on_cubed(make_spec()))
    expected = xr.load_dataset(source, engine=engine)
    with opened, torchcubed.Report() as report:
        assert_same(opened.mean("time").compute(), expected.mean("time"))
        assert report.fallbacks == []
        (opened * 2).to_zarr(target, encoding={"heat": PACKED})
    written = xr.load_dataset(target, engine="zarr")
    xr.testing.assert_allclose(written, expected * 2, atol=PACKED["scale_factor"])
    assert written.heat.encoding["dtype"] == "int16"


def days_since_2000(times):
    return (times - np.datetime64("2000-01-01")) // np.timedelta64(1, "D")


def test_chunked_times_are_computed_by_numpy_and_reported(dataset, make_spec):
    times = xr.DataArray(dataset.time.values, dims="step")
    chunked = times.chunk(step=20, **on_cubed(make_spec()))
    options = {"dask": "parallelized", "output_dtypes": ["int64"]}
    with torchcubed.Report() as report:
        days = xr.apply_ufunc(days_since_2000, chunked[5:], **options).compute()
    assert_same(days, days_since_2000(times[5:]))
    assert_same(chunked.compute(), times)
    assert report.fallbacks


def test_a_lazy_result_gives_values_and_plots(dataset, make_spec):
    lazy = dataset.heat.chunk(CHUNKS, **on_cubed(make_spec())).mean("time")
    expected = dataset.heat.mean("time")
    np.testing.assert_allclose(lazy.values, expected.values, rtol=1e-6, strict=True)
    assert float(lazy.max()) == pytest.approx(float(expected.max()))
    drawn = lazy.plot(ax=Figure().subplots()).get_array()
    np.testing.assert_allclose(drawn.filled(np.nan), expected.values, rtol=1e-6)
    pd.testing.assert_series_equal(lazy.compute().to_series(), expected.to_series())
