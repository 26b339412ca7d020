"""Whole computations that read and write stores as people have them."""

import errno
import os
import re

import cubed
import numpy as np
import pytest
import xarray
import zarr
from cubed.runtime.create import create_executor
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import torchcubed
from tests.chunks.layouts import (
    CHUNKS,
    LAYOUTS,
    SHAPE,
    assert_same,
    chunk_files,
    create,
    sample,
    v2,
    v3,
)

DATA = sample(SHAPE, "f4")
NUMERIC = [name for name in LAYOUTS if "strings" not in name]

pytestmark = pytest.mark.filterwarnings("ignore:.*(shard and chunk size|Numcodecs codecs)")


@pytest.fixture
def spec(tmp_path):
    return cubed.Spec(tmp_path / "work", allowed_mem="200MB", array_namespace=torchcubed)


def filled(store, layout=None, **options):
    array = create(store, layout or v3(), **options)
    array[...] = sample(array.shape, array.dtype)
    return array


def lazy(data, spec, chunks=CHUNKS):
    return cubed.from_array(data, chunks=chunks, spec=spec)


@pytest.mark.parametrize("name", NUMERIC)
def test_layouts(tmp_path, spec, name):
    source = create(tmp_path / "in", LAYOUTS[name], fill_value=7)
    source[:9, :, :3] = sample((9, 9, 3), source.dtype)  # some chunks are missing
    target = create(tmp_path / "out", LAYOUTS[name])
    x = cubed.from_zarr(tmp_path / "in", spec=spec)
    cubed.store(x + x, target)
    np.testing.assert_array_equal(target[...], 2 * source[...])


@pytest.mark.parametrize("dtype", [">U5", "M8[s]", "?"])
def test_copies_of_other_types(tmp_path, spec, dtype):
    source = filled(tmp_path / "in", v2(), dtype=dtype)
    target = create(tmp_path / "out", v2(), dtype=dtype)
    cubed.store(cubed.from_zarr(tmp_path / "in", spec=spec), target)
    np.testing.assert_array_equal(target[...], source[...])


@pytest.mark.parametrize("layout", [v2(), v3()], ids=["v2", "v3"])
@pytest.mark.parametrize("fill", [np.nan, -np.inf, -0.0, None])
def test_an_array_without_chunks_is_its_fill_value(tmp_path, spec, layout, fill):
    source = create(tmp_path / "in", layout, fill_value=fill)
    cubed.to_zarr(cubed.from_zarr(tmp_path / "in", spec=spec), tmp_path / "out")
    assert_same(zarr.open_array(tmp_path / "out")[...], source[...])


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((), ()),
        ((0,), (1,)),
        ((3, 0), (2, 1)),
    ],
)
def test_no_dimensions_or_no_elements(tmp_path, spec, shape, chunks):
    source = filled(tmp_path / "in", shape=shape, chunks=chunks)
    cubed.to_zarr(-cubed.from_zarr(tmp_path / "in", spec=spec), tmp_path / "out")
    assert_same(np.asarray(zarr.open_array(tmp_path / "out")[...]), -source[...])


@pytest.mark.parametrize("as_store", [str, LocalStore])
def test_groups_and_awkward_paths(tmp_path, spec, as_store):
    root = tmp_path / "mes données 日本.zarr"
    filled(root, name="a group/ñ")
    x = cubed.from_zarr(as_store(root), path="a group/ñ", spec=spec)
    cubed.to_zarr(x * 2, as_store(root), path="résultats/é")
    assert_same(zarr.open_group(root)["résultats/é"][...], DATA * 2)


def test_zip(tmp_path, spec):
    with ZipStore(tmp_path / "in.zip", mode="w") as store:
        filled(store)
    with ZipStore(tmp_path / "in.zip") as source, ZipStore(tmp_path / "out.zip", mode="w") as out:
        cubed.store(cubed.from_zarr(source, spec=spec) * 2, create(out, v3()))
    with ZipStore(tmp_path / "out.zip") as store:
        assert_same(zarr.open_array(store, mode="r")[...], DATA * 2)


def test_a_store_in_memory_keeps_no_reused_buffer(spec):
    data = np.arange(8 * 100_000, dtype="f4").reshape(8, -1)
    target = create(MemoryStore(), v3(), shape=data.shape, chunks=(1, 100_000))
    cubed.store(lazy(data, spec, target.chunks) + 1, target)
    assert_same(target[...], data + 1)


@pytest.mark.parametrize("region", [np.s_[4:8, 0:6, 0:4], np.s_[4:11, 6:9, :]], ids=str)
def test_a_region_write_leaves_the_rest_alone(tmp_path, spec, region):
    target = filled(tmp_path / "out")
    expected = DATA.copy()
    expected[region] *= -1
    cubed.store(-lazy(DATA[region], spec), target, regions=region)
    assert_same(target[...], expected)


@pytest.mark.parametrize("chunks", [(2, 3, 2), (8, 9, 4), (3, 5, 7), SHAPE], ids=str)
@pytest.mark.parametrize("name", ["v3 zstd", "v3 two compressors"])
def test_a_target_chunked_differently(tmp_path, spec, name, chunks):
    target = create(tmp_path / "out", LAYOUTS[name], chunks=chunks)
    cubed.store(lazy(DATA, spec) * 2, target)
    assert_same(target[...], DATA * 2)


