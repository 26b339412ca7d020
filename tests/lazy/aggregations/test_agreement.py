"""Each statistic as a reduction, a group, a window and a scan, against exact arithmetic."""

import math
from fractions import Fraction

import cubed
import flox
import numpy as np
import pytest

from torchcubed import lazy
from torchcubed.lazy.groups import streaming
from torchcubed.lazy.reductions.covariance import cov_or_corr
from torchcubed.lazy.windows import carries, sliding

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LENGTH = 12
NAMES = ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin")


def hard_lanes(dtype):
    """Columns of `LENGTH` values. Each has a number that is finite."""
    rng, nan, inf = np.random.default_rng(0), np.nan, np.inf
    large = 1e14 if dtype == "float64" else 1e6
    lanes = [
        large + rng.normal(size=LENGTH),
        np.where(np.arange(LENGTH) % 4 < 2, nan, -large + rng.normal(size=LENGTH)),
        [large + 0.1] * LENGTH,
        [nan] * 7 + [3, 1, 3, 1, nan],
        [2, 5, 1, 5, 1, 2, 5, 1, 2, 2, 5, 1],
        [nan] * 11 + [4],
        [1, 2, inf, 3, nan, 1, inf, 2, 1, 1, 2, 3],
        [1, -inf, 2, 3, 1, 1, 2, inf, 1, 1, 2, 3],
        [2, 0] + [np.finfo(dtype).max / 64] * 10,
    ]
    return np.array(lanes, dtype).T


def exact(name, lane, skips):
    numbers = lane[~np.isnan(lane)] if skips else lane
    if name in ("max", "min", "argmax", "argmin"):
        return getattr(np, "nan" * skips + name)(lane)
    if not np.isfinite(numbers).all():
        return getattr(np, name)(numbers)
    terms = [Fraction(float(each)) for each in numbers]
    mean = sum(terms) / len(terms)
    variance = sum((each - mean) ** 2 for each in terms) / len(terms)
    found = {"sum": sum(terms), "prod": math.prod(terms), "mean": mean}.get(name, variance)
    found = np.longdouble(str(found.numerator)) / np.longdouble(str(found.denominator))
    return np.sqrt(found) if name == "std" else found


def ways(name, data, step, skips, spec):
    """Each gives the statistic of every column of `data`."""

    def chunked(values):
        return cubed.from_array(values, chunks=(step, values.shape[1]), spec=spec)

    func, found = "nan" * skips + name, {}
    found["reduction"] = getattr(lazy, func)(chunked(data), axis=0)
    # The data are the middle group of three. The first has no members, and the last is all ones.
    mixed = np.stack([data, np.ones_like(data)], 1).reshape(2 * LENGTH, -1)
    layouts = {
        "recurring group": (mixed, np.tile([1, 2], LENGTH), 2),
        "stretch": (np.concatenate([data, np.ones_like(data)]), np.repeat([1, 2], LENGTH), 1),
    }
    for way, (values, labels, stride) in layouts.items():
        options = {"func": func, "expected_groups": np.arange(3), "fill_value": -7}
        groups = flox.groupby_reduce(chunked(values).T, labels, **options)[0]
        found[way] = groups[:, 1] // stride if "arg" in name else groups[:, 1]
        found[f"empty {way}"] = groups[:, 0]
    if skips or "arg" not in name:  # a window that must be full has no position if it holds NaN
        longer = chunked(np.concatenate([np.ones_like(data[:3]), data]))
        for way, x in (("window", longer), ("scan", chunked(data))):
            found[way] = lazy.rolling(x, name, LENGTH, 0, min_count=1 if skips else None)[-1]
    if name in ("sum", "prod"):
        found["cumulative"] = getattr(lazy, "nan" * skips + "cum" + name)(chunked(data), 0)[-1]
    return found


@pytest.mark.parametrize(
    ("dtype", "step", "skips", "is_wide"),
    [
        ("float64", 1, True, True),
        ("float64", 5, True, False),
        ("float64", 5, False, True),
        ("float32", 1, False, False),
        ("float32", 5, True, True),
    ],
)
def test_every_way_gives_the_exact_answer(lazy_spec, monkeypatch, dtype, step, skips, is_wide):
    if is_wide:  # the forms that whole maps take
        for module, name in ((carries, "WIDE_ROW"), (sliding, "WIDE_ROW"), (streaming, "WIDE")):
            monkeypatch.setattr(module, name, 1)
    spec, data = lazy_spec(), hard_lanes(dtype)
    for name in NAMES:
        # The squares of the last lane overflow, as they do in NumPy.
        lanes = data[:, :-1] if name in ("var", "std") else data
        expected = np.array([exact(name, lane, skips) for lane in lanes.T]).astype(dtype)
        found = ways(name, lanes, step, skips, spec)
        for way, result in zip(found, cubed.compute(*found.values()), strict=True):
            wanted = np.full_like(expected, -7) if "empty" in way else expected
            tolerance = 16 * np.finfo(dtype).eps
            np.testing.assert_allclose(result, wanted, tolerance, err_msg=f"{name} as a {way}")


def test_a_covariance_with_itself_is_the_variance(lazy_spec):
    data = hard_lanes("float64")[:, :6]
    x = cubed.from_array(data, chunks=(5, 6), spec=lazy_spec())
    named = (x, ("time", "lane"))
    result = cov_or_corr("cov", named, named, ["lane"], 0, data.dtype)
    expected = [float(exact("var", lane, True)) for lane in data.T]
    np.testing.assert_allclose(result.compute(), expected, 1e-14)
