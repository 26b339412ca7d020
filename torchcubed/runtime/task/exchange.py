"""Where the chunks of a computation come from and go to: memory, a spill, or their store."""

import copy
import threading
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch

from torchcubed._task import span
from torchcubed.chunks import values
from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.resident import ResidentTable
from torchcubed.chunks.values import Value
from torchcubed.compat.functions import loaded_array
from torchcubed.compat.stores import is_local
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver
from torchcubed.plan.grid import Coords, Grid, Region, relative_to
from torchcubed.plan.steps import Op, Role, Step, Variable
from torchcubed.runtime.task import storage
from torchcubed.runtime.task.storage import Storage, reading_directly, virtual_chunk

T = TypeVar("T")
_WORTH_SHARING = 8 << 20
# Larger chunks of a file are read one by one, which lets a spare core read ahead.
_SMALL_CHUNK = 1 << 20
# Fresh memory for a chunk costs a good part of what decoding it does. So the chunks of a local
# array are kept only if they are read at least this many times, and this share of them fits.
_READS_WORTH_KEEPING, _LEAST_SHARE_KEPT = 1.5, 1 / 8
# Gives the read of a chunk, if it began ahead of time.
Early = Callable[[Variable, Coords], Future[Any] | None]
# Puts a chunk into an array of its shape.
Fill = Callable[[Coords, np.ndarray], None]


