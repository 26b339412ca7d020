"""Factorisations, and what needs a whole matrix. QR and SVD also take a tall or a wide one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.array_api import linalg as on_chunks
from torchcubed.array_api.rules.linalg import (
    EigResult,
    QRResult,
    SlogdetResult,
    SVDResult,
    check_matrices,
)
from torchcubed.lazy.algebra import tall
from torchcubed.lazy.algebra.cores import along_cores
from torchcubed.lazy.algebra.products import conjugated, matmul
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import lazy_of


def floating(x: Lazy) -> Lazy:
    return lazy.astype(x, np.float64) if x.dtype.kind in "biu" else x


def matrices(x: Any, *others: Any, square: bool = False) -> Lazy:
    x = lazy_of(x, *others)
    check_matrices(x.shape, square)
    return x


def adjoint(x: Lazy) -> Lazy:
    return conjugated(lazy.matrix_transpose(x))


def _whole(name: str, x: Lazy, results: Sequence[str], **options: Any) -> tuple[Lazy, ...]:
    """A function of each whole matrix, whose axes are m and n, the shorter of which is k.

    A result is its axes, after "real " or "complex " unless it has the matrix's dtype.
    """
    x = floating(x)
    if x.dtype.kind not in "fc" or x.dtype == np.float16:
        raise TypeError(f"array type {x.dtype} is unsupported in linalg")
    dtypes = {"": x.dtype, "real": np.finfo(x.dtype).dtype, "complex": np.result_type(x.dtype, 1j)}
    function: Callable[..., Any] = getattr(on_chunks, name)
    return along_cores(
        name,
        partial(function, **options) if options else function,
        [(x, "mn")],
        [(axes, dtypes[kind]) for kind, _, axes in (each.rpartition(" ") for each in results)],
        sizes={"k": min(x.shape[-2:])},
        scratch=tall.lapack_scratch(x.dtype),
    )


def _hermitian(a: Any, triangle: str) -> Lazy:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return (
        matrices(a, square=True) if triangle.upper() == "L" else adjoint(matrices(a, square=True))
    )


def cholesky(a: Any, /, *, upper: bool = False) -> Lazy:
    """The triangular factor of each positive-definite matrix.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.cholesky(a).tolist()
    [[2.0, 0.0], [0.0, 1.0]]
    """
    return _whole("cholesky", matrices(a, square=True), ["mn"], upper=upper)[0]


def det(a: Any) -> Lazy:
    """The determinant of each matrix.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.det(a).tolist()
    4.0
    """
    return _whole("det", matrices(a, square=True), [""])[0]


def slogdet(a: Any) -> SlogdetResult:
    """The sign of each determinant, and the logarithm of its size.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.slogdet(a).logabsdet.round(3).tolist()
    1.386
    """
    return SlogdetResult(*_whole("slogdet", matrices(a, square=True), ["", "real "]))


def eig(a: Any) -> EigResult:
    """Eigenvalues and eigenvectors. They are complex even where their values are real.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.eig(a).eigenvalues.tolist()
    [(4+0j), (1+0j)]
    """
    return EigResult(*_whole("eig", matrices(a, square=True), ["complex n", "complex mn"]))


def eigvals(a: Any) -> Lazy:
    """Eigenvalues. They are complex even where their values are real.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.eigvals(a).tolist()
    [(4+0j), (1+0j)]
    """
    return _whole("eigvals", matrices(a, square=True), ["complex n"])[0]


def eigh(a: Any, UPLO: str = "L") -> EigResult:
    """The eigenvalues, ascending, and the eigenvectors of each Hermitian matrix.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.eigh(a).eigenvalues.tolist()
    [1.0, 4.0]
    """
    return EigResult(*_whole("eigh", _hermitian(a, UPLO), ["real n", "mn"]))


def eigvalsh(a: Any, UPLO: str = "L") -> Lazy:
    """The eigenvalues of each Hermitian matrix, ascending.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.eigvalsh(a).tolist()
    [1.0, 4.0]
    """
    return _whole("eigvalsh", _hermitian(a, UPLO), ["real n"])[0]


def inv(a: Any) -> Lazy:
    """The inverse of each matrix.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.inv(a).diagonal().tolist()
    [0.25, 1.0]
    """
    return _whole("inv", matrices(a, square=True), ["mn"])[0]


def solve(a: Any, b: Any) -> Lazy:
    """The solution of `a @ x == b`. Each matrix `a` must fit in a task, but `b` need not.

    >>> a = cubed.from_array(np.diag([2.0, 4.0]), chunks=1, spec=spec)
    >>> np.linalg.solve(a, [1, 1]).compute().tolist()
    [0.5, 0.25]
    """
    a, b = floating(matrices(a, b, square=True)), floating(lazy_of(b, a))
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} differ in their core dimension")
    dtype = np.promote_types(a.dtype, b.dtype)
    rows = b[None] if b.ndim == 1 else lazy.matrix_transpose(b)
    operands = [(a[..., None, :, :], "mn"), (rows, "m")]
    scratch = tall.lapack_scratch(dtype)
    (x,) = along_cores("solve", _solve_rows, operands, [("n", dtype)], scratch=scratch)
    return x[..., 0, :] if b.ndim == 1 else lazy.matrix_transpose(x)


def _solve_rows(a: Any, rows: Any) -> Any:
    return on_chunks.solve(a[..., 0, :, :], rows.mT).mT


def qr(a: Any, mode: str = "reduced") -> Any:
    """Orthonormal columns and a triangle whose product is `a`. `mode` may be "complete" or "r".

    >>> a = cubed.from_array(np.ones((9, 1)), chunks=2, spec=spec)
    >>> np.linalg.qr(a).R.compute().round(6).tolist()
    [[-3.0]]
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"Unrecognized mode {mode!r}: use 'reduced', 'complete' or 'r'")
    x = floating(matrices(a))
    rows, columns = x.shape[-2:]
    if tall.is_tall(x) and mode != "complete":
        rounds, signs, r = tall.factors_of("qr", x)
        q = tall.multiplied_out("qr", rounds, signs)
    elif columns > 2 * rows > 0:
        q = qr(x[..., :rows]).Q
        r = lazy.triu(matmul(adjoint(q), x))
    elif mode == "complete":
        q, r = _whole("qr", x, ["mm", "mn"], mode=mode)
    else:
        q, r = _whole("qr", x, ["mk", "kn"])
    return r if mode == "r" else QRResult(q, r)


