"""A computed result goes wherever an ndarray does."""

import copy
import io
import json
import math
import pickle

import cubed
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import xarray as xr
import zarr
from matplotlib.figure import Figure

VALUES = np.arange(12.0).reshape(3, 4)


def stored(x):
    target = zarr.create_array({}, shape=(3, 4), chunks=(2, 2), dtype="float64")
    target[...] = x
    target[0] = x[1]
    return target[...]


def saved(x):
    file = io.BytesIO()
    np.save(file, x)
    return np.load(io.BytesIO(file.getvalue()))


def drawn(x):
    figure = Figure(figsize=(1, 1))
    axes = figure.subplots()
    axes.imshow(x, vmax=x.max())
    axes.contour(x)
    axes.plot(x[0], x[1])
    axes.scatter(x[0], x[1], c=x[2])
    axes.hist(x.ravel())
    file = io.BytesIO()
    figure.savefig(file, format="rgba")
    return np.frombuffer(file.getvalue(), "uint8")


def added_to_numpy(x):
    total = np.ones((3, 4))
    total += x
    total[0] = x[1]
    return total[x > 3]


@pytest.mark.parametrize(
    "use",
    [
        stored,
        saved,
        drawn,
        added_to_numpy,
        copy.deepcopy,
        scipy.linalg.pinv,
        lambda x: pickle.loads(pickle.dumps(x[::2])),
        lambda x: pd.DataFrame(x).describe(),
        lambda x: pd.DataFrame({"a": x[0], "b": x[1]}, index=x[2]).b.loc[9.0],
        lambda x: (pd.Series(x[0]) + x[1]).rolling(2).sum(),
        lambda x: (x[1] * pd.Series(x[0])).rolling(2).sum(),
        lambda x: np.add(x[0], pd.Series(x[1])).iloc[1:],
        lambda x: xr.DataArray(x, dims=("y", "x")).where(x > 2).mean("y").values,
        lambda x: xr.DataArray(x, dims=("y", "x"), coords={"x": x[0]}).sel(x=2).to_series(),
        lambda x: np.ma.masked_less(x, 3).sum(0),
        lambda x: json.loads(json.dumps(x.tolist())),
        lambda x: [math.sqrt(x.sum()), round(x.std(), 2), float(f"{x.mean():.1f}"), max(x[0])],
        lambda x: np.testing.assert_allclose(VALUES, x) is np.testing.assert_equal(x, VALUES),
        lambda x: np.testing.assert_almost_equal(x.sum(), 66),
    ],
)
def test_a_result_serves_as_an_ndarray(make_spec, use):
    result = (cubed.from_array(VALUES, chunks=2, spec=make_spec()) * 1).compute()
    np.testing.assert_array_equal(np.asarray(use(result)), np.asarray(use(VALUES)), strict=True)
