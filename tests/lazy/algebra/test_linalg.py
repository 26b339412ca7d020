import cubed
import numpy as np
import pytest

from tests.lazy.algebra import test_products
from tests.lazy.algebra.cases import check, chunked, values
from torchcubed import lazy

STACK, TALL, WIDE, CUBE = (2, 3, 3), (23, 3), (3, 11), (4, 5, 6)


def positive(a):
    return a @ np.conj(a.mT) + np.eye(3, dtype=a.dtype)


def product_of_svd(xp, a, **options):
    u, s, vh = xp.svd(a, **options)
    return (u[..., : s.shape[-1]] * s[..., None, :]) @ vh[..., : s.shape[-1], :], s


def from_eigenvectors(xp, name, a):
    w, v = getattr(xp, name)(a)
    return (v * w[..., None, :]) @ xp.inv(v) + np.complex64(0)


# Each takes the namespace and arrays of these shapes.
LINALG = {
    "cholesky": (lambda xp, a: xp.cholesky(positive(a), upper=True), STACK),
    "cond": (lambda xp, a: (xp.cond(positive(a)), xp.cond(positive(a), 1)), STACK),
    "cross": (lambda xp, a, b: xp.cross(a, b), STACK, (3,)),
    "det": (lambda xp, a: xp.det(a), STACK),
    "diagonal": (lambda xp, a: xp.diagonal(a, offset=2), WIDE),
    "eig": (lambda xp, a: from_eigenvectors(xp, "eig", a), STACK),
    "eigh": (lambda xp, a: from_eigenvectors(xp, "eigh", positive(a)), STACK),
    "eigvals": (lambda xp, a: xp.eigvals(a).sum(axis=-1) + np.complex64(0), STACK),
    "eigvalsh": (lambda xp, a: xp.eigvalsh(a, "U"), STACK),
    "inv": (lambda xp, a: xp.inv(positive(a)), STACK),
    "lstsq": (lambda xp, a, b: (*xp.lstsq(a, b), *xp.lstsq(a.T, b[:3, 0])), TALL, (23, 2)),
    "matmul": (lambda xp, a, b: xp.matmul(a, b), STACK, WIDE),
    "matrix_norm": (lambda xp, a: [xp.matrix_norm(a, ord=o) for o in ("nuc", -1, 2)], STACK),
    "matrix_power": (lambda xp, a: [xp.matrix_power(positive(a), n) for n in (0, -3)], STACK),
    "matrix_rank": (lambda xp, a: xp.matrix_rank(a[:, [0, 1, 0]]), TALL),
    "matrix_transpose": (lambda xp, a: xp.matrix_transpose(a), WIDE),
    "multi_dot": (lambda xp, *arrays: xp.multi_dot(arrays), (23,), TALL, WIDE),
    "norm": (lambda xp, a: (xp.norm(a, keepdims=True), xp.norm(a, np.inf, (2, 0), True)), CUBE),
    "outer": (lambda xp, a, b: xp.outer(a, b), (3,), (4,)),
    "pinv": (lambda xp, a, b: (xp.pinv(a), xp.pinv(positive(b))), WIDE, STACK),
    "qr": (lambda xp, a, b: (*xp.qr(a), *xp.qr(a.T), *xp.qr(b, "complete")), TALL, (2, 4, 3)),
    "slogdet": (lambda xp, a: xp.slogdet(a), STACK),
    "solve": (lambda xp, a, b: [xp.solve(positive(a), y) for y in (b, b[:, 0])], STACK, WIDE),
    "svd": (
        lambda xp, a, b: (*product_of_svd(xp, a, full_matrices=False), *product_of_svd(xp, b)),
        TALL,
        WIDE,
    ),
    "svdvals": (lambda xp, a: xp.svdvals(a), WIDE),
    "tensordot": (lambda xp, a, b: xp.tensordot(a, b, axes=1), TALL, WIDE),
    "tensorinv": (lambda xp, a: xp.tensorinv(positive(a)[:, None], 2), (3, 3)),
    "tensorsolve": (lambda xp, a, b: xp.tensorsolve(positive(a)[:, None], b), (3, 3), (3,)),
    "trace": (lambda xp, a: xp.trace(a, offset=-1), STACK),
    "vecdot": (lambda xp, a, b: xp.vecdot(a, b), STACK, (3,)),
    "vector_norm": (lambda xp, a: [xp.vector_norm(a, axis=0, ord=o) for o in (0, 3)], WIDE),
}
FFT = {
    **{
        name: (lambda xp, a, f=name: getattr(xp, f)(a.real, 7, 0, "ortho"), (5, 3))
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    },
    **{
        name + suffix: (lambda xp, a, f=name + suffix: getattr(xp, f)(a.real), (2, 4, 3))
        for name in ("fft", "ifft", "rfft", "irfft")
        for suffix in "2n"
    },
    "fftshift": (lambda xp, a: xp.fftshift(a), WIDE),
    "ifftshift": (lambda xp, a: xp.ifftshift(a, 1), WIDE),
}
WEIGHTS = {"fweights": np.arange(23) % 3, "aweights": np.linspace(1, 2, 23)}
STATISTICS = {
    "cov": (lambda xp, a: (xp.cov(a, a[:, 0], False, **WEIGHTS), xp.cov(a[:, 0], ddof=0)), TALL),
    "corrcoef": (lambda xp, a: xp.corrcoef(a), WIDE),
    "polyfit": (
        lambda xp, y: xp.polyfit(np.arange(23.0), y, 2, w=WEIGHTS["aweights"], cov=True),
        TALL,
    ),
    "polyval": (lambda xp, a: xp.polyval([2.0, 0, 1], a), WIDE),
}


