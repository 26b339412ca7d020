"""Which Zarr arrays can be read and written directly, and where and how their chunks are stored."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore

from torchcubed.chunks import files
from torchcubed.chunks.compressors import compressor_for
from torchcubed.chunks.encoding import ChunkEncoding
from torchcubed.chunks.regions import Shape
from torchcubed.chunks.shards import ABSENT, ShardEncoding

PLAIN_KINDS = "biufcmM"

# The attribute that marks an array as torchcubed's own, for whichever process opens it.
SCRATCH = "torchcubed_scratch"

_Codec = tuple[str, dict[str, Any]]


def directory_of(array: zarr.Array) -> str | None:
    root = root_directory(array.store) if files.SUPPORTED and type(array) is zarr.Array else None
    return None if root is None else os.path.join(root, array.path, "")


def root_directory(store: Any) -> str | None:
    """The folder of a plain local store. None for a subclass or wrapper, which may do anything."""
    if type(store) is LocalStore:
        return str(store.root)
    if type(store) is FsspecStore:
        from fsspec.implementations.local import LocalFileSystem  # there, as the store exists

        system: Any = getattr(store.fs, "sync_fs", None)
        if type(system) is LocalFileSystem:
            return str(system._strip_protocol(store.path))
    return None


def is_scratch(array: zarr.Array) -> bool:
    return SCRATCH in array.metadata.attributes


def stored_chunks(array: zarr.Array) -> Shape | None:
    """The shape of what one key holds, be it a chunk or a shard. None if the grid is irregular."""
    if array.metadata.zarr_format == 2:
        return array.chunks
    return getattr(array.metadata.chunk_grid, "chunk_shape", None)


def stored_lengths(array: Any) -> Any:
    """`stored_chunks`, or for an irregular grid the length of each along every axis."""
    chunks = stored_chunks(array)
    return array.write_chunk_sizes if chunks is None else chunks


def read_lengths(array: Any) -> Any:
    """The shape of a chunk, also within a shard, or for an irregular grid the length of each."""
    try:
        return array.chunks
    except NotImplementedError:
        return array.read_chunk_sizes


def config_of(array: zarr.Array) -> Any:
    inner: Any = array._async_array
    config = inner.config if hasattr(inner, "config") else inner._config  # private in early 3.1
    return replace(config, write_empty_chunks=True) if is_scratch(array) else config


def codecs_of(array: zarr.Array) -> list[_Codec]:
    """The name and configuration of each, in the order of encoding and the terms of format 3."""
    metadata: Any = array.metadata
    if metadata.zarr_format == 3:
        return _named([codec.to_dict() for codec in metadata.codecs])
    codecs: list[_Codec] = []
    if metadata.order == "F":
        codecs.append(("transpose", {"order": range(array.ndim)[::-1]}))
    codecs.append(("bytes", {"endian": "big" if array.dtype.str[0] == ">" else "little"}))
    for codec in (*(metadata.filters or ()), metadata.compressor):
        if codec is not None:
            codecs.append((codec.codec_id, codec.get_config()))
    return codecs


def encoding_of(array: zarr.Array) -> ChunkEncoding | ShardEncoding | None:
    """How to encode an array's chunks directly, or None to leave its layout to zarr."""
    metadata: Any = array.metadata
    config = config_of(array)
    shape, dtype = stored_chunks(array), array.dtype
    if shape is None or 0 in shape or dtype.kind not in PLAIN_KINDS:
        return None
    if not getattr(config, "read_missing_chunks", True):
        return None
    fill, keep_empty = metadata.fill_value, config.write_empty_chunks
    if fill is None:  # format 2 leaves a missing chunk undefined for other readers
        fill, keep_empty = metadata.dtype.default_scalar(), True
    codecs = codecs_of(array)
    if [name for name, _ in codecs] == ["sharding_indexed"]:
        return _shard_encoding(codecs[0][1], shape, dtype, fill, keep_empty)
    return _chunk_encoding(codecs, shape, dtype, fill, keep_empty)


def _named(codecs: Sequence[dict[str, Any]]) -> list[_Codec]:
    return [
        (codec["name"].removeprefix("numcodecs."), codec.get("configuration") or {})
        for codec in codecs
    ]


def _chunk_encoding(
    codecs: list[_Codec], shape: Shape, dtype: np.dtype[Any], fill: Any, keep_empty: bool
) -> ChunkEncoding | None:
    rest = list(codecs)
    axes = tuple(range(len(shape)))
    while rest[0][0] == "transpose":
        axes = tuple(axes[axis] for axis in rest.pop(0)[1]["order"])
    name, config = rest.pop(0)
    if name != "bytes":
        return None
    dtype = dtype.newbyteorder(">" if config.get("endian") == "big" else "<")
    compressor = compressor_for(*rest[0], dtype.itemsize) if rest else None
    if compressor is not None:
        rest.pop(0)
    if rest not in ([], [("crc32c", {})]):
        return None
    return ChunkEncoding(shape, dtype, axes, compressor, bool(rest), fill, keep_empty)


def _shard_encoding(
    config: dict[str, Any], shape: Shape, dtype: np.dtype[Any], fill: Any, keep_empty: bool
) -> ShardEncoding | None:
    chunks = tuple(config["chunk_shape"])
    inner = _chunk_encoding(_named(config["codecs"]), chunks, dtype, fill, keep_empty)
    counts = [length // chunk for length, chunk in zip(shape, chunks, strict=True)]
    index_codecs = _named(config["index_codecs"])
    index = _chunk_encoding(index_codecs, (*counts, 2), np.dtype(np.uint64), ABSENT, True)
    if inner is None or index is None or index.compressed:
        return None
    return ShardEncoding(shape, inner, index, config["index_location"] == "start")
