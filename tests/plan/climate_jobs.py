"""Jobs on hourly data with the dimensions time, lat and lon, by how much scratch they may write."""

import numpy as np
import xarray as xr


def anomalies(x, key):
    groups = x.groupby(f"time.{key}")
    return groups - groups.mean()


def longest_dry_spell(x, period="YS"):
    is_dry = x < 1
    count = is_dry.cumsum("time")
    return (count - count.where(~is_dry).ffill("time").fillna(0)).resample(time=period).max()


def detrended(x):
    return x - xr.polyval(x.time, x.polyfit("time", 1).polyfit_coefficients)


def change_of_total(x, hours):
    total = x.cumsum("time")
    return total - total.shift(time=hours)


def as_series(x):
    return x.chunk({"time": -1, "lat": 5, "lon": 5} | ({"level": 1} if "level" in x.dims else {}))


def by_area(x):
    return x.weighted(np.cos(np.deg2rad(x.lat)))


STREAMED = {
    "mean": lambda x: x.mean("time"),
    "std": lambda x: x.std("time"),
    "argmax": lambda x: x.argmax("time"),
    "zonal_mean": lambda x: x.mean("lon"),
    "weighted_mean": lambda x: by_area(x).mean(("lat", "lon")),
    "weighted_by_time": lambda x: x.weighted(x.time.dt.days_in_month).mean("time"),
    "corr": lambda x: xr.corr(x, x * x, "time"),
    "daily": lambda x: x.resample(time="D").mean(),
    "yearly": lambda x: x.resample(time="YS").max(),
    "season": lambda x: x.groupby("time.season").mean(),
    "day_of_year": lambda x: x.groupby("time.dayofyear").mean(),
    "hour": lambda x: x.groupby("time.hour").std(),
    "coarsen_time": lambda x: x.coarsen(time=6).mean(),
    "coarsen_space": lambda x: x.coarsen(lat=4, lon=4, boundary="trim").mean(),
    "anomalies": lambda x: anomalies(x, "month"),
    "daily_anomalies": lambda x: anomalies(np.hypot(x, x * 2), "dayofyear"),
    "z_scores": lambda x: (x - x.mean("time")) / x.std("time"),
    "diff": lambda x: x.diff("time"),
    "shift": lambda x: x - x.shift(time=24),
    "rolling_day": lambda x: x.rolling(time=24).mean(),
    "rolling_month": lambda x: x.rolling(time=720, center=True, min_periods=1).max(),
    "rolling_year": lambda x: x.rolling(time=8760).mean(),
    "rolling_std": lambda x: x.rolling(time=168, center=True).std(),
    "rolling_median": lambda x: x.rolling(time=24).median(),
    "construct": lambda x: x.rolling(time=24).construct("window").mean("window"),
    "rolling_exp": lambda x: x.rolling_exp(time=24).mean(),
    "cumsum": lambda x: x.cumsum("time"),
    "bfill": lambda x: x.bfill("time"),
    "interpolate_na": lambda x: x.interpolate_na("time"),
    "polyfit": lambda x: x.polyfit("time", 1).polyfit_coefficients,
    "detrended": detrended,
}
CHAINED = {
    "dry_spell": longest_dry_spell,
    "wettest_days": lambda x: x.rolling(time=120).sum().resample(time="YS").max(),
    "high_pass": lambda x: (x - x.rolling(time=24, center=True).mean()).std("time"),
    "low_pass_error": lambda x: (x - x.rolling(time=2160, center=True).mean()).std("time"),
    "smooth_climate": lambda x: (
        x.resample(time="D").max().rolling(time=5).mean().groupby("time.dayofyear").mean()
    ),
    "smooth_anomalies": lambda x: anomalies(x, "month").rolling(time=120).mean(),
    "both_fills": lambda x: x.ffill("time").bfill("time"),
    "filled_mean": lambda x: x.bfill("time").mean("time"),
    "rolling_record": lambda x: x.rolling(time=24).mean().max(),
    "rolling_by_hour": lambda x: x.rolling(time=24).mean().groupby("time.hour").mean(),
    "change_of_total": lambda x: change_of_total(x, 8760),
    "box": lambda x: (x.isel(lat=slice(3, -3)) * 2).rolling(time=720).mean().max("time"),
    "joined": lambda x: xr.concat([x[:100] * 2, x[100:]], "time").cumsum("time").std("time"),
}
BY_GROUP = {
    "daily_percentile": lambda x: x.groupby("time.dayofyear").quantile(0.9),
    "monthly_percentile": lambda x: x.groupby("time.month").quantile(0.9),
    "yearly_median": lambda x: x.resample(time="YS").median(),
}
TRANSPOSED = {"percentile": lambda x: x.quantile(0.9, "time"), "series": as_series}

# Each job, and the most that it may write beside its result, over the size of its input.
JOBS = {
    name: (job, most)
    for jobs, most in ((STREAMED, 0.02), (CHAINED, 0.05), (BY_GROUP, 1.1), (TRANSPOSED, 2.1))
    for name, job in jobs.items()
}
