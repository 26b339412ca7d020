"""The dtypes, which are NumPy's, and the functions on them."""

import builtins
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch

from torchcubed.array_api.array import Array, device_of, wrap
from torchcubed.array_api.operands import (
    WEAK_TYPES,
    DType,
    any_dtype,
    cast,
    held_dtype,
    numpy_fallback,
    operand,
    promoted,
    target_device,
)
from torchcubed.devices.dtypes import torch_holds
from torchcubed.kernels import record

# As in NumPy these are scalar types, which equal the dtypes. The float64 dtype also equals None.
bool = np.bool
int8 = np.int8
int16 = np.int16
int32 = np.int32
int64 = np.int64
uint8 = np.uint8
uint16 = np.uint16
uint32 = np.uint32
uint64 = np.uint64
float16 = np.float16
bfloat16 = ml_dtypes.bfloat16
float32 = np.float32
float64 = np.float64
complex64 = np.complex64
complex128 = np.complex128


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


@numpy_fallback
def astype(x: Any, dtype: Any, /, *, copy: builtins.bool = True, device: Any = None) -> Array:
    dtype = held_dtype(dtype)
    target = None if device is None else target_device(device)
    if not copy and type(x) is Array and x.dtype == dtype and target in (None, device_of(x)):
        return x
    node = cast(operand(x, target), dtype)
    return wrap(node if target is None else record.to_device(node, target), scalar=False)


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Whether a dtype, or an array's, converts to another with no loss.

    >>> torchcubed.can_cast(torch.uint8, "int16")
    True
    """
    source, target = _dtype_of(from_), any_dtype(to)
    if bfloat16 in (source, target) and torch_holds(source) and torch_holds(target):
        return promoted(source, target) == target
    return np.can_cast(source, target)


def casts_within_kind(source: DType, target: DType) -> builtins.bool:
    """NumPy's "same_kind" rule."""
    return source == target or np.can_cast(_standard(source), _standard(target), "same_kind")


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's.

    >>> torchcubed.finfo(torch.float16).max
    65504.0
    """
    info = ml_dtypes.finfo(_dtype_of(type))
    limits = (info.eps, info.max, info.min, info.smallest_normal)
    eps, largest, lowest, smallest_normal = map(float, limits)
    return FloatInfo(info.bits, eps, largest, lowest, smallest_normal, info.dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype, or of an array's.

    >>> torchcubed.iinfo(torch.uint8).max
    255
    """
    info = np.iinfo(_dtype_of(type))
    return IntegerInfo(info.bits, info.max, info.min, info.dtype)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    dtype = any_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    return np.isdtype(_standard(dtype), kind) if isinstance(kind, str) else dtype == any_dtype(kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and Python's numbers promote to, by NumPy's rules.

    >>> torchcubed.result_type(torch.uint8, "int8", 1)
    dtype('int16')
    """
    kinds = [x if type(x) in WEAK_TYPES else _dtype_of(x) for x in arrays_and_dtypes]
    if all(type(kind) in WEAK_TYPES or torch_holds(kind) for kind in kinds):
        keys: list[Any] = [type(kind) if type(kind) in WEAK_TYPES else kind for kind in kinds]
        return promoted(*keys)
    return np.result_type(*kinds)


def _dtype_of(value: Any) -> DType:
    if isinstance(value, builtins.bool):
        return np.dtype(bool)
    if isinstance(value, type | np.dtype | torch.dtype):
        return any_dtype(value)
    return any_dtype(getattr(value, "dtype", value))


def _standard(dtype: DType) -> DType:
    return np.dtype(float16) if dtype == bfloat16 else dtype
