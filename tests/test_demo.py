"""The demo's analysis on its real data, without the cost of compiling."""

import re

import cubed
import pytest
import xarray as xr

import torchcubed
from examples import demo


@pytest.fixture
def spec(tmp_path):
    return cubed.Spec(str(tmp_path), allowed_mem="200MB", array_namespace=torchcubed, compile=False)


def test_the_warming_is_computed_on_torch_and_written_as_zarr(spec, tmp_path):
    with torchcubed.Report() as report:
        warming = {name: demo.analyse(name, tmp_path, spec).warming for name in demo.SCENARIOS}
    assert {chunk.mode for chunk in report.chunks} - {"copy"} == {"eager"}
    assert not report.fallbacks

    # The same figure by another route: xarray's selection by date, on the original file.
    kelvin = xr.load_dataset(demo.SAMPLES / "A1B_north_america.nc").air_temperature.astype(float)
    future = kelvin.sel(time=slice("2070", "2099")).mean("time")
    baseline = kelvin.sel(time=slice("1961", "1990")).mean("time")
    stored = xr.load_dataset(tmp_path / "A1B-warming.zarr", engine="zarr", consolidated=False)
    assert stored.warming.values == pytest.approx((future - baseline).values, abs=1e-3)
    assert "Open Government Licence" in stored.credit
    assert 0 < demo.area_mean(warming["E1"]) < demo.area_mean(warming["A1B"])

    demo.save_map(warming, tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_stops_if_cubed_and_numpy_disagree(spec, tmp_path, monkeypatch):
    mean = cubed.mean
    monkeypatch.setattr(cubed, "mean", lambda x, axis: mean(x, axis=axis) + 0.01)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        demo.analyse("E1", tmp_path, spec)


def test_the_race_prints_both_ratios(tmp_path, capsys):
    demo.race(tmp_path, shape=(40, 8, 8))
    assert re.search(r"[\d.]+x as fast cold, [\d.]+x warm", capsys.readouterr().out)
