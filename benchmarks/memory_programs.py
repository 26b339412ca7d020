"""A program for each family of lazy operations. Each also runs on data in memory, for its answer.

A program takes a DataArray, and returns one result or a tuple of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import nn

import torchcubed
from benchmarks.inference import seeded


class Family(NamedTuple):
    name: str
    compute: Callable[[xr.DataArray], Any]
    # "field" is (time, lat, lon), "packed" the same as scaled int16, and "table" a tall matrix.
    # "netcdf" is the field in deflated files, one map to a chunk, and "text" has long strings.
    source: str
    # Whether each longitude is worked on alone, and longitude is the last axis of every result.
    by_longitude: bool


FAMILIES: dict[str, Family] = {}


def family(source: str = "field", by_longitude: bool = True) -> Callable[[Any], Any]:
    def listed(compute: Callable[[xr.DataArray], Any]) -> Any:
        name = compute.__name__.replace("_", "-")
        FAMILIES[name] = Family(name, compute, source, by_longitude)
        return compute

    return listed


def _in_memory(x: Any) -> bool:
    return isinstance(x, np.ndarray)


@family()
def wide_elementwise(da):
    x = da.data
    return np.abs(np.where(x > 0.5, x.astype("float64") + x, x * 1j)).astype("float32")


@family()
def moments(da):
    x = da.data
    return x.mean(0), np.nanvar(x, axis=0, ddof=1), x.std(1), x.max(0)


@family()
def argmax_and_topk(da):
    x = da.data
    top = np.sort(x, axis=0)[:-4:-1] if _in_memory(x) else x.__array_namespace__().topk(x, 3, 0)
    return x.argmax(0), np.nanargmin(x, axis=1), top


@family(by_longitude=False)
def histogram_and_unique(da):
    x = da.data
    counts, _ = np.histogram(x, bins=64, range=(0, 1))
    return counts, *np.unique((x * 1000).astype("int16"), return_counts=True)


@family()
def quantiles_over_time(da):
    return np.median(da.data, axis=0), np.nanquantile(da.data, [0.1, 0.9], axis=0)


@family(by_longitude=False)
def quantiles_of_everything(da):
    return np.quantile(da.data, [0.5, 0.99])


@family()
def sort(da):
    return np.sort(da.data, axis=0)


@family()
def scans_and_fills(da):
    x = da.data
    if not _in_memory(x):
        return da.where(da > 0.3).ffill("time").cumsum("time")
    latest = np.maximum.accumulate((x > 0.3) * np.arange(len(x))[:, None, None])
    return np.take_along_axis(x * (x > 0.3), latest, 0).cumsum(0, dtype="float64")


@family()
def rolling(da):
    return da.rolling(time=7).mean() + da.rolling(time=10, min_periods=2).std()


@family()
def pad_and_gradient(da):
    return np.gradient(np.pad(da.data, [(3, 3), (2, 2), (0, 0)], mode="reflect"), axis=0)


@family()
def coarsen_and_interp(da):
    coarse = da.coarsen(time=3, lat=2, boundary="trim").mean()
    return coarse, da.interp(lat=np.linspace(0, da.sizes["lat"] - 1, 70))


@family()
def reshape(da):
    return da.data.transpose(1, 0, 2).reshape(-1, 2, da.sizes["lon"])


@family()
def gathers(da):
    x, random = da.data, np.random.default_rng(0)
    points = tuple(random.integers(0, length, 5000) for length in x.shape[:2])
    return x[random.permutation(len(x))], x[points], np.sum((x * 2)[::-1][points[0][:200]], axis=0)


@family(by_longitude=False)
def mask(da):
    return da.data[da.data > 0.8]


@family()
def assignment(da):
    x = da.data * 2
    x[x > 1.5] = 0
    x[3::7, 1:] = 1
    return x


@family()
def broadcasting(da):
    x = da.data[:, :20]
    return np.sum(abs(x[:, :, None] - x[:, None, :]), axis=0)


@family("table", by_longitude=False)
def einsum_and_cov(da):
    x = da.data
    return np.einsum("ij,ik->jk", x, x, optimize=True), np.cov(x, rowvar=False)


@family("table", by_longitude=False)
def lstsq_qr_and_svd(da):
    x = da.data
    solution = np.linalg.lstsq(x, np.sin(x[:, 0]) + x[:, 1])[0]
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return solution, abs(np.linalg.qr(x, mode="r")), s, (u * s) @ vh[:, :3]


@family()
def fft(da):
    return np.fft.rfft(da.data, axis=0)


@family()
def few_groups(da):
    months = da.groupby("time.month")
    return months.std(), months - months.mean()


@family("table", by_longitude=False)
def very_many_groups(da):
    """Lazy labels of half a million groups."""
    x, count = da.data, len(da) // 20
    labels = (x[:, 0].astype("float64") * count).astype("int64")
    if _in_memory(x):
        return np.bincount(labels, x[:, 1], count)
    import flox
    import pandas as pd

    options = {"func": "sum", "expected_groups": pd.RangeIndex(count), "fill_value": 0}
    return flox.groupby_reduce(x[:, 1], labels, **options)[0]


def _with_neighbours(x):
    return np.roll(x, 1, 0) + x + np.roll(x, -1, 0)


@family()
def map_overlap(da):
    if _in_memory(x := da.data):
        return _with_neighbours(x)
    options = {"depth": {0: 1}, "boundary": "periodic", "dtype": x.dtype}
    return x.__array_namespace__().map_overlap(_with_neighbours, x, **options)


def _first_and_range(series):
    return series[..., 0], series.max(-1) - series.min(-1)


@family()
def apply_gufunc(da):
    return xr.apply_ufunc(
        _first_and_range,
        da,
        input_core_dims=[["time"]],
        output_core_dims=[[], []],
        dask="parallelized",
        output_dtypes=[da.dtype] * 2,
        dask_gufunc_kwargs={"allow_rechunk": True},
    )


@family()
def persist(da):
    doubled = (da * 2).persist()
    return doubled.max("time"), doubled[::50]


@family()
def xarray_std(da):
    return da.std("time")


@family()
def day_of_year(da):
    return da.groupby("time.dayofyear").mean()


@family("packed")
def packed_int16(da):
    return da.mean("time"), da.std("time")


@family("netcdf")
def netcdf_files(da):
    return da.resample(time="MS").mean(), da.std("time")


@family("text")
def strings(da):
    text = da.data[::-1] + "!"
    return text if _in_memory(text) else text.rechunk((17, -1))


def _network(rows: int, padding: int = 0) -> nn.Module:
    """It sees `rows` latitudes and one longitude."""
    shape = {"kernel_size": (rows, 1), "padding": (padding, 0)}
    return seeded(lambda: nn.Sequential(nn.Conv2d(1, 8, **shape), nn.ReLU(), nn.Conv2d(8, 1, 1)))


def _predicted(model, x):
    return model(torch.tensor(x)).detach().numpy()


@family()
def map_batches(da):
    x, model = da.data[:, None], _network(3, padding=1)
    return _predicted(model, x) if _in_memory(x) else torchcubed.map_batches(model, x)


@family()
def map_tiles(da):
    x, model = da.data[:, None], _network(5)
    if _in_memory(x):
        return _predicted(model, np.pad(x, [(0, 0), (0, 0), (2, 2), (0, 0)], "reflect"))
    return torchcubed.map_tiles(model, x, tile=(96, 96), halo=(2, 0))


@family()
def blended_tiles(da):
    x, model = da.data[:, None], _network(1)
    if _in_memory(x):
        return _predicted(model, x)
    return torchcubed.map_tiles(model, x, tile=(96, 96), halo=8, blend="linear")


@family()
def array_dataset(da):
    """One shuffled epoch."""
    x = da.data - da.data.mean(0)
    if _in_memory(x):
        return np.square(x).sum(0, dtype="float64")
    batches = torchcubed.ArrayDataset(x, batch_size=8, shuffle=True)
    total = sum(batch.square().sum(0).double() for (batch,) in batches)
    return torchcubed.lazy.asarray(total, spec=x.spec)
