import numpy as np
import pytest
import scipy.ndimage
import scipy.special

import torchcubed as xp
from tests.array_api.compare import tier
from tests.array_api.interop.calls import DTYPES, check, check_refusal, inputs, run
from torchcubed.array_api.array import node_of
from torchcubed.array_api.interop.functions import IMPLEMENTATIONS

UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc)}
REAL = [dtype for dtype in DTYPES if dtype not in ("bool", "complex64")]
LAPACK = ["int64", "float32", "float64", "complex64"]
NO_KERNEL = {("gcd", "uint64"), ("lcm", "uint64")}


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


EVERY_DTYPE = lines("""
    np.add(a, b, out=a), np.multiply(a, b, b, where=m), np.maximum(v, v, out=n)
    np.add(a, 1, dtype="complex128"), np.multiply(a, b, dtype=a.dtype, order="K", subok=True)
    np.less(a, b, out=a), np.true_divide(a, 4, out=b, where=~m, casting="unsafe")
    np.add(a[:-1], a[1:], out=a[1:]), np.add(a, a[::-1], out=a)
    np.add.outer(v, a), np.subtract.outer(i, v), v * np.float32(2), np.ones(5, "int16") + a
    np.add.reduce(a), np.maximum.reduce(n, 1, keepdims=True), np.fmin.reduce(n, None)
    np.logical_xor.reduce(t, (0, 2)), np.logical_or.reduce(a, 1), np.multiply.reduce(a[:2])
    np.add.accumulate(a, 1), np.maximum.accumulate(n, 1)
    np.fmin.accumulate(n), np.add.reduce(t, ())
    np.add.reduceat(a, [0, 2, 3], 1)
    np.maximum.reduceat(n, i), np.add.reduceat(m, i, dtype=a.dtype)
    np.sum(a, 1, None, keepdims=True), np.sum(a, where=m, initial=3), np.prod(a, 0, where=m)
    np.max(n, 1), np.amin(a, 0, initial=1, where=m)
    np.amax(a[:0], 0, initial=1), np.min(t, (0, -1))
    np.all(a, 1, where=m), np.any(a, 0, keepdims=True), np.count_nonzero(a, 1), np.sum(a, out=None)
    np.max(a, 0, out=v), np.cumsum(a), np.cumprod(a[:2], 0), np.cumsum(a, 1, "complex128")
    np.cumulative_sum(a, axis=1, include_initial=True), np.cumulative_prod(v[:2])
    np.mean(a, 1), np.mean(a, 0, where=m), np.var(a, 1, ddof=1), np.std(a, 0, where=m), np.std(t)
    np.argmax(n, 1), np.argmin(a), np.nanargmax(n, 1), np.nanargmin(n, 1, keepdims=True)
    np.nansum(n, 0), np.nanprod(n[:2], 0), np.nanmax(n, 0), np.nanmin(n, 1, initial=0, where=m)
    np.nanmean(n, 0), np.nanmean(n), np.nanmean(n, 1, where=m, keepdims=True), np.nancumsum(n, 1)
    np.nanvar(n, 0), np.nanstd(n, 1, ddof=1), np.nanvar(n, 0, correction=4), np.nancumprod(n[:2], 0)
    np.average(a, 1), np.average(a, 1, np.arange(5)), np.average(a, None, m, returned=True)
    np.shape(a), np.ndim(a), np.size(a, 1), np.iscomplexobj(a), np.isrealobj(a)
    np.result_type(a, 1.0, "int8"), np.can_cast(a, "float32"), np.iscomplex(a), np.isreal(a)
    np.reshape(a, (2, -1)), np.reshape(a, (2, 10), "F")
    np.ravel(a.T), np.ravel(a, "F"), a.ravel("K")
    np.transpose(t, (1, 0, 2)), np.swapaxes(t, 0, -1), np.moveaxis(t, 0, 2), np.rollaxis(t, 2)
    np.squeeze(a[None]), np.expand_dims(a, (0, 2))
    np.matrix_transpose(t), np.broadcast_to(v, (2, 5))
    np.atleast_1d(a[0, 0]), np.atleast_2d(v, a), np.atleast_3d(a), np.broadcast_arrays(a, v)
    np.flip(t), np.fliplr(a), np.flipud(a), np.rot90(a), np.rot90(t, -1, (2, 1)), np.roll(a, 2, 1)
    np.concatenate([a, np.ones((1, 5))]), np.concatenate((a, b), None, dtype="complex128")
    np.stack([a, b], 1), np.vstack([a, v]), np.hstack([v, i]), np.hstack([a, m]), np.dstack([a, b])
    np.column_stack([v, a.T]), np.append(a, v), np.tile(v, (2, 2)), np.repeat(a, 2), np.unstack(a)
    np.split(a, 2), np.array_split(a, 3, 1), np.hsplit(a, [1]), np.vsplit(a, 4), np.dsplit(t, 2)
    np.pad(a, 1), np.pad(a, ((1, 0), (2, 3)), constant_values=((1, 2), (3, 4))), np.pad(v, 0)
    [np.pad(a, (2, 7), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    np.lib.stride_tricks.sliding_window_view(a, (2, 3)).sum((-1, -2)), np.meshgrid(v, i)
    np.where(m, a, 0), np.where(m), np.where(a, 1.5, b), np.select([m, a > b], [a, b], False)
    np.nonzero(a), np.flatnonzero(a), np.argwhere(a)
    np.compress([1, 0, 1], a, 1), np.tril(a), np.triu(a, 1)
    np.take(a, i, 1)
    np.take(a, 7, mode="raise"), np.take_along_axis(a, np.argsort(b, stable=True), 1)
    np.zeros_like(a), np.ones_like(a, "int8"), np.full_like(a, 2.5), np.empty_like(a, shape=2).shape
    np.copy(a), np.astype(a, "complex128"), np.asarray([1], like=a), np.array([2.0], like=a)
    np.arange(3, like=a), np.full(2, 7, like=a), np.zeros(2, like=a), np.ones(2, "int8", like=a)
    np.empty((2, 1), like=a).shape, np.real(a), np.imag(a), np.angle(a), np.diff(a, 2, 0, v[None])
    np.clip(a, b, None), np.clip(a, min=b), np.clip(a, a_min=0, a_max=1), a.clip(b), a.clip(max=v)
    np.isclose(a, b, atol=1), np.isclose(n, n, equal_nan=True), np.allclose(a, b), np.isclose(1, a)
    np.array_equal(n, n), np.array_equal(n, n, equal_nan=True), np.array_equal(a, v), np.round(a)
    np.sort(n), np.sort(a, None)
    np.argsort(n, 0, "stable"), np.searchsorted(np.sort(v), a, "right")
    np.isin(a, v), np.isin(a, [1, 2], invert=True), np.sort(np.unique_values(a)), np.unique_all(a)
    np.median(n, 1), np.nan_to_num(n), np.isclose(a / 0, b / 0), np.pad(a[:0], 1), np.median(a[:0])
    a.T.ravel("K"), t[:, ::-2].transpose(2, 0, 1).ravel("K"), a.T.ravel("A")
    a.T.reshape(20, order="A"), a[::2].T.ravel("A"), a.reshape(2, 10, order="A")
    np.unique_counts(a), np.unique_inverse(a)
    np.dot(a, v), np.dot(t, a), np.dot(a, 2), np.inner(a, b), np.outer(a, v), np.vdot(a, b)
    np.matmul(a, b.T), np.vecdot(a, b, axis=0), np.tensordot(t, a, 1), np.trace(t, 1, 1, 2)
    np.diagonal(t, 1), np.diag(a, -1), np.diag(v, 2), np.linalg.outer(v, v), np.linalg.trace(t)
    a.sum(0), a.mean(axis=1), a.max(), a.std(ddof=1), a.argmin(1), a.any(), a.cumsum(1), a.dot(v)
    a.reshape(2, 10), a.reshape((-1,)), t.transpose(), t.transpose(1, 0, 2), t.transpose((2, 0, 1))
    a.flatten(), a.flatten("F"), a.squeeze()
    a.take(i), a.repeat(2, 0), a.conj(), a.compress([0, 1])
    a.item(3), a[0, 0].item(), a.tolist(), a.tobytes()
    len(a), list(v), f"{v[0]}", a.nbytes, a.itemsize
    a.strides, t[:, ::-2].T.strides
    a.flags.c_contiguous, a.T.flags.f_contiguous, a.copy("F").strides
    a.fill(1), b.sort(0), a.astype(float).dtype, a.astype(a.dtype, copy=False) is a, a.view().shape
    c = a.copy(); c[0] = 1; b.ravel()[3] = 1; n.flatten()[0] = 1; t.T.ravel()[0] = 1; c
    a.real = 1; b.real[0] = 0; a.real, a.imag, {v[0]: 1}[v[0]], sorted(set(i)), round(i.mean())
    np.fft.fft(a), np.fft.ifft2(t, norm="ortho"), np.fft.fftn(t), np.fft.fftshift(a)
""")
REAL_DTYPES = lines("""
    np.median(a), np.median(n, 1), np.median(t, (0, 2), keepdims=True), np.nanmedian(n, 0)
    np.quantile(a, 0.3)
    np.quantile(n, [0, 0.45, 1], 1), np.percentile(t, 80, (1, 2), keepdims=True)
    np.nanquantile(n, 0.3, 0), np.nanpercentile(n, [10, 50], 1), np.quantile(a, m[0] / 3, 0)
    [np.quantile(a, [0.3, 0.5], 0, method=k) for k in ("lower", "higher", "nearest", "midpoint")]
    np.unique(n), np.unique(n, True, True, True)
    np.ptp(a, 1), np.digitize(n, [0, 1, 2.5], right=True)
    np.histogram(a), np.histogram(n, 4, (0, 3)), np.histogram(a, [0, 1, 2, 6], density=True)
    np.quantile(np.where(m, np.inf, a), [0, 0.5, 1], 0), np.median(np.where(m, np.inf, a), 0)
    np.bincount(i), np.bincount(i[:5], v, minlength=6), np.cross(a[:, :3], v[:3])
    np.round(a / 7, 2), np.around(a * 9, -1), a.round(1), np.fix(a), np.sinc(a), divmod(a, 2)
    np.nan_to_num(n / b), np.nan_to_num(n, False, 1), np.isposinf(a / b), np.isneginf(a / b)
    np.gradient(a), np.gradient(a, 0.5, axis=1, edge_order=2), np.trapezoid(a, np.arange(5) ** 2)
    np.einsum("ij,kj->ik", a, b), np.einsum("ii", s), np.einsum("...j,j", a, v, optimize=True)
    np.hypot.reduce(a, 1), np.logaddexp.accumulate(v)
    np.bitwise_or.reduce(i), np.bitwise_and.reduce(m)
    c = a.view(f"i{a.itemsize}"); c[0] = 1; c[1] += 1; c
    np.fft.rfft2(a), np.fft.irfftn(t), np.fft.ifftshift(t, 1)
""")
MATRICES = lines("""
    np.linalg.inv(s), np.linalg.det(s)
    np.linalg.solve(s, a), np.linalg.slogdet(s), np.linalg.pinv(a)
    np.linalg.norm(t), np.linalg.norm(a, 1)
    np.linalg.norm(t, "nuc", (2, 0), True), np.linalg.norm(a, 3, 1)
    np.linalg.svd(a, compute_uv=False), abs(np.linalg.qr(a, "r")), np.matmul(*np.linalg.qr(a))
    np.linalg.cholesky(a @ a.conj().T), np.linalg.eigvalsh(s), np.linalg.matrix_rank(a)
    np.fft.irfft(a, 6, 0), np.fft.hfft(v), np.fft.irfft2(t, (2, 2), (0, 2), "forward")
    np.linalg.matrix_power(s, 3), np.linalg.vector_norm(a, axis=0), np.linalg.matrix_norm(a)
""")
FALLBACKS = {
    "np.put(a, [0, 7], 9)": "numpy.put",
    "np.copyto(a[::-1, 1:], 3, where=m[:, 1:])": "numpy.copyto",
    "np.fill_diagonal(a.T, 9)": "numpy.fill_diagonal",
    "np.add.at(v, i, 1)": "numpy.add.at",
    "c = a + 1; np.asarray(a)[0] = 9; c": "numpy.asarray",
    "c = np.asarray(a); d = a + 1; c[0] = 9; d, a * 2": "numpy.asarray",
    "a.flat[3] = 9; b.flat = 2; a": "ndarray.flat",
    "a.partition(2)": "ndarray.partition",
    "c = a.view('int16'); c[0, 3] = 9; c": "ndarray.view",
    "np.take(a, i * 9, mode='wrap', out=(c := np.zeros(6, a.dtype))) is c": "numpy.take",
    "np.subtract.reduce(a, out=v) is v": "numpy.subtract.reduce",
    "c = np.ones(5); c += v; c": "numpy.add",
    "np.add(a, b, casting='no')": "numpy.add",
    "np.sum(a, 0, None, None, True)": "numpy.sum",
    "np.pad(a, 2, 'reflect', reflect_type='odd')": "numpy.pad",
    "np.quantile(a, 0.3, method='inverted_cdf', weights=a * 0 + 1)": "numpy.quantile",
    "np.linalg.matrix_rank(v)": "numpy.linalg.matrix_rank",
    "np.unique(a, axis=0)": "numpy.unique",
    "np.broadcast_to(v, (2, 5)).ravel('K')": "numpy.ravel",
    "np.gradient(v, np.arange(5) ** 2)": "numpy.gradient",
    "np.linalg.eigvals(s)": "numpy.linalg.eigvals",
    "np.apply_along_axis(np.sort, 0, a)": "numpy.apply_along_axis",
    "i.astype('datetime64[D]')": "ndarray.astype",
    "i.astype('>i2')": "ndarray.astype",
    "np.multiply(i, np.timedelta64(2, 'h'))": "numpy.multiply",
    "np.where(m, 'yes', 'no')": "where",
    "np.add(a, np.ma.masked_array(np.ones(5), [0, 1, 0, 0, 0])).mask": "numpy.add",
}
ERRORS = {
    "np.sum(a, 2)": np.exceptions.AxisError,
    "np.sum(a, wrong=1)": TypeError,
    "np.max(a, where=m)": ValueError,
    "np.nanargmax(n, 0)": ValueError,
    "np.add(a, i)": ValueError,
    "np.add(a, 0.5, out=i[:5])": TypeError,
    "np.add(a, b, out=v)": ValueError,
    "np.add.reduceat(v, [7])": IndexError,
    "np.quantile(a, 2)": ValueError,
    "np.average(a, 1, v * 0)": ZeroDivisionError,
    'np.einsum("ij,jk", a, b)': ValueError,
    "np.bincount(i - 1)": ValueError,
    "np.histogram(n)": ValueError,
    "np.pad(a, -1)": ValueError,
    "np.clip(a, 1)": TypeError,
    'a.astype("int8", casting="safe")': TypeError,
    "a.item()": ValueError,
    "hash(a)": TypeError,
}


