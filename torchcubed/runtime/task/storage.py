"""Cubed's arrays as tasks read and write them: stored, virtual, or inside xarray's wrappers."""

import copy
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import zarr
from zarr.core.sync import sync
from zarr.errors import ContainsArrayError, UnstableSpecificationWarning

from torchcubed.chunks import objects_as_text, values
from torchcubed.chunks.encoding import Allocate
from torchcubed.chunks.layout import SCRATCH, is_scratch
from torchcubed.chunks.packed_records import bytes_dtype, from_bytes, is_kept_as_bytes, to_bytes
from torchcubed.chunks.regions import shape_of
from torchcubed.chunks.stored import StoredArray
from torchcubed.chunks.values import map_fields
from torchcubed.compat.internals import (
    LazyZarrArray,
    VirtualEmptyArray,
    VirtualFullArray,
    VirtualOffsetsArray,
    get_storage_name,
    open_if_lazy_zarr_array,
)
from torchcubed.compat.stores import SlottedArray, is_local
from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import torch_holds
from torchcubed.devices.quiet import ignoring_warnings
from torchcubed.kernels import record
from torchcubed.plan.grid import Coords, Region
from torchcubed.plan.steps import Variable


class Storage:
    """An open array. A structured one is a Zarr group of fields, and its chunks are dicts."""

    def __init__(self, target: Any) -> None:
        opening: Any = _Encoded if _is_encoded(target) else open_if_lazy_zarr_array
        self.array = opening(target)
        has_slots = isinstance(target, SlottedArray) and opening is not _Encoded
        self._slots = target if has_slots else None
        self.is_group = isinstance(self.array, dict)
        arrays = dict(self.array.items()) if self.is_group else {None: self.array}
        self.fields: dict[Any, Any] = {
            field: StoredArray(array, checks_marks=True)
            if isinstance(array, zarr.Array)
            else _Foreign(array)
            for field, array in arrays.items()
        }
        self.direct = all(each.direct for each in self.fields.values())
        self.compressed = any(each.compressed for each in self.fields.values())

    def read(self, region: Region, allocate: Allocate = host_array) -> Any:
        if self._slots is not None and len(chunks := self._slots.grid.within(region)) > 1:
            return self._read_slots(region, chunks, allocate)
        region = self._placed(region)
        parts = {field: each.read(region, allocate) for field, each in self.fields.items()}
        return parts if self.is_group else parts[None]

    def read_into(self, region: Region, out: np.ndarray) -> None:
        """`read`, with no copy if the region is decoded as one contiguous array."""
        unused = [out]

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
            fits = unused and (shape, dtype) == (out.shape, out.dtype) and out.flags.c_contiguous
            return unused.pop() if fits else host_array(shape, dtype)

        out[...] = self.read(region, allocate)  # NumPy skips assigning an array to itself

    async def read_async(self, region: Region, allocate: Allocate) -> Any:
        """`read`, for zarr's event loop. Every field must be a `StoredArray`."""
        region, fields = self._placed(region), self.fields.items()
        parts = {field: await each.read_async(region, allocate) for field, each in fields}
        return parts if self.is_group else parts[None]

    def write(self, region: Region, data: Any) -> None:
        if self._slots is not None:
            region, data = _filling(self._placed(region), data, self._slots.chunks)
        if self.is_group:
            for field, each in self.fields.items():
                each.write(region, data[field])
            return
        if isinstance(data, dict):
            records = np.empty([part.stop - part.start for part in region], self.array.dtype)
            for field, part in data.items():
                records[field] = part
            data = records
        self.fields[None].write(region, data)

    def _read_slots(self, region: Region, chunks: dict[Coords, Region], allocate: Allocate) -> Any:
        """A region that is several whole chunks of an array with uneven ones."""
        assert self._slots is not None
        parts = {}
        for field, each in self.fields.items():
            for coords, place in chunks.items():
                chunk = each.read(self._placed(self._slots.grid.region(coords)), host_array)
                if field not in parts:
                    parts[field] = allocate(shape_of(region), chunk.dtype)
                parts[field][place] = chunk
        return parts if self.is_group else parts[None]

    def _placed(self, region: Region) -> Region:
        return region if self._slots is None else self._slots.slot_of(region)


