"""Reused host memory. A fresh chunk-sized allocation costs more in page faults than filling it."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.devices.dtypes import NUMPY_DTYPES, from_numpy

SMALLEST_POOLED = 256 << 10
_HUGE_PAGE, _MOST_ROUNDING = 2 << 20, 1 / 32


class _Block(NamedTuple):
    memory: memoryview
    address: int

    @classmethod
    def of(cls, memory: Any) -> "_Block":
        return cls(memoryview(memory), np.frombuffer(memory, np.uint8).ctypes.data)


class BufferPool:
    """Lends blocks of memory, each of which comes back when the last view of it is dropped.

    Before it grows, the pool drops as many idle bytes as it adds, so it never holds more than
    was once in use at the same time, and `spare` bytes beside that. With none to spare, a task that
    alternates between two sizes gets fresh pages for each.
    """

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self.spare = 0
        self._idle: list[_Block] = []
        # A loan can end while this thread holds the lock, so its block is only appended here.
        self._returned: deque[_Block] = deque()
        self._loans: dict[int, weakref.ref[np.ndarray]] = {}  # by address
        self._lock = Lock()

    def lend(self, nbytes: int) -> np.ndarray:
        block = self._reuse(nbytes) or _Block.of(self._allocate(nbytes))
        loan = np.frombuffer(block.memory, np.uint8, nbytes)
        self._loans[block.address] = weakref.ref(loan, partial(self._take_back, block))
        return loan

    def _take_back(self, block: _Block, _: object) -> None:
        del self._loans[block.address]
        self._returned.append(block)

    def has_lent(self, address: int) -> bool:
        return address in self._loans

    def forget_idle(self) -> None:
        """For a forked child, which may have inherited the lock from a thread that it lacks."""
        self._lock = Lock()
        self.clear()

    def clear(self, keep: int = 0) -> int:
        """Drop idle blocks until at most `keep` bytes are left, and return how many bytes went."""
        with self._lock:
            self._collect()
            return self._drop(self._idle_bytes() - keep)

    def _idle_bytes(self) -> int:
        return sum(len(block.memory) for block in self._idle)

    def _drop(self, nbytes: int) -> int:
        dropped = 0
        while self._idle and dropped < nbytes:
            dropped += len(self._idle.pop(0).memory)
        return dropped

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())

    def _reuse(self, nbytes: int) -> _Block | None:
        with self._lock:
            self._collect()
            for index in reversed(range(len(self._idle))):
                if nbytes <= len(self._idle[index].memory) <= nbytes + nbytes // 8:
                    return self._idle.pop(index)
            self._drop(min(nbytes, self._idle_bytes() - self.spare))
        return None


def _map_pages(nbytes: int) -> Any:
    """On Linux a block is laid on huge pages, as one of those takes one fault in place of 512."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, nbytes)
    if (rounded := -(-nbytes // _HUGE_PAGE) * _HUGE_PAGE) <= nbytes * (1 + _MOST_ROUNDING):
        nbytes = rounded
    # The default is to share the pages, even with a forked child.
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -_Block.of(pages).address % _HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)
    return memoryview(pages)[start : start + nbytes]


HOST_POOL = BufferPool(_map_pages)


def host_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], pool: BufferPool = HOST_POOL
) -> np.ndarray:
    """Like `np.empty`. The memory holds whatever its last borrower left there."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < SMALLEST_POOLED:
        return np.empty(shape, dtype)
    return pool.lend(nbytes).view(dtype).reshape(shape)


def empty_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`, from the pool on the CPU. Accelerators have allocators that cache."""
    if device.type != "cpu" or math.prod(shape) * dtype.itemsize < SMALLEST_POOLED:
        return torch.empty(shape, dtype=dtype, device=device)
    return from_numpy(host_array(shape, NUMPY_DTYPES[dtype]))
