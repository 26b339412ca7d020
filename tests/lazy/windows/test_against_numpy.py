"""Every public function, on random shapes, dtypes, NaNs and chunks, against NumPy."""

import warnings
import zlib

import cubed
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import torchcubed
from tests.support import LONG
from torchcubed import lazy
from torchcubed.lazy import windows

REAL = ["f4", "f8", "i2", "u1", "i8"]
NUMBERS = [*REAL, "?", "c8", "u4"]
STATISTICS = [
    "sum",
    "mean",
    "var",
    "std",
    "min",
    "max",
    "count",
    "prod",
    "median",
    "argmin",
    "argmax",
    "any",
    "all",
]
MODES = [
    "constant",
    "edge",
    "reflect",
    "symmetric",
    "wrap",
    "linear_ramp",
    "maximum",
    "minimum",
    "mean",
    "median",
]


def values(rng, dtypes, ndim=None, shortest=0):
    ndim = ndim or rng.integers(1, 4)
    shape = rng.integers(shortest, [0, 24, 9, 6][ndim], ndim)
    dtype = np.dtype(rng.choice(dtypes))
    if dtype.kind in "biu":
        return rng.integers(0, 2 if dtype.kind == "b" else 9, shape).astype(dtype)
    found = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)
    return np.where(rng.random(shape) < rng.choice([0, 0.1, 0.4]), np.nan, found).astype(dtype)


def any_axis(rng, v):
    return int(rng.integers(-v.ndim, v.ndim))


def like_numpy(name, v, *args, **kwargs):
    return v, args, kwargs, getattr(np, name)(v, *args, **kwargs)


def running(rng, name):
    v = values(rng, NUMBERS)
    if name.startswith("cumulative"):
        return like_numpy(name, v, axis=any_axis(rng, v), include_initial=rng.random() < 0.5)
    return like_numpy(name, v, None if rng.random() < 0.2 else any_axis(rng, v))


def accumulate(rng, name):
    ufunc = str(rng.choice(["maximum", "fmin", "logical_xor", "add", "minimum"]))
    v = values(rng, REAL)
    axis = any_axis(rng, v)
    return v, lambda x: lazy.accumulate(ufunc, x, axis), getattr(np, ufunc).accumulate(v, axis)


def unwrap(rng, name):
    v = values(rng, ["f8", "i8"], shortest=1)
    return like_numpy(name, v, axis=any_axis(rng, v), period=[1.5, 4, 5][rng.integers(3)])


def push(rng, name):
    v = values(rng, ["f4", "f8"])
    axis, n, step = any_axis(rng, v), [None, 1, 2][rng.integers(3)], rng.choice([1, -1])
    right = v.copy()
    source, target = (np.moveaxis(each, axis, 0)[::step] for each in (v, right))
    for distance in range(1, (n or len(source)) + 1):
        target[distance:] = np.where(
            np.isnan(target[distance:]), source[:-distance], target[distance:]
        )
    return v, (n, axis), {"backward": step < 0}, right


