"""NumPy's dtypes, and the tensors that hold them.

torch has almost no operations on uint16, uint32 and uint64, so their bits are held in the signed
type of the same width. Inside torchcubed a tensor therefore travels with its NumPy dtype.
"""

from typing import Any

import ml_dtypes
import numpy as np
import torch

bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in _NAMES.split()
}
NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
STORAGE_DTYPES = TORCH_DTYPES | {
    np.dtype(f"uint{bits}"): getattr(torch, f"int{bits}") for bits in (16, 32, 64)
}


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def torch_holds(dtype: np.dtype[Any]) -> bool:
    """Whether a tensor can hold a dtype: not times, strings, objects, records or long doubles."""
    return native(dtype) in TORCH_DTYPES


def shareable(array: np.ndarray) -> bool:
    """Whether a tensor can be a view of `array`."""
    flags, size = array.flags, array.itemsize
    plain = flags.writeable and flags.aligned and array.dtype.isnative
    return plain and not any(step < 0 or step % size for step in array.strides)


def from_numpy(array: np.ndarray, *, copy: bool = False) -> torch.Tensor:
    """The storage tensor of `array`, sharing its memory unless told not to or torch cannot."""
    if copy or not shareable(array):
        array = np.array(array, dtype=native(array.dtype), order="C")
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array.view(NUMPY_DTYPES[STORAGE_DTYPES[array.dtype]]))


def to_numpy(tensor: torch.Tensor, dtype: np.dtype[Any]) -> np.ndarray:
    """A view of a storage tensor on the CPU."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy(force=True).view(dtype)


def from_torch(tensor: torch.Tensor) -> tuple[torch.Tensor, np.dtype[Any]]:
    """The storage tensor and the dtype of a user's tensor."""
    if tensor.dtype not in NUMPY_DTYPES:
        raise TypeError(f"{tensor.dtype} has no NumPy equivalent: convert it with tensor.to(dtype)")
    dtype = NUMPY_DTYPES[tensor.dtype]
    return _reinterpret(tensor.detach().resolve_conj().resolve_neg(), STORAGE_DTYPES[dtype]), dtype


def to_torch(tensor: torch.Tensor, dtype: np.dtype[Any]) -> torch.Tensor:
    """A storage tensor as the user expects to see it."""
    return _reinterpret(tensor, TORCH_DTYPES[dtype])


def _reinterpret(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
