"""The functions outside the table of operations: NumPy's values, dtypes and errors."""

import itertools
import operator
import warnings

import numpy as np
import pytest
import torch
from numpy.exceptions import AxisError
from numpy.linalg import LinAlgError

import torchcubed as xp
from tests.array_api.compare import NUMPY_DTYPES, assert_same, edge_values, mismatch, tier
from torchcubed.array_api import products

CALLS = [
    "m.sum(x, axis=(0, -1))",
    "m.prod(x[0], axis=0, keepdims=True)",
    "m.mean(x, axis=1)",
    "m.var(x, axis=0, correction=1)",
    "m.std(x)",
    "m.nansum(x, axis=0)",
    "m.nanprod(x, axis=0)",
    "m.nanmin(x, axis=1)",
    "m.cumulative_sum(x, axis=1, include_initial=True)",
    "m.cumulative_prod(x, axis=0)",
    "m.argmin(x, axis=1)",
    "m.argmax(x, keepdims=True)",
    "m.count_nonzero(x, axis=0)",
    "m.nonzero(x)",
    "m.sort(x, axis=1)",
    "m.argsort(x, stable=True)",
    "m.unique_all(x)",
    "m.isin(x, x[0, 0])",
    "m.searchsorted(m.sort(x[0, 0]), x, side='right')",
    "m.diff(x, n=2, prepend=1)",
    "m.clip(x, 1, 3)",
    "m.clip(x, None, 1000)",
    "m.clip(x, 0.5, x[0])",
    "m.round(x)",
    "m.where(x == 1, 7, x)",
    "m.where(x, x, 0.5)",
    "m.real(x), m.imag(x)",
    "m.concat([x, m.ones(x.shape, dtype='int8')], axis=-1)",
    "m.concat([x, x], axis=None)",
    "m.stack([x, x], axis=2)",
    "m.unstack(x, axis=1)",
    "m.roll(x, (1, -5), axis=(0, 2)), m.roll(x, 2)",
    "m.repeat(x, 2), m.repeat(x, [2, 0], axis=0)",
    "m.tile(x, (2, 1, 1, 2))",
    "m.moveaxis(x, (0, 1), (-1, 0))",
    "m.take(x, [[1], [-1]], axis=0), m.take(x, 1, axis=0)",
    "m.take_along_axis(x, m.argsort(x, stable=True), axis=-1)",
    "m.tril(x, k=-1), m.triu(x[0, 0])",
    "m.meshgrid(x[0, 0], x[1, 1, ::2])",
    "m.asarray([x[0], x[1]])",
    "m.eye(2, 3, k=1, dtype=x.dtype)",
    "m.arange(1, 9, 2, dtype=x.dtype)",
    "m.arange(0.5, 2, 0.25), m.arange(3, 0)",
    "m.linspace(0, 7, 4, dtype=x.dtype), m.linspace(1, 2j, 3, endpoint=False)",
    "x @ x.mT, x @ x[0, 0], x[0, 0] @ x[0, 0]",
    "m.tensordot(x, x, axes=([0, 2], [0, 1]))",
    "m.vecdot(x, x[0], axis=-2)",
    "(x * 1)**2, x**0.5, x**3, 2**x",
    "x**-1",
    "x < -1, 2**70 > x * 1",
    "x + 1000",
    "m.linalg.trace(x, offset=1), m.linalg.diagonal(x, offset=-1)",
    "m.linalg.outer(x[0, 0], x[1, 0])",
    "m.linalg.matrix_power(x, 3), m.linalg.matrix_power(x, 0)",
    "m.linalg.vector_norm(x, axis=(0, 1)), m.linalg.vector_norm(x, ord=0)",
    "m.linalg.matrix_norm(x), m.linalg.matrix_norm(x, ord=-1, keepdims=True)",
    "m.fft.fft(x, n=4), m.fft.irfftn(x * 1j, s=(2, 4), axes=(0, 2))",
    "m.fft.hfft(x * 1j, norm='ortho')",
    "m.fft.rfftn(x)",
    "m.fft.ihfft(x, axis=0)",
    "m.fft.fftshift(x), m.fft.ifftshift(x, axes=1), m.fft.fftfreq(5, d=0.5)",
]
# Any error that these two tables don't name fails the test, on either side.
REFUSED_DTYPES = {
    "m.arange(1, 9, 2, dtype=x.dtype)": {"bool": TypeError},
    "x**-1": dict.fromkeys(["bool", "int8", "int16", "int32", "int64"], ValueError)
    | dict.fromkeys(["uint8", "uint16", "uint32", "uint64"], OverflowError),
    "x + 1000": {"int8": OverflowError, "uint8": OverflowError},
    "m.fft.rfftn(x)": {"complex64": TypeError, "complex128": TypeError},
    "m.fft.ihfft(x, axis=0)": {"complex64": TypeError, "complex128": TypeError},
}
REFUSED_WHEN_EMPTY = {
    "m.nanmin(x, axis=1)": ValueError,
    "m.argmin(x, axis=1)": ValueError,
    "m.argmax(x, keepdims=True)": ValueError,
    "m.fft.rfftn(x)": ValueError,
}
FACTORISATIONS = [
    "m.linalg.det(x), m.linalg.slogdet(x), m.linalg.inv(x), m.linalg.matrix_power(x, -2)",
    "m.linalg.solve(x, x[0, 0]), m.linalg.solve(x, x[0, :, :2] - 7)",
    "m.linalg.cholesky(x @ m.conj(x).mT, upper=True), m.linalg.eigvalsh(x @ m.conj(x).mT)",
    "m.linalg.svdvals(x), m.linalg.pinv(x[..., :2]), m.linalg.matrix_rank(x * x[:, :1, :1])",
    "abs(m.linalg.qr(x).R), m.linalg.matrix_norm(x, ord='nuc'), m.linalg.cross(x, x[0])",
]
MISTAKES = {
    "x + m.ones(5)": ValueError,
    "m.sum(x, axis=3)": AxisError,
    "m.sum(x, axis=(0, 0))": ValueError,
    "m.min(x[:0])": ValueError,
    "m.argmax(x[:0], axis=0)": ValueError,
    "x + 128": OverflowError,
    "x ** m.asarray([1, -1, 1], dtype='int8')": ValueError,
    "x[2]": IndexError,
    "x[[0, 5]]": IndexError,
    "x[0.5]": IndexError,
    "x[0, 0, 0]": IndexError,
    "x[m.asarray([True])]": IndexError,
    "x[::0]": ValueError,
    "x.__setitem__(0, m.ones(2))": ValueError,
    "x.__setitem__(0, 300)": OverflowError,
    "x.__iadd__(0.5)": TypeError,
    "x[0].__iadd__(x)": ValueError,
    "-(x > 0)": TypeError,
    "x / 2 & 1": TypeError,
    "bool(x)": ValueError,
    "len(x[0, 0, ...])": TypeError,
    "m.reshape(x, (4, -1))": ValueError,
    "m.concat([x, x[0]])": ValueError,
    "m.squeeze(x, axis=0)": ValueError,
    "m.broadcast_to(x, (3,))": ValueError,
    "m.zeros(-1)": ValueError,
    "x @ x": ValueError,
    "m.linalg.inv(x[:, :2] * 0)": LinAlgError,
    "m.linalg.eig(m.full((2, 2), m.nan))": LinAlgError,
    "m.fft.fft(x, n=0)": ValueError,
}


