"""Running cases on random dtypes and chunks, against the same call on NumPy's arrays."""

import cubed
import numpy as np

import torchcubed


def values(rng, shape, dtype, gaps=False):
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(0, 2 if dtype.kind == "b" else 9, shape).astype(dtype)
    data = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    return np.where(gaps & (rng.random(shape) < 0.2), np.nan, data).astype(dtype)


def chunked(rng, data, spec):
    chunks = tuple(int(rng.integers(max(n // 3, 1), n + 2)) for n in data.shape)
    return cubed.from_array(data, chunks=chunks, spec=spec)


def check(pairs, on_torch=True):
    """Each of `pairs` is a name, a lazy array and NumPy's answer."""
    assert all(isinstance(result, cubed.Array) for _, result, _ in pairs)
    report = torchcubed.Report()
    results = cubed.compute(*(result for _, result, _ in pairs), callbacks=[report])
    for (name, _, expected), result in zip(pairs, results, strict=True):
        result, expected = np.asarray(result), np.asarray(expected)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype), name
        if expected.dtype.kind in "fc":
            close = 300 * np.finfo(expected.dtype).eps ** 0.9
            close = 2e-2 if expected.dtype == np.float16 else close
            np.testing.assert_allclose(result, expected, close, close, err_msg=str(name))
        else:
            np.testing.assert_array_equal(result, expected, err_msg=str(name))
    assert not (on_torch and report.fallbacks), report.fallbacks
