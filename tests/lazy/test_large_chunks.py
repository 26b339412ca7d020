"""Chunks that are large enough for the CPU's own loops give the answers that small ones do."""

import cubed
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import rankdata

REALS = ["float32", "float64", "int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"]


def awkward(shape, dtype, seed=0):
    """Many equal values, with the dtype's extremes among them."""
    random = np.random.default_rng(seed)
    values = random.integers(-9, 60, shape).astype(dtype)
    if values.dtype.kind == "f":
        special = [np.nan, np.inf, -np.inf, -0.0, np.finfo(dtype).max, np.finfo(dtype).tiny, 0.1]
    else:
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    is_special = random.random(shape) < 0.1
    values[is_special] = random.choice(np.array(special, dtype), is_special.sum())
    return values


@pytest.fixture
def lazy(make_spec):
    spec = make_spec()
    return lambda values, chunks=-1: cubed.from_array(values, chunks, spec=spec)


def check(found, right, tolerance=0):
    found = np.asarray(found)
    assert found.dtype == right.dtype
    if tolerance:
        np.testing.assert_allclose(found, right, tolerance)
    else:
        np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "uint32", "int64"])
@pytest.mark.parametrize(("shape", "axis"), [((90, 700), 0), ((700, 90), 1), ((2, 40_000), 1)])
def test_ranks(lazy, dtype, shape, axis):
    values = awkward(shape, dtype)
    values[1], values[:, 1] = values[1, 0], values[0, 1]
    right = rankdata(values, axis=axis, nan_policy="omit").astype("float64")
    x = xr.DataArray(lazy(values))
    check(x.rank(x.dims[axis]), right)
    with np.errstate(invalid="ignore"):
        check(x.rank(x.dims[axis], pct=True), right / (values == values).sum(axis, keepdims=True))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint16", "int64", "uint64"])
@pytest.mark.parametrize("length", [0, 1, 40, 128, 129])
def test_searching_a_short_table(lazy, dtype, length):
    values, table = awkward((300, 250), dtype).T, np.sort(awkward(length, dtype, 1))
    for side in ("left", "right"):
        check(np.searchsorted(table, lazy(values), side), np.searchsorted(table, values, side))
    few = table[::2]
    check(np.isin(lazy(values), few), np.isin(values, few))
    check(np.isin(lazy(values), few, invert=True), np.isin(values, few, invert=True))


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int64"])
@pytest.mark.parametrize("bins", [7, 3000, 5000, [-np.inf, 0, 0, 0.1, 17, 59], [1, 2, 40]])
def test_histograms(lazy, dtype, bins):
    values = awkward((400, 400), dtype)
    right = np.histogram(values, bins, (0, 50))[0]
    check(np.histogram(lazy(values, 300), bins, (0, 50))[0], right)


@pytest.mark.parametrize("dtype", REALS)
def test_exact_arithmetic(lazy, dtype):
    a, b = (awkward(70_000, dtype, seed) for seed in range(2))
    own = [np.heaviside] if a.dtype.kind == "f" else [np.left_shift, np.right_shift]
    for ufunc in [np.floor_divide, np.remainder, np.fmod, *own]:
        with np.errstate(all="ignore"):
            check(ufunc(lazy(a), lazy(b)), ufunc(a, b))
            check(ufunc(lazy(a), 3), ufunc(a, 3))


def test_a_running_product_keeps_a_zero_through_later_overflows(lazy):
    values = 1 + np.random.default_rng(0).standard_normal((40, 600)) / 50
    values[3, :100], values[20:30, :200], values[35, 50:150] = 0, -1e200, np.inf
    with np.errstate(all="ignore"):
        check(np.cumprod(lazy(values, (6, 600)), axis=0), np.cumprod(values, axis=0), 1e-12)


@pytest.mark.parametrize("alpha", [0.3, 0.999])
def test_exponential_means_and_sums(lazy, alpha):
    random = np.random.default_rng(0)
    values = np.where(random.random((40, 600)) < 0.3, np.nan, random.random((40, 600)))
    table, x = pd.DataFrame(values), xr.DataArray(lazy(values, (7, 600)), dims=["t", "x"])
    window = x.rolling_exp(t=alpha, window_type="alpha")
    check(window.mean(), table.ewm(alpha=alpha).mean().values, 1e-12)
    sums = table.fillna(0).ewm(alpha=alpha).sum().where(table.ffill().notna())
    check(window.sum(), sums.values, 1e-12)


@pytest.mark.parametrize("length", [127, 128, 300])
def test_the_ends_of_long_groups(lazy, length):
    values = np.random.default_rng(0).random((2 * length, 5))
    values[:, 0] = values[1:, 1] = values[:-1, 2] = values[3 : length + 9, 3] = np.nan
    labels = {"g": ("t", np.arange(2 * length) // length)}
    ours, theirs = (
        xr.DataArray(x, labels, ["t", "x"]).groupby("g") for x in (lazy(values), values)
    )
    check(ours.first(), theirs.first().values)
    check(ours.last(), theirs.last().values)
