"""Creation functions."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchcubed._task import current_task, note_origin
from torchcubed.array_api.array import Array, adopt, device_of, is_numpy, view, wrap
from torchcubed.array_api.manipulation import broadcast_arrays, reshape, shape_from
from torchcubed.array_api.operands import (
    DType,
    NeedsNumpy,
    as_array,
    check_broadcast,
    computed,
    held_dtype,
    host_values,
    is_lazy,
    numpy_fallback,
    operand,
    operand_as,
    target_device,
)
from torchcubed.array_api.rules.axes import grid_axes
from torchcubed.array_api.views import Shape
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import (
    NUMPY_DTYPES,
    STORAGE_DTYPES,
    from_numpy,
    from_torch,
    shareable,
)
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.kernels.node import Node
from torchcubed.kernels.operations import cast_operation

Size = int | Sequence[int]


@numpy_fallback
def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Array:
    """Outside a task, the result shares the memory of a tensor or a writable NumPy array."""
    dtype = None if dtype is None else held_dtype(dtype)
    if is_lazy(obj):
        obj = np.asarray(obj, copy=False if copy is False else None)
    if isinstance(obj, Array | torch.Tensor) and device is None:
        target = device_of(obj) if isinstance(obj, Array) else obj.device
    else:
        target = target_device(device)
    # In a task, sharing would cost a copy for every operation that is deferred.
    if copy is False or (copy is None and (type(obj) is Array or current_task() is None)):
        shared = _sharing(obj)
        if (
            shared is not None
            and device_of(shared) == target
            and (dtype is None or dtype == shared.dtype)
        ):
            return shared
        if copy is False:
            raise ValueError("Unable to avoid a copy while creating an array as requested")
    if type(obj) is np.ndarray and obj.size == 1:  # as a constant it can be read without waiting
        return full(obj.shape, obj.reshape(()), dtype=dtype, device=target)
    node = operand(obj, target) if dtype is None else operand_as(obj, dtype, target)
    return wrap(record.to_device(node, target), scalar=False)


def array(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = True) -> Array:
    """Not in the standard: `asarray`, copying by default.

    >>> torchcubed.array([1, 2], "uint8").tensor
    tensor([1, 2], dtype=torch.uint8)
    """
    return asarray(obj, dtype=dtype, device=device, copy=copy)


def _sharing(obj: Any) -> Array | None:
    """An array over the memory of `obj`, if that can be written to through one."""
    if type(obj) is Array:
        return obj
    if isinstance(obj, torch.Tensor):
        if obj.is_conj() or obj.is_neg() or obj.is_inference():
            return None
        tensor, dtype = from_torch(obj)
    elif isinstance(obj, np.ndarray) or _is_buffer(obj):
        values = host_values(obj)
        if not shareable(values):
            return None
        tensor, dtype = from_numpy(values), held_dtype(values.dtype)
    else:
        return None
    repeats = any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return None if repeats and tensor.numel() else adopt(tensor, dtype, exposed=True)


def _is_buffer(obj: Any) -> bool:
    try:
        return not memoryview(obj).readonly
    except (TypeError, ValueError):
        return False


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__} has no __dlpack__ method: use asarray")
    if not isinstance(x, Array | torch.Tensor | np.ndarray):
        # torch aborts the process on negative strides, and ignores a read-only flag.
        on_host = x.__dlpack_device__()[0] == torch.utils.dlpack.DLDeviceType.kDLCPU
        x = np.from_dlpack(x) if on_host else torch.from_dlpack(x)
    if is_numpy(x) and device is None:
        device = CPU
    try:
        result = asarray(x, device=device, copy=copy)
    except ValueError as error:
        if copy is not False:
            raise
        raise BufferError(str(error)) from None
    return view(result, (), result.shape) if result is x else result


@numpy_fallback
def empty(shape: Size, *, dtype: Any = None, device: Any = None) -> Array:
    dtype = held_dtype(dtype)
    target = record.device_for("empty", target_device(device), dtype)
    return adopt(empty_tensor(lengths_from(shape), STORAGE_DTYPES[dtype], target), dtype)


@numpy_fallback
def full(shape: Size, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    shape, target = lengths_from(shape), target_device(device)
    if dtype is None:
        node = operand(fill_value, target)
    else:
        node = operand_as(fill_value, held_dtype(dtype), target)
    check_broadcast(node.shape, shape)
    return wrap(record.broadcast(record.to_device(node, target), shape), scalar=False)


@numpy_fallback
def zeros(shape: Size, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 0, dtype=held_dtype(dtype), device=device)


@numpy_fallback
def ones(shape: Size, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 1, dtype=held_dtype(dtype), device=device)


@numpy_fallback
def empty_like(
    x: Any, /, *, dtype: Any = None, device: Any = None, shape: Size | None = None
) -> Array:
    return empty(**_like(x, dtype, device, shape))


@numpy_fallback
def full_like(
    x: Any, /, fill_value: Any, *, dtype: Any = None, device: Any = None, shape: Size | None = None
) -> Array:
    return full(fill_value=fill_value, **_like(x, dtype, device, shape))


@numpy_fallback
def zeros_like(
    x: Any, /, *, dtype: Any = None, device: Any = None, shape: Size | None = None
) -> Array:
    return zeros(**_like(x, dtype, device, shape))


@numpy_fallback
def ones_like(
    x: Any, /, *, dtype: Any = None, device: Any = None, shape: Size | None = None
) -> Array:
    return ones(**_like(x, dtype, device, shape))


def _like(x: Any, dtype: Any, device: Any, shape: Size | None) -> dict[str, Any]:
    x = x if isinstance(x, Array | torch.Tensor | np.ndarray) else as_array(x)
    return {
        "shape": x.shape if shape is None else shape,
        "dtype": held_dtype(x.dtype if dtype is None else dtype),
        "device": x.device if device is None and not is_numpy(x) else device,
    }


def lengths_from(shape: Size) -> Shape:
    lengths = shape_from(shape)
    if any(n < 0 for n in lengths):
        raise ValueError("negative dimensions are not allowed")
    return lengths


@numpy_fallback
def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Array, ...]:
    axes = grid_axes(len(arrays), indexing)
    lines = [
        reshape(x, (-1, *[1] * (len(arrays) - 1 - axis)))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return tuple(asarray(grid, copy=True) for grid in broadcast_arrays(*lines))


@numpy_fallback
def tril(x: Any, /, *, k: int = 0) -> Array:
    return _triangle("tril", operand(x), k)


@numpy_fallback
def triu(x: Any, /, *, k: int = 0) -> Array:
    return _triangle("triu", operand(x), k)


def _triangle(name: str, node: Node, k: int) -> Array:
    if not node.shape:
        raise TypeError(f"{name} needs an array with at least one dimension")
    if len(node.shape) == 1:
        node = record.broadcast(node, node.shape * 2)
    function, diagonal = getattr(torch, name), clamped_diagonal(k, node.shape)
    return wrap(computed(name, lambda t: function(t, diagonal), [node], node.dtype, computes=False))


def clamped_diagonal(diagonal: int, shape: Shape) -> int:
    return max(-shape[-2], min(operator.index(diagonal), shape[-1]))


# Creation functions whose values come from their positions.


@numpy_fallback
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    if stop is None:
        start, stop = 0, start
    limits = [_on_host(each) for each in (start, stop, 1 if step is None else step)]
    if dtype is None:
        dtype = np.result_type(np.int64, *(host_values(each).dtype for each in limits))
    dtype = held_dtype(dtype)
    start, stop, step = (each.item() if isinstance(each, np.generic) else each for each in limits)
    if all(isinstance(each, int) for each in (start, stop, step)):
        count = max(0, -((start - stop) // step))
    else:
        count = max(0, math.ceil((stop - start) / step))
    if dtype.kind == "b" and count > 2:
        raise TypeError("arange() is only supported for booleans when the length is at most 2")
    # As in NumPy, the step is the distance between the first two values once they are rounded.
    firsts = np.array([start, start + step][:count], dtype)
    if count <= 2:
        return asarray(firsts, device=device, copy=True)
    work = np.dtype("int64") if dtype.kind in "iu" else np.result_type(dtype, np.float32)
    first, second = firsts.astype(work)
    with np.errstate(over="ignore"):
        values = _counting(count, work, device).mul_((second - first).item()).add_(first.item())
    return _made(values, dtype, device)


@numpy_fallback
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Array:
    if operator.index(num) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = _on_host(start), _on_host(stop)
    work = held_dtype(np.result_type(start, stop, 1.0))
    dtype = work if dtype is None else held_dtype(dtype)
    first, last = work.type(start), work.type(stop)
    intervals = max(num - 1 if endpoint else num, 1)
    values = _counting(num, work, device)
    with np.errstate(all="ignore"):
        step, distance = (last - first) / intervals, last - first
    values = values * step.item() if step != 0 else values / intervals * distance.item()
    values += first.item()
    if endpoint and num > 1:
        values[-1] = last.item()
    return _made(values.floor() if dtype.kind in "iu" else values, dtype, device)


@numpy_fallback
def eye(
    n_rows: int, n_cols: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Array:
    dtype = held_dtype(dtype)
    shape = lengths_from((n_rows, n_rows if n_cols is None else n_cols))
    rows, columns = (torch.arange(n, device=target_device(device)) for n in shape)
    return _made(rows[:, None] + clamped_diagonal(k, shape) == columns, dtype, device)


def _on_host(value: Any) -> Any:
    """A scalar argument on the host. Python's numbers stay so, as they promote differently."""
    if isinstance(value, Array | torch.Tensor | np.ndarray):
        values = record.to_host(operand(value))
        if values.ndim:
            raise NeedsNumpy("the limits of the range are arrays")
        return values[()]
    host_values(0 if type(value) is int else value)
    return value


def _counting(count: int, dtype: DType, device: Any) -> torch.Tensor:
    target = record.device_for("arange", target_device(device), dtype)
    return torch.arange(count, device=target).to(STORAGE_DTYPES[dtype])


def _made(tensor: torch.Tensor, dtype: DType, device: Any) -> Array:
    """An array of `dtype` from a new tensor. Making data from nothing is not a computation."""
    note_origin("eager")
    source = NUMPY_DTYPES[tensor.dtype]
    target = record.device_for("astype", target_device(device), dtype)
    if source != dtype:
        tensor = cast_operation(source, dtype).eager(move(tensor, CPU) if target == CPU else tensor)
    return adopt(move(tensor, target), dtype)
