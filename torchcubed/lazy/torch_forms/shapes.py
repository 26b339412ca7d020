"""torch's functions and methods that move, select or convert elements."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.dispatch.binding import Function
from torchcubed.lazy.networks.fusing import traced
from torchcubed.lazy.networks.layers import Layer, Use
from torchcubed.lazy.networks.traces import trace_of
from torchcubed.lazy.operands import as_operand, lazy_of
from torchcubed.lazy.placement import placed
from torchcubed.lazy.torch_forms.kernels import torch_dtype

_CASTS = {
    **{
        "bfloat16": torch.bfloat16,
        "half": torch.half,
        "float": torch.float,
        "double": torch.double,
    },
    **{"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.short},
    **{"int": torch.int, "long": torch.long, "cfloat": torch.cfloat, "cdouble": torch.cdouble},
}


def _listed(values: Sequence[Any], *named: Any) -> tuple[Any, ...]:
    """The numbers in `f(1, 2)`, `f((1, 2))` or `f(dims=(1, 2))`."""
    values = [*values, *(each for each in named if each is not None)]
    return tuple(values[0] if len(values) == 1 and np.iterable(values[0]) else values)


def _along(x: Lazy, dim: int, key: Any) -> Lazy:
    return x[(*[slice(None)] * range(x.ndim)[dim], key)]


def _flatten(input: Lazy, start_dim: int = 0, end_dim: int = -1) -> Lazy:
    shape = input.shape or (1,)
    first, last = range(len(shape))[start_dim], range(len(shape))[end_dim] + 1
    return lazy.reshape(input, (*shape[:first], math.prod(shape[first:last]), *shape[last:]))


def _squeeze(input: Lazy, dim: Any = None) -> Lazy:
    axes = range(input.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return lazy.squeeze(input, axis=tuple(axis for axis in axes if input.shape[axis] == 1))


def _unflatten(input: Lazy, dim: int, sizes: Sequence[int]) -> Lazy:
    axis = range(input.ndim)[dim]
    return lazy.reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def _expand(input: Lazy, *sizes: Any, size: Any = None) -> Lazy:
    sizes = _listed(sizes, size)
    shape = [input.shape[axis] if n == -1 else n for axis, n in enumerate(sizes, -len(sizes))]
    return lazy.broadcast_to(input, tuple(shape))


def _promoted(tensors: Sequence[Any]) -> list[Any]:
    arrays = list(map(as_operand, tensors))
    dtype = any_dtype(reduce(torch.promote_types, map(torch_dtype, arrays)))
    return [x.astype(dtype, copy=False) for x in arrays]


def _cat(tensors: Sequence[Any], dim: int = 0) -> Lazy:
    arrays = _promoted(tensors)
    build, first = partial(lazy.concat, arrays, axis=dim), arrays[0]
    axis = range(first.ndim)[dim]
    others = {(*x.shape[:axis], *x.shape[axis + 1 :], x.ndim) for x in arrays}
    # In a network the axis is whole, which suits channels.
    if len(others) > 1 or any(trace_of(x) and chunk_shape(x)[axis] < x.shape[axis] for x in arrays):
        return build()
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in arrays), *first.shape[axis + 1 :])
    uses = [[Use(None if each == axis else each) for each in range(first.ndim)]] * len(arrays)
    layer = Layer("cat", shape, first.dtype, partial(_joined, axis), uses, takes_tensors=True)
    return traced(build, lambda: layer, *arrays)


def _joined(axis: int, *tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat(tensors, axis)


def _split(tensor: Lazy, split_size_or_sections: Any, dim: int = 0) -> tuple[Lazy, ...]:
    sizes, length = split_size_or_sections, tensor.shape[dim]
    if np.iterable(sizes) and sum(sizes) != length:
        raise RuntimeError(f"split cannot cut an axis of length {length} into {list(sizes)}")
    places = np.cumsum([*sizes])[:-1] if np.iterable(sizes) else range(sizes, length, sizes)
    return tuple(lazy.split(tensor, list(places), axis=dim))


def _chunk(input: Lazy, chunks: int, dim: int = 0) -> tuple[Lazy, ...]:
    return _split(input, max(-(-input.shape[dim] // chunks), 1), dim)


def _narrow(input: Lazy, dim: int, start: int, length: int) -> Lazy:
    start += input.shape[dim] * (start < 0)
    if not 0 <= start <= start + length <= input.shape[dim]:
        raise RuntimeError(f"narrow cannot take {length} from {start} of {input.shape[dim]}")
    return _along(input, dim, slice(start, start + length))


def _gather(input: Any, dim: int, index: Any) -> Lazy:
    """Unlike NumPy's, the index is not broadcast, and may be shorter along the other axes."""
    x, axis = lazy_of(input, index), range(input.ndim)[dim]
    key = tuple(slice(None if each == axis else n) for each, n in enumerate(index.shape))
    return lazy.take_along_axis(x[key], index, axis=axis)


