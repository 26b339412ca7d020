"""The demo's analysis on its real data, and its race on a few values."""

import re

import pytest
import xarray as xr

import torchcubed
from examples import demo


def test_the_warming_is_computed_on_torch_and_written_as_zarr(make_spec, tmp_path):
    with torchcubed.Report() as report:
        warming = demo.analyse(tmp_path, make_spec()).warming
    assert {chunk.mode for chunk in report.chunks} - {"copy"} == {"eager"}
    assert not report.fallbacks

    kelvin = xr.load_dataset(demo.SAMPLES / "A1B_north_america.nc").air_temperature.astype(float)
    future = kelvin.sel(time=slice("2070", "2099")).mean("time")
    baseline = kelvin.sel(time=slice("1961", "1990")).mean("time")
    stored = xr.load_dataset(tmp_path / "warming.zarr", engine="zarr", consolidated=False)
    medium, low = (stored.warming.sel(scenario=name) for name in ("A1B", "E1"))
    assert medium.values == pytest.approx((future - baseline).values, abs=1e-3)
    assert 0 < demo.area_mean(low) < demo.area_mean(medium)
    assert "Open Government Licence" in stored.credit

    demo.save_map(warming, tmp_path / "map.png")
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_whole_analysis_runs_in_inductors_kernels(make_spec, tmp_path):
    with torchcubed.Report() as report:
        demo.analyse(tmp_path, make_spec(compile=True))
    assert {chunk.mode for chunk in report.chunks} - {"copy"} == {"compiled"}


def test_the_demo_stops_if_numpy_disagrees(make_spec, tmp_path, monkeypatch):
    analysis = demo.analysis
    monkeypatch.setattr(demo, "analysis", lambda temperature: analysis(temperature) + 0.01)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        demo.analyse(tmp_path, make_spec())


def test_each_engine_runs_each_job_of_the_race(tmp_path, capsys):
    engines = demo.engines(tmp_path)
    del engines["ours, compiled"]
    demo.race(tmp_path, engines, shape=(60, 2, 3))
    assert len(re.findall(r"^[a-z ]+( +\d+\.\d\d){3}$", capsys.readouterr().out, re.M)) == 3


def test_the_race_stops_if_an_engine_is_wrong(tmp_path, monkeypatch):
    def wrong_when_lazy(ds):
        return ds + bool(ds.chunks)

    monkeypatch.setattr(demo, "quadratic_means", wrong_when_lazy)
    with pytest.raises(AssertionError, match="not close"):
        demo.race(tmp_path, demo.engines(tmp_path), shape=(60, 2, 3))
