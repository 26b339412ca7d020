"""What torchcubed needs from a type of device, as any device registered with torch provides it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import STORAGE_DTYPES

CPU = torch.device("cpu")


class Driver:
    """The plain way to use a device. The CPU, CUDA and XLA drivers refine it."""

    # Who turns a whole graph into kernels: Inductor, the device's own runtime, or nobody.
    compiler: Literal["inductor", "device"] | None = None

    def __init__(self, device_type: str) -> None:
        self.type = device_type

    def devices(self) -> tuple[torch.device, ...]:
        """Those present in this process."""
        module = getattr(torch, self.type, None)
        if not hasattr(module, "device_count") or not module.is_available():  # type: ignore[union-attr]
            return ()
        return tuple(torch.device(self.type, i) for i in range(module.device_count()))  # type: ignore[union-attr]

    def accelerators(self) -> tuple[torch.device, ...]:
        """Those that `device="auto"` may choose."""
        return self.devices()

    def absence_hint(self) -> str:
        """Why this process may have no such device, to follow "is not available"."""
        return ""

    def holds(self, dtype: np.dtype[Any]) -> bool:
        """Whether this type of device computes in `dtype` at its full precision."""
        return _can_allocate(self.type, STORAGE_DTYPES[dtype])

    def memory(self, device: torch.device) -> int | None:
        """The bytes that torchcubed may use on `device`, if it says."""
        return None

    def hardware(self, device: torch.device) -> str:
        """Differs between two devices that cannot run each other's compiled kernels."""
        return self.type

    def task_scope(self, device: torch.device) -> AbstractContextManager[Any]:
        """Entered by the thread that runs a task, for the whole task."""
        return nullcontext()

    def staging_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Host memory into which to decode a chunk that is bound for this type of device."""
        return host_array(shape, dtype)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU, complete when this returns."""
        return tensor.to(CPU)

    def copy_between(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy to another device of the same type."""
        return tensor.to(device)

    def synchronize(self, device: torch.device) -> None:
        if wait := getattr(getattr(torch, self.type, None), "synchronize", None):
            wait(device)

    def release(self) -> None:
        """Give back the buffers that were kept for reuse."""


@cache
def _can_allocate(device_type: str, dtype: torch.dtype) -> bool:
    try:
        return torch.empty(1, dtype=dtype, device=device_type).dtype == dtype
    except (TypeError, RuntimeError):
        return False
