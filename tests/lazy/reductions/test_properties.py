"""Every public function, on random shapes, dtypes, gaps and chunks, against NumPy."""

import warnings
import zlib

import cubed
import numpy as np
import pytest

import torchcubed
from tests.support import LONG
from torchcubed.lazy import reductions

REAL = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
NUMBERS = [*REAL, "complex64"]
ORDERED = [*NUMBERS, "M8[s]", "m8[s]"]
WIDE = ["int16", "int64", "float32", "float64"]
METHODS = [
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf"),
    *("closest_observation", "interpolated_inverted_cdf", "hazen", "weibull", "median_unbiased"),
    "normal_unbiased",
]
ROUNDS = 25 if LONG else 3


class Draw:
    def __init__(self, name):
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def array(self, dtypes, shape=None, *, ndim=(0, 3), finite=False, least=0):
        rng, dtype = self.rng, np.dtype(self.one_of(*dtypes))
        if shape is None:
            lengths = [least, 1, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7]
            shape = rng.choice(lengths, rng.integers(ndim[0], ndim[1] + 1))
        values = rng.integers(0 if dtype.kind in "bu" else -3, 4, shape)
        if dtype.kind in "fc":
            values = values / 2 + (1j * rng.integers(2, size=shape) if dtype.kind == "c" else 0)
        values = np.array(values).astype(dtype)
        gaps = {"f": [np.nan, np.inf, -np.inf], "c": [np.nan], "m": ["NaT"], "M": ["NaT"]}
        for gap in () if finite else gaps.get(dtype.kind, ()):
            values[rng.random(shape) < self.one_of(0, 0, 0.05, 0.4)] = gap
        return values

    def axis(self, a):
        return self.one_of(None, *range(-a.ndim, a.ndim))

    def axes(self, a):
        some = self.rng.permutation(a.ndim)[: self.rng.integers(a.ndim + 1)]
        return self.one_of(self.axis(a), self.axis(a), tuple(some.tolist()))

    def some(self, **options):
        return {name: value for name, value in options.items() if self.rng.random() < 0.4}

    def mask(self, a):
        return self.array(["bool"], a.shape[self.rng.integers(a.ndim + 1) :])


def reduction(dtypes, **options):
    def case(d):
        a = d.array(dtypes)
        chosen = d.some(where=d.mask(a), keepdims=True, **options)
        if a.dtype.kind in "cmM":
            chosen = {key: chosen[key] for key in chosen.keys() & {"keepdims", "ddof"}}
        return [a], {"axis": d.axes(a)} | chosen

    return case


def plain(dtypes, axis=Draw.axes, **options):
    return lambda d: ([a := d.array(dtypes)], {"axis": axis(d, a)} | d.some(**options))


def median(d):
    a = d.array([*REAL, "m8[s]"], least=1)
    return [a], {"axis": d.axes(a) or None} | d.some(keepdims=True)


def quantile(scale):
    def case(d):
        a = d.array([*WIDE, "uint8", "M8[s]"], ndim=(1, 3), least=1)
        q = d.one_of(0.3 * scale, [0, 0.5 * scale, 0.9 * scale, scale])
        return [a, q], {"axis": d.axes(a) or None, "method": d.one_of(*METHODS)} | d.some(
            keepdims=True
        )

    return case


def sorting(*more):
    def case(d):
        a = d.array([*ORDERED, "U2"], ndim=(1, 3))
        return [a, *more], {"axis": d.axis(a)}

    return case


def top(d):
    a = d.array(ORDERED, ndim=(1, 3))
    return [a, d.one_of(1, 3, -2, 9)], {"axis": d.one_of(0, -1)}


def expected_argtopk(a, k, axis):
    ranks = np.unique(a, return_inverse=True)[1].reshape(a.shape)
    order = np.argsort(-ranks if k > 0 else ranks, axis, stable=True)
    return np.take(order, range(min(abs(k), a.shape[axis])), axis)


def average(d):
    a = d.array(WIDE, ndim=(1, 3), least=1)
    axis = d.axes(a)
    shape = (
        a.shape
        if axis is None
        else d.one_of(a.shape, np.take(a.shape, np.array(axis, int, ndmin=1)))
    )
    weights = abs(d.array(WIDE, shape, finite=True)) + 1
    return [a, axis, d.one_of(None, *[np.asarray(weights)] * 3)], d.some(
        returned=True, keepdims=True
    )


def alike(d):
    a = d.array(NUMBERS)
    return [a, d.one_of(a, a, d.array(REAL, a.shape))], d.some(equal_nan=True)


def trapezoid(d):
    y = d.array(WIDE, ndim=(1, 3), least=1)
    x = d.array(WIDE, d.one_of(y.shape, y.shape[:1]), finite=True)
    return [y], {"axis": 0} | d.one_of({"x": x}, {"dx": 0.5})


def searchsorted(d):
    a = d.array(REAL, ndim=(1, 1))
    if d.one_of(False, True):
        return [np.sort(a), d.array(REAL)], d.some(side="right")
    return [a, d.array(REAL)], {"sorter": np.argsort(a)}


def histogram(d):
    a = d.array(WIDE, finite=True)
    bins = d.one_of(4, [-1, 0, 0.25, 1], d.one_of("auto", "fd", "scott", "doane", "rice"))
    weights = {} if isinstance(bins, str) else {"weights": d.array(WIDE, a.shape, finite=True)}
    return [a, bins], d.some(range=(-1, 1.5), **weights)