def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular vectors and values. A tall or a wide matrix needs `full_matrices=False`.

    >>> a = cubed.from_array(np.ones((9, 1)), chunks=2, spec=spec)
    >>> np.linalg.svd(a, full_matrices=False).S.compute().round(6).tolist()
    [3.0]
    """
    x = floating(matrices(a))
    if not compute_uv:
        return svdvals(x)
    if full_matrices:
        return SVDResult(*_whole("svd", x, ["mm", "real k", "nn"]))
    if tall.is_tall(x):
        rounds, signs, r = tall.factors_of("svd", x)
        u, s, vh = svd(r)
        return SVDResult(tall.multiplied_out("svd", rounds, matmul(signs, u)), s, vh)
    if tall.is_tall(transposed := lazy.matrix_transpose(x)):
        u, s, vh = svd(transposed, full_matrices=False)
        return SVDResult(lazy.matrix_transpose(vh), s, lazy.matrix_transpose(u))
    return SVDResult(*_whole("svd", x, ["mk", "real k", "kn"], full_matrices=False))


def svdvals(x: Any, /) -> Lazy:
    """The singular values of each matrix, descending.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.svdvals(a).tolist()
    [4.0, 1.0]
    """
    x = floating(matrices(x))
    upright = lazy.matrix_transpose(x) if x.shape[-1] > x.shape[-2] else x
    if tall.is_tall(upright):
        x = tall.triangle_of("svdvals", upright)
    return _whole("svdvals", x, ["real k"])[0]
