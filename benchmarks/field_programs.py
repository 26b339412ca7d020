"""Thirteen everyday jobs of climate science, in plain xarray. Every engine runs the same code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import xarray as xr

EARTH_RADIUS_M = 6.371e6


class Program(NamedTuple):
    name: str
    compute: Callable[[xr.Dataset], dict[str, xr.DataArray]]
    inputs: tuple[str, ...]


def eddy_fluxes(ds):
    zonal = ds.mean("lon")
    eddies = ds - zonal
    fields = zonal.assign(uv=(eddies.u * eddies.v).mean("lon"), vv=(eddies.v**2).mean("lon"))
    return dict(fields.resample(time="1D").mean().data_vars)


def anomalies(ds):
    by_month = ds.t.groupby("time.month")
    return {"anomaly": by_month - by_month.mean()}


def coarsening(ds):
    return {"coarse": ds.t.coarsen(lat=4, lon=4, boundary="trim").mean()}


def daily_climatology(ds):
    return {"normal": ds.t.groupby("time.dayofyear").mean()}


def statistics(ds):
    return {"mean": ds.sst.mean("time"), "std": ds.sst.std("time"), "max": ds.sst.max("time")}


def weighted_error(ds):
    area = np.cos(np.deg2rad(ds.lat))
    return {"rmse": np.sqrt(((ds.forecast - ds.t) ** 2).weighted(area).mean(("lat", "lon")))}


def correlation(ds):
    return {"r": xr.corr(ds.t, ds.sst, "time")}


def rolling_extremes(ds):
    return {"peak": ds.t.rolling(time=10).sum().resample(time="YS").max()}


def percentile(ds):
    return {"p90": ds.sst.quantile(0.9, "time")}


def vorticity(ds):
    cosine, metres = np.cos(np.deg2rad(ds.lat)), float(np.deg2rad(EARTH_RADIUS_M))
    curl = ds.v.differentiate("lon") - (ds.u * cosine).differentiate("lat")
    return {"vorticity": curl / (metres * cosine)}


def time_series(ds):
    return {"t": ds.t.chunk(time=-1, lat=30, lon=60) if ds.t.chunks else ds.t}


def regional_means(ds):
    regions = ((ds.lat + 90) // 31 * 8 + ds.lon // 45).astype("int32").rename("region")
    return {"mean": ds.sst.groupby(regions).mean()}


def trend(ds):
    years = (ds.time - ds.time[0]) / np.timedelta64(365, "D")
    fit = ds.sst.assign_coords(time=years).polyfit("time", 1)
    return {"slope": fit.polyfit_coefficients.sel(degree=1)}


PROGRAMS = {
    (name := function.__name__.replace("_", "-")): Program(name, function, tuple(inputs.split()))
    for function, inputs in (
        (eddy_fluxes, "u v"),
        (anomalies, "t"),
        (coarsening, "t"),
        (daily_climatology, "t"),
        (statistics, "sst"),
        (weighted_error, "t forecast"),
        (correlation, "t sst"),
        (rolling_extremes, "t"),
        (percentile, "sst"),
        (vorticity, "u v"),
        (time_series, "t"),
        (regional_means, "sst"),
        (trend, "sst"),
    )
}