def _view_as_complex(input: Lazy) -> Any:
    parts: Any = lazy.unstack(input, axis=-1)
    return torch.complex(*parts)


def _to(
    input: Lazy,
    *targets: Any,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Lazy:
    for target in targets:
        if isinstance(target, torch.Tensor | CoreArray):
            device, dtype = target.device, target.dtype
        elif isinstance(target, torch.dtype | np.dtype | type):
            dtype = target
        elif not isinstance(target, bool):
            device = torch.device(target) if isinstance(target, int) else target
    x = lazy_of(input, *targets)
    return placed(lazy.astype(x, x.dtype if dtype is None else dtype, copy=copy), device)


def _same(input: Lazy, memory_format: Any = None) -> Lazy:
    return input


def _new(name: str) -> Function:
    def new(input: Lazy, *args: Any, dtype: Any = None) -> Lazy:
        size, *fill = args if name == "full" else [_listed(args)]
        dtype = input.dtype if dtype is None else dtype
        return getattr(lazy, name)(tuple(size), *fill, dtype=dtype, spec=input.spec)

    return new


SHAPES: dict[str, Function] = {
    **{name: partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    **{f"new_{name}": _new(name) for name in ("full", "ones", "zeros")},
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("contiguous", "detach"), _same),
    **dict.fromkeys(("dim", "ndimension"), lambda input: input.ndim),
    **dict.fromkeys(("numel", "nelement"), lambda input: math.prod(input.shape)),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(
        ("movedim", "moveaxis"),
        lambda input, source, destination: lazy.moveaxis(input, source, destination),
    ),
    **dict.fromkeys(
        ("reshape", "view"),
        lambda input, *sizes, shape=None: lazy.reshape(input, _listed(sizes, shape)),
    ),
    **dict.fromkeys(
        ("reshape_as", "view_as"), lambda input, other: lazy.reshape(input, tuple(other.shape))
    ),
    **dict.fromkeys(
        ("tile", "repeat"),
        lambda input, *counts, dims=None: lazy.tile(input, _listed(counts, dims)),
    ),
    **dict.fromkeys(
        ("transpose", "swapaxes", "swapdims"),
        lambda input, dim0, dim1: lazy.swapaxes(input, dim0, dim1),
    ),
    "__getitem__": lambda input, key: lazy.get_item(input, key),
    "chunk": _chunk,
    "clone": lambda input, memory_format=None: input.copy(),
    "cpu": lambda input: placed(input, "cpu"),
    "cuda": lambda input, device="cuda", non_blocking=False: _to(input, device),
    "diagonal": lambda input, offset=0, dim1=0, dim2=1: lazy.diagonal(input, offset, dim1, dim2),
    "expand_as": lambda input, other: _expand(input, other.shape),
    "flatten": _flatten,
    "flip": lambda input, *axes, dims=None: lazy.flip(input, axis=_listed(axes, dims)).copy(),
    "gather": _gather,
    "hstack": lambda tensors: lazy.hstack(_promoted(tensors)),
    "index_select": lambda input, dim, index: lazy.take(lazy_of(input, index), index, axis=dim),
    "is_complex": lambda input: torch_dtype(input).is_complex,
    "is_floating_point": lambda input: torch_dtype(input).is_floating_point,
    "narrow": _narrow,
    "numpy": lambda input, force=False: np.asarray(input),
    "permute": lambda input, *axes, dims=None: lazy.permute_dims(input, _listed(axes, dims)),
    "repeat_interleave": lambda input, repeats, dim=None: lazy.repeat(input, repeats, axis=dim),
    "roll": lambda input, shifts, dims=None: lazy.roll(
        input, shifts, axis=_listed([], dims) or None
    ),
    "rot90": lambda input, k=1, dims=(0, 1): lazy.rot90(input, k, tuple(dims)).copy(),
    "select": lambda input, dim, index: _along(input, dim, index),
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: lazy.stack(_promoted(tensors), axis=dim),
    "t": lambda input: input.T,
    "take_along_dim": lambda input, indices, dim: lazy.take_along_axis(input, indices, axis=dim),
    "to": _to,
    "tril": lambda input, diagonal=0: lazy.tril(input, diagonal),
    "triu": lambda input, diagonal=0: lazy.triu(input, diagonal),
    "type": lambda input, dtype: _to(input, dtype=dtype),
    "type_as": lambda input, other: _to(lazy_of(input, other), dtype=other.dtype),
    "unbind": lambda input, dim=0: tuple(lazy.unstack(input, axis=dim)),
    "unflatten": _unflatten,
    "unsqueeze": lambda input, dim: lazy.expand_dims(input, axis=dim),
    "view_as_complex": _view_as_complex,
    "view_as_real": lambda input: lazy.stack([input.real, input.imag], axis=-1),
    "vstack": lambda tensors: lazy.vstack(_promoted(tensors)),
}
