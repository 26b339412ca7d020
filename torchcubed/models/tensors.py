"""Between chunks, which others may be reading, and tensors that a function may write to or keep."""

from typing import Any

import numpy as np
import torch

from torchcubed.array_api.array import Array, device_of, node_of, overwrite, wrap
from torchcubed.devices import dtypes
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import is_sole_owner
from torchcubed.devices.transfers import move
from torchcubed.kernels import record

ARRAYS = (Array, np.ndarray, np.generic, torch.Tensor)


def dtype_of(array: Any, name: str) -> np.dtype[Any]:
    if isinstance(array, torch.Tensor):
        return dtypes.from_torch(array)[1]
    if not dtypes.torch_holds(array.dtype):
        raise TypeError(
            f"{name} was given a chunk of {array.dtype}, which no tensor can hold: convert the "
            "array with astype, or use a NumPy function"
        )
    return dtypes.native(array.dtype)


def home_of(array: Any) -> torch.device:
    if isinstance(array, Array):
        return device_of(array)
    return array.device if isinstance(array, torch.Tensor) else CPU


def shared_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """The values on `device`, in memory that may be shared. The tensor object itself is new."""
    if isinstance(array, torch.Tensor):
        return move(array.detach(), device)
    if isinstance(array, Array):
        node = record.to_device(node_of(array), device)
    else:
        node = record.from_host(np.asarray(array), device, copy=False)
    return dtypes.to_torch(record.tensor_of(node), node.dtype).detach()


def taken_tensor(array: Any, device: torch.device) -> torch.Tensor:
    """The same from an array that will not be read again, and so lets go of its memory."""
    tensor = shared_tensor(array, device)
    if isinstance(array, Array):
        overwrite(array, record.constant(array.dtype.type(0), device_of(array)))
    return tensor


def is_private(tensor: Any) -> bool:
    """Whether nothing but this tensor can see its memory."""
    if not isinstance(tensor, torch.Tensor) or not is_sole_owner(tensor):
        return False
    # Memory that torch cannot resize belongs to a NumPy array, or has been shown to one.
    return tensor.untyped_storage().resizable()


def empty_like_rows(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    storage, dtype = dtypes.from_torch(tensor)
    return dtypes.to_torch(empty_tensor(shape, storage.dtype, tensor.device), dtype)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    return empty_like_rows(tensor, tuple(tensor.shape)).copy_(tensor)


def returned_tensors(result: Any, name: str) -> list[torch.Tensor]:
    parts = list(result) if isinstance(result, tuple | list) else [result]
    for part in parts:
        if not isinstance(part, (*ARRAYS, int, float, complex)):
            raise TypeError(
                f"{name} returned {type(part).__name__}, where a tensor or a tuple of tensors is "
                "needed. Pick them out, as in tensor_function(lambda x: model(x).logits)"
            )
    arrays = [part if isinstance(part, ARRAYS) else np.asarray(part) for part in parts]
    return [shared_tensor(array, home_of(array)) for array in arrays]


def as_array(tensor: torch.Tensor, device: torch.device) -> Array:
    return wrap(record.to_device(record.leaf(*dtypes.from_torch(tensor)), device), scalar=False)


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return dtypes.to_numpy(*dtypes.from_torch(move(tensor, CPU)))
