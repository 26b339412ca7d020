"""Writing lazy variables to Zarr or netCDF, now or when the user says so."""

import math
import posixpath
import shutil
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import xarray as xr
from cubed.spec import Spec
from xarray.backends.file_manager import FILE_CACHE
from xarray.backends.netCDF4_ import BaseNetCDF4Array, NetCDF4ArrayWrapper

from torchcubed.chunks.netcdf.libraries import chunks_of, shrink_cache
from torchcubed.compat.writes import inputs_of_arrays
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import is_ours
from torchcubed.lazy.build import (
    Lazy,
    chunk_shape,
    fitted_chunks,
)
from torchcubed.lazy.chunking import block_room, rechunked
from torchcubed.lazy.storing import assigning
from torchcubed.lazy.storing.assigning import Delayed, nothing
from torchcubed.lazy.storing.changes import Change
from torchcubed.lazy.storing.fingerprints import fingerprint
from torchcubed.lazy.storing.targets import place_of
from torchcubed.lazy.storing.transactions import compute_all, perform

Original = Callable[..., Any]


_waiting: weakref.WeakValueDictionary[str, "Transaction"] = weakref.WeakValueDictionary()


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
        _waiting[self._key] = self

    @staticmethod
    def __dask_optimize__(graph: Any, keys: Any, **_: Any) -> Any:
        """Writes that are computed together are one transaction: one may read another's target."""
        joined = [each for key, each in list(_waiting.items()) if key in graph]
        if len(joined) < 2:
            return graph
        first, *others = (each._key for each in joined)
        tasks = {first: (Transaction.of(joined).compute,)} | dict.fromkeys(others, (nothing, first))
        return dict(graph) | tasks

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
    is_finished = False
    try:
        perform(
            [*changes, *directories.values()],
            [each for change in changes for each in inputs_of_change(change)]
            + [each for file in files for each in file.inputs],
            spec,
            partial(compute_all, **options),
            resume=bool(options.get("resume")),
        )
        is_finished = True
    finally:
        for change in changes:
            change.ended(is_finished)
    _close_shared_handles({file.path for file in files})


def _close_shared_handles(paths: set[Path]) -> None:
    """Recent versions of xarray would give a file's next reader its handle to the replaced one."""
    for key in list(FILE_CACHE):
        _, arguments, *_, manager = key
        is_shared = manager == "shared" and arguments and isinstance(arguments[0], str | Path)
        if is_shared and Path(arguments[0]).resolve() in paths:
            FILE_CACHE.pop(key).close()


def inputs_of_change(change: Change) -> list[Any]:
    return inputs_of_arrays([part.source for part in change.parts if part.is_lazy])


def _write_file(files: list[File], options: dict[str, Any], staged: str) -> None:
    """A netCDF file that is changed in place may be unreadable after a crash, so a copy is."""
    if files[0].adds and files[0].path.exists():
        shutil.copyfile(files[0].path, staged)
    for file in files:
        file.write(staged, options)


def store(sources: Any, targets: Any, flush: bool = True, **options: Any) -> Delayed | None:
    return assigning.store(sources, targets, fit=_in_stored_chunks, **options)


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
