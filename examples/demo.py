"""Warming over North America in two climate scenarios, then a race with Dask and plain Cubed.

The air temperatures are Met Office projections, from the package iris-sample-data.
© British Crown copyright, 2018. Contains public sector information licensed under the Open
Government Licence: https://www.nationalarchives.gov.uk/doc/open-government-licence
"""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import cubed
import dask.system
import iris_sample_data
import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from zarr.codecs import BloscCodec

import torchcubed

CREDIT = "Data: Met Office, © British Crown copyright, Open Government Licence"
SAMPLES = Path(iris_sample_data.path)
SCENARIOS = {"A1B": "medium emissions", "E1": "strong mitigation"}
BASELINE, FUTURE = ("1961", "1990"), ("2070", "2099")
THREADS = dask.system.CPU_COUNT


def analysis(temperature: xr.DataArray) -> xr.Dataset:
    """Plain xarray: nothing here knows about torchcubed."""
    anomaly = temperature - temperature.sel(time=slice(*BASELINE)).mean("time")
    warming = anomaly.sel(time=slice(*FUTURE)).mean("time")
    return xr.Dataset({"anomaly": anomaly, "warming": warming}, attrs={"credit": CREDIT})


def analyse(folder: Path, spec: cubed.Spec) -> xr.Dataset:
    """Store the scenarios as Zarr, analyse them into another store, and check what was written."""
    source, target = folder / "temperature.zarr", folder / "warming.zarr"
    files = [xr.load_dataset(SAMPLES / f"{name}_north_america.nc") for name in SCENARIOS]
    fields = [each.air_temperature.reset_coords(drop=True) for each in files]
    names = xr.DataArray(np.array(list(SCENARIOS), object), dims="scenario")
    kelvin = xr.concat(fields, names).drop_encoding()
    encoding = {kelvin.name: {"chunks": (1, 30, *kelvin.shape[2:])}}
    kelvin.to_zarr(source, mode="w", encoding=encoding, consolidated=False)

    ds = xr.open_zarr(source, consolidated=False, from_array_kwargs={"spec": spec})
    analysis(ds.air_temperature).to_zarr(target, mode="w", consolidated=False)

    written = xr.load_dataset(target, engine="zarr", consolidated=False)
    check_with_numpy(written, kelvin.values.astype(np.float64), kelvin.time.dt.year.values)
    return written


def check_with_numpy(written: xr.Dataset, kelvin: np.ndarray, years: np.ndarray) -> None:
    baseline, future = ((int(a) <= years) & (years <= int(b)) for a, b in (BASELINE, FUTURE))
    anomaly = kelvin - kelvin[:, baseline].mean(axis=1, keepdims=True)
    # Near 300 K, float32 has steps of 0.00003 K.
    np.testing.assert_allclose(written.anomaly, anomaly, rtol=0, atol=1e-3)
    np.testing.assert_allclose(written.warming, anomaly[:, future].mean(axis=1), rtol=0, atol=1e-3)


def area_mean(field: xr.DataArray) -> float:
    return float(field.weighted(np.cos(np.deg2rad(field.latitude))).mean())


def save_map(warming: xr.DataArray, path: Path) -> None:
    # The land mask of an ocean model in the same package gives a coastline.
    ocean = xr.load_dataset(SAMPLES / "orca2_votemper.nc", decode_times=False)
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, len(warming), sharey=True)
    levels = np.arange(0, np.ceil(warming.values.max()) + 0.1, 0.5)
    for axes, (scenario, label), field in zip(panels, SCENARIOS.items(), warming, strict=True):
        filled = axes.contourf(field.longitude - 360, field.latitude, field, levels, cmap="YlOrRd")
        west = ocean.nav_lon.values < 0
        land = np.ma.masked_where(~west, ocean.votemper.isnull())
        axes.contour(ocean.nav_lon, ocean.nav_lat, land, [0.5], colors="0.2", linewidths=0.7)
        axes.set(xlim=(-135, -45), ylim=(15, 60), xticks=range(-120, -45, 20))
        axes.set_title(f"{scenario}, {label}: {area_mean(field):+.1f} K on average")
        axes.xaxis.set_major_formatter(lambda degrees, _: f"{-degrees:.0f}°W")
        axes.yaxis.set_major_formatter("{x:.0f}°N")
    figure.colorbar(filled, ax=panels, label="warming (K)")
    figure.suptitle("Air temperature in {}-{}, against {}-{}".format(*FUTURE, *BASELINE))
    figure.supxlabel(CREDIT, fontsize="small", color="0.4")
    figure.savefig(path, dpi=120)