def _filling(region: Region, data: Any, units: tuple[int, ...]) -> tuple[Region, Any]:
    """A chunk padded to fill its slot, since writing a part of a stored chunk reads it first."""
    slot = tuple(slice(r.start, -(-r.stop // n) * n) for r, n in zip(region, units, strict=True))

    def padded(part: np.ndarray) -> np.ndarray:
        filled = np.zeros(shape_of(slot), part.dtype)
        filled[tuple(map(slice, part.shape))] = part
        return filled

    return slot, data if slot == region else map_fields(padded, data)


class _Foreign:
    """An array of another of Cubed's storage libraries, such as TensorStore, or NumPy's."""

    def __init__(self, array: Any) -> None:
        self.direct = isinstance(array, np.ndarray)
        self.compressed = not self.direct
        self._array = array

    def read(self, region: Region, allocate: Allocate) -> np.ndarray:
        return np.asarray(self._array[region])

    def write(self, region: Region, data: np.ndarray) -> None:
        self._array[region] = data


class _Encoded:
    """An array of the work directory whose dtype Zarr lacks: objects, packed records, bfloat16."""

    def __init__(self, target: LazyZarrArray) -> None:
        self._stored, self._dtype = Storage(_as_encoded(target)), np.dtype(target.dtype)

    def __getitem__(self, region: Region) -> np.ndarray:
        stored = self._stored.read(region)
        if is_kept_as_bytes(self._dtype):
            return from_bytes(stored, self._dtype)
        return objects_as_text.from_text(stored)

    def __setitem__(self, region: Region, data: np.ndarray) -> None:
        encode = to_bytes if is_kept_as_bytes(self._dtype) else objects_as_text.to_text
        self._stored.write(region, encode(data))


def _is_encoded(target: Any) -> bool:
    if type(target) not in (LazyZarrArray, SlottedArray):
        return False
    return np.dtype(target.dtype).kind == "O" or is_kept_as_bytes(np.dtype(target.dtype))


def _as_encoded(target: LazyZarrArray) -> LazyZarrArray:
    twin = copy.copy(target)
    dtype = np.dtype(target.dtype)
    twin.dtype = bytes_dtype(dtype) if is_kept_as_bytes(dtype) else objects_as_text.TEXT
    return twin


def create(target: LazyZarrArray, *, scratch: bool, as_cubed_would: bool = False) -> None:
    """Create an array unless it is there.

    A `scratch` array is torchcubed's own, and reading a chunk that it lacks is an error. It is read
    once or twice and thrown away. On a local disk, compressing it would cost more than it saves, so
    that is done only if the Spec names a compressor, or `as_cubed_would`.
    """
    target = _as_encoded(target) if _is_encoded(target) else target
    # One field at a time, since Cubed stops at the first that an interrupted try has left.
    for field, (dtype, *_) in (target.dtype.fields or {}).items():
        part = copy.copy(target)
        part.dtype, part.path = dtype, f"{target.path or ''}/{field}"
        create(part, scratch=scratch, as_cubed_would=as_cubed_would)
    if target.dtype.fields:
        return
    compressor = target.kwargs.get("compressors", target.kwargs.get("compressor"))
    is_plain = scratch and is_local(target) and get_storage_name() == "zarr-python-v3"
    # The array may be there from an earlier computation, or from an earlier try of this task.
    with suppress(ContainsArrayError), _quietly(scratch and target.dtype.kind in "SUV"):
        if is_plain and not as_cubed_would and compressor in ("auto", "default", None):
            zarr.create_array(
                target.store,
                name=target.path,
                shape=target.shape,
                dtype=target.dtype,
                chunks=target.chunks,
                compressors=None,
                attributes={SCRATCH: True},
            )
        else:
            array = target.create(mode="a")
            if scratch and isinstance(array, zarr.Array) and not is_scratch(array):
                array.attrs[SCRATCH] = True


def delete(target: LazyZarrArray) -> None:
    """Delete a scratch array, if it is there. A failure is worth a warning, and not a result."""
    if is_local(target):
        shutil.rmtree(os.path.join(str(target.store), target.path or ""), ignore_errors=True)
        return
    try:
        opened: Any = (_as_encoded(target) if _is_encoded(target) else target).open()
        array = next(iter(opened.values())) if isinstance(opened, dict) else opened
        if isinstance(array, zarr.Array) and array.store.supports_deletes:
            path = array.path.rpartition("/")[0] if isinstance(opened, dict) else array.path
            sync(array.store.delete_dir(path))
    except (FileNotFoundError, KeyError):  # never created, or not with all of its fields
        pass
    except Exception as error:  # each store has errors of its own
        warnings.warn(f"Can't delete {target.store}/{target.path or ''}: {error}", stacklevel=1)


@contextmanager
def _quietly(is_scratch_text: bool) -> Iterator[None]:
    """zarr warns that other libraries may not read fixed-width text, but none reads scratch."""
    if not is_scratch_text:
        yield
        return
    with ignoring_warnings(UnstableSpecificationWarning):
        yield


# Chunks of Cubed's virtual arrays, which are made rather than read.


def virtual_chunk(variable: Variable, coords: Coords, device: torch.device) -> Any:
    target = variable.target
    if isinstance(target, VirtualOffsetsArray):
        # Cubed only calls `int` on it, which must not wait for a device.
        offset = 0
        for index, count in zip(coords, variable.grid.counts, strict=True):
            offset = offset * count + index
        return offset
    if isinstance(target, VirtualEmptyArray):
        element = np.zeros((), variable.dtype)
    elif isinstance(target, VirtualFullArray):
        element = np.full((), target.fill_value, variable.dtype)
    else:
        return values.from_host(np.asarray(target[variable.grid.region(coords)]), device)
    if not torch_holds(variable.dtype):
        return np.broadcast_to(element, variable.grid.shape(coords))
    return record.broadcast(record.constant(element.flat[0], device), variable.grid.shape(coords))


# Direct reads for a Zarr array that reaches Cubed inside a wrapper, as xarray's do.


# Makes something once for the computation, given a key and how to make it.
Once = Callable[[Any, Callable[[], Any]], Any]
_once: ContextVar[Once | None] = ContextVar("torchcubed_direct_reads", default=None)


@contextmanager
def reading_directly(once: Once | None) -> Iterator[None]:
    token = _once.set(once)
    try:
        yield
    finally:
        _once.reset(token)


def direct_getitem(original: Callable[..., Any], array: zarr.Array, selection: Any) -> Any:
    """`zarr.Array.__getitem__`, unchanged except inside `reading_directly`."""
    once = _once.get()
    if once is None or not _is_region(selection, array.ndim):
        return original(array, selection)
    # The array is kept too, so that no other can take its id.
    _, stored = once(("zarr", id(array)), lambda: (array, StoredArray(array, checks_marks=True)))
    bounds = [part.indices(length) for part, length in zip(selection, stored.shape, strict=True)]
    with reading_directly(None):  # some layouts are read through `__getitem__` again
        return stored.read(tuple(slice(start, max(start, stop)) for start, stop, _ in bounds))


def _is_region(selection: Any, ndim: int) -> bool:
    return (
        isinstance(selection, tuple)
        and len(selection) == ndim > 0
        and all(isinstance(part, slice) and part.step in (None, 1) for part in selection)
    )
