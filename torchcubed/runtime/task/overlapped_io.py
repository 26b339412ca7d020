"""One task's reads and writes, overlapped with its computing wherever that pays."""

import concurrent.futures
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchcubed._task import Task, running
from torchcubed.chunks.stored import StoredArray
from torchcubed.chunks.values import Value
from torchcubed.devices.driver import CPU
from torchcubed.devices.precision import default_modes
from torchcubed.devices.registry import driver
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Key, Step, Variable
from torchcubed.runtime.computation import Computation
from torchcubed.runtime.task.evaluation import Evaluation
from torchcubed.runtime.task.exchange import is_lazy
from torchcubed.runtime.task.read_ahead import Window
from torchcubed.runtime.task.storage import virtual_chunk

# A smaller chunk of a local store is decoded sooner than it is handed to another thread.
_LARGE_CHUNK = 1 << 20
# Enough to hide 50 ms of latency behind a millisecond of work for each chunk.
_REQUESTS_TO_A_SLOW_STORE = 48


class OverlappedIO:
    def __init__(
        self, step: Step, places: Sequence[Coords], device: torch.device, computation: Computation
    ) -> None:
        self.writes: list[Future[None]] = []  # those that go on behind the task
        self._step, self._device, self._computation = step, device, computation
        self._ahead = computation.read_ahead(step)
        self._readers = list(map(self._ahead.start, places))

    def early(self, variable: Variable, coords: Coords) -> Future[Any] | None:
        """The read of a chunk that the task needs now, if it has begun. This also starts more."""
        future = self._ahead.take(self._readers[0], (variable.name, coords))
        if depth := self._read_depth(variable):
            self._ahead.refill(self._readers[0], self._window(depth), self._begin)
        return future

    def write(self, variable: Variable, write: Callable[[], None]) -> None:
        """Write now, or behind the task if that pays and there is room."""
        computation, step = self._computation, self._step
        write = partial(computation.retries.run, write)  # without computing the chunk again
        # Icechunk takes its changes from the store that the task returns.
        may_wait = computation.is_shared and not step.producers[variable.name].returns_stores
        if may_wait and (
            depth := self._depth(variable, is_slow=computation.exchange.is_slow(variable))
        ):
            block_bytes = math.prod(step.grid_of(variable.name).largest) * variable.dtype.itemsize
            # Small chunks are charged more, which bounds their number too.
            nbytes = max(self._cost(block_bytes), computation.writing.limit // depth)
            if computation.writing.take(nbytes):
                self.writes.append(
                    computation.write_behind(partial(self._write_behind, write, nbytes))
                )
                return
        write()

    def finish(self, *, failed: bool) -> None:
        for reader in self._readers:
            self._ahead.finish(reader)
        if failed:  # another try will write the same chunks
            concurrent.futures.wait(self.writes)

    def _depth(self, variable: Variable, *, is_slow: bool) -> int:
        """How many chunks to keep in flight: zero, unless a store, a device or a core is idle."""
        # The size of text or objects is not known before they are read.
        if self._step.options.debug or variable.dtype.hasobject:
            return 0
        if is_slow:
            return max(_REQUESTS_TO_A_SLOW_STORE, 2 * self._computation.cores)
        is_large = variable.chunk_bytes >= _LARGE_CHUNK
        if is_large and (self._device != CPU or self._computation.threads(self._step) > 1):
            return self._computation.cores + 1
        return 0

    def _read_depth(self, variable: Variable) -> int:
        exchange, is_loaded = self._computation.exchange, variable.name in self._step.producers
        is_slow = exchange.loads_slowly(variable) if is_loaded else exchange.is_slow(variable)
        return self._depth(variable, is_slow=is_slow)

    def _cost(self, nbytes: int) -> int:
        """The memory of a chunk in flight, which is held both encoded and decoded."""
        return nbytes + driver(self._device.type).staged_bytes(nbytes) + 1

    def _window(self, depth: int) -> Window:
        step, computation = self._step, self._computation
        inputs = [*step.rereads, *(op.outputs[0] for op in step.ops if op.loads)]
        variables = [step.variables[name] for name in inputs]
        each = max(self._cost(v.chunk_bytes) + v.decoding_bytes for v in variables)
        tasks = min(computation.workers or 1, step.num_tasks) if computation.is_shared else 1
        return Window(min(depth, computation.reading.limit // each), each, tasks)

    def _begin(self, key: Key) -> Future[Any] | None:
        (name, coords), step, computation = key, self._step, self._computation
        variable = step.variables[name]
        if computation.exchange.table.locate(name, coords) or not self._read_depth(variable):
            return None
        if name in step.producers:
            # With one worker, the user's array need not be thread-safe, so it is not read ahead.
            is_threaded = computation.is_shared and computation.workers != 1
            if not (
                computation.exchange.wraps_zarr(variable)
                or (is_threaded and is_lazy(step, variable))
            ):
                return None
            return computation.background.call(partial(self._load, variable, coords))
        source, region = computation.exchange.source_of(variable), variable.selection(coords)
        allocate = driver(self._device.type).staging_array
        if not source.direct and all(type(each) is StoredArray for each in source.fields.values()):
            return computation.background.schedule(source.read_async(region, allocate))
        return computation.background.call(partial(source.read, region, allocate))

    def _load(self, variable: Variable, coords: Coords) -> Value:
        def fetch(source: Variable, at: Coords, load: Callable[[], Value] | None) -> Any:
            if load is None:
                return virtual_chunk(source, at, CPU)
            return self._computation.exchange.load(source, load)

        loading = replace(self._step, outputs=(variable.name,))
        with running(Task(CPU)), default_modes():
            return Evaluation(loading, fetch).outputs(coords)[variable.name]

    def _write_behind(self, write: Callable[[], None], nbytes: int) -> None:
        try:
            write()
        finally:
            self._computation.writing.give_back(nbytes)
