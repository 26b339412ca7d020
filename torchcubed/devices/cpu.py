"""The CPU, and how many of its cores one thread's operations use."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from torchcubed.devices.buffers import HOST_POOL
from torchcubed.devices.driver import CPU, Driver


class CpuDriver(Driver):
    compiler = "inductor"

    def devices(self) -> tuple[torch.device, ...]:
        return (CPU,)

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return True

    def release(self) -> None:
        HOST_POOL.clear()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def use_threads(count: int) -> int:
    """Set how many threads this thread's operations use, and return how many they used before."""
    before = torch.get_num_threads()  # also runs torch's own once-per-thread set-up
    if count != before:
        for setter in _thread_local_setters():
            setter(count)
    return before


@cache
def _thread_local_setters() -> list[Callable[[int], Any]]:
    # torch.set_num_threads also changes the default of every thread that starts later.
    linked = ctypes.CDLL(torch._C.__file__)
    if not hasattr(linked, "omp_set_num_threads"):
        return []
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(linked, name) for name in names if hasattr(linked, name)]