@pytest.mark.parametrize(
    ("code", "dtypes"),
    [
        pytest.param(code, dtypes, id=code[:40])
        for codes, dtypes in ((EVERY_DTYPE, DTYPES), (REAL_DTYPES, REAL), (MATRICES, LAPACK))
        for code in codes
    ],
)
def test_calls_run_on_torch_with_numpys_answers(code, dtypes):
    for dtype in dtypes:
        assert check(code, dtype) == set(), dtype


def has_a_loop(code, dtype):
    try:
        run(code, inputs(dtype))
    except TypeError:
        return False
    return True


@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"isnat", "matvec", "vecmat"}))
def test_every_numeric_ufunc_runs_on_torch(name):
    operands = {"matmul": "a, b.T", "ldexp": "n, i[:5] - 2", "reciprocal": "n[n != 0]"}
    operands["power"] = "n, abs(b) if b.dtype.kind == 'i' else b"
    code = f"np.{name}({operands.get(name, 'n, b' if UFUNCS[name].nin == 2 else 'n')})"
    accepted = [dtype for dtype in DTYPES if has_a_loop(code, dtype)]
    assert accepted
    for dtype in DTYPES:
        if dtype not in accepted:
            check_refusal(code, dtype, TypeError)
        elif (name[:3], dtype) not in NO_KERNEL:
            assert check(code, dtype) == set(), dtype


