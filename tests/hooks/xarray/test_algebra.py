"""xarray's products, fits and groups on lazy arrays, against xarray in memory."""

import cubed
import numpy as np
import pytest
import xarray as xr

import torchcubed

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::numpy.exceptions.RankWarning"
)

TIME = np.datetime64("2001-01-01", "ns") + np.r_[0:24, 40:56] * np.timedelta64(9, "D")
CALLS = {
    "weighted": lambda da: (da**2).weighted(np.cos(da.lat)).mean(("lat", "lon")),
    "dot": lambda da: xr.dot(da, da, dim="time"),
    "trend": lambda da: da.polyfit("time", 1).polyfit_coefficients * 1e16,
    "cubic": lambda da: da.polyfit("day", 3).polyfit_coefficients,
    "residuals": lambda da: da.polyfit("day", 2, full=True).polyfit_residuals,
    "no skipping": lambda da: (
        da.fillna(1).polyfit("day", 2, skipna=False, cov=True).polyfit_coefficients
    ),
    "climatology": lambda da: da.groupby("time.month").mean(),
    "spread": lambda da: da.groupby("time.season").std(...),
    "empty months": lambda da: da.resample(time="MS").sum(),
    "maxima": lambda da: da.resample(time="YS").max(),
    "first": lambda da: da.resample(time="MS").first(),
    "last": lambda da: da.groupby("time.year").last(skipna=False),
    "cumsum": lambda da: da.groupby("time.month").cumsum(),
    "quantiles": lambda da: da.groupby("time.year").quantile([0.1, 0.5]),
    "regions": lambda da: da.groupby("region").mean(),
    "bins": lambda da: da.groupby_bins("lat", [-1, 0.5, 0.7, 3]).count(),
    "two labels": lambda da: da.groupby(["time.year", "region"]).min(),
}


def test_calls_are_lazy_and_right(make_spec):
    rng = np.random.default_rng(0)
    data = rng.normal(280, 3, (40, 3, 4))
    data[rng.random(data.shape) < 0.1] = data[:, 0, 0] = data[1:, 0, 1] = data[3:, 0, 2] = np.nan
    data[:, 1, 1] = rng.normal(size=40)
    coords = {"time": TIME, "lat": np.arange(3.0), "day": ("time", np.arange(40.0))}
    coords["region"] = ("lat", "lon"), rng.integers(0, 3, (3, 4))
    loaded = xr.DataArray(data, dims=("time", "lat", "lon"), coords=coords, name="t")
    spec = make_spec(executor_name="single-threaded")
    da = loaded.copy(data=cubed.from_array(data, chunks=(16, 2, 4), spec=spec))
    found, report = {name: call(da) for name, call in CALLS.items()}, torchcubed.Report()
    assert all(isinstance(each.data, cubed.Array) for each in found.values())
    results = cubed.compute(*(each.data for each in found.values()), callbacks=[report])
    for (name, call), result in zip(CALLS.items(), results, strict=True):
        with xr.set_options(use_numbagg=False):
            expected = call(loaded)
        assert result.dtype == expected.dtype, name
        xr.testing.assert_allclose(found[name].copy(data=np.asarray(result)), expected, rtol=1e-6)
    assert not report.fallbacks
