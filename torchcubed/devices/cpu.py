"""The CPU, and how many of its cores one thread's operations use."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from torchcubed.devices.buffers import HOST_POOL
from torchcubed.devices.driver import CPU, Driver
from torchcubed.devices.heap import LEAST_SLACK, trim_heap
from torchcubed.devices.limits import core_count as core_count
from torchcubed.devices.process_setting import ProcessSetting
from torchcubed.devices.torch_internals import native_library_path

_OMP_PAUSE_SOFT = 1


class CpuDriver(Driver):
    compiler = "inductor"

    def devices(self) -> tuple[torch.device, ...]:
        return (CPU,)

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return True

    def hardware(self, device: torch.device) -> str:
        # Kernels are built with -march=native.
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            for line in lines:
                if line.startswith(("flags", "Features")):
                    return line
        return f"{platform.processor()} {torch.backends.cpu.get_cpu_capability()}"

    def release(self) -> None:
        HOST_POOL.spare = 0
        HOST_POOL.clear()
        trim_heap(LEAST_SLACK)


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
    linked = _linked_by_torch()
    if not hasattr(linked, "omp_set_num_threads"):
        return []
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(linked, name) for name in names if hasattr(linked, name)]


@cache
def _linked_by_torch() -> ctypes.CDLL:
    return ctypes.CDLL(native_library_path())


def blas_threads() -> int:
    """How many threads NumPy's BLAS gives one product."""
    return max((library.num_threads or 1 for library in _blas_libraries()), default=1)


def _limit_blas(undo: contextlib.ExitStack, most: int) -> None:
    for library in _blas_libraries():
        if (before := library.num_threads or 1) > most:
            undo.callback(library.set_num_threads, before)
            library.set_num_threads(most)


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


# OpenBLAS has one count for the process, and starts with the host's cores.
BLAS_LIMIT = ProcessSetting(_limit_blas)


def _end_openmp_threads() -> None:
    """A forked child has none of this thread's OpenMP team, and GNU's runtime would wait for it."""
    if pause := getattr(_linked_by_torch(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    HOST_POOL.forget_idle()
    if not hasattr(_linked_by_torch(), "omp_pause_resource_all"):
        use_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads, after_in_child=_after_fork)
