"""NumPy's products, `numpy.linalg` and `numpy.fft`."""

# mypy: disable-error-code="has-type"
# The table's lambdas look the namespace up when they are called, which mypy cannot follow.

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import torchcubed.array_api as api
from torchcubed.array_api import fft, linalg
from torchcubed.array_api.array import Array, view, wrap
from torchcubed.array_api.operands import NeedsNumpy, as_array, cast, common, computed
from torchcubed.array_api.reduce import working_dtype
from torchcubed.array_api.rules import linalg as rules
from torchcubed.array_api.views import Strided
from torchcubed.devices.driver import CPU

Function = Callable[..., Any]


def _contracted(a: Any, b: Any, axis_of_b: int) -> Array:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        return a * b
    return api.tensordot(a, b, axes=(-1, max(axis_of_b, -b.ndim)))


def _flat(x: Any) -> Array:
    return api.reshape(as_array(x), (-1,))


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise NeedsNumpy("the subscripts are not a string")
    if len(operands) == 1 and type(x := operands[0]) is Array and x.size:
        # What only picks or reorders elements is a view, which may be written to.
        whole = np.empty(x.shape, bool) if _sums_nothing(subscripts) else None
        if whole is not None and (part := np.einsum(subscripts, whole)).ndim:
            return view(x, (Strided(part.shape, part.strides, 0),), part.shape)
    nodes = common(*map(as_array, operands))
    dtype, on_cpu = nodes[0].dtype, all(node.device == CPU for node in nodes)
    if dtype.kind == "b" or (dtype.kind in "iu" and not on_cpu):
        raise NeedsNumpy(f"torch has no einsum of {dtype} here")
    work = np.dtype("int64") if dtype.kind in "iu" else working_dtype(dtype)

    def contract(*tensors: torch.Tensor) -> torch.Tensor:
        try:
            return torch.einsum(subscripts, *tensors)
        except RuntimeError:
            raise NeedsNumpy("torch refused the subscripts") from None

    return wrap(cast(computed("einsum", contract, [cast(n, work) for n in nodes], work), dtype))


def _sums_nothing(subscripts: str) -> bool:
    given, arrow, kept = subscripts.replace(" ", "").replace(".", "").partition("->")
    return set(given) == set(kept) if arrow else len(set(given)) == len(given)


def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return linalg.diagonal(api.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    result, steps = api.zeros_like(v, shape=(v.size + abs(k),) * 2), np.arange(v.size)
    result[steps + max(-k, 0), steps + max(k, 0)] = v
    return result


def _cross(a: Any, b: Any, *, axis: int = -1) -> Array:
    if np.shape(a)[axis] != 3 or np.shape(b)[axis] != 3:
        raise NeedsNumpy("the vectors do not have length 3")
    return linalg.cross(a, b, axis=axis)


def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise NeedsNumpy(f"torchcubed lacks the mode {mode!r}")
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)


def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)


def _transform(name: str) -> Function:
    return lambda a, n=None, axis=-1, norm=None: getattr(fft, name)(
        a, n=n, axis=axis, norm=norm or "backward"
    )


def _transforms(name: str, default_axes: tuple[int, ...] | None) -> Function:
    return lambda a, s=None, axes=default_axes, norm=None: getattr(fft, name)(
        a, s=s, axes=axes, norm=norm or "backward"
    )


_AS_IN_THE_STANDARD = (
    "cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank "
    "matrix_transpose outer slogdet solve svdvals tensordot trace vecdot vector_norm"
)
_KINDS = ("fft", "ifft", "rfft", "irfft")

FUNCTIONS: dict[Function, Function] = {
    np.cross: _cross,
    np.diag: _diag,
    np.diagonal: _diagonal,
    np.dot: lambda a, b: _contracted(a, b, -2),
    np.einsum: _einsum,
    np.inner: lambda a, b, /: _contracted(a, b, -1),
    np.outer: lambda a, b: linalg.outer(_flat(a), _flat(b)),
    np.tensordot: lambda a, b, axes=2: api.tensordot(a, b, axes=axes),
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: api.sum(
        _diagonal(a, offset, axis1, axis2), axis=-1, dtype=dtype
    ),
    np.vdot: lambda a, b, /: api.vecdot(_flat(a), _flat(b)),
    **{getattr(np.linalg, name): getattr(linalg, name) for name in _AS_IN_THE_STANDARD.split()},
    np.linalg.norm: lambda x, ord=None, axis=None, keepdims=False: rules.norm(
        api, x, ord, axis, keepdims
    ),
    np.linalg.pinv: lambda a, rcond=None, *, rtol=...: linalg.pinv(
        a, rtol=rules.pinv_rtol(rcond, rtol)
    ),
    np.linalg.qr: _qr,
    np.linalg.svd: _svd,
    **{getattr(np.fft, name): _transform(name) for name in (*_KINDS, "hfft", "ihfft")},
    **{getattr(np.fft, f"{name}2"): _transforms(f"{name}n", (-2, -1)) for name in _KINDS},
    **{getattr(np.fft, f"{name}n"): _transforms(f"{name}n", None) for name in _KINDS},
    np.fft.fftshift: lambda x, axes=None: fft.fftshift(x, axes=axes),
    np.fft.ifftshift: lambda x, axes=None: fft.ifftshift(x, axes=axes),
}
