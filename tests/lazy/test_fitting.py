"""The fitter, and the values of jobs under a bound that makes it cut as it does for terabytes."""

import cubed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from tests.plan import climate_jobs
from torchcubed.lazy.build import chunk_shape
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.fitting import fit, fitted
from torchcubed.runtime.schedule import schedule_of


def stored(values, chunks, spec, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=chunks)
    return cubed.from_zarr(tmp_path / "x.zarr", spec=spec)


def declared(shape, chunks, spec, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=chunks, dtype="f4")
    return cubed.from_zarr(tmp_path / "x.zarr", spec=spec)


def scratch(result):
    return cubed.plan(result).total_nbytes_written - result.nbytes


def test_chunks_that_fit_are_kept(lazy_spec, tmp_path):
    x = declared((10_000, 20, 1000), (1, 20, 1000), lazy_spec(allowed_mem="1MB"), tmp_path)
    assert fitted("mean", x, held=16, along=[0]) is x


def test_outer_lanes_are_cut_into_as_few_pieces_as_fit(lazy_spec, tmp_path):
    x = declared((10_000, 20, 1000), (1, 20, 1000), lazy_spec(allowed_mem="1MB"), tmp_path)
    assert chunk_shape(fitted("mean", x, held=72, along=[0])) == (1, 7, 1000)


def test_room_is_left_for_the_carries_of_the_operand(lazy_spec, tmp_path):
    x = declared((10_000, 20, 1000), (1, 20, 1000), lazy_spec(allowed_mem="2MB"), tmp_path)
    total = np.cumsum(x, axis=0)
    assert chunk_shape(total) == chunk_shape(x) == chunk_shape(fitted("mean", x, 0, 80, along=[0]))
    assert chunk_shape(fitted("mean", total, held=80, along=[0])) == (1, 10, 1000)


def test_narrow_pieces_are_joined(lazy_spec, tmp_path):
    x = declared((10**6, 500, 2000), (1, 500, 2000), lazy_spec(allowed_mem="100MB"), tmp_path)
    rows, *lanes = chunk_shape(fitted("window", x, held=20_000, along=[0]))
    assert lanes == [2, 2000]
    assert 256 << 10 <= rows * lanes[0] * 8000 < 512 << 10


def test_an_axis_that_cannot_be_whole_is_refused(lazy_spec, tmp_path):
    x = declared((10**6, 4), (1000, 4), lazy_spec(allowed_mem="1MB"), tmp_path)
    with pytest.raises(ValueError, match=r"fft needs a block of shape \(1000000,\).*would fit"):
        fit("fft", [(x, "ij")], [("ij", 8)], whole="i")


def test_a_cut_builds_each_operation_of_a_diamond_once(lazy_spec, tmp_path):
    values = np.random.default_rng(0).random((60, 12, 50))
    x = y = stored(values, (1, 12, 50), lazy_spec(allowed_mem="400kB"), tmp_path)
    for _ in range(24):
        y, values = np.sin(y) + y, np.sin(values) + values
    pieces = cut(y, (1, 4, 50))
    (step,) = schedule_of(cubed.plan(pieces)).steps.values()
    whole = [name for name, each in step.variables.items() if each.grid.largest == (1, 12, 50)]
    assert whole == [x.name]
    np.testing.assert_allclose(pieces.compute(), values)


def test_a_cut_keeps_the_values_from_before_an_assignment(lazy_spec, tmp_path):
    values = np.random.default_rng(0).random((60, 12, 50))
    x = stored(values, (1, 12, 50), lazy_spec(allowed_mem="400kB"), tmp_path) + 1
    doubled = x * 2
    x[:] = 0
    np.testing.assert_allclose(cut(doubled, (1, 4, 50)).compute(), 2 * (values + 1))


