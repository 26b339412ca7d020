"""Writing lazy variables to Zarr or netCDF, now or when the user says so."""

import importlib
import threading
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import cubed
import numpy as np
import xarray as xr
from cubed.runtime.create import create_executor
from cubed.storage.store import is_storage_array

from torchcubed import array_api
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours
from torchcubed.lazy.build import Chunk, Lazy, chunk_bytes, chunk_shape, grid_of, operation
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.plan.grid import Coords, Grid
from torchcubed.runtime.executors import is_in_process

Original = Callable[..., Any]


class Delayed:
    """Writes that `compute=False` put off. `dask.compute` takes it too, and calls `compute`."""

    __dask_optimize__ = None

    def __init__(self, *steps: Callable[..., Any]) -> None:
        self._steps = steps
        self._key = f"torchcubed-writes-{uuid.uuid4().hex}"

    def compute(self, **options: Any) -> None:
        """Write the values. `options` are those of `cubed.compute`."""
        for step in self._steps:
            step(**options)

    def __repr__(self) -> str:
        return "<writes that wait for .compute()>"

    def __dask_graph__(self) -> dict[str, Any]:
        return {self._key: (self.compute,)}

    def __dask_keys__(self) -> list[str]:
        return [self._key]

    def __dask_tokenize__(self) -> str:
        return self._key

    def __dask_postcompute__(self) -> tuple[Any, tuple[Any, ...]]:
        return _nothing, ()

    @property
    def __dask_scheduler__(self) -> Any:
        return importlib.import_module("dask.threaded").get


def _nothing(results: Any) -> None:
    return None


def store(
    sources: Any,
    targets: Any,
    *,
    regions: Any = None,
    lock: Any = None,
    compute: bool = True,
    flush: bool = True,
    **options: Any,
) -> Delayed | None:
    """Zarr needs no `lock`, because each of its chunks is written by one task."""
    if isinstance(sources, cubed.Array):
        sources, targets = [sources], [targets]
    if regions is None or isinstance(regions, tuple):
        regions = [regions] * len(sources)
    writes = list(zip(sources, targets, regions, strict=True))
    lock = threading.Lock() if lock is True else lock or nullcontext()
    delayed = Delayed(partial(_write, writes, lock, **options))
    if not compute:
        return delayed
    delayed.compute()
    return None


def _write(writes: list[tuple[Lazy, Any, Any]], lock: Any, **options: Any) -> None:
    to_zarr = [each for each in writes if is_storage_array(each[1])]
    to_files = [each for each in writes if not is_storage_array(each[1])]
    if to_zarr:
        cubed.store(*map(list, zip(*to_zarr, strict=True)), **options)
    if not to_files:
        return
    sources: Sequence[Lazy] = [x for x, _, _ in to_files]
    name = cubed.config.get("executor_name", None)
    executor = options.get("executor") or (create_executor(name) if name else None)
    if (executor := executor or sources[0].spec.executor) and not is_in_process(executor):
        # Only one process may have a netCDF file open for writing.
        sources, options = persisted(sources, **options), {"executor": create_executor("threads")}
    copies = [
        _copying(x, _Copy(target, region or (), grid_of(x), lock))
        for x, (_, target, region) in zip(sources, to_files, strict=True)
    ]
    cubed.compute(*copies, _return_in_memory_array=False, **options)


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
        extra_bytes=chunk_bytes(x),
    )


@hook("xarray.backends.api:delayed_close_after_writes", "writes, store")
def closing_later(original: Original, writes: Any, store: Any) -> Any:
    if not isinstance(writes, Delayed):
        return original(writes, store)
    return Delayed(writes.compute, lambda **_: store.close())


@hook("xarray.backends.writers:save_mfdataset", "datasets, paths, ...")
def save_many(original: Original, datasets: Any, paths: Any, *args: Any, **options: Any) -> Any:
    """With `compute=False`, xarray would gather the writes with Dask."""
    if options.get("compute", True) or not holds_ours(list(datasets := list(datasets))):
        return original(datasets, paths, *args, **options)
    options = dict(zip(("mode", "format", "groups", "engine"), args, strict=False)) | options
    groups = options.pop("groups", None) or [None] * len(datasets)
    if options.get("mode", "w") == "w" and len(set(paths)) < len(paths):
        raise ValueError("cannot use mode='w' when writing multiple datasets to the same path")
    writes = [
        dataset.to_netcdf(path, group=group, **options | {"compute": not holds_ours(dataset)})
        for dataset, path, group in list(zip(datasets, paths, groups, strict=True))
    ]
    return Delayed(*(each.compute for each in writes if each is not None))


@hook("xarray.backends.common:ensure_dtype_not_object", "var, name")
def typed(original: Original, var: xr.Variable, name: Any = None) -> xr.Variable:
    if is_ours(var._data) and var.dtype.kind == "O" and not var.dtype.metadata:
        warnings.warn(
            f"Variable {name!r} holds Python objects, so it is loaded to find a dtype to store it "
            "in. To avoid that, convert it with astype first",
            xr.SerializationWarning,
            stacklevel=2,
        )
        var = var.compute()
    return original(var, name)
