"""Warming over North America in two climate scenarios, then a race with plain Cubed.

The air temperatures are Met Office projections, from the package iris-sample-data.
© British Crown copyright, 2018. Contains public sector information licensed under the Open
Government Licence: https://www.nationalarchives.gov.uk/doc/open-government-licence
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import cubed
import iris_sample_data
import numpy as np
import xarray as xr
import zarr
from cubed.diagnostics.tqdm import TqdmProgressBar
from matplotlib.figure import Figure

import torchcubed

CREDIT = "Data: Met Office, © British Crown copyright, Open Government Licence"
SAMPLES = Path(iris_sample_data.path)
SCENARIOS = {"A1B": "medium emissions", "E1": "strong mitigation"}
BASELINE, FUTURE = (1961, 1990), (2070, 2099)


def anomalies_and_warming(xp, temperature, years):
    """The same lines run on NumPy arrays and on Cubed arrays."""

    def mean_over(values, period):
        first, last = (years.index(year) for year in period)
        return xp.mean(values[first : last + 1, ...], axis=0)

    anomaly = temperature - mean_over(temperature, BASELINE)
    return anomaly, mean_over(anomaly, FUTURE)


def analyse(scenario: str, folder: Path, spec: cubed.Spec) -> xr.Dataset:
    """Store a scenario as Zarr, compute on it with Cubed, and check what was written."""
    source, target = folder / f"{scenario}.zarr", folder / f"{scenario}-warming.zarr"
    kelvin = xr.load_dataset(SAMPLES / f"{scenario}_north_america.nc").air_temperature
    years = kelvin.time.dt.year.values.tolist()
    kelvin = kelvin.reset_coords(drop=True).drop_encoding()
    encoding = {kelvin.name: {"chunks": (60, *kelvin.shape[1:])}}
    kelvin.to_zarr(source, mode="w", encoding=encoding, consolidated=False)

    temperature = cubed.from_zarr(str(source), path=kelvin.name, spec=spec)
    anomaly, warming = anomalies_and_warming(cubed, temperature, years)
    result = xr.Dataset(
        {"anomaly": (kelvin.dims, anomaly), "warming": (kelvin.dims[1:], warming)},
        coords=kelvin.coords,
        attrs={"scenario": scenario, "credit": CREDIT},
    )
    result.to_zarr(target, mode="w", consolidated=False)

    written = xr.load_dataset(target, engine="zarr", consolidated=False)
    expected = anomalies_and_warming(np, kelvin.values.astype(np.float64), years)
    # Near 300 K, float32 has steps of 0.00003 K.
    for found, wanted in zip((written.anomaly, written.warming), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3)
    return written


def area_mean(field: xr.DataArray) -> float:
    return float(field.weighted(np.cos(np.deg2rad(field.latitude))).mean())


def save_map(warming: dict[str, xr.DataArray], path: Path) -> None:
    # The land mask of an ocean model in the same package gives a coastline.
    ocean = xr.load_dataset(SAMPLES / "orca2_votemper.nc", decode_times=False)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(warming), sharey=True)
    levels = np.arange(0, np.ceil(max(field.values.max() for field in warming.values())) + 0.1, 0.5)
    for axes, (scenario, field) in zip(panels, warming.items(), strict=True):
        filled = axes.contourf(field.longitude - 360, field.latitude, field, levels, cmap="YlOrRd")
        west = ocean.nav_lon.values < 0
        land = np.ma.masked_where(~west, ocean.votemper.isnull())
        axes.contour(ocean.nav_lon, ocean.nav_lat, land, [0.5], colors="0.2", linewidths=0.7)
        axes.set(xlim=(-135, -45), ylim=(15, 60), xticks=range(-120, -45, 20))
        axes.set_title(f"{scenario}, {SCENARIOS[scenario]}: {area_mean(field):+.1f} K on average")
        axes.xaxis.set_major_formatter(lambda degrees, _: f"{-degrees:.0f}°W")
        axes.yaxis.set_major_formatter("{x:.0f}°N")
    figure.colorbar(filled, ax=panels, label="warming (K)")
    figure.suptitle("Air temperature in {}-{}, against {}-{}".format(*FUTURE, *BASELINE))
    figure.supxlabel(CREDIT, fontsize="small", color="0.4")
    figure.savefig(path, dpi=120)


def wind_statistics(xp, u, v):
    return [xp.mean(product, axis=0) for product in (u * u, v * v, u * v)]


def race(folder: Path, shape: tuple[int, int, int] = (800, 500, 500)) -> None:
    winds = np.random.default_rng(0).random((2, *shape), dtype=np.float32)
    print(f"\nMeans of u·u, v·v and u·v over {winds.nbytes / 1e9:.1f} GB of random winds in Zarr")
    paths = [str(folder / f"{name}.zarr") for name in "uv"]
    for path, values in zip(paths, winds, strict=True):
        zarr.create_array(path, data=values, chunks=(20, *shape[1:]))
    expected = wind_statistics(np, *winds)

    def timed(label: str, **backend) -> float:
        print(f"\n{label}", flush=True)
        start = time.perf_counter()
        spec = cubed.Spec(work_dir=str(folder), allowed_mem="1GB", **backend)
        means = wind_statistics(cubed, *(cubed.from_zarr(path, spec=spec) for path in paths))
        results = cubed.compute(*means, callbacks=[TqdmProgressBar(leave=False, ncols=80)])
        seconds = time.perf_counter() - start
        # The bars leave the cursor at the end of a line.
        print(end="\r", file=sys.stderr, flush=True)
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4)
        print(f"{seconds:.2f} s, and the values equal NumPy's", flush=True)
        return seconds

    plain = timed("Plain Cubed")
    cold = timed("torchcubed, cold: the first time it meets this job", array_namespace=torchcubed)
    warm = timed("torchcubed, warm", array_namespace=torchcubed)
    print(f"\nAgainst plain Cubed: {plain / cold:.1f}x as fast cold, {plain / warm:.1f}x warm")


def main(folder: Path, scratch: Path) -> None:
    print(f"{CREDIT}\nCompiling kernels from scratch, which can take a minute.\n", flush=True)
    spec = cubed.Spec(str(scratch), allowed_mem="200MB", array_namespace=torchcubed, compile=True)
    with torchcubed.Report() as report:
        warming = {scenario: analyse(scenario, folder, spec).warming for scenario in SCENARIOS}
    for scenario, field in warming.items():
        print(f"{scenario}: {area_mean(field):+.2f} K by {FUTURE[0]}-{FUTURE[1]}, as NumPy has it")
    save_map(warming, folder / "warming.png")
    print(f"The Zarr stores and the map, warming.png, are in {folder}\n\n{report}")
    race(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        # Empty kernel caches keep the cold time cold when the demo is run again.
        for variable in ("TORCHCUBED_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[variable] = str(Path(scratch) / variable.lower())
        main(Path("demo-output"), Path(scratch))
