"""Every function of the family against NumPy, on random shapes, dtypes, NaNs and chunks."""

import zlib

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from tests.support import LONG
from torchcubed import lazy
from torchcubed.lazy import elements
from torchcubed.lazy.elements.applying import FUNCTIONS
from torchcubed.lazy.lazy_array import LazyArray

DTYPES = ["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64", "complex64"]
ROUNDS = 40 if LONG else 3


class Draw:
    """Gives the same values as NumPy's arrays or as lazy ones, from the same seed."""

    def __init__(self, seed, spec=None):
        self.random, self.spec = np.random.default_rng(seed), spec
        self.shape = tuple(self.random.choice([0, 1, 2, 3, 3, 4, 5], self.integer(0, 3)).tolist())

    def integer(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def dtype(self, kinds="biufc"):
        return str(self.random.choice([d for d in DTYPES if np.dtype(d).kind in kinds]))

    def array(self, kinds="biufc", shape=None):
        shape, dtype = self.shape if shape is None else shape, np.dtype(self.dtype(kinds))
        values = np.array(self.random.uniform(-4 * (dtype.kind in "fc"), 4, shape))
        if dtype.kind == "f":
            odd = self.random.choice([np.nan, np.inf, -np.inf, 0.0], shape)
            values = np.where(self.random.random(shape) < 0.2, odd, values)
        elif dtype.kind == "c":
            values = values + 1j * self.random.uniform(-2, 2, shape)
        values = np.array(values > 2 if dtype.kind == "b" else values, dtype)
        chunks = tuple(self.integer(2, 4) for _ in shape)
        return cubed.asarray(values, chunks=chunks, spec=self.spec) if self.spec else values

    def other(self, kinds="biufc"):
        """A second operand: an array that broadcasts, or one of Python's numbers."""
        if self.integer(0, 3) == 0:
            return 1.5 if self.integer(0, 1) and "f" in kinds else 2
        return self.array(kinds, self.shape[self.integer(0, len(self.shape)) :])

    def placing(self):
        chunks = self.integer(2, 4)
        return {"chunks": chunks, "spec": self.spec} if self.spec else {}


def _matrix(d):
    return d.array(shape=(*d.shape[:1], d.integer(1, 5), d.integer(1, 5)))


CASES = {
    "allclose": lambda f, d: f(d.array(), d.other(), atol=3),
    "angle": lambda f, d: f(d.array("fc"), deg=bool(d.integer(0, 1))),
    "arange": lambda f, d: f(
        d.integer(-2, 2), d.integer(-4, 4), [1, -1, 2, 0.7, -0.3][d.integer(0, 4)], **d.placing()
    ),
    "array_equal": lambda f, d: f(x := d.array("f"), x, equal_nan=bool(d.integer(0, 1))),
    "astype": lambda f, d: f(d.array("biu"), d.dtype()),
    "clip": lambda f, d: f(d.array("iuf"), d.other("iuf"), [None, 3, 2.5][d.integer(0, 2)]),
    "eye": lambda f, d: f(d.integer(0, 5), d.integer(1, 5), d.integer(-2, 2), **d.placing()),
    "full": lambda f, d: f(d.shape, d.other("iu"), d.dtype(), **d.placing()),
    "full_like": lambda f, d: f(d.array(), 3),
    "isclose": lambda f, d: f(d.array(), d.other(), atol=1, equal_nan=True),
    "linspace": lambda f, d: f(0.1, -7, d.integer(0, 9), bool(d.integer(0, 1)), **d.placing()),
    "meshgrid": lambda f, d: f(
        *(d.array(shape=(n,)) for n in (3, *d.shape[:2])), indexing=["xy", "ij"][d.integer(0, 1)]
    ),
    "nan_to_num": lambda f, d: f(d.array(), nan=1, posinf=9),
    "select": lambda f, d: f([d.array("b"), d.array("b")], [d.array(), d.other()], 7),
    "where": lambda f, d: f(d.array(), d.other(), d.other()),
}
for _names, _case in {
    "array asarray": lambda f, d: f(d.array("biu").tolist(), d.dtype(), **d.placing()),
    "from_dlpack": lambda f, d: f(np.ones(d.shape, d.dtype()), **d.placing()),
    "around round": lambda f, d: f(d.array("iuf"), d.integer(-1, 1)),
    "copy imag iscomplex isreal ones_like real zeros_like": lambda f, d: f(d.array()),
    "fix isneginf isposinf sinc": lambda f, d: f(d.array("iuf")),
    "empty": lambda f, d: np.zeros_like(f(d.shape, d.dtype(), **d.placing())),
    "empty_like": lambda f, d: np.zeros_like(f(d.array())),
    "ones zeros": lambda f, d: f(d.shape, d.dtype(), **d.placing()),
    "tril triu": lambda f, d: f(_matrix(d), d.integer(-2, 2)),
}.items():
    CASES |= dict.fromkeys(_names.split(), _case)
for _name in FUNCTIONS:
    CASES[_name] = (
        (lambda f, d: f(d.array()))
        if getattr(np, _name).nin == 1
        else (lambda f, d: f(d.array(), d.other()))
    )
CASES["isnat"] = lambda f, d: f(np.where(d.array("b"), np.datetime64("NaT"), np.datetime64(0, "s")))
ON_DTYPES = {"can_cast", "finfo", "iinfo", "isdtype", "result_type", "__array_namespace_info__"}


def test_every_function_has_a_case():
    values = {name: getattr(elements, name) for name in elements.__all__}
    functions = {name for name, f in values.items() if callable(f) and not isinstance(f, type)}
    # These two are reductions of elementwise functions, and take the same operands.
    assert functions | {"allclose", "array_equal"} == set(CASES) | ON_DTYPES


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*fix.*:DeprecationWarning")
@pytest.mark.parametrize("name", sorted(CASES))
def test_it_is_lazy_and_equals_numpy(name, lazy_spec):
    spec, ours, expected = lazy_spec(), [], []
    theirs = getattr(np, name)
    is_alias = isinstance(theirs, np.ufunc) and theirs.__name__ != name
    compared = 0
    for round_ in range(50 * ROUNDS):
        seed = [zlib.crc32(name.encode()), round_]
        try:
            wanted = CASES[name](theirs, Draw(seed))
        except TypeError:
            # Only a ufunc may be drawn dtypes that it has no loop for.
            assert isinstance(theirs, np.ufunc)
            with pytest.raises(TypeError):
                CASES[name](getattr(lazy, name), Draw(seed, spec))
            continue
        got = CASES[name](getattr(lazy, name), Draw(seed, spec))
        ours += got if isinstance(got, tuple) else [got]
        expected += wanted if isinstance(wanted, tuple) else [wanted]
        if (compared := compared + 1) == (1 if is_alias else ROUNDS):
            break
    assert compared, "NumPy refused every draw"
    assert all(type(x) is LazyArray for x in ours)
    report = torchcubed.Report()
    results = cubed.compute(*ours, callbacks=[report])
    for x, result, wanted in zip(ours, results, map(np.asarray, expected), strict=True):
        assert (x.shape, x.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "fc":
            tolerance = 16 * float(np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(np.asarray(result), wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(np.asarray(result), wanted)
    assert report.fallbacks == [] or name == "isnat"  # torch has no dates


def test_the_functions_on_dtypes_take_arrays_and_torchs_dtypes(lazy_spec):
    x = cubed.ones(2, dtype="uint8", spec=lazy_spec())
    assert lazy.result_type(x, torch.int8) == np.int16
    assert lazy.result_type(x, 1.5) == np.float64
    assert lazy.can_cast(x, torch.float16)
    assert lazy.iinfo(x).max == 255
    assert lazy.finfo(x.astype(torch.float32)).bits == 32
    assert lazy.isdtype(x.dtype, ("bool", "integral"))
    assert lazy.__array_namespace_info__().capabilities()["boolean indexing"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "uint8"])
def test_ranges_equal_numpys_to_the_bit_in_any_chunks(dtype, lazy_spec):
    for name, arguments in (("arange", (1.1, 60, 1.3)), ("linspace", (0.3, 77.7, 41))):
        x = getattr(cubed, name)(*arguments, dtype=dtype, chunks=17, spec=lazy_spec())
        assert x.tolist() == getattr(np, name)(*arguments, dtype=dtype).tolist()


def test_dates_and_strings(lazy_spec):
    dates = np.array(["2000-01-01", "NaT", "2001-03-04"], "M8[s]")
    words = np.array(["a", "bc", "a"])
    d, w = (cubed.asarray(each, chunks=2, spec=lazy_spec()) for each in (dates, words))
    for call in (
        lambda d, w: d - dates[0],
        lambda d, w: np.isnat(d),
        lambda d, w: (d - dates[0]) / np.timedelta64(1, "D"),
        lambda d, w: d.astype("M8[Y]").astype("int64"),
        lambda d, w: np.where(w == "a", d, np.datetime64("NaT", "s")),
        lambda d, w: np.where(w != "a", w, "long"),
        lambda d, w: np.full_like(d, dates[2]),
        lambda d, w: np.zeros_like(w),
    ):
        result = call(d, w)
        assert type(result) is LazyArray
        np.testing.assert_array_equal(np.asarray(result), call(dates, words), strict=True)


def test_chunks_are_cut_when_a_result_outgrows_them(lazy_spec):
    spec = lazy_spec(allowed_mem="4MB")
    values = np.random.default_rng(0).integers(0, 3, (200, 100), "int8")
    g = cubed.asarray(values, chunks=(200, 100), spec=spec)
    distances = cubed.sum(abs(g[:, :, None] - g[:, None, :]), axis=0)
    expected = abs(values[:, :, None] - values[:, None, :]).sum(0)
    np.testing.assert_array_equal(np.asarray(distances), expected)
    image = cubed.ones((600, 600), dtype="uint8", chunks=600, spec=spec)
    assert not (image / 255).plan().exceeds_memory


@pytest.mark.parametrize("function", [np.frexp, np.modf, lambda x: np.divmod(x, 3)])
def test_several_results_of_many_small_chunks(function, lazy_spec):
    a = np.arange(400).reshape(20, 20) / 4
    results = function(cubed.from_array(a, chunks=3, spec=lazy_spec()))
    np.testing.assert_array_equal(cubed.compute(*results), function(a))
    assert float(results[1].sum()) == function(a)[1].sum()


@pytest.mark.parametrize("stop", [np.uint64(9), np.int8(9)])
def test_the_stop_of_arange_counts_for_its_dtype(stop, lazy_spec):
    found = np.asarray(cubed.arange(1, stop, 2, spec=lazy_spec()))
    np.testing.assert_array_equal(found, np.arange(1, stop, 2), strict=True)
