"""What torchcubed needs from a type of device, as any device registered with torch provides it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np
import torch

from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import STORAGE_DTYPES

CPU = torch.device("cpu")


class Driver:
    """The plain way to use a device. The CPU, CUDA, MPS and XLA drivers refine it."""

    # Who turns a whole graph into kernels: Inductor, the device's own runtime, or nobody.
    compiler: Literal["inductor", "device"] | None = None
    # How many tasks of a computation may use one device at once, if not all that fit.
    tasks_at_once: int | None = None
    survives_fork = True
    # Whether what a task puts on the device takes the host's own memory.
    shares_host_memory = False
    # What each process that uses a device takes of its memory, before it holds any data.
    process_bytes = 0

    def __init__(self, device_type: str) -> None:
        self.type = device_type
        self._holds: dict[np.dtype[Any], bool] = {}

    def devices(self) -> tuple[torch.device, ...]:
        """The devices of this type that this process can see."""
        module = getattr(torch, self.type, None)
        if not hasattr(module, "device_count") or not module.is_available():  # type: ignore[union-attr]
            return ()
        return tuple(torch.device(self.type, i) for i in range(module.device_count()))  # type: ignore[union-attr]

    def accelerators(self) -> tuple[torch.device, ...]:
        """The devices of this type that `device="auto"` may choose."""
        return self.devices()

    def absence_hint(self) -> str:
        """Why this process may have no such device, to follow "is not available"."""
        return ""

    def defect(self, device: torch.device) -> str | None:
        """Why a device that is present cannot compute, if it cannot. Asking starts the device."""
        return None

    def holds(self, dtype: np.dtype[Any]) -> bool:
        """Whether this type of device computes in `dtype` at its full precision."""
        if (held := self._holds.get(dtype)) is None:
            held = self._holds[dtype] = self._try_dtype(STORAGE_DTYPES[dtype])
        return held

    def memory(self, device: torch.device) -> int | None:
        """The bytes that torchcubed may use on `device`, if it says."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def hardware(self, device: torch.device) -> str:
        """Differs between two devices that cannot run each other's compiled kernels."""
        return self.type

    def computation_scope(self, device: torch.device) -> AbstractContextManager[Any]:
        """Entered by the thread that calls `compute`, if tasks use the device in its process."""
        return nullcontext()

    def task_scope(self, device: torch.device) -> AbstractContextManager[Any]:
        """Entered by the thread that runs a task, for the whole task."""
        return nullcontext()

    def staging_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Host memory into which to decode a chunk that is bound for this type of device."""
        return host_array(shape, dtype)

    def staged_bytes(self, nbytes: int) -> int:
        """The host memory that a staging array or a download of this size takes."""
        return nbytes

    def scalar(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The value of a 0-d tensor on `device`. As a kernel's argument it needs no copy."""
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return tensor.to(device)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the CPU, complete when this returns."""
        return tensor.to(CPU)

    def copy_between(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Copy to another device of the same type."""
        return tensor.to(device)

    def call(self, name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Start the operations in `name`, or raise NotImplementedError if the CPU must run them."""
        return function(*tensors)

    def settle(self, tensors: list[torch.Tensor]) -> None:
        """Start whatever work these tensors still put off, so that other threads may read them."""

    def synchronize(self, device: torch.device) -> None:
        if wait := getattr(getattr(torch, self.type, None), "synchronize", None):
            with torch.accelerator.device_index(device.index):
                wait()  # which on some types takes no device

    def release(self) -> None:
        """Give back what was kept for reuse."""
        self._holds.clear()

    def free_cached_memory(self) -> None:
        """Let other processes have the device memory that torch keeps for this one."""

    def _try_dtype(self, dtype: torch.dtype) -> bool:
        try:
            return torch.zeros(1, dtype=dtype, device=self.type).dtype == dtype
        except (TypeError, RuntimeError) as error:
            if self.is_out_of_memory(error):
                raise
            return False
