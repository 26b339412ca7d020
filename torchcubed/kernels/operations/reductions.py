"""Reductions, under the names of the pointwise operations that merge their results."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchcubed.devices.driver import CPU
from torchcubed.kernels.node import Operation
from torchcubed.kernels.operations import complexes
from torchcubed.kernels.operations.families import Function, choose
from torchcubed.kernels.operations.integers import flip_order
from torchcubed.kernels.operations.pointwise import pointwise_operation

Axes = tuple[int, ...]

_SHORT_SUM = 128


def _sum(x: Tensor, axes: Axes, out: Tensor | None = None) -> Tensor:
    return torch.sum(x, axes, keepdim=True, dtype=x.dtype, out=out)


def _accurate_sum(x: Tensor, axes: Axes, out: Tensor | None = None) -> Tensor:
    if not _is_long_run(x, axes):
        return _sum(x, axes, out)
    total = _sum(x.to(torch.promote_types(x.dtype, torch.float64)), axes)
    return total.to(x.dtype) if out is None else out.copy_(total)


def _is_long_run(x: Tensor, axes: Axes) -> bool:
    """Along consecutive elements NumPy adds in pairs, which beats torch's single precision."""
    return x.device == CPU and any(x.stride(a) == 1 and x.shape[a] > _SHORT_SUM for a in axes)


def _prod(x: Tensor, axes: Axes) -> Tensor:
    for axis in reversed(axes):
        x = torch.prod(x, axis, keepdim=True, dtype=x.dtype)
    return x


def _max(x: Tensor, axes: Axes) -> Tensor:
    return torch.amax(x, axes, keepdim=True)


def _min(x: Tensor, axes: Axes) -> Tensor:
    return torch.amin(x, axes, keepdim=True)


def _on_bytes(reduce: Function) -> Function:
    """On the CPU torch reduces bytes four times as fast as booleans."""
    return lambda x, axes: (
        reduce(x.view(torch.uint8), axes).view(torch.bool) if x.is_cpu else reduce(x, axes)
    )


def _unsigned(reduce: Function) -> Function:
    return lambda x, axes: flip_order(reduce(flip_order(x), axes))


def _widened(reduce: Function, floats: torch.dtype) -> Function:
    """Inductor adds floats one after another, and pads vectors of small integers with zeros."""

    def reduction(x: Tensor, axes: Axes) -> Tensor:
        wide = torch.promote_types(x.dtype, floats if x.is_floating_point() else torch.int32)
        return reduce(x.to(wide), axes).to(x.dtype)

    return reduction


def _table(sum_: Function, prod: Function, max_: Function, min_: Function) -> dict[str, Any]:
    return {
        "add": dict(any=sum_, bool=max_),
        "multiply": dict(any=prod, bool=min_),
        "maximum": dict(
            any=max_, unsigned=_unsigned(max_), complex=complexes.extreme(torch.amax, -math.inf)
        ),
        "minimum": dict(
            any=min_, unsigned=_unsigned(min_), complex=complexes.extreme(torch.amin, math.inf)
        ),
    }


_EAGER = _table(_sum, _prod, _max, _min)
_EAGER["add"] |= dict(float=_accurate_sum, complex=_accurate_sum, bool=_on_bytes(_max))
_EAGER["multiply"] |= dict(bool=_on_bytes(_min))
_TRACED = _table(
    _widened(_sum, torch.float64), *(_widened(each, torch.float32) for each in (_prod, _max, _min))
)
_LABELS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


@cache
def reduction_operation(name: str, dtype: np.dtype[Any]) -> Operation:
    """The reduction of a non-empty array by "add", "multiply", "maximum" or "minimum"."""
    takes_out = name == "add" and dtype in (np.float32, np.float64, np.int64, np.int32)
    return Operation(
        f"{_LABELS[name]}[{dtype}]",
        choose(_EAGER[name], dtype),
        None if dtype.kind == "c" else choose(_TRACED[name], dtype),
        pointwise_operation(name, dtype, dtype),
        (_accurate_sum if dtype == np.float32 else _sum) if takes_out else None,
    )