# The winds have no NaN, and saying so gives Dask and plain Cubed NumPy's fastest mean.
def quadratic_means(ds: xr.Dataset) -> xr.Dataset:
    products = xr.Dataset({"uu": ds.u * ds.u, "vv": ds.v * ds.v, "uv": ds.u * ds.v})
    return products.mean("time", skipna=False)


def anomalies(ds: xr.Dataset) -> xr.Dataset:
    return ds[["u"]] - ds.u.mean("time", skipna=False)


def wind_speed(ds: xr.Dataset) -> xr.Dataset:
    return xr.Dataset({"speed": (ds.u * ds.u + ds.v * ds.v) ** 0.5})


def write(ds: xr.Dataset, path: Path, **encoding) -> None:
    encoding["compressors"] = [BloscCodec(cname="lz4", shuffle="shuffle")]
    for_each = {name: encoding for name in ds.data_vars}
    ds.drop_encoding().to_zarr(path, mode="w", encoding=for_each, consolidated=False)


def engines(folder: Path) -> dict[str, dict]:
    """What `open_zarr` is given for each of them, which is all that differs."""

    def on_cubed(**backend) -> dict:
        workers = {"executor_name": "threads", "executor_options": {"max_workers": THREADS}}
        spec = cubed.Spec(str(folder), allowed_mem="500MB", **workers, **backend)
        return {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}

    ours = partial(on_cubed, array_namespace=torchcubed, device="cpu")
    return {
        "Dask": {"chunked_array_type": "dask"},
        "plain Cubed": on_cubed(zarr_compressor=None),
        "ours, eager": ours(compile=False),
        "ours, compiled": ours(compile=True),
    }


def race(
    folder: Path, openings: dict[str, dict], shape: tuple[int, int, int] = (730, 181, 360)
) -> None:
    values = np.random.default_rng(0).random((2, *shape), dtype=np.float32)
    winds = xr.Dataset(
        {name: (("time", "lat", "lon"), each) for name, each in zip("uv", values, strict=True)},
        coords={"time": xr.date_range("2001-01-01", periods=shape[0])},
    )
    source, target = folder / "winds.zarr", folder / "result.zarr"
    write(winds, source, chunks=(48, *shape[1:]))

    def seconds(job, opening: dict, expected: xr.Dataset) -> float:
        shutil.rmtree(target, ignore_errors=True)
        start = time.perf_counter()
        with dask.config.set(scheduler="threads", num_workers=THREADS):
            write(job(xr.open_zarr(source, chunks={}, consolidated=False, **opening)), target)
        elapsed = time.perf_counter() - start
        found = xr.load_dataset(target, engine="zarr", consolidated=False)
        xr.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
        return elapsed

    print(
        f"\nThe same xarray code on {winds.nbytes / 1e6:.0f} MB of random winds, from Zarr to Zarr "
        f"in Blosc LZ4, on {THREADS} threads.\nSeconds for the better of two runs, which leaves "
        "out imports and compiling.\n"
    )
    print(" " * 16 + "".join(f"{name:>16}" for name in openings), flush=True)
    for job in (quadratic_means, anomalies, wind_speed):
        expected = job(winds)
        best = [min(seconds(job, each, expected) for _ in range(2)) for each in openings.values()]
        label = job.__name__.replace("_", " ")
        print(f"{label:16}" + "".join(f"{each:16.2f}" for each in best), flush=True)
    print("\nEvery result equals that of xarray in memory.")
    print("These jobs are mostly reading and writing. docs/speed.md has heavier ones.")


def main(folder: Path, scratch: Path) -> None:
    print(f"{CREDIT}\nThe first run compiles its kernels, which can take a minute.\n", flush=True)
    spec = cubed.Spec(str(scratch), array_namespace=torchcubed, compile=True)
    with torchcubed.Report(live=True) as report:
        warming = analyse(folder, spec).warming
    print(f"{report}\n")
    for scenario, field in zip(SCENARIOS, warming, strict=True):
        print(f"{scenario}: {area_mean(field):+.2f} K by {FUTURE[0]}-{FUTURE[1]}, as NumPy has it")
    save_map(warming, folder / "warming.png")
    print(f"The Zarr stores and the map, warming.png, are in {folder}")
    race(scratch, engines(scratch))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path("demo-output"), Path(scratch))
