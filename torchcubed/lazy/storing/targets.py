"""The array that a source is written to: one that is there already, or one still to be made."""

import os
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath
from zarr.storage._common import make_store_path

from torchcubed.chunks.draft_store import DraftStore, placed
from torchcubed.chunks.layout import read_lengths, root_directory, stored_lengths
from torchcubed.chunks.packed_records import is_packed
from torchcubed.compat.internals import (
    ArrayMetadata,
    LazyZarrArray,
    ZarrV3ArrayGroup,
    is_storage_array,
)
from torchcubed.compat.stores import zarr_store
from torchcubed.lazy.build import Lazy, chunk_shape, fitted_chunks

# The arguments of `zarr.create_array` that say how the values are stored.
LAYOUT_OPTIONS = (
    "chunk_key_encoding",
    "chunks",
    "compressors",
    "dimension_names",
    "fill_value",
    "filters",
    "order",
    "serializer",
    "shards",
    "zarr_format",
)
ZARR_OPTIONS = (*LAYOUT_OPTIONS, "attributes", "config", "storage_options")
REPLACE = "Pass overwrite=True to torchcubed.lazy.to_zarr to replace it, or choose another path"


class NewArray(LazyZarrArray):
    """An array that a write makes, with zarr's own `options`. Its metadata is stored last."""

    def __init__(self, x: Lazy, store: Any, path: str | None, options: dict[str, Any]) -> None:
        if is_packed(x.dtype):
            raise TypeError(
                f"Zarr cannot hold a field that has a shape or fields of its own, as in {x.dtype}: "
                "store each field as an array of its own"
            )
        self.options = dict(options)
        chunks = _chunks_for(x, self.options.pop("chunks", None), options.get("shards"))
        # Made in memory, so that zarr checks the options before anything is written.
        dtype = next(iter(x.dtype.fields.values()))[0] if x.dtype.fields else x.dtype
        self.example = zarr.create_array(
            MemoryStore(), shape=x.shape, dtype=dtype, chunks=chunks, **self.options
        )
        super().__init__(store, x.shape, x.dtype, read_lengths(self.example), path=path)
        self._zarrs_chunks = chunks
        self.opened: Any = None  # what tasks write to, from when a computation starts

    def draft(self, draft: DraftStore, root: StorePath) -> Any:
        """Put the metadata in the draft, and return an array that writes chunks below `root`."""

        def create(dtype: Any, place: StorePath) -> zarr.Array:
            options = {"shape": self.shape, "chunks": self._zarrs_chunks, **self.options}
            return placed(zarr.create_array(draft, name=place.path, dtype=dtype, **options), place)

        if fields := self.dtype.fields:
            return Fields({name: create(each[0], root / name) for name, each in fields.items()})
        return create(self.dtype, root)

    def create(self, mode: Any = "w-") -> Any:
        return self.opened

    def open(self) -> Any:
        return super().open() if self.opened is None else self.opened


class Rectilinear(LazyZarrArray):
    """Shows Cubed an existing array whose chunks differ in size, and so has no `chunks`."""

    def __init__(self, array: zarr.Array) -> None:
        super().__init__(array.store, array.shape, array.dtype, read_lengths(array), array.path)
        self._array = array

    def create(self, mode: Any = "w-") -> zarr.Array:
        return self._array

    def open(self) -> zarr.Array:
        return self._array


