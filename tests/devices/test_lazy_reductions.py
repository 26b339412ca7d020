"""Lazy reductions stay on a device, with NumPy's answers."""

import cubed
import numpy as np

import torchcubed
from tests.support import random
from torchcubed.lazy import reductions

CALLS = [
    lambda xp, x: xp.nanstd(x, 0),
    lambda xp, x: xp.nanmax(x, 1),
    lambda xp, x: xp.nanargmin(x),
    lambda xp, x: xp.nanpercentile(x, [10, 90], 0),
    lambda xp, x: xp.nanmedian(x),
    lambda xp, x: xp.sort(x, None),
    lambda xp, x: xp.argsort(x, 0, stable=True),
    lambda xp, x: xp.histogram(x, 7, (0, 1), weights=x)[0],
    lambda xp, x: xp.histogram(x, [0, 0.1, 1])[0],
    lambda xp, x: xp.digitize(x, [0.2, 0.5]),
    lambda xp, x: xp.unique(x > 0.5, return_counts=True)[1],
]


def test_they_equal_numpy_without_falling_back(sim, make_spec):
    values = random((60, 90))
    values[::7, ::2] = np.nan
    spec = make_spec(device="sim", allowed_mem="250kB", executor_name="single-threaded")
    x, report = cubed.from_array(values, chunks=(20, 90), spec=spec), torchcubed.Report()
    results = cubed.compute(*(call(reductions, x) for call in CALLS), callbacks=[report])
    for call, result in zip(CALLS, results, strict=True):
        np.testing.assert_allclose(result, call(np, values), 1e-5)
    assert not report.fallbacks
