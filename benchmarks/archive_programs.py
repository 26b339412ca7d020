"""Jobs on the layouts that archives really have, in plain xarray, and made-up data for each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from zarr.codecs import ZstdCodec

from benchmarks.field_jobs import COMPRESSOR
from benchmarks.field_programs import Program


class Layout(NamedTuple):
    sizes: dict[str, int]
    chunks: dict[str, int]  # an axis that it lacks has one chunk
    variables: dict[str, Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]]
    frequency: str = "D"
    compressor: Any = COMPRESSOR  # or None, for a deflated netCDF-4 file of each year


def _field(mean: float, amplitude: float) -> Callable[..., np.ndarray]:
    def values(random, shape):
        north, east = np.ogrid[-1.5 : 1.5 : shape[-2] * 1j, 0 : 6.3 : shape[-1] * 1j]
        noise = random.standard_normal(shape, "float32")
        return noise + (mean + amplitude * np.cos(north) * np.sin(2 * east)).astype("float32")

    return values


def _rain(random, shape):
    return np.maximum(4 * random.standard_exponential(shape, "float32") - 3, 0)


def _band(random, shape):
    return random.integers(200, 6000, shape, "uint16")


def _clouds(random, shape):
    patches = random.random((shape[0], *(-(-n // 64) for n in shape[1:]))) < 0.3
    return patches.repeat(64, 1).repeat(64, 2)[:, : shape[1], : shape[2]].astype("uint8")


_WEATHER = {"t": _field(280, 20), "u": _field(5, 15), "v": _field(0, 8)}
_DECADE = {"time": 3650, "lat": 146, "lon": 192}
LAYOUTS = {
    "levels": Layout(
        {"time": 192, "level": 8, "lat": 181, "lon": 360}, {"time": 1}, _WEATHER, "6h"
    ),
    "tiles": Layout(
        _DECADE, {"time": 365, "lat": 73, "lon": 96}, {"pr": _rain, "t": _WEATHER["t"]}
    ),
    "netcdf": Layout(_DECADE, {"time": 1}, {"t": _WEATHER["t"]}, compressor=None),
    "scenes": Layout(
        {"time": 24, "lat": 2048, "lon": 2048},
        {"time": 1, "lat": 1024, "lon": 1024},
        {"red": _band, "nir": _band, "cloud": _clouds},
        "5D",
    ),
    "ensemble": Layout(
        {"member": 20, "time": 120, "lat": 145, "lon": 288},
        {"member": 1, "time": 30},
        {"t": _WEATHER["t"]},
    ),
    "variables": Layout(
        {"time": 730, "lat": 48, "lon": 96},
        {"time": 73},
        {f"v{number}": _field(number, 5) for number in range(25)},
    ),
    "zstd": Layout(
        {"time": 320, "lat": 480, "lon": 640},
        {"time": 16},
        {"u": _WEATHER["u"], "v": _WEATHER["v"]},
        compressor=ZstdCodec(level=0),
    ),
}


def _heat_flux(ds):
    return np.hypot(ds.u, ds.v) * (ds.t - 273.15)


def box_mean(ds):
    box = _heat_flux(ds).isel(level=2).sel(lat=slice(35, 70), lon=slice(0, 40))
    return {"flux": box.mean(("lat", "lon"))}


def stations(ds):
    random = np.random.default_rng(0)
    lat, lon = (xr.Variable("station", random.uniform(*x, 50)) for x in ((35, 70), (0, 40)))
    return {"flux": _heat_flux(ds).isel(level=0).sel(lat=lat, lon=lon, method="nearest")}


def daily_means(ds):
    return {"t": ds.t.resample(time="D").mean()}


def spectra(ds):
    power = xr.apply_ufunc(
        lambda rows: abs(np.fft.rfft(rows)) ** 2,
        ds.u - ds.u.mean("lon"),
        input_core_dims=[["lon"]],
        output_core_dims=[["wavenumber"]],
        dask="parallelized",
        output_dtypes=[ds.u.dtype],
        dask_gufunc_kwargs={"output_sizes": {"wavenumber": ds.sizes["lon"] // 2 + 1}},
    )
    return {"power": power.mean("time")}


def dry_spell(ds):
    is_dry = ds.pr < 1
    days = is_dry.cumsum("time")
    return {"days": (days - days.where(~is_dry).ffill("time").fillna(0)).resample(time="YS").max()}


def degree_days(ds):
    return {"total": (ds.t - 278).clip(min=0).cumsum("time")}


def regridding(ds):
    return {"t": ds.t.interp(lat=np.linspace(-88, 88, 60), lon=np.linspace(1, 330, 100))}


def monthly_means(ds):
    return {"t": ds.t.resample(time="MS").mean()}


def variability(ds):
    return {"t": ds.t.std("time")}


def _greenness(ds):
    red, nir = (band.astype("float32").where(ds.cloud == 0) for band in (ds.red, ds.nir))
    return (nir - red) / (nir + red)


def greenest(ds):
    return {"ndvi": _greenness(ds).max("time")}


def median_composite(ds):
    return {"ndvi": _greenness(ds).median("time")}


def ensemble_spread(ds):
    return {"spread": ds.t.std("member"), "frost": (ds.t < 273).mean("member")}


def seasonal_means(ds):
    return dict(ds.groupby("time.season").mean().drop_vars("season").data_vars)


def tendency(ds):
    u, v = ds.u.variable, ds.v.variable
    return {"tendency": xr.DataArray((u[1:] - u[:-1]) * 0.5 + v[1:])}


# Each job, its layout, and its variables.
_JOBS = (
    (box_mean, "levels", "t u v"),
    (stations, "levels", "t u v"),
    (daily_means, "levels", "t"),
    (spectra, "levels", "u"),
    (dry_spell, "tiles", "pr"),
    (degree_days, "tiles", "t"),
    (regridding, "tiles", "t"),
    (monthly_means, "netcdf", "t"),
    (variability, "netcdf", "t"),
    (greenest, "scenes", "red nir cloud"),
    (median_composite, "scenes", "red nir cloud"),
    (ensemble_spread, "ensemble", "t"),
    (seasonal_means, "variables", " ".join(LAYOUTS["variables"].variables)),
    (tendency, "zstd", "u v"),
)
PROGRAMS = {
    (name := job.__name__.replace("_", "-")): (Program(name, job, tuple(inputs.split())), layout)
    for job, layout, inputs in _JOBS
}
# The operator of CDO that does the same.
CDO_OPERATORS = {"monthly-means": "monmean", "variability": "timstd"}
