"""A small job of each kind: walks, files, sparse, uneven and Dask's operands, and lazy layers.

Each takes a Spec and a folder, and gives a lazy result and the values that it must have.
"""

import cubed
import numpy as np
import pytest
import torch
from torch import nn

from tests.support import random

VALUES = random((48, 6, 8))
GAPPY = np.where(VALUES < 0.3, np.nan, VALUES)
JOBS = {}


def job(function):
    JOBS[function.__name__.replace("_", " ")] = function
    return function


def labelled(values):
    xr = pytest.importorskip("xarray")
    days = xr.date_range("2001-01-20", periods=len(values))
    return xr.DataArray(values, {"time": days}, ("time", "y", "x"), name="v")


def in_xarray(compute, spec, chunks=8):
    array = labelled(GAPPY)
    lazy = array.chunk(time=chunks, chunked_array_type="cubed", from_array_kwargs={"spec": spec})
    with pytest.importorskip("xarray").set_options(use_numbagg=False, use_bottleneck=True):
        return compute(lazy).data, compute(array.astype("float64")).values


@job
def running_sum(spec, folder):
    return in_xarray(lambda a: (a - 0.5).clip(min=0).cumsum("time"), spec)


@job
def fills_both_ways(spec, folder):
    pytest.importorskip("bottleneck")
    return in_xarray(lambda a: a.ffill("time", 2).bfill("time") * 2, spec)


@job
def short_window(spec, folder):
    return in_xarray(lambda a: a.rolling(time=3, center=True, min_periods=1).mean(), spec)


@job
def long_window(spec, folder):
    return in_xarray(lambda a: a.rolling(time=20, min_periods=1).max().diff("time"), spec)


@job
def scan_by_group(spec, folder):
    return in_xarray(lambda a: a.fillna(0).groupby("time.month").cumsum(), spec)


@job
def uneven_chunks(spec, folder):
    return in_xarray(lambda a: a - a.mean("time"), spec, chunks=(5, 19, 2, 22))


@job
def packed_netcdf_files(spec, folder):
    pytest.importorskip("netCDF4")
    xr, paths = pytest.importorskip("xarray"), [folder / "a.nc", folder / "b.nc"]
    packing = {"dtype": "int16", "scale_factor": np.float32(1e-3), "_FillValue": -1, "zlib": True}
    for path, days in zip(paths, (slice(20), slice(20, None)), strict=True):
        labelled(GAPPY)[days].to_netcdf(path, engine="netcdf4", encoding={"v": packing})
    opening = {"chunks": {}, "chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}
    lazy = xr.open_mfdataset(paths, engine="netcdf4", **opening)
    loaded = xr.concat([xr.load_dataset(path, engine="netcdf4") for path in paths], "time")
    return lazy.v.max("time").data, loaded.v.max("time").values


@job
def sparse_product(spec, folder):
    weights = pytest.importorskip("scipy.sparse").random(8, 5, 0.4, dtype="f4", random_state=0)
    x = cubed.from_array(VALUES, (8, 6, 8), spec=spec)
    return np.sqrt(x + 1) @ weights * 2, np.sqrt(VALUES + 1) @ weights.toarray() * 2


@job
def dask_source(spec, folder):
    theirs = pytest.importorskip("dask.array").from_array(VALUES, (16, 6, 8)) * 2
    x = cubed.from_array(VALUES, (8, 6, 8), spec=spec)
    return np.sum(x * theirs, axis=0), np.sum(2 * VALUES**2, axis=0)


@job
def convolutional_network(spec, folder):
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
    return through(nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear")), spec)


@job
def perceptron(spec, folder):
    return through(nn.Sequential(nn.Linear(24, 5), nn.GELU(), nn.Linear(5, 3), nn.Softmax(3)), spec)


def through(model, spec):
    images = VALUES.reshape(2, 2, 24, 24)
    x = cubed.from_array(images, (1, 2, 12, 12), spec=spec)
    with torch.no_grad():
        return model.eval()(x * 2) + 1, model(torch.from_numpy(images * 2)).numpy() + 1


def assert_right(lazy, expected):
    np.testing.assert_allclose(np.asarray(lazy.compute()), expected, rtol=1e-5, atol=1e-5)
