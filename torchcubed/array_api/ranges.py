"""Creation functions whose values come from their positions."""

import math
import operator
from typing import Any

import numpy as np
import torch

from torchcubed._task import note_origin
from torchcubed.array_api.array import Array, adopt
from torchcubed.array_api.creation import asarray, clamped_diagonal, lengths_from
from torchcubed.array_api.operands import (
    DType,
    NeedsNumpy,
    held_dtype,
    host_values,
    numpy_fallback,
    operand,
    target_device,
)
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import (
    NUMPY_DTYPES,
    STORAGE_DTYPES,
)
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.kernels.operations import cast_operation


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
