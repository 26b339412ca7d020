"""CUDA GPUs. Uploads, kernels and downloads overlap, each on a stream of its own.

Kernels run on the default stream, in every thread of a computation, so a resident chunk needs no
event before another task uses it.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import cuda

from torchcubed.devices.buffers import SMALLEST_POOLED, BufferPool, host_array
from torchcubed.devices.driver import CPU, Driver
from torchcubed.devices.limits import total_memory
from torchcubed.devices.precision import without_tf32
from torchcubed.devices.torch_internals import free_cached_pinned_memory

# How far a thread may run ahead of the GPU. Each upload holds memory at both ends.
_UPLOADS_IN_FLIGHT = 2
# The rest of a GPU's free memory is for the workspaces of cuBLAS and cuDNN, and for kernels.
_USABLE = 0.9
# Pinning is slow, so up to this share of the host's memory stays pinned for the next computation.
_KEPT_PINNED = 1 / 16
# What the driver and the libraries say when an allocation of their own fails.
_EXHAUSTED = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "CUFFT_ALLOC_FAILED")


@dataclass(eq=False)
class _Upload:
    source: torch.Tensor  # held so that its buffer is not lent again
    arrived: cuda.Event
    thread: int


class CudaDriver(Driver):
    compiler = "inductor"
    survives_fork = False
    process_bytes = 600_000_000  # a context, and the libraries' kernels

    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._pool = BufferPool(lambda nbytes: _pinned_tensor((nbytes,), torch.uint8).numpy())
        self._streams: dict[tuple[torch.device, str], cuda.Stream] = {}
        self._uploads: list[_Upload] = []
        self._lock = threading.Lock()
        self._started: set[torch.device] = set()

    def devices(self) -> tuple[torch.device, ...]:
        # Unlike `is_available`, `device_count` leaves the process free to fork.
        count = cuda.device_count()
        usable = count and not _outdated_driver()
        return tuple(torch.device(self.type, index) for index in range(count if usable else 0))

    def absence_hint(self) -> str:
        if not torch.backends.cuda.is_built():
            return f" (torch {torch.__version__} was built without CUDA)"
        if not cuda.device_count():
            return " (no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES)"
        if _outdated_driver():
            return f" (NVIDIA's driver is too old for a torch built with CUDA {torch.version.cuda})"
        return ""

    def defect(self, device: torch.device) -> str | None:
        try:
            self._start(device)
        except RuntimeError as error:  # it is full or taken, or torch has no kernels for it
            return str(error).strip().partition("\n")[0]
        return None

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return True

    def memory(self, device: torch.device) -> int | None:
        free, total = cuda.mem_get_info(device)
        # The driver counts the blocks in torch's cache as used.
        ours = min(
            free + cuda.memory_reserved(device),
            total * cuda.get_per_process_memory_fraction(device),
        )
        return int(_USABLE * (ours - cuda.memory_allocated(device)))

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or any(each in str(error) for each in _EXHAUSTED)

    def hardware(self, device: torch.device) -> str:
        gpu = cuda.get_device_properties(device)
        return f"{gpu.name} sm_{gpu.major}{gpu.minor} {gpu.multi_processor_count}"

    @contextlib.contextmanager
    def computation_scope(self, device: torch.device) -> Iterator[None]:
        """The caller runs tasks too, and may have made their tensors on a stream of its own."""
        callers, default = cuda.current_stream(device), cuda.default_stream(device)
        with contextlib.ExitStack() as stack:
            if callers != default:
                default.wait_stream(callers)
                stack.callback(callers.wait_stream, default)
                stack.enter_context(cuda.stream(default))
            yield

    @contextlib.contextmanager
    def task_scope(self, device: torch.device) -> Iterator[None]:
        self._start(device)
        with cuda.device(device), without_tf32():
            yield

    def staging_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        self._forget_arrived()
        return host_array(shape, dtype, self._pool)

    def staged_bytes(self, nbytes: int) -> int:
        # torch pins memory in powers of two.
        return nbytes if nbytes < SMALLEST_POOLED else 1 << (nbytes - 1).bit_length()

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        with cuda.device(device):
            if tensor.nbytes < SMALLEST_POOLED:
                # torch itself leaves this buffer alone until the copy has finished.
                small = _pinned_tensor(tuple(tensor.shape), tensor.dtype).copy_(tensor)
                return small.to(device, non_blocking=True)
            self._wait_for_room()
            # Any other memory may be pageable, or be written to as soon as this returns.
            if not (tensor.is_contiguous() and self._pool.has_lent(tensor.data_ptr())):
                tensor = self._staging_tensor(tensor).copy_(tensor)
            compute, uploading = cuda.current_stream(device), self._stream(device, "upload")
            with cuda.stream(uploading):
                uploaded = tensor.to(device, non_blocking=True)
            compute.wait_stream(uploading)
            uploaded.record_stream(compute)
            arrived = compute.record_event(cuda.Event(blocking=True))
        with self._lock:
            self._uploads.append(_Upload(tensor, arrived, threading.get_ident()))
        return uploaded

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.nbytes < SMALLEST_POOLED:
            return tensor.to(CPU)
        device = tensor.device
        with cuda.device(device):
            # `packed` is held until the copy has finished, so it needs no `record_stream`.
            packed, host = tensor.contiguous(), self._staging_tensor(tensor)
            downloading = self._stream(device, "download")
            downloading.wait_stream(cuda.current_stream(device))
            with cuda.stream(downloading):
                host.copy_(packed, non_blocking=True)
            finished = downloading.record_event(cuda.Event(blocking=True))
            finished.synchronize()
        return host

    def synchronize(self, device: torch.device) -> None:
        cuda.synchronize(device)

    def release(self) -> None:
        with self._lock:
            uploads, self._uploads = self._uploads, []
        # After a failed kernel every call fails, which must not hide the first error.
        with contextlib.suppress(RuntimeError):
            for arrived in [each.arrived for each in uploads]:
                arrived.synchronize()
            uploads.clear()
            if self._pool.clear() > _KEPT_PINNED * total_memory():
                free_cached_pinned_memory()

    def free_cached_memory(self) -> None:
        cuda.empty_cache()

    def _start(self, device: torch.device) -> None:
        """Launch a first kernel, in one thread alone."""
        if device in self._started:
            return
        with self._lock:
            if device not in self._started:
                one = torch.ones((1, 1), dtype=torch.float32, device=device)
                # torch loads its linear algebra on first use, and fails if two threads meet there.
                with contextlib.suppress(RuntimeError):  # a job that needs it will say so
                    torch.linalg.cholesky_ex(one)
                self._started.add(device)

    def _wait_for_room(self) -> None:
        with self._lock:
            own = [each.arrived for each in self._uploads if each.thread == threading.get_ident()]
        if len(own) >= _UPLOADS_IN_FLIGHT:
            own[-_UPLOADS_IN_FLIGHT].synchronize()
        self._forget_arrived()

    def _forget_arrived(self) -> None:
        with self._lock:
            self._uploads = [each for each in self._uploads if not each.arrived.query()]

    def _stream(self, device: torch.device, purpose: str) -> cuda.Stream:
        with self._lock:
            if (device, purpose) not in self._streams:
                self._streams[device, purpose] = cuda.Stream(device)
            return self._streams[device, purpose]

    def _staging_tensor(self, like: torch.Tensor) -> torch.Tensor:
        block = self.staging_array((like.nbytes,), np.dtype(np.uint8))
        return torch.from_numpy(block).view(like.dtype).view(like.shape)


def _pinned_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=CPU, pin_memory=True)


@cache
def _outdated_driver() -> bool:
    """Whether the GPUs that NVML counts would fail to start. Asking does not initialise CUDA."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:  # another platform, or ROCm
        return False
    needed = int((torch.version.cuda or "0").partition(".")[0])
    return not failed and version.value // 1000 < needed
