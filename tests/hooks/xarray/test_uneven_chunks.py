"""xarray on chunks of a month each, and the census on uneven ones."""

import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.groupers import TimeResampler

from tests.hooks.xarray import census
from tests.lazy.uneven import make_inputs_uneven
from tests.support import LONG

MONTHS = (31, 28, 31, 30)
RAIN = xr.DataArray(
    np.random.default_rng(0).random((sum(MONTHS), 3)),
    {"time": xr.date_range("2001-01-01", periods=sum(MONTHS))},
    ("time", "x"),
    "rain",
)


@pytest.fixture
def monthly(lazy_spec):
    return RAIN.chunk(time=TimeResampler("MS"), from_array_kwargs={"spec": lazy_spec()})


def test_a_function_gets_one_file_at_a_time(lazy_spec, tmp_path):
    for month, part in RAIN.groupby("time.month"):
        part.to_netcdf(tmp_path / f"{month}.nc")
    opened = xr.open_mfdataset(f"{tmp_path}/*.nc", from_array_kwargs={"spec": lazy_spec()}).rain
    so_far = (opened * 2).map_blocks(lambda month: month.cumsum("time"), template=opened)
    wanted = 2 * RAIN.groupby("time.month").map(lambda month: month.cumsum("time"))
    assert so_far.chunks[0] == MONTHS
    np.testing.assert_allclose(so_far, wanted)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.rolling(time=5, center=True).mean(),
        lambda a: a.shift(time=1),
        lambda a: a.roll(time=3),
        lambda a: a.where(a > 0.5).cumsum("time"),
        lambda a: a.quantile(0.5, "x"),
        lambda a: a.groupby("time.month") - a.groupby("time.month").mean(),
        lambda a: xr.unify_chunks(a, a.x)[0],
    ],
)
def test_months_stay_months(call, monthly):
    assert call(monthly).chunksizes["time"] == MONTHS
    np.testing.assert_allclose(call(monthly), call(RAIN), atol=1e-12)


def test_anomalies_of_a_slice_beside_a_static_variable(lazy_spec):
    ds = RAIN.to_dataset().assign(height=RAIN[0].drop_vars("time"))
    chunked = ds.chunk(time=31, x=(1, 2), from_array_kwargs={"spec": lazy_spec()})
    found, wanted = (
        a.groupby("time.month") - a.groupby("time.month").mean() for a in (chunked, ds)
    )
    assert found.rain.chunksizes["x"] == (1, 2)
    xr.testing.assert_allclose(found.compute(), wanted)


def test_months_are_written_and_appended_to_regular_chunks(monthly, tmp_path):
    options = {"store": tmp_path / "a.zarr", "consolidated": False}
    monthly[:70].to_zarr(**options)
    monthly[70:].to_zarr(**options, append_dim="time")
    stored = zarr.open_array(tmp_path / "a.zarr" / "rain")
    assert stored.chunks == (31, 3)
    assert "chunks" not in monthly.encoding
    np.testing.assert_array_equal(stored[:], RAIN)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("line", census.LINES[:: 1 if LONG else 5], ids=str)
def test_the_census(line, lazy_spec, monkeypatch):
    make_inputs_uneven(monkeypatch)
    census.check(line, lazy_spec(), census.in_memory(line))