def outcome(source, module, values):
    with warnings.catch_warnings(action="ignore"):
        return eval(source, {"m": module, "x": module.asarray(values.copy())})


def flattened(result):
    if not isinstance(result, tuple):
        return [result]
    return [leaf for item in result for leaf in flattened(item)]


def check(source, values, ulps=0, raises=None):
    if raises:
        for module in (np, xp):
            with tier("eager"), pytest.raises(raises):
                outcome(source, module, values)
        return
    expected = outcome(source, np, values)
    with tier("eager") as task:
        actual = outcome(source, xp, values)
    context = f"{values.dtype}{values.shape}: {actual!r} in place of {expected!r}"
    assert not task.log.fallbacks, context
    for ours, theirs in zip(flattened(actual), flattened(expected), strict=True):
        assert mismatch(ours, theirs, ulps, scale="fft" in source or "linalg" in source) is None, (
            context
        )


def sample(dtype):
    values = np.random.default_rng(1).integers(0, 5, (2, 3, 3)) + 5 * np.eye(3)
    return (values + 1j * values[::-1] if "complex" in dtype else values).astype(dtype)


@pytest.mark.parametrize("source", CALLS)
def test_every_dtype(source):
    for dtype in NUMPY_DTYPES:
        check(source, sample(dtype), ulps=32, raises=REFUSED_DTYPES.get(source, {}).get(dtype))


