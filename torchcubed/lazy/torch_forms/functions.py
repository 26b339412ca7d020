"""torch's reductions, orderings, products, norms and transforms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Function
from torchcubed.lazy.operands import lazy_of


def widened(x: Lazy) -> Lazy:
    """torch takes the steps of a formula on 16-bit floats in float32, and rounds once."""
    return lazy.astype(x, np.float32) if x.dtype in (np.float16, bfloat16) else x


def _inexact(x: Lazy) -> Lazy:
    return lazy.astype(x, torch.get_default_dtype()) if x.dtype.kind in "biu" else x


def _cast(x: Lazy, dtype: Any) -> Lazy:
    return x if dtype is None else lazy.astype(x, dtype, copy=False)


def _named(name: str, results: Any) -> Any:
    """The tuple with named fields that this function of torch's returns."""
    return getattr(torch.return_types, name)(tuple(results))


def _axes(dim: Any) -> Any:
    return (tuple(dim) or None) if isinstance(dim, list | tuple) else dim


def _totalled(x: Lazy, dtype: Any) -> Any:
    """The dtype of torch's sums and products: int64 for every integer."""
    return any_dtype(dtype) if dtype else np.int64 if x.dtype.kind in "biu" else x.dtype


def _total(name: str) -> Function:
    def total(input: Lazy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy:
        wanted = (dtype and any_dtype(dtype)) if "mean" in name else _totalled(input, dtype)
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim, dtype=wanted)

    return total


def _reduction(name: str) -> Function:
    def reduction(input: Lazy, dim: Any = None, keepdim: bool = False) -> Lazy:
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim)

    return reduction


