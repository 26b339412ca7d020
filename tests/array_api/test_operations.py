"""Every entry of the table of operations against NumPy, on edge values, in both tiers."""

import warnings

import numpy as np
import pytest

import torchcubed as xp
from tests.array_api.compare import DTYPES, all_pairs, assert_all_same, edge_values, tier
from tests.support import LONG
from torchcubed.array_api.array import wrap
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.kernels.operations import POINTWISE_NAMES

UFUNCS = sorted(name for name in POINTWISE_NAMES if isinstance(getattr(np, name, None), np.ufunc))
ROUNDED = (
    "arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt cos cosh deg2rad exp exp2 expm1 "
    "hypot log log10 log1p log2 logaddexp logaddexp2 power rad2deg sin sinh tan tanh"
)
# Between 0.0 and -0.0, NumPy's own choice depends on the CPU and the dtype.
EITHER_ZERO = "fmax fmin maximum minimum nextafter"
REAL = [name for name in DTYPES if "complex" not in name]


def tiers(*compiled):
    """Each graph takes seconds to compile, so only the long run compiles for every dtype."""
    modes = {"eager": DTYPES, "compiled": REAL if LONG else compiled}
    cases = [(mode, dtype) for mode, dtypes in modes.items() for dtype in dtypes]
    return pytest.mark.parametrize(("mode", "dtype"), cases)


def numpy_answer(function, *operands, **options):
    """bfloat16 is computed in float32 and rounded, as NumPy computes float16."""
    dtype = operands[0].dtype
    if dtype != xp.bfloat16 or function is np.nextafter:
        return function(*operands, **options)
    result = function(*(each.astype("float32") for each in operands), **options)
    return result.astype(dtype) if result.dtype == "float32" else result


def has_own_loop(function, dtype):
    """Otherwise the operands are cast, and another dtype's loop runs."""
    code = "e" if dtype == "bfloat16" else np.dtype(dtype).char
    return any(loop.startswith(code * function.nin + "->") for loop in function.types)


@tiers("int8", "uint64", "float32")
def test_pointwise(mode, dtype):
    a, b = all_pairs(edge_values(dtype), edge_values(dtype))
    ulps = dict.fromkeys(EITHER_ZERO.split(), 0.1) | dict.fromkeys(ROUNDED.split(), 8)
    with tier(mode) as task:
        x, y, cases = xp.asarray(a), xp.asarray(b), {}
        for name in UFUNCS:
            function = getattr(np, name)
            if not has_own_loop(function, dtype) or (name, dtype) == ("subtract", "bool"):
                continue
            if dtype == "bool" and name in ("negative", "positive", "sign"):
                continue
            theirs, ours = (a, b)[: function.nin], (x, y)[: function.nin]
            if name == "power" and a.dtype.kind in "iu":
                theirs = a, b & 63 if mode == "compiled" else np.maximum(b, 0)
                ours = x, xp.asarray(theirs[1])
            result = wrap(ufunc(name, *ours))
            expected = numpy_answer(function, *theirs)
            if name == "reciprocal" and a.dtype.kind in "iu":
                expected[a == 0] = 0  # undefined in NumPy
            cases[name] = result, expected, 8 if a.dtype.kind == "c" else ulps.get(name, 0)
        cases["where"] = xp.where(x != y, x, y), np.where(a != b, a, b)
        assert_all_same(cases, task)


@tiers("float64")
def test_casts(mode, dtype):
    values, cases = np.tile(edge_values(dtype), 9), {}
    with tier(mode) as task, warnings.catch_warnings(action="ignore"):
        for target in REAL if mode == "compiled" else DTYPES:
            source = values
            if values.dtype.kind not in "biu" and np.dtype(target).kind in "iu":
                top = float(np.iinfo(target).max)
                source = np.append(values, np.array([top * 0.75], "float64").astype(dtype))
                real = source.real.astype("float64")
                source = np.where((real >= np.iinfo(target).min) & (real < top), source, values[0])
            cases[target] = xp.astype(source, target), source.astype(target)
        assert_all_same(cases, task)


@tiers("int8", "float32")
def test_reductions(mode, dtype):
    edges = edge_values(dtype)
    rng = np.random.default_rng(0)
    values = rng.choice(edges, (2, 70))
    exact = values.dtype.kind in "biu"
    # Rows of one sign catch an identity of the wrong value; 70 leaves a vector's tail.
    plain = rng.integers(3, 21, (2, 70)) * np.array([[1], [-1]]) / (1 if exact else 9)
    plain = plain.astype("int64" if exact else "float64").astype(dtype)
    values = np.concatenate([values, plain])
    with tier(mode) as task:
        x, cases = xp.asarray(values), {}
        for axis in (0, 1):
            for name in ("max", "min", "any", "all"):
                expected = numpy_answer(getattr(np, name), values, axis=axis)
                cases[name, axis] = getattr(xp, name)(x, axis=axis), expected, 0.1
        values = values if exact else plain
        x, wide = xp.asarray(values), values if exact else values.astype(np.result_type(dtype, "d"))
        for name in ("sum", "prod"):
            expected = getattr(np, name)(wide, axis=1, dtype=wide.dtype).astype(dtype)
            cases[name] = getattr(xp, name)(x, axis=1, dtype=dtype), expected, 16
        assert_all_same(cases, task)


@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
@pytest.mark.parametrize("shape", [(300, 16, 64), (2, 70, 4100), (5000, 70), (70_000, 3)])
def test_chunks_larger_than_the_cache_sort_along_every_axis(shape, dtype):
    values = np.random.default_rng(0).uniform(-99, 99, shape).astype(dtype)
    if values.dtype.kind == "f":
        values[values > 90] = np.nan
    for layout in (lambda x: x, lambda x: x.T, lambda x: x[:, 1:]):
        for axis in range(len(shape)):
            found = xp.sort(layout(xp.asarray(values)), axis=axis)
            np.testing.assert_array_equal(found, np.sort(layout(values), axis))
