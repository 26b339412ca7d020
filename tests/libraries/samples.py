"""Small data with NaNs. Each dimension in `CHUNKS` is cut, most with a short last chunk."""

import zlib

import numpy as np
import pandas as pd
import xarray as xr

CHUNKS = {"time": 400, "lat": 2, "lon": 3, "member": 3, "y": 10, "x": 12, "step": 8, "z": 4}
DAYS = pd.date_range("2001-01-01", "2003-12-31")
_COORDS = {
    "time": DAYS,
    "lat": ("lat", [40.0, 45.0, 50.0], {"units": "degrees_north", "standard_name": "latitude"}),
    "lon": ("lon", [0.0, 5, 10, 15], {"units": "degrees_east", "standard_name": "longitude"}),
    "member": np.arange(5),
    "step": np.arange(20),
    "z": np.arange(6.0),
    "y": 5_000_000 - 30.0 * np.arange(24),
    "x": 500_000 + 30.0 * np.arange(30),
}


def noise(name, dims, mean=0.0, spread=1.0, gaps=0.01, **attrs):
    """Normal values that depend on the name, of which a part is NaN."""
    coords = xr.Coordinates({dim: _COORDS[dim] for dim in dims.split()})
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.normal(mean, spread, [coords.sizes[dim] for dim in dims.split()])
    values[rng.random(values.shape) < gaps] = np.nan
    return xr.DataArray(values, coords, dims.split(), name, attrs)


def daily(name, mean, spread, cycle=0.0, least=None, **attrs):
    """Three years of weather. One cell is sea, and another misses three days."""
    x = noise(name, "time lat lon", mean, spread, gaps=0, **attrs)
    x.values -= cycle * np.cos(2 * np.pi * DAYS.dayofyear.values / 365)[:, None, None]
    x.values = x.values.clip(least)
    x.values[:, 0, 0] = x.values[500:503, 1, 2] = np.nan
    return x


def temperature(name, mean, method="mean"):
    attrs = {"standard_name": "air_temperature", "cell_methods": f"time: {method}"}
    return daily(name, mean, 3, cycle=14, units="K", **attrs)


TAS = temperature("tas", 283)
TASMIN = temperature("tasmin", 275, "minimum")
TASMAX = temperature("tasmax", 293, "maximum")
PR = daily("pr", 1e-5, 6e-5, least=0, units="kg m-2 s-1", standard_name="precipitation_flux")
HURS = daily("hurs", 60, 8, units="%", standard_name="relative_humidity")
WIND = daily("sfcWind", 5, 2, least=0.1, units="m s-1", standard_name="wind_speed")
OBSERVED = noise("observed", "step lat lon")
FORECAST = (OBSERVED + noise("error", "step lat lon", 0.2, 0.5)).rename("forecast")
ENSEMBLE = (OBSERVED + noise("spread", "member step lat lon", gaps=0)).rename("ensemble")
RASTER = noise("elevation", "y x", 100, 20)
STACK = noise("reflectance", "z y x", 0.4, 0.1)
