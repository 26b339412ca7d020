"""Zarr layouts as people have them, and ways to make and compare arrays in them."""

import asyncio
import math
import warnings

import numcodecs
import numpy as np
import zarr
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)
from zarr.core.sync import sync

SHAPE = (11, 9, 7)
CHUNKS = (4, 6, 4)


def v2(compressor=None, **options):
    return {"zarr_format": 2, "compressors": compressor, **options}


def v3(*compressors, **options):
    return {"zarr_format": 3, "compressors": compressors, **options}


def sharded(*codecs, **options):
    return v3(serializer=ShardingCodec(chunk_shape=(2, 3, 4), codecs=codecs, **options))


def wrapped(name, **config):
    return {"name": f"numcodecs.{name}", "configuration": config}


DIRECT = {
    "v2 raw": v2(),
    "v2 zstd": v2(numcodecs.Zstd(1)),
    "v2 blosc": v2(numcodecs.Blosc()),
    "v2 blosc autoshuffle": v2(numcodecs.Blosc("zstd", 3, shuffle=-1)),
    "v2 gzip": v2(numcodecs.GZip(4)),
    "v2 zlib": v2(numcodecs.Zlib(1)),
    "v2 lz4": v2(numcodecs.LZ4()),
    "v2 fortran": v2(order="F"),
    "v2 fortran blosc": v2(numcodecs.Blosc(), order="F"),
    "v2 big-endian": v2(dtype=">f4"),
    "v2 big-endian fortran zstd": v2(numcodecs.Zstd(), dtype=">c16", order="F"),
    "v2 slashes": v2(chunk_key_encoding={"name": "v2", "separator": "/"}),
    "v3 raw": v3(),
    "v3 zstd": v3(ZstdCodec()),
    "v3 zstd checksum": v3(ZstdCodec(level=-2, checksum=True)),
    "v3 blosc": v3(BloscCodec(cname="lz4", shuffle="bitshuffle")),
    "v3 blosc odd typesize": v3(BloscCodec(typesize=7, shuffle="shuffle")),
    "v3 blosc stored": v3(BloscCodec(clevel=0)),
    "v3 gzip": v3(GzipCodec()),
    "v3 lz4": v3(wrapped("lz4")),
    "v3 zlib": v3(wrapped("zlib", level=2)),
    "v3 crc32c": v3(Crc32cCodec()),
    "v3 zstd crc32c": v3(ZstdCodec(), Crc32cCodec()),
    "v3 big-endian": v3(serializer=BytesCodec(endian="big")),
    "v3 transpose": v3(filters=[TransposeCodec(order=(1, 2, 0))]),
    "v3 two transposes": v3(
        ZstdCodec(), filters=[TransposeCodec(order=(1, 2, 0)), TransposeCodec(order=(1, 0, 2))]
    ),
    "v3 fortran in memory": v3(config={"order": "F"}),
    "v3 dots": v3(chunk_key_encoding={"name": "default", "separator": "."}),
    "v3 keys of v2": v3(chunk_key_encoding={"name": "v2", "separator": "."}),
    "shards raw": sharded(BytesCodec()),
    "shards zstd": sharded(BytesCodec(), ZstdCodec()),
    "shards index first": sharded(BytesCodec(), BloscCodec(), index_location="start"),
    "shards unchecked index": sharded(BytesCodec(), index_codecs=[BytesCodec()]),
    "shards transpose": sharded(
        TransposeCodec(order=(2, 0, 1)), BytesCodec(endian="big"), GzipCodec(), Crc32cCodec()
    ),
}

