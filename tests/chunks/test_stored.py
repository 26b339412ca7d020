"""StoredArray against zarr, on intact stores."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest
import xarray
import zarr
import zstandard
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ZstdCodec
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from tests.chunks.layouts import (
    DIRECT,
    LAYOUTS,
    SHAPE,
    assert_same,
    chunk_files,
    create,
    everything,
    read_async,
    sample,
    stale,
    v2,
    v3,
)
from torchcubed.chunks.stored import StoredArray

REGIONS = [
    np.s_[0:4, 0:6, 0:4],  # one chunk
    np.s_[8:11, 6:9, 4:7],  # the ragged corner
    np.s_[8:11, 0:6, 0:4],  # most of a chunk, at the edge
    np.s_[5:6, 1:3, 2:3],  # a small part of one
    np.s_[0:8, 0:6, 0:4],  # two that are adjacent in memory
    np.s_[1:10, 2:8, 3:6],  # parts of all
    np.s_[3:3, 0:9, 0:7],  # nothing
]


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_what_zarr_wrote(tmp_path, name):
    array = create(tmp_path, LAYOUTS[name])
    array[:9, :, :3] = sample((9, 9, 3), array.dtype)  # some chunks are missing
    expected = array[...]
    stored = StoredArray(array)
    assert stored.direct == (name in DIRECT)
    for region in [*REGIONS, everything(SHAPE)]:
        assert_same(stored.read(region, stale), expected[region])
    assert_same(read_async(stored, REGIONS[5]), expected[REGIONS[5]])


@pytest.mark.parametrize("name", LAYOUTS)
def test_zarr_reads_what_was_written(tmp_path, name):
    array = create(tmp_path, LAYOUTS[name])
    expected = np.full(SHAPE, array.fill_value, array.dtype)
    stored = StoredArray(array)
    for seed, region in enumerate(REGIONS):
        expected[region] = data = sample(expected[region].shape, stored.dtype, seed)
        stored.write(region, data)
    np.testing.assert_array_equal(array[...], expected)
    assert len(chunk_files(tmp_path)) == 12


class LocalSubclass(LocalStore):
    pass


@pytest.fixture(params=[LocalStore, LocalSubclass], ids=["direct", "through zarr"])
def store(request, tmp_path):
    return request.param(tmp_path)


@pytest.mark.parametrize("layout", [v2(), v3(BloscCodec())], ids=["v2", "v3"])
@pytest.mark.parametrize(
    "dtype", ["?", "i1", ">u2", "i8", "f2", ">f8", "c8", "M8[ns]", ">m8[s]"], ids=str
)
def test_dtypes(store, layout, dtype):
    array = create(store, layout, shape=(5, 3), chunks=(2, 3), dtype=dtype)
    stored = StoredArray(array)
    data = sample((3, 3), stored.dtype)
    stored.write(np.s_[0:3, 0:3], data)
    assert_same(data, array[:3])
    assert_same(stored.read(np.s_[0:5, 0:3], stale), array[...])


def test_records(tmp_path):
    array = create(tmp_path, v2(), shape=(3,), chunks=(2,), dtype=[("n", ">i4"), ("total", "f8")])
    stored = StoredArray(array)
    data = np.array([(1, 2.5), (258, 3.5), (3, 4.5)], stored.dtype)
    stored.write(np.s_[0:3,], data)
    assert_same(stored.read(np.s_[0:3,]), data)
    assert array[...].tolist() == data.tolist()


@pytest.mark.parametrize("layout", [v2(), v3()], ids=["v2", "v3"])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("f4", np.nan),
        ("f8", -np.inf),
        ("f4", -0.0),
        (">f4", 1.5),
        ("f4", None),
        ("c8", complex(np.nan, 2)),
        ("u8", 2**64 - 1),
        ("i8", -(2**63)),
        ("?", True),
        ("M8[s]", np.datetime64("NaT", "s")),
        ("M8[s]", None),
    ],
)
def test_fill_values(tmp_path, layout, dtype, fill):
    create(tmp_path, layout, shape=(5,), chunks=(2,), dtype=dtype, fill_value=fill)
    with zarr.config.set({"array.write_empty_chunks": False}):  # Cubed turns it on
        array = zarr.open_array(tmp_path)
    stored = StoredArray(array)
    missing = stored.read(np.s_[0:2,], stale)
    assert_same(missing, array[:2])
    stored.write(np.s_[0:2,], missing)
    assert len(chunk_files(tmp_path)) == (array.fill_value is None)


@pytest.mark.parametrize("name", ["v3 raw", "v2 zstd", "shards index first"])
@pytest.mark.parametrize("keep", [False, True])
def test_write_empty_chunks(tmp_path, name, keep):
    array = create(tmp_path, LAYOUTS[name], fill_value=0, config={"write_empty_chunks": keep})
    array[...] = 1
    StoredArray(array).write(everything(SHAPE), np.zeros(SHAPE, "f4"))
    assert len(chunk_files(tmp_path)) == 12 * keep
    assert not array[...].any()


@pytest.mark.parametrize("values", [[-0.0, -0.0], [0.0, 1.0]])
def test_a_chunk_that_is_nearly_empty_is_written(tmp_path, values):
    array = create(tmp_path, v3(), shape=(2,), chunks=(2,), fill_value=0.0)
    data = np.array(values, "f4")
    StoredArray(array).write(np.s_[0:2,], data)
    assert_same(data, array[...])


@pytest.mark.parametrize("name", ["v2 raw", "v2 big-endian", "v2 fortran blosc", "v3 zstd"])
def test_no_dimensions(store, name):
    array = create(store, LAYOUTS[name], shape=(), chunks=(), fill_value=3)
    stored = StoredArray(array)
    assert_same(stored.read((), stale), np.float32(3))
    stored.write((), np.array(5, "f4"))
    assert array[()] == 5
    assert_same(stored.read((), stale), np.float32(5))
    assert_same(read_async(stored, ()), np.float32(5))


def test_no_elements(store, tmp_path):
    stored = StoredArray(create(store, v3(), shape=(0, 3), chunks=(1, 3)))
    stored.write(np.s_[0:0, 0:3], np.empty((0, 3), "f4"))
    assert stored.read(np.s_[0:0, 0:3]).shape == (0, 3)
    assert read_async(stored, np.s_[0:0, 0:3]).shape == (0, 3)
    assert not chunk_files(tmp_path)


@pytest.mark.parametrize(
    ("open_store", "direct"),
    [
        (LocalStore, True),
        (lambda path: FsspecStore.from_url(f"file://{path}", {"auto_mkdir": True}), True),
        (lambda path: FsspecStore.from_url(f"memory://{path}"), False),
        (lambda path: WrapperStore(LocalStore(path)), False),
        (LocalSubclass, False),
        (lambda path: MemoryStore(), False),
        (lambda path: ZipStore(path, mode="w"), False),
    ],
    ids=["local", "fsspec local", "fsspec memory", "wrapper", "subclass", "memory", "zip"],
)
def test_stores(tmp_path, open_store, direct):
    with open_store(tmp_path / "données 日本 100%") as store:
        array = create(store, v3(), name="a group/ñ")
        stored = StoredArray(array)
        assert stored.direct == direct
        assert stored.compressed != direct
        data = sample(SHAPE, "f4")
        stored.write(everything(SHAPE), data)
        assert_same(data, array[...])
        assert_same(stored.read(REGIONS[5]), data[REGIONS[5]])


@pytest.mark.skipif(not hasattr(zarr.Array, "read_chunk_sizes"), reason="needs a newer zarr")
def test_rectilinear_grid(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = create(tmp_path, v3(), shape=(6, 4), chunks=[[1, 2, 3], [3, 1]])
        stored = StoredArray(array)
        data = sample((6, 4), "f4")
        stored.write(np.s_[0:6, 0:4], data)
        assert not stored.direct
        assert_same(stored.read(np.s_[1:5, 2:4]), data[1:5, 2:4])


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_opens_what_was_written(tmp_path, zarr_format):
    template = xarray.Dataset({"t": (("y", "x"), np.zeros((5, 4)))})
    encoding = {"t": {"chunks": (2, 3)}}
    template.to_zarr(tmp_path, zarr_format=zarr_format, encoding=encoding, consolidated=False)
    stored = StoredArray(zarr.open_array(tmp_path, path="t"))
    data = sample((5, 4), "f8")
    stored.write(np.s_[0:5, 0:4], data)
    assert stored.direct
    assert_same(xarray.open_zarr(tmp_path, chunks=None, consolidated=False).t.values, data)


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("name", ["v3 raw", "v3 crc32c", "v2 big-endian", "v2 fortran blosc"])
def test_data_is_neither_kept_nor_changed(tmp_path, local, name):
    array = create(tmp_path if local else MemoryStore(), LAYOUTS[name])
    stored, region = StoredArray(array), REGIONS[0]
    original = sample((4, 6, 4), "f4")
    for data in (original[::-1], np.broadcast_to(original[0], (4, 6, 4)), original.copy()):
        expected = data.copy()
        stored.write(region, data)
        assert_same(data, expected)
        assert_same(stored.read(region), expected)
    data[...] = -1
    stored.read(region)[...] = -2
    assert_same(original, array[region])


def test_data_of_another_shape_is_refused(store):
    with pytest.raises(ValueError, match=r"\(4, 6, 1\).*\(4, 6, 4\)"):
        StoredArray(create(store, v3())).write(REGIONS[0], np.ones((4, 6, 1), "f4"))


@pytest.mark.parametrize("name", ["v3 zstd", "shards zstd"])
def test_threads_that_share_a_chunk_lose_nothing(store, name):
    array = create(store, LAYOUTS[name])
    stored, data = StoredArray(array), sample(SHAPE, "f4")
    rows = [np.s_[i : i + 1, j : j + 1, 0:4] for i in range(4) for j in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda region: stored.write(region, data[region]), rows))
    assert_same(data[REGIONS[0]], array[REGIONS[0]])


@pytest.mark.parametrize(
    "codecs",
    [(ZstdCodec(checksum=True), Crc32cCodec()), (GzipCodec(level=1),), (BloscCodec(cname="lz4"),)],
    ids=["zstd", "gzip", "blosc"],
)
@pytest.mark.parametrize("noise", [False, True])
def test_chunks_of_several_pieces(tmp_path, codecs, noise):
    size = 4_500_000
    data = np.random.default_rng(0).integers(1, 256 if noise else 2, size, "u1")
    array = create(tmp_path, v3(*codecs), shape=(size,), chunks=(size,), dtype="u1")
    stored = StoredArray(array)
    stored.write(np.s_[0:size,], data)
    assert_same(data, array[...])
    assert_same(stored.read(np.s_[0:size,], stale), data)


@pytest.mark.parametrize("name", ["v3 raw", "v3 zstd"])
def test_large_chunks_use_only_pooled_memory(tmp_path, name):
    shape = (1000, 1000)
    stored = StoredArray(create(tmp_path, LAYOUTS[name], shape=shape, chunks=shape))
    data, out = sample(shape, "f4"), np.empty(shape, "f4")
    tracemalloc.start()
    try:
        stored.write(everything(shape), data)
        result = stored.read(everything(shape), lambda shape, dtype: out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < data.nbytes / 10
    assert np.shares_memory(result, out)
    assert_same(result, data)


@pytest.mark.parametrize("name", [name for name in DIRECT if "blosc" in name])
def test_blosc_writes_the_same_bytes_as_zarr(tmp_path, name):
    data = sample((4, 6, 4), "f4")
    create(tmp_path / "zarr", DIRECT[name])[REGIONS[0]] = data
    StoredArray(create(tmp_path / "direct", DIRECT[name])).write(REGIONS[0], data)
    (key,) = chunk_files(tmp_path / "zarr")
    assert (tmp_path / "direct" / key).read_bytes() == (tmp_path / "zarr" / key).read_bytes()


@pytest.mark.parametrize(
    ("codec", "encode", "pieces"),
    [
        (ZstdCodec(), zstandard.ZstdCompressor(write_content_size=False).compress, 1),
        (ZstdCodec(), zstandard.compress, 2),
        (GzipCodec(), numcodecs.GZip().encode, 2),
    ],
    ids=["zstd of unstated size", "two zstd frames", "two gzip members"],
)
def test_streams_as_other_programs_write_them(tmp_path, codec, encode, pieces):
    array = create(tmp_path, v3(codec, serializer=BytesCodec()), shape=(50,), chunks=(50,))
    array[...] = 1
    data = sample(50, "f4")
    (tmp_path / "c/0").write_bytes(b"".join(encode(x.tobytes()) for x in np.split(data, pieces)))
    assert_same(StoredArray(array).read(np.s_[0:50,], stale), data)
