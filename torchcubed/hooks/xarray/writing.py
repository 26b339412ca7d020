"""Writing lazy variables to Zarr or netCDF, now or when the user says so."""

import importlib
import math
import posixpath
import shutil
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import cubed
import numpy as np
import xarray as xr
from cubed.runtime.create import create_executor
from cubed.spec import Spec
from cubed.storage.store import is_storage_array
from xarray.backends.netCDF4_ import BaseNetCDF4Array, NetCDF4ArrayWrapper

from torchcubed import array_api
from torchcubed.chunks.netcdf.libraries import chunks_of, shrink_cache
from torchcubed.compat.writes import inputs_of_arrays
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import is_ours
from torchcubed.lazy.build import (
    Chunk,
    Lazy,
    chunk_bytes,
    chunk_shape,
    fitted_chunks,
    grid_of,
    operation,
)
from torchcubed.lazy.chunking import block_room, rechunked
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.storing.fingerprints import fingerprint
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.lazy.storing.targets import place_of
from torchcubed.lazy.storing.transactions import Change, compute_all, perform
from torchcubed.plan.grid import Coords, Grid
from torchcubed.runtime.executors import is_in_process

Original = Callable[..., Any]


_waiting: weakref.WeakValueDictionary[str, "Delayed"] = weakref.WeakValueDictionary()


class Delayed:
    """Writes that `compute=False` put off. `dask.compute` takes it too, and calls `compute`."""

    def __init__(self, write: Callable[..., Any]) -> None:
        self._write = write
        self._key = f"torchcubed-writes-{uuid.uuid4().hex}"
        _waiting[self._key] = self

    def compute(self, **options: Any) -> None:
        """Write the values. `options` are those of `cubed.compute`."""
        self._write(**options)

    @staticmethod
    def __dask_optimize__(graph: Any, keys: Any, **_: Any) -> Any:
        """Writes that are computed together are one transaction: one may read another's target."""
        found = [each for key, each in list(_waiting.items()) if key in graph]
        if len(joined := [each for each in found if isinstance(each, Transaction)]) < 2:
            return graph
        first, *others = (each._key for each in joined)
        tasks = {first: (Transaction.of(joined).compute,)} | dict.fromkeys(
            others, (_nothing, first)
        )
        return dict(graph) | tasks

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


@dataclass(frozen=True)
class File:
    """One dataset or tree for a netCDF file."""

    path: Path
    adds: bool  # to the file that is there
    write: Callable[..., Any]  # given the path to write to, and the options of `compute`
    call: Callable[[], str]
    inputs: list[Any]


class Transaction(Delayed):
    """Writes of datasets and trees, to Zarr or netCDF, which are all made or none."""

    def __init__(
        self,
        spec: Spec,
        stores: Sequence[Callable[[], Change]] = (),
        files: Sequence[File] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(partial(_transact, spec, stores, files, **options or {}))
        self.spec, self.stores, self.files, self.options = spec, stores, files, options or {}

    @classmethod
    def of(cls, several: Sequence["Transaction"]) -> "Transaction":
        stores = [store for each in several for store in each.stores]
        files = [file for each in several for file in each.files]
        options = {key: value for each in several for key, value in each.options.items()}
        return cls(several[0].spec, stores, files, options)


def _transact(
    spec: Spec, stores: Sequence[Callable[[], Change]], files: Sequence[File], /, **options: Any
) -> None:
    changes = [store() for store in stores]
    call = cache(lambda: fingerprint([file.call() for file in files]))
    directories: dict[Path, Change] = {}
    for path in dict.fromkeys(file.path for file in files):
        change = directories.setdefault(path.parent, Change(place_of(path.parent, None), call))
        change.files[path.name] = partial(
            _write_file, [f for f in files if f.path == path], options
        )
    is_resumed = bool(options.get("resume"))
    perform(
        [*changes, *directories.values()],
        [each for change in changes for each in inputs_of_change(change)]
        + [each for file in files for each in file.inputs],
        spec,
        partial(compute_all, **options),
        resume=is_resumed,
    )


def inputs_of_change(change: Change) -> list[Any]:
    return inputs_of_arrays([part.source for part in change.parts if part.is_lazy])


def _write_file(files: list[File], options: dict[str, Any], staged: str) -> None:
    """A netCDF file that is changed in place may be unreadable after a crash, so a copy is."""
    if files[0].adds and files[0].path.exists():
        shutil.copyfile(files[0].path, staged)
    for file in files:
        file.write(staged, options)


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
    sources: Sequence[Lazy] = [_in_stored_chunks(x, target) for x, target, _ in to_files]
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


def _in_stored_chunks(x: Lazy, target: Any) -> Lazy:
    """Given whole chunks of its own, HDF5 compresses each once and need not keep any."""
    if not (isinstance(target, BaseNetCDF4Array) and x.size):
        return x
    with target.datastore.lock:
        variable = target.get_array(needs_lock=False)
        is_netcdf4 = isinstance(target, NetCDF4ArrayWrapper)
        if not (stored := chunks_of(variable) if is_netcdf4 else variable.chunks):
            return x
        triples = list(zip(chunk_shape(x), fitted_chunks(stored, x.shape), x.shape, strict=True))
        whole = [n if n == length else max(1, n // unit) * unit for n, unit, length in triples]
        if math.prod(whole) > block_room(x):
            whole = [unit for _, unit, _ in triples]
        if math.prod(whole) > block_room(x):
            return x
        if is_netcdf4:
            shrink_cache(variable)
    return rechunked(x, whole)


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


@hook("xarray.backends.api:delayed_close_after_writes", "writes, store")
def closing_later(original: Original, writes: Any, store: Any) -> Any:
    if not isinstance(writes, Delayed):
        return original(writes, store)

    def write_and_close(**options: Any) -> None:
        try:
            writes.compute(**options)
        finally:
            store.close()

    return Delayed(write_and_close)


def variables_of(data: Any) -> dict[str, xr.Variable]:
    """Of a dataset or a tree, by path."""
    nodes = dict(data.subtree_with_keys) if isinstance(data, xr.DataTree) else {".": data}
    return {
        posixpath.normpath(f"{path}/{name}"): variable
        for path, node in nodes.items()
        for name, variable in node.variables.items()
    }


def call_of(data: Any, *options: Any) -> Callable[[], str]:
    """What gives the fingerprint of a call that writes a dataset or a tree."""

    def digest() -> str:
        attributes = [node.attrs for node in getattr(data, "subtree", [data])]
        variables = {name: (v.dims, v.attrs, v.data) for name, v in variables_of(data).items()}
        return fingerprint(variables, attributes, options)

    return cache(digest)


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