def test_every_function_has_a_case():
    assert set(lazy.linalg.__all__) == set(LINALG) == set(np.linalg.__all__) - {"LinAlgError"}
    assert set(lazy.fft.__all__) == {*FFT, "fftfreq", "rfftfreq"} == set(np.fft.__all__)
    assert set(lazy.mapping.__all__) == {"apply_along_axis", "apply_gufunc", "map_blocks"}
    apart = {"least_squares", "fft", "linalg"}
    products = {name for name, *_ in test_products.CASES}
    assert set(lazy.algebra.__all__) == {*STATISTICS, *products, *apart}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("chapter", ["linalg", "fft", "statistics"])
def test_functions_match_numpy(lazy_spec, chapter, seed):
    rng, spec, pairs = np.random.default_rng(seed), lazy_spec(), []
    cases = {"linalg": LINALG, "fft": FFT, "statistics": STATISTICS}[chapter]
    for name, (call, *shapes) in cases.items():
        dtype = rng.choice(["float32", "float64"]) if seed else "complex128"
        arrays = [values(rng, shape, dtype) for shape in shapes]
        found = call(getattr(lazy, chapter, lazy), *(chunked(rng, x, spec) for x in arrays))
        expected = call(getattr(np, chapter, np), *arrays)
        if not isinstance(expected, tuple | list):
            found, expected = [found], [expected]
        pairs += [(name, *pair) for pair in zip(found, expected, strict=True)]
    check(pairs)


def test_frequencies(lazy_spec):
    options = {"chunks": 2, "spec": lazy_spec()}
    names = ("fftfreq", "rfftfreq")
    check([(f, getattr(lazy.fft, f)(7, 0.5, **options), getattr(np.fft, f)(7, 0.5)) for f in names])


@pytest.mark.parametrize(
    ("shape", "chunks", "bound"), [((305, 8), 100, "1MB"), ((3000, 20), (500, 7), "400kB")]
)
def test_a_tall_matrix_has_numpys_factors_on_any_chunks(lazy_spec, shape, chunks, bound):
    data = values(np.random.default_rng(0), shape, "float64")
    x = cubed.from_array(data, chunks=chunks, spec=lazy_spec(allowed_mem=bound))
    found = (*np.linalg.qr(x), *product_of_svd(np.linalg, x, full_matrices=False))
    expected = (*np.linalg.qr(data), data, np.linalg.svdvals(data))
    check(list(zip("QRAS", found, expected, strict=True)))


def test_a_tall_matrix_of_low_rank_still_has_orthonormal_columns(lazy_spec):
    q, r = np.linalg.qr(cubed.ones((21, 4), chunks=10, spec=lazy_spec()))
    check([("QtQ", q.T @ q, np.eye(4)), ("QR", q @ r, np.ones((21, 4)))])
