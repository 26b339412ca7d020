"""Lazy arrays in other processes: pickling them, and keeping names and work directories apart.

Cubed numbers arrays from one in each process, and a forked child inherits the parent's numbers, its
work directory, and the duty to delete that directory.
"""

import copy
import io
import multiprocessing
import multiprocessing.util
import os
import pickle
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
from cubed.core import array as cubed_array
from cubed.core import plan as cubed_plan
from cubed.core.array import CoreArray
from cubed.storage.stores import zarr_python_v3
from cubed.storage.zarr import LazyZarrArray
from cubed.utils import is_cloud_storage_path, is_local_path
from zarr.storage import StorePath

from torchcubed.compat.stores import as_store
from torchcubed.hooks.replacing import replace_function, when_imported
from torchcubed.plan.options import options_of
from torchcubed.runtime import work_dirs

_FROM = "-from-"  # in the name of another process's array or operation, before that one's token
_token = secrets.token_hex(4)
_cluster_offset: int | None = None  # what has been added to the arrays' numbers
_ancestors: set[str] = set()  # the names of their work directories, in a forked child


def install() -> None:
    replace_function(cubed_plan.delete_on_exit, _delete_on_exit)
    replace_function(cubed_plan.intermediate_store, _intermediate_store)
    if not cubed_plan.CONTEXT_DIRS:  # or arrays that were made before now are in the old folder
        cubed_plan.CONTEXT_ID = work_dirs.owned(cubed_plan.CONTEXT_ID)
    CoreArray.__reduce_ex__ = _reduce  # type: ignore[method-assign, assignment]
    # Without these, `copy` would go through `__reduce_ex__`, and xarray copies arrays all the time.
    CoreArray.__copy__ = lambda array: _with_state(array, vars(array))  # type: ignore[attr-defined]
    CoreArray.__deepcopy__ = _deep_copy  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
    if multiprocessing.current_process().name != "MainProcess":
        _renumber()
    when_imported("distributed", _renumber_for_clusters)


def _intermediate_store(original: Callable[..., Any], spec: Any = None) -> Any:
    """Cubed takes `work_dir` for a URL and quotes it, so `my scratch` would be `my%20scratch`."""
    if options_of(spec) is None or spec.intermediate_store is not None:
        return original(spec)
    work_dir = work_dirs.work_dir_of(spec)
    is_obstores = is_cloud_storage_path(work_dir) and getattr(zarr_python_v3, "obstore", None)
    if is_obstores or ("://" in work_dir and "?" in work_dir):  # these are read as URLs
        return original(spec)
    return _own_folder(work_dir)


def _own_folder(work_dir: str) -> Any:
    cubed_plan.delete_on_exit(folder := f"{work_dir}/{cubed_plan.CONTEXT_ID}")
    return as_store(folder)


def _delete_on_exit(original: Callable[[str], None], folder: str) -> None:
    """Cubed's uses `atexit`, which some children skip and others run for their parent's folders."""
    if folder not in cubed_plan.CONTEXT_DIRS and is_local_path(folder):
        cubed_plan.CONTEXT_DIRS.add(folder)
        work_dirs.sweep(os.path.dirname(folder))
        # A finalizer runs only in this process, and a negative priority puts it after its children.
        multiprocessing.util.Finalize(None, _delete, (os.path.abspath(folder),), exitpriority=-1)