INDIRECT = {
    "v2 delta": v2(numcodecs.Zlib(), dtype="i4", filters=[numcodecs.Delta("i4")]),
    "v2 shuffle blosc": v2(numcodecs.Blosc(), filters=[numcodecs.Shuffle(4)]),
    "v2 bz2 big-endian": v2(numcodecs.BZ2(), dtype=">i2"),
    "v2 fletcher32": v2(filters=[numcodecs.Fletcher32()]),
    "v2 strings": v2(dtype=">U5"),
    "v3 strings": v3(dtype=str),
    "v3 crc32c first": v3(Crc32cCodec(), ZstdCodec()),
    "v3 crc32c of numcodecs": v3(wrapped("crc32c", location="start")),
    "v3 two compressors": v3(GzipCodec(), ZstdCodec()),
    "shards of two compressors": sharded(BytesCodec(), GzipCodec(), ZstdCodec()),
}

LAYOUTS = DIRECT | INDIRECT

# A chunk of this shape has several tiles in each of these layouts, and the last tile is short.
TILED_SHAPE = (6, 100, 96)
TILED = {
    "tiles raw": v3(),
    "tiles raw big-endian fortran": v2(dtype=">f8", order="F"),
    "tiles blosc": v2(numcodecs.Blosc(blocksize=4096)),
    "tiles blosc zstd": v3(BloscCodec(cname="zstd", clevel=1, blocksize=20_000)),
    "tiles blosc bits": v2(numcodecs.Blosc("blosclz", shuffle=2, blocksize=4096), dtype=">i4"),
    "tiles blosc stored": v3(BloscCodec(clevel=0)),
    "tiles blosc transpose": v3(
        BloscCodec(cname="lz4", typesize=7, shuffle="shuffle", blocksize=4096),
        filters=[TransposeCodec(order=(1, 2, 0))],
    ),
    "tiles in shards": v3(
        serializer=ShardingCodec(
            chunk_shape=(3, 100, 96), codecs=[BytesCodec(), BloscCodec(blocksize=8192)]
        )
    ),
}


def create(store, layout, **overrides):
    options = {"shape": SHAPE, "chunks": CHUNKS, "dtype": "f4", **layout, **overrides}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about codecs that the specification lacks
        return zarr.create_array(store, **options)


def sample(shape, dtype, seed=0):
    """Values that compress a little, and of which none is a usual fill value."""
    dtype = np.dtype(dtype)
    values = np.asarray(np.random.default_rng(seed).integers(1, 100, shape))
    if dtype.kind == "b":
        return np.asarray(values % 2 == 0)
    if dtype.kind == "c":
        values = np.asarray(values + 1j / values)
    return values.astype(dtype)


def stale(shape, dtype):
    """An allocator whose memory was used before."""
    return np.full(math.prod(shape) * dtype.itemsize, 0xA5, np.uint8).view(dtype).reshape(shape)


def everything(shape):
    return tuple(slice(0, length) for length in shape)


def random_selection(shape, rng):
    """Along each axis everything, a slice, or a few positions."""
    parts = []
    for length in shape:
        positions = np.unique(rng.integers(length, size=rng.integers(1, 6)))
        box = slice(int(positions[0]), int(positions[-1]) + 1)
        parts.append([slice(0, length), box, positions][rng.integers(3)])
    return tuple(parts)


def selected(values, selection):
    pairs = zip(values.shape, selection, strict=True)
    return values[np.ix_(*(np.arange(length)[part] for length, part in pairs))]


def read_async(stored, region):
    return sync(asyncio.wait_for(stored.read_async(region, stale), 60))


def chunk_files(root):
    metadata = {"zarr.json", ".zarray", ".zattrs", ".zgroup"}
    paths = (path for path in root.rglob("*") if path.is_file() and path.name not in metadata)
    return sorted(path.relative_to(root).as_posix() for path in paths)


def assert_same(actual, expected):
    """Equal in every bit, and in native byte order."""
    expected = np.asarray(expected)
    assert type(actual) is np.ndarray
    assert actual.dtype.isnative
    assert actual.shape == expected.shape
    if expected.dtype.kind in "biufcmM":
        assert actual.dtype == expected.dtype.newbyteorder("=")
        assert actual.tobytes() == expected.astype(actual.dtype).tobytes()
    else:
        assert actual.tolist() == expected.tolist()
