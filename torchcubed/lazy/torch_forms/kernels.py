"""Making a layer of one of `torch.nn.functional`'s functions, which then runs on each tile."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray, memory_repr
from torchcubed.devices.dtypes import TORCH_DTYPES, from_numpy, native, to_torch
from torchcubed.lazy.build import Lazy, task_memory
from torchcubed.lazy.networks.fusing import layered
from torchcubed.lazy.networks.layers import Layer, Use, Window
from torchcubed.lazy.operands import as_operand, lazy_of


def torch_dtype(x: Any) -> torch.dtype:
    if native(x.dtype) not in TORCH_DTYPES:
        raise TypeError(f"torch has no {x.dtype} dtype: use NumPy's function")
    return TORCH_DTYPES[native(x.dtype)]


def zeros(shape: Any, like: Any) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch_dtype(like), device="cpu")


def on_tiles(
    name: str,
    input: Any,
    axes: Mapping[int, Window | None],
    weights: Mapping[str, Any] = {},
    *,
    scratch: tuple[float, float] = (1, 0),
    cost: float = 1,
    **options: Any,
) -> Lazy:
    """`F.name(input, **weights, **options)`, which is tried now for its shape, dtype and errors.

    Args:
        axes: The window along each axis that it slides over, or None for one that it needs whole.
            It treats each position on the other axes alone.
        scratch: How many copies of its block it makes, and of its result.
    """
    x = lazy_of(input, *weights.values())
    arrays = {key: as_operand(each) for key, each in weights.items() if each is not None}
    function = partial(_called, name, tuple(arrays), dict.fromkeys(weights) | options)
    if torch.is_autocast_enabled("cpu"):  # tasks run outside the caller's context
        function = partial(_autocast, function, torch.get_autocast_dtype("cpu"))
    axes = {axis % x.ndim: window for axis, window in axes.items()}
    lengths = [_sample_length(axes[a], n) if a in axes else 1 for a, n in enumerate(x.shape)]
    if (nbytes := math.prod(lengths) * x.dtype.itemsize) > task_memory(x):
        raise ValueError(
            f"{name} needs a block of shape {tuple(lengths)} at once. That takes "
            f"{memory_repr(nbytes)}, which exceeds allowed_mem ({memory_repr(task_memory(x))})"
        )
    try:
        sample = function(zeros(lengths, x), *map(_as_tensor, arrays.values()))
    except RuntimeError as error:
        error.add_note(
            f"{name} was given a lazy array of {x.dtype} and shape {x.shape}, and tried on a part. "
            "If the dtypes differ, cast the array, as with x.float()"
        )
        raise
    shape, uses = list(sample.shape), []
    for axis, (n, tried) in enumerate(zip(x.shape, lengths, strict=True)):
        if axis not in axes:
            shape[axis], use = n, Use(axis)
        elif (window := axes[axis]) is None:
            use = Use()
        else:
            extra = shape[axis] - window.made(0, tried)[1] + (window.down > 1)
            shape[axis] += (n - tried) // window.down * window.up
            use = Use(axis, window._replace(extra=extra))
        uses.append(use)
    dtype = any_dtype(sample.dtype)
    layer = Layer(
        name,
        tuple(shape),
        dtype,
        function,
        [uses, *([Use()] * each.ndim for each in arrays.values())],
        takes_tensors=True,
        scratch=(scratch[0] * x.dtype.itemsize, scratch[1] * dtype.itemsize),
        cost=cost,
    )
    return layered(layer, x, *arrays.values())


def _sample_length(window: Window | None, length: int) -> int:
    """A short length that leaves the same remainder of the stride."""
    if window is None:
        return length
    least = window.least + max(window.before, 0) + max(window.after, 0)
    return min(length, least + (length - least) % window.down)


def _as_tensor(x: Any) -> torch.Tensor:
    return zeros(x.shape, x) if isinstance(x, CoreArray) else to_torch(from_numpy(x), x.dtype)


def _called(
    name: str, keys: tuple[str, ...], options: dict[str, Any], x: torch.Tensor, *weights: Any
) -> torch.Tensor:
    return getattr(F, name)(x, **options | dict(zip(keys, weights, strict=True)))


def _autocast(function: Callable[..., Any], dtype: torch.dtype, *tensors: Any) -> torch.Tensor:
    with torch.autocast(tensors[0].device.type, dtype):
        return function(*tensors)