def points(as_rows):
    def case(d):
        a = d.array(WIDE, (9, 2), finite=True)
        bins = d.one_of(3, [2, [-1, 0, 1]])
        options = d.some(range=[(-1, 1), None], density=True, weights=np.arange(1.0, 10))
        return [a, bins] if as_rows else [a[:, 0], a[:, 1], bins], options

    return case


def bincount(d):
    x = d.array(["bool", "uint8", "uint16"], ndim=(1, 1))
    return [x], d.some(minlength=6, weights=d.array(WIDE, x.shape))


def distinct(**options):
    return lambda d: ([d.array([*REAL, "M8[s]", "U2"])], d.some(**options))


def each(names, case):
    return dict.fromkeys(names.split(), case)


CASES = {
    **each("sum nansum", reduction([*NUMBERS, "m8[s]"], dtype="float64", initial=2)),
    **each("prod nanprod", reduction(["bool", "uint16", *WIDE], dtype="float64", initial=2)),
    **each("max min amax amin nanmax nanmin", reduction(ORDERED, initial=1)),
    **each("any all", reduction(NUMBERS)),
    **each("mean nanmean", reduction([*NUMBERS, "m8[s]"], dtype="float64")),
    **each("var std nanvar nanstd", reduction(NUMBERS, dtype="float64", ddof=1)),
    **each("argmax argmin nanargmax nanargmin", plain([*ORDERED, "U2"], Draw.axis, keepdims=True)),
    **each("count_nonzero ptp", plain([*NUMBERS, "m8[s]"], keepdims=True)),
    **each("median nanmedian", median),
    **each("quantile nanquantile", quantile(1)),
    **each("percentile nanpercentile", quantile(100)),
    **each("sort argsort", sorting()),
    **each("partition argpartition", sorting(0)),
    **each("topk argtopk", top),
    **each("allclose array_equal", alike),
    **each("histogram histogram_bin_edges", histogram),
    **each("unique_all unique_counts unique_inverse unique_values", distinct()),
    "unique": distinct(return_index=True, return_inverse=True, return_counts=True),
    "average": average,
    "bincount": bincount,
    "digitize": lambda d: ([d.array(REAL), d.one_of([0, 1, 2], [1, 0.5, 0])], d.some(right=True)),
    "histogram2d": points(as_rows=False),
    "histogramdd": points(as_rows=True),
    "isin": lambda d: ([d.array(NUMBERS), d.array(REAL)], d.some(invert=True)),
    "searchsorted": searchsorted,
    "trace": lambda d: ([d.array(NUMBERS, ndim=(2, 3)), d.one_of(0, 1, -2)], {}),
    "trapezoid": trapezoid,
}
# Where NumPy has no such function, or leaves the order open.
EXPECTED = {
    "argsort": lambda a, axis: np.argsort(a, axis, stable=True),
    "argpartition": lambda a, k, axis: np.argsort(a, axis, stable=True),
    "partition": lambda a, k, axis: np.sort(a, axis),
    "argtopk": expected_argtopk,
    "topk": lambda a, k, axis: np.take_along_axis(a, expected_argtopk(a, k, axis), axis),
    "unique_values": lambda a: np.unique_counts(a).values,
}


def leaves(result):
    return (
        [x for part in result for x in leaves(part)]
        if isinstance(result, list | tuple)
        else [result]
    )


def test_every_function_has_a_case():
    assert sorted(CASES) == sorted(reductions.__all__)


@pytest.mark.parametrize("name", CASES)
def test_it_equals_numpy(name, lazy_spec):
    d, spec, compared = Draw(name), lazy_spec(), 0

    def lazy(value):
        if not isinstance(value, np.ndarray):
            return value
        chunks = tuple(int(d.rng.integers(min(2, n), n + 1)) or 1 for n in value.shape)
        return cubed.asarray(value, chunks=chunks, spec=spec)

    def ours(args, options):
        results = getattr(reductions, name)(
            *map(lazy, args), **{k: lazy(v) for k, v in options.items()}
        )
        assert all(isinstance(x, cubed.Array) for x in leaves(results))
        report = torchcubed.Report()
        found = cubed.compute(*leaves(results), callbacks=[report])
        assert [(x.shape, x.dtype) for x in leaves(results)] == [(x.shape, x.dtype) for x in found]
        assert args[0].dtype.kind in "mMU" or not report.fallbacks
        return map(np.asarray, found)

    for _ in range(50 * ROUNDS):
        args, options = CASES[name](d)
        print(args, options)
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = (EXPECTED.get(name) or getattr(np, name))(*args, **options)
            except (TypeError, ValueError) as error:
                with pytest.raises(TypeError if isinstance(error, TypeError) else ValueError):
                    ours(args, options)
                continue
            for found, right in zip(
                ours(args, options), map(np.asarray, leaves(expected)), strict=True
            ):
                if right.dtype.kind in "fc":
                    tolerance = {2: 2e-2, 4: 1e-5}.get(
                        min(right.real.itemsize, args[0].real.itemsize), 1e-6
                    )
                    np.testing.assert_allclose(found, right, tolerance, tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(found, right, strict=True)
        if (compared := compared + 1) == ROUNDS:
            return
    pytest.fail("NumPy refused nearly every draw")
