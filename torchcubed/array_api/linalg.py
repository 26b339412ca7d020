"""The linear algebra extension. As in NumPy, factorisations run in double precision."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.linalg import LinAlgError

import torchcubed.array_api as api
from torchcubed._task import note_fallback
from torchcubed.array_api import statistical
from torchcubed.array_api.array import Array, node_of, view, wrap
from torchcubed.array_api.creation import asarray, clamped_diagonal, eye
from torchcubed.array_api.elementwise import isfinite
from torchcubed.array_api.linear_algebra import matmul, matrix_transpose, tensordot, vecdot
from torchcubed.array_api.manipulation import broadcast_to, stack, unstack
from torchcubed.array_api.operands import (
    Axis,
    as_array,
    axes_of,
    cast,
    numpy_fallback,
    promoted,
    result_node,
)
from torchcubed.array_api.rules import linalg as rules
from torchcubed.array_api.rules.linalg import EigResult, QRResult, SlogdetResult, SVDResult
from torchcubed.array_api.searching import count_nonzero
from torchcubed.array_api.utility import all as all_true
from torchcubed.array_api.views import Diagonal
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import NUMPY_DTYPES
from torchcubed.kernels import record

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

# cuSOLVER is reported to refuse about 32,000 matrices, and it takes a workspace for each.
_MOST_MATRICES = 8192


def _matrices(x: Any, *, square: bool = False, finite: bool = False) -> Array:
    x = as_array(x)
    rules.check_matrices(x.shape, square)
    if finite and not all_true(isfinite(x)):
        raise LinAlgError("Array must not contain infs or NaNs")
    return x


def _lapack(name: str, *arrays: Array, **options: Any) -> list[Array]:
    """The results of a function of `torch.linalg`, at the precision of its arguments."""
    dtype = promoted(*(rules.floating_dtype(x.dtype) for x in arrays))
    nodes = [cast(node_of(x), promoted(dtype, np.dtype("float64"))) for x in arrays]
    if any(node.device.type == "xla" for node in nodes):  # its float64 SVD fails when it is run
        note_fallback(name, "xla devices are not trusted with factorisations, so it ran on the CPU")
        nodes = [record.to_device(node, CPU) for node in nodes]
    function = partial(getattr(torch.linalg, name), **options)
    try:
        found = record.run_now(name, partial(_in_batches, function), nodes)
    except torch.linalg.LinAlgError as error:
        raise LinAlgError(str(error)) from None
    as_real = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    return [
        wrap(
            cast(
                result_node(tensor, NUMPY_DTYPES[tensor.dtype], nodes),
                promoted(dtype, complex) if tensor.is_complex() else as_real,
            )
        )
        for tensor in found
    ]


def _in_batches(function: Callable[..., Any], *stacks: torch.Tensor) -> list[torch.Tensor]:
    """The results for stacks of matrices, of which a device is given only so many at once."""
    batch = np.broadcast_shapes(*(each.shape[:-2] for each in stacks))
    if stacks[0].is_cpu or math.prod(batch) <= _MOST_MATRICES:
        found = function(*stacks)
        return [found] if isinstance(found, torch.Tensor) else list(found)
    axis = batch.index(max(batch))
    step = max(1, _MOST_MATRICES * batch[axis] // math.prod(batch))
    pieces = (each.expand(*batch, -1, -1).split(step, axis) for each in stacks)
    parts = [_in_batches(function, *each) for each in zip(*pieces, strict=True)]
    return [torch.cat(each, axis) for each in zip(*parts, strict=True)]


@numpy_fallback
def cholesky(x: Any, /, *, upper: bool = False) -> Array:
    return _lapack("cholesky", _matrices(x, square=True), upper=upper)[0]


@numpy_fallback
def det(x: Any, /) -> Array:
    return _lapack("det", _matrices(x, square=True))[0]


@numpy_fallback
def slogdet(x: Any, /) -> SlogdetResult:
    return SlogdetResult(*_lapack("slogdet", _matrices(x, square=True)))


@numpy_fallback
def eig(x: Any, /) -> EigResult:
    """The results are complex even if their values are real, as the standard says."""
    return EigResult(*_lapack("eig", _matrices(x, square=True, finite=True)))


@numpy_fallback
def eigvals(x: Any, /) -> Array:
    return _lapack("eigvals", _matrices(x, square=True, finite=True))[0]


@numpy_fallback
def eigh(x: Any, /) -> EigResult:
    return EigResult(*_lapack("eigh", _matrices(x, square=True)))


@numpy_fallback
def eigvalsh(x: Any, /) -> Array:
    return _lapack("eigvalsh", _matrices(x, square=True))[0]


@numpy_fallback
def inv(x: Any, /) -> Array:
    return _lapack("inv", _matrices(x, square=True))[0]


@numpy_fallback
def qr(x: Any, /, *, mode: str = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"Unrecognized mode {mode!r}: use 'reduced' or 'complete'")
    return QRResult(*_lapack("qr", _matrices(x), mode=mode))


@numpy_fallback
def svd(x: Any, /, *, full_matrices: bool = True) -> SVDResult:
    return SVDResult(*_lapack("svd", _matrices(x), full_matrices=full_matrices))


@numpy_fallback
def svdvals(x: Any, /) -> Array:
    return _lapack("svdvals", _matrices(x))[0]


@numpy_fallback
def solve(x1: Any, x2: Any, /) -> Array:
    a, b = _matrices(x1, square=True), as_array(x2)
    columns = b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} differ in their core dimension")
    # torch may take a right side with fewer dimensions than the matrices for a stack of vectors.
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    (solution,) = _lapack("solve", a, broadcast_to(columns, batch + columns.shape[-2:]))
    return solution[..., 0] if b.ndim == 1 else solution


@numpy_fallback
def matrix_rank(x: Any, /, *, rtol: Any = None) -> Array:
    x = _matrices(x)
    return count_nonzero(rules.significant(svdvals(x), as_array(rules.rank_rtol(x, rtol))), axis=-1)


@numpy_fallback
def pinv(x: Any, /, *, rtol: Any = None) -> Array:
    x = _matrices(x)
    return rules.pinv(api, x, as_array(rules.rank_rtol(x, rtol)))


@numpy_fallback
def matrix_power(x: Any, n: int, /) -> Array:
    x, n = _matrices(x, square=True), operator.index(n)
    if n == 0:
        identity = eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return asarray(broadcast_to(identity, x.shape), copy=True)
    return rules.matrix_power(api, asarray(x, copy=True), n)


@numpy_fallback
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    a, b = (unstack(as_array(x), axis=axis) for x in (x1, x2))
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"cross takes vectors of length 3, not {len(a)} and {len(b)}")
    return stack(rules.cross_components(a, b), axis=axis)


@numpy_fallback
def outer(x1: Any, x2: Any, /) -> Array:
    a, b = as_array(x1), as_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer takes one-dimensional arrays, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


@numpy_fallback
def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    x = _matrices(x)
    rows, columns = x.shape[-2:]
    offset = clamped_diagonal(offset, x.shape)
    length = min(rows + min(offset, 0), columns - max(offset, 0))
    return view(x, (Diagonal(offset),), (*x.shape[:-2], length))


@numpy_fallback
def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    return statistical.sum(diagonal(as_array(x), offset=offset), axis=-1, dtype=dtype)


@numpy_fallback
def vector_norm(x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2) -> Array:
    x = as_array(x)
    return rules.vector_norm(api, x, axes_of(axis, x.ndim), keepdims, ord)


@numpy_fallback
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Array:
    return rules.matrix_norm(api, _matrices(x), keepdims, ord)
