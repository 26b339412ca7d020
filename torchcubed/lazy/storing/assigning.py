"""Writing to any array that takes assignments to slices, now or when the user says so."""

import importlib
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api, lazy
from torchcubed.compat.internals import (
    CoreArray,
    config,
    create_executor,
    cubed_compute,
    is_storage_array,
)
from torchcubed.lazy.build import Chunk, Lazy, chunk_bytes, chunk_shape, grid_of, operation
from torchcubed.lazy.dask.schedulers import in_cubeds_words
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.plan.grid import Coords, Grid
from torchcubed.runtime.executors import is_in_process

# Gives a source the chunks that suit its target.
Fit = Callable[[Lazy, Any], Lazy]


class Delayed:
    """Writes that `compute=False` put off. `dask.compute` takes it too, and calls `compute`."""

    def __init__(self, write: Callable[..., Any]) -> None:
        self._write = write
        self._key = f"torchcubed-writes-{uuid.uuid4().hex}"

    def compute(self, **options: Any) -> None:
        """Write the values. `options` are those of `cubed.compute`."""
        self._write(**options)

    def __repr__(self) -> str:
        return "<writes that wait for .compute()>"

    __dask_optimize__: Any = None

    def __dask_graph__(self) -> dict[str, Any]:
        return {self._key: (self.compute,)}

    def __dask_keys__(self) -> list[str]:
        return [self._key]

    def __dask_tokenize__(self) -> str:
        return self._key

    def __dask_postcompute__(self) -> tuple[Any, tuple[Any, ...]]:
        return nothing, ()

    @property
    def __dask_scheduler__(self) -> Any:
        return importlib.import_module("dask.threaded").get


def nothing(results: Any) -> None:
    return None


def store(
    sources: Any,
    targets: Any,
    *,
    regions: Any = None,
    lock: Any = None,
    compute: bool = True,
    fit: Fit = lambda x, target: x,
    **options: Any,
) -> Delayed | None:
    """Zarr needs no `lock`, because each of its chunks is written by one task."""
    if isinstance(sources, CoreArray):
        sources, targets = [sources], [targets]
    if regions is None or isinstance(regions, tuple):
        regions = [regions] * len(sources)
    writes = list(zip(sources, targets, regions, strict=True))
    lock = threading.Lock() if lock is True else lock or nullcontext()
    delayed = Delayed(partial(_write, writes, lock, fit, **options))
    if not compute:
        return delayed
    delayed.compute()
    return None


def _write(writes: list[tuple[Lazy, Any, Any]], lock: Any, fit: Fit, **options: Any) -> None:
    options = in_cubeds_words(options)
    to_zarr = [each for each in writes if is_storage_array(each[1])]
    to_files = [each for each in writes if not is_storage_array(each[1])]
    if to_zarr:
        lazy.store(*map(list, zip(*to_zarr, strict=True)), **options)
    if not to_files:
        return
    sources: Sequence[Lazy] = [fit(x, target) for x, target, _ in to_files]
    name = config.get("executor_name", None)
    executor = options.get("executor") or (create_executor(name) if name else None)
    if (executor := executor or sources[0].spec.executor) and not is_in_process(executor):
        # Another process would write to its own copy of an array, or corrupt a netCDF file.
        sources, options = persisted(sources, **options), {"executor": create_executor("threads")}
    copies = [
        _copying(x, _Copy(target, region or (), grid_of(x), lock))
        for x, (_, target, region) in zip(sources, to_files, strict=True)
    ]
    cubed_compute(*copies, _return_in_memory_array=False, **options)


@dataclass(frozen=True, eq=False)
class _Copy:
    """Assigns a chunk to its place in any array that takes assignments."""

    target: Any
    region: tuple[slice, ...]
    grid: Grid
    lock: Any

    def __call__(self, chunk: Any, block_id: Coords) -> Any:
        parts = self.grid.region(block_id)
        starts = [part.start or 0 for part in self.region] + [0] * (len(parts) - len(self.region))
        place = tuple(slice(p.start + n, p.stop + n) for p, n in zip(parts, starts, strict=True))
        values = np.asarray(on_host(chunk))
        with self.lock:
            if values.size:
                self.target[place or ...] = values
        return array_api.zeros((1,) * len(parts), dtype=bool)


def _copying(x: Lazy, copy: _Copy) -> Lazy:
    return operation(
        "store",
        copy,
        Chunk(x, range(x.ndim)),
        shape=copy.grid.counts,
        chunks=(1,) * len(chunk_shape(x)),
        dtype=bool,
        block_id=True,
        by_edges=True,
        extra_bytes=chunk_bytes(x),
    )