@pytest.mark.parametrize("chunks", [(7, 3, 50), (7, 12, 16), (3, 5, 9), (21, 3, 50)])
def test_a_cut_goes_through_slices_joins_and_scans(lazy_spec, tmp_path, chunks):
    def program(x):
        joined = np.concatenate([x[5:, 2:], -x[:9, :-2]]).transpose(2, 0, 1)
        total = np.cumsum(np.diff(joined, axis=1), axis=1) * np.arange(10)
        return np.take(total, np.arange(63) // 2, axis=1).transpose(1, 2, 0)[:, :, ::-1]

    values = np.random.default_rng(0).random((60, 12, 50))
    x = stored(values, (7, 12, 50), lazy_spec(allowed_mem="800kB"), tmp_path)
    np.testing.assert_allclose(cut(program(x), chunks).compute(), program(values))


SMALL_JOBS = {name: job for name, (job, _) in climate_jobs.JOBS.items()} | {
    "coarsen_time": lambda x: x.coarsen(time=8).mean(),
    "dry_spell": lambda x: climate_jobs.longest_dry_spell(x, "MS"),
    "rolling_month": lambda x: x.rolling(time=12, center=True, min_periods=1).max(),
    "rolling_std": lambda x: x.rolling(time=12, center=True, min_periods=2).std(),
    "wettest_days": lambda x: x.rolling(time=5).sum().resample(time="MS").max(),
    "smooth_anomalies": lambda x: climate_jobs.anomalies(x, "month").rolling(time=5).mean(),
    "low_pass_error": lambda x: (x - x.rolling(time=24, center=True).mean()).std("time"),
    "change_of_total": lambda x: climate_jobs.change_of_total(x, 12),
    "box": lambda x: (x.isel(lat=slice(3, -3)) * 2).rolling(time=12).mean().max("time"),
    "joined": lambda x: xr.concat([x[:10] * 2, x[10:]], "time").cumsum("time").std("time"),
    "rolling_exp": lambda x: x.rolling_exp(time=5).mean(),
    "series": lambda x: x.chunk(time=-1, lat=1, lon=40),
}
del SMALL_JOBS["rolling_year"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SMALL_JOBS)
def test_values_where_a_map_must_be_cut(lazy_spec, tmp_path, name):
    rng = np.random.default_rng(0)
    values = 2 * rng.random((32, 64, 512), np.float32)
    values[1:][rng.random(values[1:].shape) < 0.02] = np.nan
    coords = {"time": pd.date_range("2000-01-25", periods=32, freq="12h"), "lat": np.arange(64)}
    eager = xr.DataArray(values, coords, ("time", "lat", "lon"))
    x = stored(values, (1, 64, 512), lazy_spec(allowed_mem="3MB"), tmp_path)
    job = SMALL_JOBS[name]
    found, expected = job(eager.copy(data=x)).compute(), eager if name == "series" else job(eager)
    xr.testing.assert_allclose(found.transpose(*expected.dims), expected, rtol=1e-4, atol=1e-4)


def test_a_state_that_is_too_large_stores_no_piece(lazy_spec, tmp_path):
    values = np.random.default_rng(0).random((200, 16, 512), np.float32)
    x = stored(values, (1, 16, 512), lazy_spec(allowed_mem="600kB"), tmp_path)
    result = np.std(np.cumsum(x * 2, axis=0), axis=0)
    assert result.numblocks[0] > 1
    assert scratch(result) < values.nbytes / 4
    np.testing.assert_allclose(result.compute(), np.cumsum(values * 2, axis=0).std(0), rtol=1e-4)


@pytest.mark.parametrize(("codec", "copies"), [("BloscCodec", 1), ("ZstdCodec", 2)])
def test_strips_of_maps_save_a_transposition_its_second_copy(lazy_spec, tmp_path, codec, copies):
    layout = {"shape": (5500, 721, 1440), "chunks": (1, 721, 1440), "dtype": "f4"}
    zarr.create_array(tmp_path / "x.zarr", compressors=getattr(zarr.codecs, codec)(), **layout)
    x = cubed.from_zarr(tmp_path / "x.zarr", spec=lazy_spec(allowed_mem="200MB"))
    assert scratch(np.median(x, axis=0)) == copies * x.nbytes