@pytest.mark.parametrize("source", CALLS)
def test_empty_arrays(source):
    takes_a_row, needs_squares = "x[0, 0]" in source, "power" in source or "tensordot" in source
    shape = (2, 3, 0) if takes_a_row else (2, 0, 0) if needs_squares else (2, 0, 3)
    check(source, np.zeros(shape, "float32"), ulps=1, raises=REFUSED_WHEN_EMPTY.get(source))


@pytest.mark.parametrize("source", FACTORISATIONS)
def test_factorisations(source):
    for dtype in ("int32", "float32", "float64", "complex64"):
        check(source, sample(dtype) ** 2 + 3, ulps=1000)


@pytest.mark.parametrize("source", [each for each in CALLS if "sort" in each or "arg" in each])
def test_order_with_nan_and_limits(source):
    for dtype in NUMPY_DTYPES:
        edges = edge_values(dtype)
        if edges.dtype.kind in "fc":
            edges = np.append(edges, np.full(9, np.nan, dtype))
        check(source, np.random.default_rng(2).choice(edges, (2, 20, 20)), ulps=0.1)


@pytest.mark.parametrize("source", MISTAKES)
def test_errors_have_numpys_types_and_arise_at_the_call(source):
    check(source, np.arange(6, dtype="int8").reshape(2, 3), raises=MISTAKES[source])


@pytest.mark.parametrize("function", [operator.add, operator.truediv, operator.lt])
def test_promotion(function):
    arrays = [np.array([1, 3]).astype(dtype) for dtype in NUMPY_DTYPES]
    scalars = [True, 2, 2.5, 2j, np.float64(2), np.int8(2), np.array(2, "uint32")]
    for a, b in itertools.product(arrays, arrays + scalars):
        assert_same(function(xp.asarray(a), b), function(a, b), ulps=2)
        assert xp.result_type(xp.asarray(a), b) == np.result_type(a, b)


def test_bfloat16_promotes_as_float16_does():
    x = xp.ones(2, dtype=torch.bfloat16)
    others = [2.5, xp.ones(2, dtype="int8"), xp.ones(2, dtype="int16"), xp.ones(2, dtype="float16")]
    assert [(x * y).dtype for y in others] == ["bfloat16", "bfloat16", "float32", "float32"]
    assert xp.mean(x).dtype == (x @ x).dtype == xp.finfo(x).dtype == xp.bfloat16


def test_float64_rounds_to_float16_once():
    values = np.array([1 + 2**-11 + 2**-30, 65519.999999, 2**-25 + 2**-60])
    assert_same(xp.astype(xp.asarray(values), xp.float16), values.astype("float16"))


def test_a_constant_is_read_without_evaluation():
    with tier("eager") as task:
        block_id = xp.reshape(xp.asarray(np.array([3], "int32")), (1, 1))
        assert int(xp.astype(block_id, xp.int64)) == 3
    assert not task.modes


def test_statistics_are_deferred():
    with tier("eager") as task:
        x = xp.asarray(np.arange(6.0).reshape(2, 3))
        score = (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)[None, :]
        assert not task.modes
        assert_same(score, [[-1.0] * 3, [1.0] * 3])


def test_the_integer_product_for_devices_without_one(monkeypatch):
    monkeypatch.setattr(products, "workspace", lambda: 800)  # three steps at a time
    a, b = (torch.arange(n) * 2**55 + 3 for n in (42, 28))
    a, b = a.reshape(2, 3, 7), b.reshape(7, 4)
    assert torch.equal(products.blockwise_product(a, b), a @ b)


def test_devices():
    x = xp.ones(2, device=torch.device("cpu"))
    assert x.device == "cpu"
    assert x.device in xp.__array_namespace_info__().devices()
    assert x.to_device("cpu") is x
    assert x.__array_namespace__() is xp
    with pytest.raises(ValueError, match="cuda:99"):
        x.to_device("cuda:99")
