"""A chunk function gives what it would on NumPy's arrays, whatever it asks of its chunk."""

import functools
import json
import numbers
import pickle

import cubed
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from scipy import ndimage, signal, special, stats

import torchcubed
from tests.support import random
from torchcubed import lazy

X = random((4, 6), "float64")


@functools.singledispatch
def dispatched(value):
    return 0


dispatched.register(np.ndarray, lambda value: 1)
dispatched.register(float, lambda value: 2)


def shuffled(c):
    np.random.default_rng(0).shuffle(c)
    return c


def written_through(view):
    def write(c):
        view(c)[...] = 7
        return c

    return write


def windows_after_a_write(c):
    windows = np.lib.stride_tricks.sliding_window_view(c, 2, 1)
    c[0] = 7
    return windows.sum()


ON_TORCH = {
    "array": lambda c: [isinstance(x, np.ndarray) for x in (c, c + 1, c[0], c.max(), c[0, 0, ...])],
    "scalar": lambda c: [np.isscalar(x) for x in (c, c.max(), c[0, 0], c.sum() / 2, c.any())],
    "numbers": lambda c: [
        isinstance(x, kind)
        for x in (c, c.mean(), c.argmax(), c.all(), c.astype("f4")[0, 0])
        for kind in (numbers.Real, numbers.Integral, float, int, np.floating, np.bool_)
    ],
    "dispatch": lambda c: [dispatched(c), dispatched(c.max())],
    "key": lambda c: {6: 1}[(c[0] > -9).sum()],
    "list repeated": lambda c: [len([1, 2] * (c[0] > -9).sum()), len((c[0] > -9).sum() * (1, 2))],
    "like": lambda c: np.zeros_like(c) + np.full_like(c, c.max()),
    "total as axis": lambda c: (
        np.take(c, c[0].argmax(), axis=1) + c.transpose((c > 9).sum(), 1)[0, 0]
    ),
    "layout": lambda c: [*c.strides, *c.T.strides, c.flags.c_contiguous, c.T.flags.c_contiguous],
    "einsum view": written_through(lambda c: np.einsum("ii->i", c[:, :4])),
    "einsum transposed": written_through(lambda c: np.einsum("ij->ji", c)[0]),
    "windows": windows_after_a_write,
}
ELSEWHERE = {
    "ndimage": lambda c: ndimage.gaussian_filter(c, c.std()),
    "ndimage output": lambda c: (ndimage.maximum_filter(c.copy(), 3, output=c), c)[1],
    "signal": lambda c: signal.detrend(c) + signal.lfilter([1, 2], [1], c),
    "stats": lambda c: stats.rankdata(c, axis=1) + stats.norm.cdf(c, c.mean()) + special.erf(c),
    "series": lambda c: pd.Series(c[0]).rolling(2, min_periods=1).mean().to_numpy(),
    "series of labels": lambda c: pd.Series(c[0]).groupby(c[1] > c[1].mean()).sum().to_numpy(),
    "frame": lambda c: pd.DataFrame(c).rank().fillna(c.max()).to_numpy(),
    "cut": lambda c: pd.cut(c[0], 3, labels=False) + pd.isna(c[0]),
    "masked": lambda c: np.ma.masked_less(c, c.mean()).sum(0).filled(0),
    "masked view": lambda c: np.ma.median(c.view(np.ma.MaskedArray)) + np.ma.array(c).mean(),
    "xarray": lambda c: xr.DataArray(c).rolling(dim_1=2, min_periods=1).mean().values,
    "class": lambda c: c.__class__(c.shape, c.dtype, c.tobytes()) + type(c.max())(2),
    "json": lambda c: json.loads(json.dumps(c.max())),
    "pickle": lambda c: pickle.loads(pickle.dumps(c)),
    "buffer": lambda c: np.frombuffer(memoryview(c)),
    "shuffle": shuffled,
    "permutation": lambda c: np.random.default_rng(0).permutation((c > -9).sum()),
    "vectorize": lambda c: np.vectorize(lambda v: isinstance(v, float) * v)(c),
    "piecewise": lambda c: np.piecewise(c, [c > c.mean()], [np.negative, 2]),
    "polyfit": lambda c: np.polyval(np.polyfit(c[0], c[1], 1), c),
    "torch": lambda c: torch.from_numpy(c).sum(0).numpy(),
}


def through_a_task(spec, function):
    want = np.asarray(function(X.copy()), "f8")

    def raveled(c):
        return np.ravel(function(c))

    x = cubed.from_array(X, X.shape, spec=spec)
    y = lazy.apply_gufunc(
        raveled, "(i,j)->(k)", x, output_dtypes="f8", output_sizes={"k": want.size}
    )
    with torchcubed.Report() as report:
        np.testing.assert_allclose(y.compute(), want.ravel(), rtol=1e-12)
    return report


@pytest.mark.parametrize("name", ON_TORCH)
def test_a_chunk_answers_as_numpy_and_stays_on_torch(lazy_spec, name):
    assert not through_a_task(lazy_spec(), ON_TORCH[name]).fallbacks


@pytest.mark.parametrize("name", ELSEWHERE)
def test_other_libraries_give_their_answers(lazy_spec, name):
    through_a_task(lazy_spec(), ELSEWHERE[name])


def test_numba_is_given_real_arrays(make_spec):
    import numba

    scaled = numba.njit(lambda c, k: c[0, 1] * k)
    through_a_task(make_spec(), lambda c: scaled(c, c.max()))


def test_a_write_through_torchs_view_reaches_the_chunk(lazy_spec):
    def write(c):
        c.unsqueeze(0).add_(1)
        c.permute(1, 0)[2] = 5
        torch.narrow(c.double(), 0, 1, 2).unsqueeze(0)[..., 0] = 9
        torch.unbind(c.T)[3].mul_(2)
        return c

    x = cubed.from_array(X, X.shape, spec=lazy_spec())
    want = write(torch.tensor(X)).numpy()
    np.testing.assert_array_equal(lazy.map_blocks(write, x, dtype="f8").compute(), want)


def test_torch_writes_through_a_reversed_view():
    x = torchcubed.arange(4)
    x[::-1].add_(torch.tensor([10, 0, 0, 0]))
    assert x.tolist() == [0, 1, 2, 13]


def test_outside_a_chunk_function_an_array_is_itself():
    x = torchcubed.asarray(X)
    assert not isinstance(x, np.ndarray)
    assert not np.isscalar(x.max())
