"""Apple's GPUs, through torch's MPS backend. What it lacks or gets wrong runs on the CPU."""

import re
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import mps

from torchcubed.devices.driver import Driver
from torchcubed.devices.nans import PropagatingNaN

# Metal ends the process if two threads use the GPU at once, even for different computations.
_ONE_THREAD = threading.RLock()
# Only a missing operation is a NotImplementedError. A dtype or a shape that one lacks is named so.
_A_LIMIT = re.compile(r"MPS|Metal|function state object")
_EXHAUSTED = ("MPS backend out of memory", "Invalid buffer size")
# Sorts may ignore strides and reorder equals, `hypot` overflows, `nextafter` flushes subnormal
# numbers, and `scatter_reduce` has no atomic operations for every dtype.
_MISTRUSTED = re.compile(r"(arg)?sort|unique|hypot|nextafter|scatter_reduce_?")
# These may narrow int64 to int32.
_ATOMIC = re.compile(r"(index|scatter)_add_?")
# Along an axis before the last four, these may end the process.
_ALONG_AXES = re.compile(r"sum|prod|a?(max|min)|aminmax|all|any|cum(sum|prod|max|min)|fft_\w+")
_MOST_AXES = 4


class MpsDriver(Driver):
    tasks_at_once = 1
    survives_fork = False
    shares_host_memory = True

    def devices(self) -> tuple[torch.device, ...]:
        return (torch.device(self.type, 0),) if mps.is_available() else ()

    def absence_hint(self) -> str:
        if not torch.backends.mps.is_built():
            return f" (torch {torch.__version__} was built without MPS, which only macOS has)"
        return " (this Mac's GPU or its version of macOS is too old for this torch)"

    def memory(self, device: torch.device) -> int | None:
        return mps.recommended_max_memory() - mps.current_allocated_memory()

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or any(each in str(error) for each in _EXHAUSTED)

    def task_scope(self, device: torch.device) -> AbstractContextManager[Any]:
        return _ONE_THREAD

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        with _ONE_THREAD:  # tasks on the CPU fetch the weights of a model that the user put here
            return super().download(tensor)

    def call(self, name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        is_ours = bool(tensors)  # a user's function holds its own
        try:
            with _WithinLimits() if is_ours else nullcontext():
                return function(*tensors)
        except (RuntimeError, TypeError) as error:
            if self.is_out_of_memory(error) or not (is_ours or _A_LIMIT.search(str(error))):
                raise
            raise NotImplementedError(name) from error  # a true error arises again on the CPU

    def synchronize(self, device: torch.device) -> None:
        with _ONE_THREAD:
            mps.synchronize()

    def release(self) -> None:
        super().release()
        self.free_cached_memory()

    def free_cached_memory(self) -> None:
        with _ONE_THREAD:
            mps.empty_cache()

    def _try_dtype(self, dtype: torch.dtype) -> bool:
        with _ONE_THREAD:  # Metal has no double precision, and bfloat16 only from macOS 14
            return super()._try_dtype(dtype)


class _WithinLimits(PropagatingNaN):
    """Refuses the calls for which MPS would give wrong values or abort, rather than raise."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = func.__name__, args[0] if args else None
        if isinstance(first, torch.Tensor) and (
            _MISTRUSTED.fullmatch(name)
            or (first.dtype == torch.int64 and _ATOMIC.fullmatch(name))
            or (first.ndim > _MOST_AXES and _ALONG_AXES.fullmatch(name))
        ):
            raise NotImplementedError(name)
        return super().__torch_function__(func, types, args, kwargs)