def _moment(name: str) -> Function:
    def moment(
        input: Lazy,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Lazy:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        correction = int(unbiased) if correction is None else correction
        return getattr(lazy, name)(input, axis=_axes(dim), keepdims=keepdim, correction=correction)

    return moment


def _extreme(name: str) -> Function:
    def extreme(input: Lazy, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return getattr(lazy, name)(input)
        both = [_reduction(each)(input, dim, keepdim) for each in (name, f"arg{name}")]
        return _named(name, both)

    return extreme


def _scan(name: str) -> Function:
    def scan(input: Lazy, dim: int, *, dtype: Any = None) -> Lazy:
        return getattr(lazy, name)(input, axis=dim, dtype=_totalled(input, dtype))

    return scan


def _einsum(equation: str, *operands: Any) -> Lazy:
    is_listed = len(operands) == 1 and isinstance(operands[0], list | tuple)
    return lazy.einsum(equation, *(operands[0] if is_listed else operands))


def _like(name: str) -> Callable[..., Lazy]:
    return lambda input, *fill, dtype=None: getattr(lazy, name)(input, *fill, dtype=dtype)


def _with_mean(name: str) -> Function:
    def both(
        input: Lazy, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **options: Any
    ) -> tuple[Lazy, Lazy]:
        mean = _total("mean")(input, None if isinstance(dim, bool) else dim, keepdim)
        return _moment(name)(input, dim, unbiased, keepdim, **options), mean

    return both


def _aminmax(input: Lazy, *, dim: Any = None, keepdim: bool = False) -> Any:
    both = [_reduction(name)(input, dim, keepdim) for name in ("min", "max")]
    return _named("aminmax", both)


def _logsumexp(input: Lazy, dim: Any, keepdim: bool = False) -> Lazy:
    x = widened(input := _inexact(input))
    largest = lazy.max(x, axis=_axes(dim), keepdims=True)
    shift = lazy.where(lazy.isfinite(largest), largest, 0)
    result = lazy.log(lazy.sum(lazy.exp(x - shift), axis=_axes(dim), keepdims=True)) + shift
    return _cast(result if keepdim else lazy.squeeze(result, axis=_axes(dim)), input.dtype)


def _softmax(name: str) -> Function:
    def softmax(
        input: Lazy, dim: int | None = None, dtype: Any = None, *, _stacklevel: int = 0
    ) -> Lazy:
        x = widened(input := _cast(input, dtype))
        dim = int(x.ndim not in (0, 1, 3)) if dim is None else dim
        x = -x if name == "softmin" else x
        shifted = x - lazy.max(x, axis=dim, keepdims=True)
        total = lazy.sum(lazy.exp(shifted), axis=dim, keepdims=True)
        result = shifted - lazy.log(total) if "log" in name else lazy.exp(shifted) / total
        return _cast(result, _inexact(input).dtype)

    return softmax


def _sort(input: Lazy, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    both = [each(input, dim, descending=descending) for each in (lazy.sort, lazy.argsort)]
    return _named("sort", both)


def _argsort(input: Lazy, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Lazy:
    return lazy.argsort(input, dim, descending=descending)


def _check_rank(name: str, x: Lazy, k: int, least: int, dim: int) -> None:
    if not least <= k <= x.shape[dim]:
        raise RuntimeError(f"{name} was given k={k} for an axis of length {x.shape[dim]}")


def _topk(input: Lazy, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    _check_rank("topk", input, k, 0, dim)
    both = [each(input, k if largest else -k, dim) for each in (lazy.topk, lazy.argtopk)]
    return _named("topk", both)


def _kthvalue(input: Lazy, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    _check_rank("kthvalue", input, k, 1, dim)
    both = [lazy.take(x, [k - 1] if keepdim else k - 1, axis=dim) for x in _sort(input, dim)]
    return _named("kthvalue", both)


def _median(input: Lazy, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle values, or NaN if there is any."""
    if dim is None:
        return _median(lazy.ravel(input), 0).values
    middle = _kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim)
    largest = _extreme("max")(input, dim, keepdim)
    is_nan = largest.values != largest.values
    both = [lazy.where(is_nan, *pair) for pair in zip(largest, middle, strict=True)]
    return _named("median", both)


def _quantile(name: str) -> Function:
    def quantile(
        input: Lazy,
        q: Any,
        dim: Any = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Lazy:
        found = getattr(lazy, name)(input, q, axis=dim, keepdims=keepdim, method=interpolation)
        return _cast(found, input.dtype)

    return quantile


def _norm_of(name: str, x: Lazy, dtype: Any, **options: Any) -> Lazy:
    x = _cast(x, dtype)
    found = getattr(lazy.linalg, name)(widened(x), **options)
    return found if x.dtype.kind == "c" else _cast(found, _inexact(x).dtype)


def vector_norm(
    x: Lazy, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Lazy:
    return _norm_of("vector_norm", x, dtype, ord=ord, axis=_axes(dim), keepdims=keepdim)


def _linalg_norm(
    input: Lazy, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Lazy:
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    return _norm_of("norm", input, dtype, ord=ord, axis=_axes(dim), keepdims=keepdim)


def _matrix_norm(
    input: Lazy, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Lazy:
    return _linalg_norm(input, ord, dim, keepdim, dtype=dtype)


def _norm(
    input: Lazy, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Lazy:
    if p == "nuc":
        return _linalg_norm(input, p, dim, keepdim, dtype=dtype)
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


def _solve(A: Any, B: Any) -> Lazy:
    if tuple(B.shape) == tuple(A.shape[:-1]):  # torch takes that for a batch of vectors
        return lazy.linalg.solve(A, B[..., None])[..., 0]
    return lazy.linalg.solve(A, B)


def _linalg(name: str, **options: Any) -> Function:
    def function(A: Lazy) -> Any:
        found = getattr(lazy.linalg, name)(A, **options)
        is_several = isinstance(found, tuple)
        return _named(f"linalg_{name}", found) if is_several else found

    return function


def _fft(name: str) -> Function:
    def transform(input: Lazy, n: int | None = None, dim: int = -1, norm: Any = None) -> Lazy:
        return getattr(lazy.fft, name)(_inexact(input), n, dim, norm)

    return transform


def _fftn(name: str, default: Any) -> Function:
    def transform(input: Lazy, s: Any = None, dim: Any = default, norm: Any = None) -> Lazy:
        dim = range(-len(input.shape if s is None else s), 0) if dim is None else dim
        return getattr(lazy.fft, name)(_inexact(input), s, np.atleast_1d(dim).tolist(), norm)

    return transform


def _addmm(input: Any, mat1: Any, mat2: Any) -> Lazy:
    return lazy.matmul(lazy_of(mat1, mat2, input), mat2) + input


_TRANSFORMS = ("fft", "ifft", "rfft", "irfft")
_OF_MATRICES = ("cholesky", "det", "eigh", "eigvalsh", "inv", "qr", "slogdet", "svdvals")

FUNCTIONS: dict[str, Function] = {
    **{name: _total(name) for name in ("sum", "nansum", "prod", "mean", "nanmean")},
    **{name: _reduction(name) for name in ("all", "any", "argmax", "argmin", "count_nonzero")},
    **{f"a{name}": _reduction(name) for name in ("max", "min")},
    **{name: _extreme(name) for name in ("max", "min")},
    **{name: _moment(name) for name in ("std", "var")},
    **{f"{name}_mean": _with_mean(name) for name in ("std", "var")},
    **{name: _scan(name) for name in ("cumsum", "cumprod")},
    **{name: _quantile(name) for name in ("quantile", "nanquantile")},
    **{name: _softmax(name) for name in ("softmax", "softmin", "log_softmax")},
    **{f"special_{name}": _softmax(name) for name in ("softmax", "log_softmax")},
    **{name: _like(name) for name in ("empty_like", "full_like", "ones_like", "zeros_like")},
    **{f"fft_{name}": _fft(name) for name in (*_TRANSFORMS, "hfft", "ihfft")},
    **{f"fft_{name}2": _fftn(f"{name}2", (-2, -1)) for name in _TRANSFORMS},
    **{f"fft_{name}n": _fftn(f"{name}n", None) for name in _TRANSFORMS},
    **{f"linalg_{name}": _linalg(name) for name in _OF_MATRICES},
    **dict.fromkeys(
        ("matmul", "linalg_matmul", "mm", "bmm", "mv", "dot"),
        lambda input, other: lazy.matmul(input, other),
    ),
    **dict.fromkeys(("logsumexp", "special_logsumexp"), _logsumexp),
    "addmm": _addmm,
    "aminmax": _aminmax,
    "argsort": _argsort,
    "diff": lambda input, n=1, dim=-1: lazy.diff(input, n=n, axis=dim),
    "einsum": _einsum,
    "fft_fftshift": lambda input, dim=None: lazy.fft.fftshift(input, dim),
    "fft_ifftshift": lambda input, dim=None: lazy.fft.ifftshift(input, dim),
    "kthvalue": _kthvalue,
    "linalg_matrix_norm": _matrix_norm,
    "linalg_norm": _linalg_norm,
    "linalg_pinv": _linalg("pinv", rtol=None),
    "linalg_solve": _solve,
    "linalg_svd": lambda A, full_matrices=True: _linalg("svd", full_matrices=full_matrices)(A),
    "linalg_vector_norm": vector_norm,
    "median": _median,
    "norm": _norm,
    "outer": lambda input, vec2: lazy.linalg.outer(input, vec2),
    "sort": _sort,
    "tensordot": lambda a, b, dims=2: lazy.tensordot(a, b, axes=dims),
    "topk": _topk,
}