@cache
def counting_operation(dtype: np.dtype[Any]) -> Operation:
    """A sum of floats that are zero or one. It is exact in any order, and so is not widened."""
    merge = pointwise_operation("add", dtype, dtype)
    return Operation(f"count[{dtype}]", _sum, _sum, merge, _sum)


# A sum of singles that were cast to doubles, for a result that is rounded to a single in the end.
# The CPU's tiles skip the cast, which takes longer than the sum, and widen each tile's total.
SUM_OF_SINGLES = Operation(
    "sum_of_singles[float64]", _sum, _sum, pointwise_operation("add", np.dtype("float64")), _sum
)
# A sum of so few singles that a kernel may add them in turn, with no conversion to doubles.
SUM_OF_FEW = Operation(
    "sum_of_few[float32]", _sum, _sum, pointwise_operation("add", np.dtype("float32")), _sum
)


# Reductions of one of the CPU's tiles that also do the pointwise operation before them.


def _widened_total(total: Function, x: Tensor, axes: Axes, out: Tensor) -> None:
    singles = total(x, axes, keepdim=True)
    may_have_overflowed = np.isinf(singles.numpy()).any()
    out.copy_(total(x.double(), axes, keepdim=True) if may_have_overflowed else singles)


def _sum_of_numbers(x: Tensor, axes: Axes, out: Tensor) -> None:
    if x.dtype == torch.float32 and _is_long_run(x, axes):
        out.copy_(torch.nansum(x.double(), axes, keepdim=True))
    else:
        torch.nansum(x, axes, keepdim=True, out=out)


def _count_of_truths(x: Tensor, axes: Axes, out: Tensor) -> None:
    narrowest = np.min_scalar_type(x.numel() // out.numel())
    out.numpy()[...] = np.add.reduce(x.numpy().view(np.uint8), axes, narrowest, keepdims=True)


def _count_of_numbers(x: Tensor, axes: Axes, out: Tensor) -> None:
    """A sum shows that a tile has no NaN in a third of the time that counting takes."""
    if math.isnan(x.sum()):
        _sum(torch.eq(x, x, out=torch.empty_like(x)), axes, out)
    else:
        out.fill_(x.numel() // out.numel())


def _extreme_of_numbers(ufunc: np.ufunc, loser: float, x: Tensor, axes: Axes, out: Tensor) -> None:
    ufunc.reduce(x.numpy(), axes, out=out.numpy(), keepdims=True, initial=loser)


_ABSORBING: dict[tuple[str, str], Callable[..., None]] = {
    (SUM_OF_FEW.name, "nan_to_zero[float32]"): _sum_of_numbers,
    (SUM_OF_SINGLES.name, "astype[float32->float64]"): partial(_widened_total, torch.sum),
    (f"{SUM_OF_SINGLES.name} of astype[float32->float64]", "nan_to_zero[float32]"): partial(
        _widened_total, torch.nansum
    ),
}
_ABSORBING |= {
    (f"sum[{dtype}]", f"astype[bool->{dtype}]"): _count_of_truths for dtype in ("int64", "float64")
}
_ABSORBING |= {
    (f"{outer}[{dtype}]", f"{inner}[{dtype}]"): both
    for dtype in ("float32", "float64")
    for outer, inner, both in (
        ("sum", "nan_to_zero", _sum_of_numbers),
        ("sum", "one_if_number", _count_of_numbers),
        ("count", "one_if_number", _count_of_numbers),
        ("max", "nan_to_lowest", partial(_extreme_of_numbers, np.fmax, -math.inf)),
        ("min", "nan_to_highest", partial(_extreme_of_numbers, np.fmin, math.inf)),
    )
}


@cache
def absorbing(reduction: Operation, inner: Operation | None) -> Operation | None:
    """The reduction of what `inner` gives as one operation, if tiles have a form for that."""
    if inner is None or not (both := _ABSORBING.get((reduction.name, inner.name))):
        return None

    def eager(x: Tensor, axes: Axes) -> Tensor:
        return reduction.eager(inner.eager(x), axes)

    return Operation(f"{reduction.name} of {inner.name}", eager, None, into=both)
