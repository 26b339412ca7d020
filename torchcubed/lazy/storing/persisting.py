"""Computing lazy arrays now, and keeping their values in the work directory."""

import atexit
import os
import threading
import uuid
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from torchcubed.chunks.objects_as_text import TEXT, from_text, to_text
from torchcubed.chunks.packed_records import bytes_dtype, from_bytes, is_packed, to_bytes
from torchcubed.chunks.regions import whole
from torchcubed.compat.internals import CoreArray, LazyZarrArray, cubed_compute, cubed_from_array
from torchcubed.compat.stores import as_store, is_local
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy, chunk_shape, cuts_of, fitted_chunks, reblocked
from torchcubed.lazy.storing.targets import Fields, name_of
from torchcubed.lazy.storing.writing import Write, for_zarr, written
from torchcubed.plan.declared import PURE
from torchcubed.runtime import work_dirs
from torchcubed.runtime.event_loops import is_loop_running
from torchcubed.runtime.task import storage


def persist(*arrays: Any) -> Any:
    """Compute lazy arrays now, and return lazy arrays that read the results.

    >>> x = cubed.from_array(np.arange(4), chunks=2, spec=spec)
    >>> squares = torchcubed.persist(x * x)
    >>> (squares + 1).compute().tolist()
    [1, 2, 5, 10]

    All are computed together. It returns one result for one argument, and a tuple for several.
    An xarray object gives a copy whose lazy variables are persisted, and anything that is not lazy
    is returned as it is. The values stay in the Spec's `work_dir` until the last array that reads
    them is gone, or the process ends.
    """
    results = persisted(arrays)
    return results[0] if len(results) == 1 else results


def persisted(objects: Sequence[Any], **options: Any) -> tuple[Any, ...]:
    """`persist` with options for `compute`, and always a tuple."""
    copies = [each.copy(deep=False) if _is_xarrays(each) else each for each in objects]
    variables = [each for copy in copies for each in _lazy_variables(copy)]
    arrays = [*(x for x in copies if isinstance(x, CoreArray)), *(v.data for v in variables)]
    distinct = {x.name: x for x in arrays}
    arrays = list(map(_storable, distinct.values()))
    leases: list[Lease] = []
    try:
        targets = [_leased_array(x, leases) for x in arrays]
        pairs = list(zip(arrays, targets, strict=True))
        if writes := [
            written(x, Write(target, whole(x.shape), needs_transaction=False))
            for x, target in pairs
        ]:
            cubed_compute(*writes, _return_in_memory_array=False, **options)
    except BaseException:
        for lease in leases:
            lease.end()
        raise
    readers = {name: _reader(t, x) for (name, x), t in zip(distinct.items(), targets, strict=True)}
    for variable in variables:
        variable.data = readers[variable.data.name]
    return tuple(readers[x.name] if isinstance(x, CoreArray) else x for x in copies)


def _storable(x: Lazy) -> Lazy:
    if is_packed(x.dtype):
        return pointwise("persist", to_bytes, x, dtype=bytes_dtype(x.dtype), traits=PURE)
    if x.dtype.kind == "O":
        return pointwise("persist", to_text, x, dtype=TEXT, traits=PURE)
    return for_zarr(x)


def _reader(target: Any, x: Lazy) -> Lazy:
    stored = cubed_from_array(target, target.chunks, spec=x.spec)
    stored = reblocked(stored, cuts_of(x))
    if not (is_packed(x.dtype) or x.dtype.kind == "O"):
        return stored.astype(x.dtype) if x.dtype == bfloat16 else stored
    decode = partial(from_bytes, dtype=x.dtype) if is_packed(x.dtype) else from_text
    return pointwise("persist", decode, stored, dtype=x.dtype, traits=PURE)


def _leased_array(x: Lazy, leases: list["Lease"]) -> Any:
    """A new Zarr array for the values of `x`. Its lease is added to `leases`."""
    spec, name = x.spec, f"persisted-{uuid.uuid4().hex}"
    is_shared = spec.intermediate_store is not None
    folder = f"{work_dirs.work_dir_of(spec)}/{work_dirs.owned(name)}"
    target = LazyZarrArray(
        spec.intermediate_store if is_shared else folder,
        x.shape,
        x.dtype,
        fitted_chunks(chunk_shape(x), x.shape),
        path=name if is_shared else None,
        storage_options=spec.storage_options,
        compressors=spec.zarr_compressor,
    )
    if is_local(target):
        target.store = as_store(os.path.abspath(str(target.store)))
    leases.append(Lease(target))
    storage.create(target, scratch=True)
    array: Any = Fields(target.open()) if x.dtype.fields else target.open()
    vars(array)["_torchcubed_lease"] = leases[-1]
    return array


def _is_xarrays(value: Any) -> bool:
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return "xarray" in packages and hasattr(value, "chunksizes")


def _lazy_variables(value: Any) -> list[Any]:
    if not _is_xarrays(value):
        return []
    if hasattr(type(value), "subtree"):  # a DataTree
        variables = [each for node in value.subtree for each in node.variables.values()]
    elif hasattr(type(value), "data_vars"):  # a Dataset
        variables = list(value.variables.values())
    elif hasattr(type(value), "coords"):  # a DataArray
        variables = [value.variable, *value.coords.variables.values()]
    else:
        variables = [value]
    # Asking a variable that has no chunks for its data would load it.
    lazy = (v for v in variables if v.chunks is not None and isinstance(v.data, CoreArray))
    return list({id(each): each for each in lazy}.values())


# Persisted values, which are deleted once nothing in the process that made them can read them.


_held: weakref.WeakValueDictionary[str, "Lease"] = weakref.WeakValueDictionary()


class Lease:
    """Keeps persisted values in the work directory for as long as it is alive.

    The opened Zarr array holds the lease, and every plan that reads the values holds that array.
    """

    def __init__(self, target: LazyZarrArray) -> None:
        self.name = name_of(target)
        self._directory = self.name if is_local(target) else None
        self._ending = weakref.finalize(self, _delete, target, os.getpid())
        _held[self.name] = self

    def end(self) -> None:
        self._ending()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of an array, such as xarray's deep ones, shares the lease.
        return _rejoin, (self.name, self._directory)


class _Borrowed(tuple[str, str | None]):
    """Stands for a lease in another process, and is the lease again when it is sent back."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, tuple(self)


def _rejoin(name: str, directory: str | None) -> Any:
    if directory is not None and not os.path.isdir(directory):
        raise FileNotFoundError(
            f"The persisted array in {directory} is gone, or this machine can't see it. It lasts "
            "only while the process that persisted it holds it: use to_zarr to keep a result"
        )
    return _held.get(name) or _Borrowed((name, directory))


def _delete(target: LazyZarrArray, owner: int) -> None:
    if os.getpid() != owner:  # a forked child
        return
    if is_loop_running() and not is_local(target):
        # The collector may have called from zarr's own event loop, which can't wait for itself.
        threading.Thread(target=storage.delete, args=(target,)).start()
    else:
        storage.delete(target)


@atexit.register
def _end_all() -> None:
    """Runs before zarr stops its event loop, because it is registered later."""
    for lease in list(_held.values()):
        lease.end()
