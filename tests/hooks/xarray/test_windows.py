"""xarray's windows, fills and interpolation stay lazy, and give its answers in memory."""

import cubed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.computation.rolling_exp import RollingExp

import torchcubed

TIMES = pd.date_range("2000", periods=17)
NEW_TIMES = TIMES[::3] + pd.Timedelta("30h")
POINTS = {"y": xr.DataArray([0.5, 3.2, 9.0], dims="p"), "x": xr.DataArray([1.5, 0.2, 2], dims="p")}
STATISTICS = ["sum", "mean", "std", "var", "min", "max", "prod", "median", "count", "argmax"]
CALLS = {
    **{
        f"rolling {name}": lambda da, name=name: getattr(
            da.rolling(time=6, min_periods=3, center=len(name) > 3), name
        )()
        for name in STATISTICS
    },
    **{
        f"cumulative {name}": lambda da, name=name: getattr(da.cumulative("time"), name)()
        for name in ["sum", "max", "std", "argmin"]
    },
    "rolling two axes": lambda da: da.rolling(
        time=3, x=2, min_periods=2, center={"x": True}
    ).mean(),
    "rolling dataset": lambda da: da.to_dataset().rolling(time=2).var(ddof=1).v,
    "construct": lambda da: da.rolling(time=5, center=True).construct("w", stride=2),
    "reduce": lambda da: da.rolling(time=3).reduce(np.sum),
    "ffill": lambda da: da.ffill("time"),
    "bfill": lambda da: da.bfill("time", limit=1),
    "interpolate_na": lambda da: da.interpolate_na("time"),
    "interpolate_na limited": lambda da: da.interpolate_na("time", limit=1, max_gap="3D"),
    "shift": lambda da: da.shift(time=5, x=-1),
    "shift past the end": lambda da: da.shift(time=-30),
    "pad": lambda da: da.pad(time=(1, 6), x=1),
    "pad wrap": lambda da: da.pad(x=2, mode="wrap"),
    "differentiate": lambda da: da.differentiate("y", 2) - da.differentiate("x"),
    "differentiate time": lambda da: da.differentiate("time", datetime_unit="D"),
    "cumsum": lambda da: da.cumsum("time"),
    "coarsen": lambda da: da.coarsen(time=3, x=2, boundary="trim").mean(),
    "coarsen right": lambda da: da.coarsen(time=5, boundary="trim", side="right").std(),
    "coarsen pad": lambda da: da.coarsen(time=3, boundary="pad").max(),
    "coarsen count": lambda da: da.coarsen(time=3, boundary="pad").count(),
    "interp": lambda da: da.interp(time=NEW_TIMES, y=[2.5, 0.1, 1.0]),
    "interp nearest": lambda da: da.interp(y=2.2, method="nearest"),
    "interp extrapolate": lambda da: da.interp(y=[-1, 8], kwargs={"fill_value": "extrapolate"}),
    "interp points": lambda da: da.interp(POINTS),
    "interp vector": lambda da: da[:, 0, 0].astype("f8").interp(time=TIMES[1:]),
    "interp_like": lambda da: da.interp_like(xr.Dataset(coords={"x": [0.5, 2.5]})),
}
EXPONENTIAL = {
    "mean": lambda da: da.rolling_exp(time=4).mean(),
    "sum": lambda da: RollingExp(da, {"time": 0.3}, "alpha", min_weight=0.4).sum(),
    "std": lambda da: da.rolling_exp(time=4).std(),
    "corr": lambda da: da.rolling_exp(time=4).corr(da * da),
}


@pytest.fixture
def pair(make_spec):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(17, 4, 4)).astype("f4")
    values[rng.random(values.shape) < 0.25] = np.nan
    coords = {"time": TIMES, "y": [0.0, 1.0, 3.0, 4.0], "x": np.arange(4)}
    loaded = xr.DataArray(values, coords, name="v", attrs={"units": "K"})
    spec = make_spec(executor_name="single-threaded")
    return loaded.copy(data=cubed.from_array(values, chunks=(4, 4, 3), spec=spec)), loaded


def check(result, right, tolerance=1e-4):
    assert isinstance(result.data, cubed.Array)
    report = torchcubed.Report()
    found = result.compute(callbacks=[report])
    xr.testing.assert_allclose(found, right, rtol=tolerance, atol=tolerance)
    assert (found.dtype, found.attrs, found.name) == (right.dtype, right.attrs, right.name)
    assert not report.fallbacks


@pytest.mark.parametrize("name", CALLS)
def test_equals_xarray_in_memory(pair, name):
    lazy, loaded = pair
    # numbagg would spend seconds compiling, and only the fills need it or bottleneck.
    with xr.set_options(use_numbagg=False, use_bottleneck="fill" in name or "_na" in name):
        right = CALLS[name](loaded)
    with xr.set_options(use_numbagg=len(name) % 2 == 0):
        check(CALLS[name](lazy), right)


def test_ties_go_as_they_do_in_memory(pair):
    lazy, loaded = (each.round() for each in pair)
    for use_bottleneck in (False, True):
        with xr.set_options(use_bottleneck=use_bottleneck, use_numbagg=False):
            found, right = (each.rolling(time=4, min_periods=1).argmax() for each in (lazy, loaded))
        np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("name", EXPONENTIAL)
def test_exponential_windows(pair, name):
    lazy, loaded = pair
    table = pd.DataFrame(loaded.values.reshape(17, -1).astype("f8"))
    if name == "sum":
        weight = 0.3 * table.notna().astype(float).ewm(alpha=0.3).sum()
        right = table.fillna(0).ewm(alpha=0.3).sum().where(weight >= 0.4)
    else:
        right = getattr(table.ewm(span=4), name)(*[table * table] * (name == "corr"))
    right = loaded.copy(data=right.values.reshape(loaded.shape).astype("f4"))
    check(EXPONENTIAL[name](lazy), right, 1e-3)


@pytest.mark.parametrize("name", ["var", "std", "cov", "corr"])
def test_exponential_windows_lose_no_digits_to_a_large_mean(make_spec, name):
    small = np.random.default_rng(0).integers(-9, 9, (2, 40)).astype(float)
    small[0, [0, 7, 8, 9, 10, 11, 30]] = np.nan
    small[1, np.isnan(small[0])] = np.nan
    spec = make_spec(executor_name="single-threaded")
    x, y = (xr.DataArray(cubed.from_array(each + 1e14, 4, spec=spec), dims="t") for each in small)
    is_pair = name in ("cov", "corr")
    right = getattr(pd.Series(small[0]).ewm(span=4), name)(*[pd.Series(small[1])] * is_pair)
    np.testing.assert_allclose(getattr(x.rolling_exp(t=4), name)(*[y] * is_pair), right, 1e-11)