def test_processes_that_share_a_chunk_lose_nothing(tmp_path, spec):
    data = sample((100, 100), "f4")
    layouts = ["v3 zstd", "v3 two compressors"]
    targets = [
        create(tmp_path / x, LAYOUTS[x], shape=(100, 100), chunks=(100, 100)) for x in layouts
    ]
    x = lazy(data, spec, (10, 20))
    cubed.store([x * 2, x * 3], targets, executor=create_executor("processes", {"max_workers": 2}))
    assert_same(targets[0][...], data * 2)
    assert_same(targets[1][...], data * 3)


def test_a_target_of_another_dtype(tmp_path, spec):
    target = create(tmp_path / "out", v3(), dtype="f8")
    cubed.store(lazy(DATA, spec) * 2, target)
    assert_same(target[...], (DATA * 2).astype("f8"))


def test_a_store_that_changes_between_computations(tmp_path, spec):
    for name in ["v3 raw", "v3 transpose", "v3 gzip"]:
        filled(tmp_path / "in", LAYOUTS[name], overwrite=True)
        assert_same(np.asarray((-cubed.from_zarr(tmp_path / "in", spec=spec)).compute()), -DATA)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_in_and_out(tmp_path, spec, zarr_format):
    dataset = xarray.Dataset({"t": (("time", "y", "x"), DATA)})
    options = {"zarr_format": zarr_format, "consolidated": False}
    dataset.to_zarr(tmp_path / "in", encoding={"t": {"chunks": CHUNKS}}, **options)
    opened = xarray.open_zarr(
        tmp_path / "in",
        chunked_array_type="cubed",
        from_array_kwargs={"spec": spec},
        consolidated=False,
    )
    (opened * 2).to_zarr(tmp_path / "out", **options)
    written = xarray.open_zarr(tmp_path / "out", chunks=None, consolidated=False)
    xarray.testing.assert_identical(written, dataset * 2)


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_icechunk(tmp_path, spec, executor):
    from cubed.icechunk import store_icechunk
    from icechunk import Repository, local_filesystem_storage

    repository = Repository.create(local_filesystem_storage(str(tmp_path / "repository")))
    session = repository.writable_session("main")
    filled(session.store, name="in")
    create(session.store, v3(), name="out")
    session.commit("Add the input")

    x = cubed.from_zarr(repository.readonly_session("main").store, path="in", spec=spec)
    session = repository.writable_session("main")
    target = zarr.open_array(session.fork().store, path="out")
    workers = create_executor(executor, {"max_workers": 1})
    session.merge(store_icechunk(sources=x * 2, targets=target, executor=workers))
    session.commit("Add the output")

    store = repository.readonly_session("main").store
    assert_same(zarr.open_array(store, path="out", mode="r")[...], DATA * 2)


@pytest.mark.parametrize("name", ["v3 raw", "v2 blosc", "shards zstd", "v2 delta"])
def test_a_truncated_chunk_is_named(tmp_path, spec, name):
    filled(tmp_path / "in", LAYOUTS[name])
    path = tmp_path / "in" / chunk_files(tmp_path / "in")[5]
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(Exception, match=re.escape(str(path))):
        cubed.sum(cubed.from_zarr(tmp_path / "in", spec=spec)).compute()


def test_a_full_disk(tmp_path, spec, monkeypatch):
    target = filled(tmp_path / "out")
    keys, pwrite = chunk_files(tmp_path / "out"), os.pwrite

    def fill_up(file, data, offset):
        pwrite(file, data[:10], offset)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", fill_up)
    with pytest.raises(OSError, match=re.escape(str(tmp_path / "out"))) as caught:
        cubed.store(-lazy(DATA, spec), target)
    assert caught.value.errno == errno.ENOSPC
    assert_same(target[...], DATA)
    assert chunk_files(tmp_path / "out") == keys


def test_a_read_only_target(tmp_path, spec):
    filled(tmp_path / "out")
    target = zarr.open_array(tmp_path / "out", mode="r")
    with pytest.raises(ValueError, match=re.escape(str(tmp_path / "out"))):
        cubed.store(-lazy(DATA, spec), target)
    assert_same(target[...], DATA)


class Unreachable(WrapperStore):
    """Fails for one chunk."""

    async def get(self, key, *args, **kwargs):
        self.check(key)
        return await super().get(key, *args, **kwargs)

    async def set(self, key, value):
        self.check(key)
        await super().set(key, value)

    def check(self, key):
        if key == "c/1/0/0":
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset")


def test_a_failing_store(tmp_path, spec):
    array = filled(tmp_path / "data")
    store = Unreachable(LocalStore(tmp_path / "data"))
    chunk = re.escape(str(tmp_path / "data/c/1/0/0"))
    with pytest.raises(ConnectionResetError, match=chunk):
        (-cubed.from_zarr(store, spec=spec)).compute()
    with pytest.raises(ConnectionResetError, match=chunk):
        cubed.store(-lazy(DATA, spec), zarr.open_array(store, mode="r+"))
    assert_same(array[4:8, :6, :4], DATA[4:8, :6, :4])


@pytest.mark.parametrize("shards", [None, (4, 8), (8, 8)])
@pytest.mark.parametrize("chunks", [(3, 5), (2, 4), (8, 8)])
def test_region_whose_source_is_chunked_differently(tmp_path, spec, shards, chunks):
    target = zarr.create_array(
        tmp_path / "out", shape=(16, 8), chunks=(2, 4), shards=shards, dtype="f4"
    )
    data = sample((8, 8), "f4")
    source = cubed.from_array(data, chunks=chunks, spec=spec)
    cubed.store(source, target, regions=(slice(4, 12), slice(0, 8)))
    expected = np.zeros((16, 8), "f4")
    expected[4:12] = data
    assert_same(target[...], expected)
