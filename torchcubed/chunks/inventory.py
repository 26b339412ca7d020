"""Which chunks of an array are in its store."""

import asyncio
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, StorePath, WrapperStore

from torchcubed.chunks.layout import codecs_of, directory_of, stored_lengths
from torchcubed.chunks.regions import Region
from torchcubed.chunks.shards import ABSENT

_NUMBER = re.compile("[0-9]+")
_INDEX_ENTRY, _CHECKSUM = 16, 4
_ASKED_AT_ONCE = 48


def has_chunks(array: zarr.Array, wanted: Sequence[range]) -> bool:
    return bool(present_chunks(array, wanted).all())


def present_chunks(array: zarr.Array, wanted: Sequence[range]) -> np.ndarray:
    """For each chunk or shard at these indices, whether it is there, a shard with all its chunks.

    Keys are looked at one by one, since a count would include stray files.
    """
    return sync(_present(array, wanted))


def forget_listing(folder: StorePath) -> None:
    """fsspec keeps what it has listed, and so would miss what other processes have done since."""
    store = folder.store
    while isinstance(store, WrapperStore):
        store = store._store
    if isinstance(store, FsspecStore):
        store.fs.invalidate_cache(f"{store.path}/{folder.path}".rstrip("/"))


def is_blank(array: zarr.Array) -> bool:
    """Whether its folder holds nothing that could be a chunk."""

    async def look() -> bool:
        async for name in array.store.list_dir(array.path):
            if name != "zarr.json" and not name.startswith("."):
                return False
        return True

    forget_listing(array.store_path)
    return sync(look())


def keys_in(array: zarr.Array, region: Region) -> Iterator[str]:
    """The key of each chunk or shard that holds a part of the region, in C order."""
    ranges = []
    for lengths, part in zip(stored_lengths(array), region, strict=True):
        ends = [part.start, part.stop - 1]
        if isinstance(lengths, int):
            first, last = (end // max(lengths, 1) for end in ends)
        else:
            first, last = np.searchsorted(np.cumsum(lengths), ends, "right")
        ranges.append(range(first, last + 1) if part.start < part.stop else range(0))
    return map(array.metadata.encode_chunk_key, itertools.product(*ranges))


def has_any_chunk(array: zarr.Array, region: Region) -> bool:
    """Asks for the region's own keys, as a listing would go through those of the whole array."""
    keys, directory = keys_in(array, region), directory_of(array)

    async def ask() -> bool:
        while batch := list(itertools.islice(keys, _ASKED_AT_ONCE)):
            if any(await asyncio.gather(*((array.store_path / key).exists() for key in batch))):
                return True
        return False

    if is_blank(array):
        return False
    return any(os.path.exists(directory + key) for key in keys) if directory else sync(ask())


async def _present(array: zarr.Array, wanted: Sequence[range]) -> np.ndarray:
    prefix, directory = f"{array.path}/".lstrip("/"), directory_of(array)
    name, config = codecs_of(array)[0]
    sharding = config if name == "sharding_indexed" else None
    present = np.zeros(tuple(map(len, wanted)), bool)
    async for path in array.store.list_prefix(prefix):
        key = path.removeprefix(prefix)
        coords = tuple(map(int, _NUMBER.findall(key)))[: array.ndim]
        if len(coords) < array.ndim or array.metadata.encode_chunk_key(coords) != key:
            continue
        if not all(index in axis for index, axis in zip(coords, wanted, strict=True)):
            continue
        if directory and not os.path.getsize(directory + key):  # as a loss of power leaves it
            continue
        place = tuple(index - axis.start for index, axis in zip(coords, wanted, strict=True))
        present[place] = sharding is None or await _is_full(array, key, coords, sharding)
    return present


async def _is_full(
    array: zarr.Array, key: str, coords: tuple[int, ...], sharding: dict[str, Any]
) -> bool:
    """False also where the shard's index can't be made out: writing it again does no harm."""
    shard = getattr(array.metadata.chunk_grid, "chunk_shape", None)
    chunk, codecs = sharding["chunk_shape"], [each["name"] for each in sharding["index_codecs"]]
    if shard is None or codecs not in (["bytes"], ["bytes", "crc32c"]):
        return False
    counts = [outer // inner for outer, inner in zip(shard, chunk, strict=True)]
    size = _INDEX_ENTRY * math.prod(counts) + _CHECKSUM * (len(codecs) - 1)
    is_first = sharding["index_location"] == "start"
    request = RangeByteRequest(0, size) if is_first else SuffixByteRequest(size)
    encoded = await (array.store_path / key).get(default_buffer_prototype(), request)
    if encoded is None or len(encoded) != size:
        return False
    index = np.frombuffer(encoded.to_bytes(), np.uint64, 2 * math.prod(counts)).reshape(*counts, 2)
    # A shard at the array's edge has no chunks beyond it.
    within = [
        slice(math.ceil((length - at * outer) / inner))
        for length, at, outer, inner in zip(array.shape, coords, shard, chunk, strict=True)
    ]
    return bool((index[tuple(within)] != ABSENT).all())