@pytest.mark.parametrize(("code", "function"), FALLBACKS.items())
def test_other_calls_give_numpys_answer_and_are_reported(code, function):
    assert check(code, "float32") == {function}


@pytest.mark.parametrize("code", ERRORS)
def test_errors_have_numpys_types(code):
    check_refusal(code, "float32", ERRORS[code])


def test_scipy_is_reported_even_where_its_ufunc_has_a_name_of_numpys():
    values = np.linspace(0, 1, 9)
    with tier("eager") as task:
        x = xp.asarray(values)
        results = scipy.special.exp2(x), scipy.ndimage.uniform_filter(x + 1)
    np.testing.assert_array_equal(results[0], scipy.special.exp2(values))
    np.testing.assert_array_equal(results[1], scipy.ndimage.uniform_filter(values + 1))
    assert {function for function, _ in task.log.fallbacks} == {"exp2", "numpy.asarray"}


def test_nan_reductions_are_recorded_and_compile_as_one_graph():
    values = np.random.default_rng(0).random((6, 40), "float32")
    values[:, 0] = values[2, 5:9] = np.nan
    functions = np.nanmean, np.nanstd, np.nanmax, np.nansum
    with tier("compiled") as task:
        x = xp.asarray(values)
        total = sum(function(x, axis=0) for function in functions)
        assert node_of(total).tensor is None
        total = total.tolist()
    assert (task.modes, len(task.log.compilations)) == ({"compiled"}, 1)
    with pytest.warns(RuntimeWarning):
        np.testing.assert_allclose(total, sum(each(values, axis=0) for each in functions), 1e-6)


def test_the_table_holds_only_functions_that_numpy_dispatches():
    created = {np.arange, np.array, np.asarray, np.empty, np.full, np.ones, np.zeros}
    assert all(type(function) is type(np.sum) for function in IMPLEMENTATIONS.keys() - created)