def rolling(rng, name, func):
    v = values(rng, REAL, shortest=1)
    axes = tuple(rng.permutation(v.ndim)[: 1 if "arg" in func else rng.integers(1, 3)].tolist())
    lengths = [int(rng.choice([1, 2, 3, 4, 11, 30] if len(axes) == 1 else [2, 3])) for _ in axes]
    center, ddof = rng.random() < 0.4, int(rng.integers(2))
    min_count = [None, 1, 2][rng.integers(3)]
    widths = np.zeros((v.ndim, 2), int)
    for axis, n in zip(axes, lengths, strict=True):
        widths[axis] = (n // 2, n - 1 - n // 2) if center else (n - 1, 0)
    each = sliding_window_view(
        np.pad(v.astype("f8"), widths, constant_values=np.nan), lengths, axes
    )
    each = each.reshape(*v.shape, -1)
    count = (each == each).sum(-1)
    if func in ("argmin", "argmax", "any", "all"):
        neutral = {"argmin": np.inf, "argmax": -np.inf, "any": 0, "all": 1}[func]
        right = getattr(np, func)(np.nan_to_num(each, nan=neutral), -1)
    else:
        options = {"ddof": ddof} if func in ("var", "std") else {}
        right = count if func == "count" else getattr(np, f"nan{func}")(each, -1, **options)
    right = np.where(count >= (min_count or np.prod(lengths)), right, np.nan)
    keeps_dtype = v.dtype.kind == "f" and func in STATISTICS[:9] and func != "count"
    right = right.astype(v.dtype if keeps_dtype else "f8")
    return v, (func, lengths, axes, min_count, center, ddof), {}, right


def sliding(rng, name):
    v = values(rng, NUMBERS, shortest=3)
    axes = [any_axis(rng, v) for _ in range(rng.integers(1, 3))]
    lengths = rng.integers(1, 3, len(axes)).tolist()
    return v, (lengths, axes), {}, sliding_window_view(v, lengths, axes)


def pad(rng, name, mode):
    v = values(rng, NUMBERS if mode in MODES[:3:2] else REAL, shortest=mode != "constant")
    pairs, options = rng.integers(1, 5, (v.ndim, 2)), {}
    if mode in ("reflect", "symmetric") and v.dtype != bool:
        options["reflect_type"] = str(rng.choice(["even", "odd"]))
        v = np.nan_to_num(v)
    elif mode == "linear_ramp":
        v, options["end_values"] = v.astype(np.promote_types(v.dtype, "f4")), pairs
    elif mode == "constant":
        options["constant_values"] = pairs
    elif mode in MODES[6:] and rng.random() < 0.6:
        options["stat_length"] = pairs
    widths = rng.integers(0, [0, 30, 9, 3][v.ndim], (v.ndim, 2))
    return like_numpy(name, v, widths, mode, **options)


def diff(rng, name):
    v = values(rng, NUMBERS)
    ends = [{}, {}, {"prepend": 1}, {"append": v}][rng.integers(4)]
    return like_numpy(name, v, int(rng.integers(5)), any_axis(rng, v), **ends)


def ediff1d(rng, name):
    return like_numpy(name, values(rng, ["f4", "i8"]), [1, 2], [None, 3][rng.integers(2)])


def gradient(rng, name):
    v = values(rng, [*REAL, "c8"], shortest=3)
    axis = any_axis(rng, v)
    steps = [0.5, np.arange(v.shape[axis]) * -2, np.cumsum(rng.random(v.shape[axis]) + 0.5)]
    return like_numpy(name, v, steps[rng.integers(3)], axis=axis, edge_order=rng.integers(1, 3))


def coarsen(rng, name):
    v = values(rng, REAL, shortest=3)
    func = getattr(np, rng.choice(["sum", "nanmean", "nanmax", "nansum", "mean", "std", "median"]))
    lengths = rng.integers(1, 4, v.ndim)
    counts = v.shape // lengths
    split = v[tuple(map(slice, counts * lengths))].reshape(np.ravel([counts, lengths], "F"))
    right = func(split, axis=tuple(range(1, 2 * v.ndim, 2)))
    return v, lambda x: lazy.coarsen(func, x, dict(enumerate(lengths)), True), right


def products(rng, name):
    v, kernel = (values(rng, NUMBERS, 1, 1) for _ in range(2))
    return (
        like_numpy(name, v, np.nan_to_num(kernel), str(rng.choice(["full", "same", "valid"])))
        if len(kernel) <= len(v)
        else like_numpy(name, np.nan_to_num(v), kernel, str(rng.choice(["full", "same", "valid"])))
    )


def interp(rng, name):
    v, fp = values(rng, REAL), values(rng, REAL, 1, 2)
    xp = np.arange(len(fp)) / 2 - 1
    options = [{}, {"left": -7, "right": 7}, {"period": 20.25}][rng.integers(3)]
    if rng.random() < 0.5:
        return like_numpy(name, v, xp, fp, **options)
    return fp, lambda x: lazy.interp(v, xp, x, **options), np.interp(v, xp, fp, **options)


def interpolate(rng, name):
    from scipy.interpolate import interp1d

    v = values(rng, REAL, shortest=2)
    axis, method = any_axis(rng, v), str(rng.choice(["linear", "nearest"]))
    old = np.cumsum(rng.random(v.shape[axis]) + 0.1)
    new, fill = rng.uniform(-1, old[-1] + 1, 7), [np.nan, (1, 2), "extrapolate"][rng.integers(3)]
    right = interp1d(old, v, method, axis, bounds_error=False, fill_value=fill)(new)
    return v, (old, new, axis, method, fill), {}, right


def overlap(rng, name):
    v = values(rng, NUMBERS, shortest=1)
    modes = {"reflect": "symmetric", "nearest": "edge", "periodic": "wrap", 0: "constant"}
    boundary = list(modes)[rng.integers(4)]
    depth = rng.integers(0, 7, (v.ndim, 2))
    shift = tuple(int(rng.choice([before, -after])) for before, after in depth)

    def moved(block):
        return np.roll(block, shift, tuple(range(block.ndim)))

    inside = tuple(slice(before, before + n) for (before, _), n in zip(depth, v.shape, strict=True))
    options = {"depth": tuple(map(tuple, depth)), "boundary": boundary, "trim": True}
    right = moved(np.pad(v, depth, modes[boundary]))[inside]
    return v, lambda x: lazy.map_overlap(moved, x, **options), right


SCANS = ["cumsum", "cumprod", "nancumsum", "nancumprod", "cumulative_sum", "cumulative_prod"]
CASES = [
    *((name, running) for name in SCANS),
    *(("rolling", rolling, func) for func in STATISTICS),
    *(("pad", pad, mode) for mode in MODES),
    *((case.__name__, case) for case in (accumulate, unwrap, push, diff, ediff1d, gradient)),
    *((case.__name__, case) for case in (coarsen, interp, interpolate)),
    ("sliding_window_view", sliding),
    ("convolve", products),
    ("correlate", products),
    ("map_overlap", overlap),
]


def test_every_function_has_a_case():
    assert {name for name, *_ in CASES} == set(windows.__all__)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0], *case[2:]]))
def test_equals_numpy(case, lazy_spec):
    name, make, *variant = case
    rng, spec = np.random.default_rng(zlib.crc32(repr([name, variant]).encode())), lazy_spec()
    for _ in range((2 if variant else 4) * (8 if LONG else 1)):
        with warnings.catch_warnings(action="ignore"):
            v, *call, right = make(rng, name, *variant)
        chunks = [int(rng.integers(1 + n // 4 * (v.ndim > 1), n + 2)) for n in v.shape]
        x = cubed.from_array(v, chunks=tuple(chunks), spec=spec)
        y = call[0](x) if len(call) == 1 else getattr(lazy, name)(x, *call[0], **call[1])
        assert isinstance(y, cubed.Array)
        report, detail = torchcubed.Report(), f"{v.dtype} {v.shape} {chunks} {call}"
        found = np.asarray(y.compute(callbacks=[report]))
        assert (found.dtype, found.shape) == (right.dtype, right.shape), detail
        tolerance = 2e-4 if v.dtype in ("f4", "c8") or found.dtype in ("f4", "c8") else 1e-9
        np.testing.assert_allclose(found, right, tolerance, tolerance, err_msg=detail)
        assert not report.fallbacks, detail
