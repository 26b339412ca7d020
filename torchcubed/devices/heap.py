"""Giving the system back the holes in malloc's heap.

Before version 2.38, glibc cannot put an aligned allocation, such as each of torch's, in the hole
that an equal one left. So tasks that need 35 MB can come to hold 90.
"""

import ctypes
import mmap
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

LEAST_SLACK, MOST_SLACK = 2 << 20, 64 << 20
# The size is read again once the heap could have grown by its slack, at this many bytes a second.
_FASTEST_GROWTH = 2e9
_LARGEST_REUSED = 16 << 20
_next_look = 0.0
_lowest = 0  # the fewest resident bytes that were seen since the last trim


def trim_heap(slack: int = 0) -> None:
    """Trim if the process has grown by more than `slack` bytes since it was last trimmed.

    Trimmed pages must be faulted in again, so a job with memory to spare should seldom do it.
    """
    global _next_look, _lowest
    now = time.monotonic()
    if (slack and now < _next_look) or not (trim := _malloc_trim()):
        return
    _next_look = now + slack / _FASTEST_GROWTH
    resident = _resident_bytes()
    _lowest = min(_lowest, resident)
    if resident - _lowest >= slack:
        trim(0)
        _lowest = _resident_bytes()


@cache
def reuse_freed_tensors() -> None:
    """Have glibc keep a batch's freed activations for the next, which saves their page faults.

    It unmaps what is freed unless it has seen a larger block go, and chunks don't come from malloc.
    """
    np.empty(_LARGEST_REUSED, np.uint8)


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(100).split()[1]) * mmap.PAGESIZE


@cache
def _malloc_trim() -> Callable[[int], Any] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