class Fields(ZarrV3ArrayGroup, ArrayMetadata):
    """An existing structured array, with the sizes that Cubed's plans ask of it."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        first = next(iter(arrays.values()))
        dtype = np.dtype([(field, each.dtype) for field, each in arrays.items()])
        super().__init__(first.shape, dtype, first.chunks)
        self.update(arrays)


def is_array(target: Any) -> bool:
    return isinstance(target, zarr.Array) or is_storage_array(target)


def arrays_in(target: Any) -> list[Any]:
    """The array itself, or one for each field of a structured one."""
    return list(target.values()) if isinstance(target, dict) else [target]


def stored_as(target: Any) -> Any:
    """The lengths of what one key holds, be it a chunk or a shard, as `Grid.of` takes them."""
    first = target.example if isinstance(target, NewArray) else arrays_in(target)[0]
    return stored_lengths(first) if isinstance(first, zarr.Array) else first.chunks


def name_of(target: Any) -> str:
    first = arrays_in(target)[0]
    return f"{getattr(first, 'store', first)}/{getattr(first, 'path', '') or ''}".rstrip("/")


def place_of(store: Any, path: str | None, storage_options: Any = None) -> StorePath:
    """Where an open array or group is, or a path within whatever zarr takes for a store."""
    if isinstance(store, Fields):
        first = arrays_in(store)[0]
        return StorePath(first.store, first.path.rpartition("/")[0])
    store = zarr_store(getattr(store, "store_path", store), storage_options)
    if isinstance(store, os.PathLike) or (isinstance(store, str) and "://" not in store):
        store = LocalStore(os.fspath(store))  # not opened, as that would make its directory
    place = StorePath(store) if isinstance(store, LocalStore) else sync(make_store_path(store))
    if type(place.store) is FsspecStore and (root := root_directory(place.store)):
        # fsspec's local file system makes no directories.
        place = StorePath(LocalStore(root, read_only=place.store.read_only), place.path)
    return place / (path or "")


def found_at(store: Any, path: str | None) -> Any:
    """The array, or the group of a structured array's fields, that is there. None for nothing."""
    try:
        node = zarr.open(zarr_store(store), mode="r+", path=path)
    except FileNotFoundError:
        return None
    if isinstance(node, zarr.Array):
        return node
    # Consolidated metadata may be older than the members.
    return zarr.open_group(node.store_path, mode="r+", use_consolidated=False)


def as_array(found: Any, dtype: np.dtype[Any]) -> Any:
    """What `found_at` gave, as an array. None for a group that lacks some of the dtype's fields."""
    if not isinstance(found, zarr.Group):
        return found
    members: dict[str, Any] = dict(found.members())
    names = dtype.names or ()
    are_fields = all(key in names and isinstance(each, zarr.Array) for key, each in members.items())
    if not (names and are_fields) or len({(a.shape, a.chunks) for a in members.values()}) > 1:
        raise ValueError(
            f"{name_of(found)} holds a Zarr group, which an array never replaces. "
            "Name an array inside the group with path=, or choose another place"
        )
    if len(members) < len(names):  # its creation was interrupted
        return None
    return Fields({field: members[field] for field in names})


def check_layout(found: Any, wanted: NewArray, options: Any) -> None:
    """An existing array must be stored as those of the `options` ask that concern its layout."""
    array = arrays_in(found)[0]
    for option in LAYOUT_OPTIONS:
        if option in options:
            has, asked = _setting(array, option), _setting(wanted.example, option)
            if has != asked:
                raise ValueError(
                    f"{name_of(found)} holds an array with {option}={has}, not {asked}. {REPLACE}"
                )


def configured(array: Any, options: dict[str, Any]) -> Any:
    if options.get("config") is None or not isinstance(array, zarr.Array):
        return array
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, options["config"]))


def _setting(array: zarr.Array, option: str) -> str:
    if option == "chunks":
        return str(read_lengths(array))
    return str(getattr(array, option, getattr(array.metadata, option, None)))


def _chunks_for(x: Lazy, chunks: Any, shards: Any) -> Any:
    """The source's own, unless others are asked for or its own don't divide the shards."""
    if chunks is None:
        own = fitted_chunks(chunk_shape(x), x.shape)
        if isinstance(shards, tuple | list) and all(isinstance(each, int) for each in shards):
            pairs = zip(own, shards, strict=False)
            return tuple(shard if shard % ours else ours for ours, shard in pairs)
        return own
    if isinstance(chunks, int):
        chunks = (chunks,) * x.ndim
    if isinstance(chunks, str):
        return chunks
    if len(chunks) != x.ndim:
        raise ValueError(f"chunks={chunks} needs one length for each axis of shape {x.shape}")
    pairs = zip(chunks, x.shape, strict=True)
    return tuple(max(length, 1) if each in (-1, None) else each for each, length in pairs)