class Exchange:
    """Fetches and keeps chunks for tasks.

    With no resident arrays, as on a worker in another process, everything goes through Zarr.
    """

    def __init__(
        self,
        budgets: dict[torch.device, int] | None = None,
        resident: dict[str, Variable] | None = None,
        steps: tuple[Step, ...] = (),
        results: dict[str, np.ndarray] | None = None,
    ) -> None:
        self.resident = resident or {}
        self.unstored = {*self.resident, *(results or ())}
        self.table = ResidentTable(budgets or {}, self._spill)
        self._readers: dict[str, set[str]] = {}  # the steps that have yet to read each array
        self._reads: dict[str, float] = {}  # of each chunk of an array on average, by all steps
        for step in steps:
            for name, rereads in step.rereads.items():
                self._reads[name] = self._reads.get(name, 0) + max(rereads, 1)
                self._readers.setdefault(name, set()).add(step.name)
        sizes = {name: step.variables[name].nbytes for step in steps for name in step.rereads}
        shared = sum(sizes[name] for name in sizes if len(self._readers[name]) > 1)
        # A later step finds only those chunks that there was room for.
        self._keeps_for_later = self.table.budget(CPU) >= _LEAST_SHARE_KEPT * shared
        self._opened: dict[Hashable, Any] = {n: Storage(x) for n, x in (results or {}).items()}
        self._spills: dict[str, Any] = {}
        self._wrapped: dict[str, bool] = {}  # loaded arrays that hide a Zarr array: is it direct?
        self._locks = [threading.RLock() for _ in range(61)]
        self._opening = threading.RLock()

    def fetch(
        self,
        step: Step,
        variable: Variable,
        coords: Coords,
        device: torch.device,
        load: Callable[[], Value] | None,
        early: Early,
    ) -> Value:
        name = variable.name
        if variable.role is Role.VIRTUAL:
            if not coords:  # a scalar, which is worth making just once
                return self._once((name, device), lambda: virtual_chunk(variable, coords, device))
            return virtual_chunk(variable, coords, device)
        if variable.role is Role.BLOCK:
            return self._read(variable, coords, device, load, lambda *_: None)
        kept = self.table.get(name, coords) if name in self.resident and load is None else None
        if kept is not None and values.device_of(kept) == device:
            return values.on_device(kept, device)

        def bring() -> Value:
            if kept is not None:
                return values.on_device(kept, device)
            return self._read(variable, coords, device, load, early)

        # The halo of a run is worth keeping only where it would be uploaded again.
        has_halos = device != CPU and name in step.with_halos and name in self._readers
        if not (has_halos or self._is_worth_keeping(step, variable, device)):
            return bring()
        # A second reader of the chunk waits for the first, rather than read and upload it too.
        with self._locks[hash((name, coords)) % len(self._locks)]:
            value = self.table.get_copy(name, coords, device)
            value = bring() if value is None else values.on_device(value, device)
            is_last_reader = len(self._readers[name]) <= 1
            if has_halos or not is_last_reader or step.rereads.get(name, 0) > 1:
                self.table.keep_copy(name, coords, value, recycle=is_last_reader)
            return value

    def filler(self, step: Step, variable: Variable, early: Early) -> Fill | None:
        """How to decode its chunks into a task's own memory. None if they are to be fetched."""
        is_stored = variable.role is not Role.VIRTUAL and variable.name not in self.resident
        if not is_stored or self._is_worth_keeping(step, variable, CPU):
            return None
        if not (source := self.open(variable)).direct:
            return None

        def fill(coords: Coords, out: np.ndarray) -> None:
            if future := early(variable, coords):
                out[...] = future.result()
            else:
                source.read_into(variable.selection(coords), out)

        return fill

    def load(self, variable: Variable, load: Callable[[], Value]) -> Value:
        """Call a `from_array` operation, and notice whether it reads a Zarr array."""

        def opening(key: Hashable, make: Callable[[], Any]) -> Any:
            _, stored = opened = self._once(key, make)
            self._wrapped[variable.name] = stored.direct
            return opened

        with reading_directly(opening):
            return load()

    def keep(self, variable: Variable, grid: Grid, coords: Coords, value: Value) -> None:
        """Keep the block of a resident array that is chunk `coords` of `grid`."""
        same = grid is variable.grid or grid == variable.grid
        parts: Any = {coords: None} if same else variable.grid.within(grid.region(coords))
        self.table.keep(variable.name, value, parts)

    def write(self, variable: Variable, region: Region, data: Any, threads: int) -> None:
        """A large block of several chunks, as `rechunk` makes, is shared among spare cores."""
        target = self.open(variable)
        may_share = threads > 1 and target.direct and not getattr(target.array, "shards", None)
        if not may_share or values.held_bytes(data) < _WORTH_SHARING:
            target.write(region, data)
            return

        def write(slab: Region) -> None:
            part = relative_to(region, slab)
            target.write(slab, values.map_fields(lambda array: array[part], data))

        with ThreadPoolExecutor(threads, "torchcubed-write") as pool:
            list(pool.map(write, variable.grid.slabs(region, threads)))

    def wraps_zarr(self, loaded: Variable) -> bool:
        return loaded.name in self._wrapped

    def loads_slowly(self, loaded: Variable) -> bool:
        return not self._wrapped.get(loaded.name, True)

    def is_slow(self, variable: Variable) -> bool:
        """Whether its store may keep a reader or a writer waiting."""
        if variable.name in self.resident:
            return not is_local(variable.target)
        return not self.open(variable).direct

    def source_of(self, variable: Variable) -> Storage:
        """Where its chunks are when they are not in memory."""
        return self._spill_of(variable) if variable.name in self.resident else self.open(variable)

    def open(self, variable: Variable) -> Storage:
        return self._once(variable.name, lambda: Storage(variable.target))

    def step_ended(self, step: Step) -> None:
        for name in step.rereads.keys() & self._readers.keys():
            self._readers[name].discard(step.name)
            if not self._readers[name]:
                self.table.free(name)
                self._remove_spill(name)

    def close(self) -> None:
        self.table.close()
        self._opened.clear()
        for name in list(self._spills):
            self._remove_spill(name)

    def _read(
        self,
        variable: Variable,
        coords: Coords,
        device: torch.device,
        load: Callable[[], Value] | None,
        early: Early,
    ) -> Value:
        with span("read"):
            if future := early(variable, coords):
                data = future.result()
            elif load is not None:
                return self.load(variable, load)
            else:
                allocate = driver(device.type).staging_array
                data = self.source_of(variable).read(variable.selection(coords), allocate)
        if load is not None:
            return values.on_device(data, device)
        return values.map_fields(lambda array: values.from_host(array, device), data)

    def _is_worth_keeping(self, step: Step, variable: Variable, device: torch.device) -> bool:
        """Whether fetching a chunk again costs more than the memory in which to keep it."""
        if (reads := self._reads.get(variable.name, 0)) <= 1:
            return False
        if device != CPU:
            return True
        if variable.name in self.resident and variable.name not in step.producers:
            return False
        if op := step.producers.get(variable.name):
            is_decoded, is_quick = is_lazy(step, variable), reads_file(op)
        else:
            is_decoded, is_quick = self.open(variable).compressed, self.open(variable).direct
        if not (is_decoded and is_quick):
            return is_decoded
        is_found_again = self._keeps_for_later or step.rereads.get(variable.name, 0) > 1
        return is_found_again and reads >= _READS_WORTH_KEEPING

    def _spill(self, name: str, coords: Coords, value: Value) -> None:
        variable, data = self.resident[name], values.to_host(value)
        with span("write"):
            self._spill_of(variable).write(variable.grid.region(coords), data)

    def _spill_of(self, variable: Variable) -> Storage:
        def create() -> Storage:
            # A spill holds only some of the chunks, so it must never be taken for the array.
            target = self._spills[variable.name] = copy.copy(variable.target)
            target.path = f"{variable.name}-spill-{uuid.uuid4().hex}"
            storage.create(target, scratch=True)
            return Storage(target)

        return self._once((variable.name, "spill"), create)

    def _remove_spill(self, name: str) -> None:
        if target := self._spills.pop(name, None):
            storage.delete(target)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if (made := self._opened.get(key)) is None:
            with self._opening:
                if (made := self._opened.get(key)) is None:
                    made = self._opened[key] = make()
        return made


def is_lazy(step: Step, loaded: Variable) -> bool:
    """Whether the array behind a `from_array` does more than give a view of its memory."""
    return type(loaded_array(step.producers[loaded.name].function)) is not np.ndarray


def reads_file(op: Op) -> bool:
    """Whether the operation loads an array of a local netCDF or HDF5 file, by offset."""
    source = loaded_array(op.function) if op.loads else None
    return isinstance(source, FileArray) and source.direct


def reads_rows(step: Step, op: Op) -> bool:
    """Whether to read neighbouring chunks of such an array with one call, and keep none."""
    name = op.outputs[0]
    is_small = step.variables[name].chunk_bytes < _SMALL_CHUNK
    return is_small and step.rereads.get(name, 0) <= 1 and reads_file(op)
