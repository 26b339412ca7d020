"""Edge values of every dtype, the ways to run an operation, and comparison with NumPy."""

import contextlib

import ml_dtypes
import numpy as np

import torchcubed as xp
from torchcubed._task import Task, running
from torchcubed.array_api.array import node_of
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import TORCH_DTYPES
from torchcubed.kernels.evaluate import evaluate

DTYPES = [dtype.name for dtype in TORCH_DTYPES]
NUMPY_DTYPES = [name for name in DTYPES if name != "bfloat16"]


def edge_values(name):
    dtype = np.dtype(name)
    if dtype.kind == "b":
        return np.array([False, True, True, False, False, True, False, True, True])
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, bits - 1, bits, 100, high // 3]
        values += [high // 2, high // 2 + 1, high // 2 + 2, high - 1, high]
        return np.array([value for value in values if value >= low], dtype)
    if dtype.kind == "c":
        parts = [-2.5, -1, 0, 0.25, 1, 3]
        return np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 1e-4, 0.1, 0.5, 1, 1.5, 2, 2.5, 7]
    sizes = np.array([*sizes, 30.3, 1000, info.max, np.inf], "float64")
    return np.array([*sizes, *-sizes, np.nan]).astype(dtype)


def all_pairs(first, second):
    return [grid.ravel() for grid in np.meshgrid(first, second)]


@contextlib.contextmanager
def tier(name):
    """Run "at once", as outside a task, or deferred and then "eager" or "compiled"."""
    task = None if name == "at once" else Task(CPU, compile=name == "compiled")
    with running(task), np.errstate(all="ignore"):
        yield task


def evaluate_together(arrays):
    """One graph, so one compilation."""
    evaluate([node_of(x) for x in arrays])


def mismatch(actual, expected, ulps=0, scale=0):
    """What differs in dtype, shape or value, or None. With no tolerance, zeros have signs.

    `scale` is the size of the terms, where they may have cancelled.
    """
    assert isinstance(actual, xp.Array)
    actual, expected = np.array(actual), np.asarray(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape} in place of {expected.dtype}{expected.shape}"
    if expected.dtype.kind in "biu":
        same = actual == expected
    else:
        info = ml_dtypes.finfo(expected.dtype)
        with np.errstate(all="ignore"):
            a, b = actual.astype(complex), expected.astype(complex)
            slack = (
                ulps * float(info.eps),
                ulps * (float(info.smallest_subnormal) + scale * float(info.eps)),
            )
            same = np.isclose(a, b, *slack, equal_nan=True)
        if not ulps and expected.dtype.kind != "c":
            same &= (np.signbit(a.real) == np.signbit(b.real)) | np.isnan(b)
    if same.all():
        return None
    return f"at {np.flatnonzero(~same)[:4]}: {actual[~same][:4]} in place of {expected[~same][:4]}"


def assert_same(actual, expected, ulps=0):
    assert mismatch(actual, expected, ulps) is None


def assert_all_same(cases, task):
    """`cases` maps a label to the arguments of `mismatch`."""
    evaluate_together(case[0] for case in cases.values())
    if task is not None:
        assert task.modes == {"compiled" if task.compile else "eager"}
        assert not task.log.fallbacks
    wrong = [f"{label} {found}" for label, case in cases.items() if (found := mismatch(*case))]
    assert not wrong, "\n".join(wrong)
