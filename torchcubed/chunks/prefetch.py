"""Reads and writes that go on beside the tasks, and the memory that they may hold."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

import zarr
from zarr.core.sync import sync

from torchcubed.chunks.resident import ResidentTable
from torchcubed.devices.cpu import use_threads
from torchcubed.devices.driver import CPU

# Threads start only when none is idle. It is the callers that bound how much is in flight.
_MOST_THREADS = 128


class Background:
    """Runs coroutines on zarr's event loop, and whatever blocks on threads of its own."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._lock = threading.Lock()

    def call(self, function: Callable[[], Any]) -> Future[Any]:
        with self._lock:
            if self._closed:
                raise CancelledError
            if self._pool is None:
                self._pool = ThreadPoolExecutor(_MOST_THREADS, "torchcubed-io", use_threads, (1,))
            return self._pool.submit(function)

    def schedule(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        self._loop = self._loop or sync(_running_loop())
        timeout = zarr.config.get("async.timeout")
        timed = coroutine if timeout is None else asyncio.wait_for(coroutine, timeout)
        return asyncio.run_coroutine_threadsafe(timed, self._loop)

    def rest(self) -> None:
        """Wait for the threads and end them. Later work starts new ones."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown()

    def close(self) -> None:
        """Once this returns, nothing more is written."""
        self._closed = True
        self.rest()


class Allowance:
    """A part of the host's budget, taken as it is needed.

    It is kept until `settle`. Otherwise resident chunks would take the room of each finished read.
    """

    def __init__(self, table: ResidentTable, share: float) -> None:
        self.limit = int(share * table.budget(CPU))
        self._table = table
        self._held = self._used = 0
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> bool:
        with self._lock:
            if (more := self._used + nbytes - self._held) > 0:
                if self._held + more > self.limit or not self._table.reserve(CPU, more):
                    return False
                self._held += more
            self._used += nbytes
            return True

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self._used -= nbytes

    def settle(self) -> None:
        with self._lock:
            self._table.release(CPU, self._held - self._used)
            self._held = self._used


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()