def _delete(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    work_dirs.sweep(os.path.dirname(folder))  # for children that were killed


def _after_fork() -> None:
    global _token
    _token = secrets.token_hex(4)
    _ancestors.add(cubed_plan.CONTEXT_ID)
    cubed_plan.CONTEXT_ID = work_dirs.owned(f"cubed-child-{_token}")
    _renumber()


def adopt(plan: cubed_plan.Plan, arrays: Sequence[CoreArray]) -> None:
    """Move what a forked child has inherited to its own work directory, away from its siblings."""
    if not _ancestors:
        return
    planned = (target for _, target in plan.dag.nodes(data="target"))
    for target in (*planned, *(array._zarray for array in arrays)):
        if isinstance(target, LazyZarrArray) and isinstance(target.store, str | os.PathLike):
            work_dir, _, folder = os.fspath(target.store).rpartition("/")
            if folder in _ancestors:
                target.store = _own_folder(work_dir)


def _renumber() -> None:
    """An `intermediate_store` has no folder for each process, so there the names must differ."""
    cubed_array.sym_counter += secrets.randbelow(10**12) * 1000


def _renumber_for_clusters(_: Any) -> None:
    """An array's name is in Dask's keys, which all the clients of a cluster share."""
    global _cluster_offset
    if _cluster_offset is None:
        _cluster_offset = secrets.randbelow(10**12) * 1000
        cubed_array.sym_counter += _cluster_offset


def keep_names_repeatable() -> None:
    """A program finds what it left in an `intermediate_store` by its arrays' names."""
    global _cluster_offset
    cubed_array.sym_counter -= _cluster_offset or 0
    _cluster_offset = 0


def _with_state(array: CoreArray, state: Mapping[str, Any]) -> CoreArray:
    vars(new := object.__new__(type(array))).update(state)
    return new


def _deep_copy(array: CoreArray, memo: dict[int, Any]) -> CoreArray:
    new = memo[id(array)] = _with_state(array, {})
    vars(new).update(copy.deepcopy(vars(array), memo))
    return new


def _reduce(array: CoreArray, protocol: int) -> Any:
    if options_of(array.spec) is None:
        return object.__reduce_ex__(array, protocol)
    # The whole DAG at once: a plan that refers to its sources' plans would nest too deeply.
    plan = cubed_plan.Plan(array._plan.dag, array._plan.array_names)
    flat = _with_state(array, vars(array) | {"_plan": plan})
    pickler = _Pickler(file := io.BytesIO(), list(plan.dag))
    pickler.dump(flat)
    pickler.dump(pickler.scratch)
    return _load, (file.getvalue(), [n if _FROM in n else n + _FROM + _token for n in plan.dag])


class _Pickler(cloudpickle.Pickler):
    """Leaves out the plan's names wherever they occur, even in closures, for `_load` to fill in."""

    def __init__(self, file: io.BytesIO, names: list[str]) -> None:
        super().__init__(file)
        self._positions = {name: position for position, name in enumerate(names)}
        self.scratch: list[tuple[LazyZarrArray, str]] = []  # each with its Spec's work directory

    def persistent_id(self, each: Any) -> int | None:
        return self._positions.get(each) if type(each) is str else None

    def reducer_override(self, each: Any) -> Any:
        if isinstance(each, CoreArray):
            # The default would name `__class__`, which may be one that only passes for Dask's.
            return object.__new__, (type(each),), each.__getstate__()
        if type(each) is StorePath:  # an existing array stays where it is, whatever its name
            return _store_path, (each.store, each.path.encode())
        store = each.store if isinstance(each, LazyZarrArray) else None
        if isinstance(store, str | os.PathLike) and os.fspath(store) in cubed_plan.CONTEXT_DIRS:
            self.scratch.append((each, os.path.dirname(store)))
        return super().reducer_override(each)


def _store_path(store: Any, path: bytes) -> StorePath:
    return StorePath(store, path.decode())


def _load(data: bytes, names: list[str]) -> CoreArray:
    """Names from another process keep a suffix, so they clash with none that is made here."""
    local_names = [name.removesuffix(_FROM + _token) for name in names]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> str:
            return local_names[position]

    unpickler = Unpickler(io.BytesIO(data))
    array, scratch = unpickler.load(), unpickler.load()
    for target, work_dir in scratch:  # the sender deletes its own folder when it exits
        target.store = _own_folder(work_dir)
    return array
