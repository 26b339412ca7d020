"""Running one piece of NumPy code on NumPy's arrays and on ours, and comparing the two."""

import warnings

import numpy as np
import pytest

import torchcubed as xp
from tests.array_api.compare import tier

DTYPES = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "complex64"]


def inputs(dtype):
    """`a` and `b` are matrices, `n` has NaN where it can, `v` is a vector and `m` a mask."""
    rng = np.random.default_rng(0)

    def make(*shape):
        values = rng.integers(-12, 13, shape) / 2
        if np.dtype(dtype).kind == "c":
            values = values + 1j * rng.integers(-3, 4, shape)
        return (values > 0 if dtype == "bool" else abs(values) if "u" in dtype else values).astype(
            dtype
        )

    found = dict(a=make(4, 5), b=make(4, 5), n=make(4, 5), v=make(5), t=make(2, 3, 4), s=make(4, 4))
    if np.dtype(dtype).kind in "fc":
        found["n"][[0, 0, 1, 2, 3], [1, 3, 3, 3, 3]] = np.nan
    return found | dict(m=rng.random((4, 5)) < 0.6, i=np.array([3, 0, 1, 1, 2, 0]))


def run(code, arrays):
    """The value of the last statement, and the inputs as they are afterwards."""
    *statements, last = code.split("; ")
    names = {"np": np, **arrays}
    with warnings.catch_warnings(action="ignore"):
        exec("\n".join(statements), names)
        return eval(last, names), list(arrays.values())


def assert_matches(actual, expected, tolerance):
    if isinstance(expected, tuple | list):
        assert isinstance(actual, tuple if isinstance(expected, tuple) else list)
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, tolerance)
    elif not isinstance(expected, np.ndarray | np.generic):
        assert type(actual) is type(expected)
        assert actual == expected
    elif expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(np.array(actual), expected, strict=True)
    else:
        tolerance = max(tolerance, float(np.finfo(expected.dtype).eps) * 16)
        np.testing.assert_allclose(np.array(actual), expected, tolerance, tolerance, strict=True)


def check_refusal(code, dtype, error):
    for convert in (np.asarray, xp.asarray):
        arrays = {name: convert(x) for name, x in inputs(dtype).items()}
        with tier("eager"), pytest.raises(error):
            run(code, arrays)


def check(code, dtype):
    """Returns the names of the functions that fell back."""
    expected = run(code, inputs(dtype))
    with tier("eager") as task:
        actual = run(code, {name: xp.asarray(x) for name, x in inputs(dtype).items()})
    inexact = np.dtype(dtype).kind in "fc"
    assert_matches(actual, expected, float(np.finfo(dtype).eps) * 16 if inexact else 1e-12)
    return {function for function, _ in task.log.fallbacks}
