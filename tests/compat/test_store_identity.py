import itertools

import fsspec
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from cubed.storage.zarr import LazyZarrArray
from zarr.storage import LocalStore, LoggingStore, MemoryStore, StorePath, WrapperStore

from torchcubed.compat.stores import StorageComparison


def may_share_storage(a, b):
    return StorageComparison().may_share(a, b)


def lazy(store, path=None):
    return LazyZarrArray(store, (4,), np.dtype(float), (2,), path=path)


class Wrapper(WrapperStore):
    pass


class Opaque:
    shape, dtype = (4,), np.dtype(float)


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = ("x", np.arange(4.0))
    xr.Dataset({"a": values, "ab": values}).to_zarr("g.zarr", consolidated=False)
    (tmp_path / "link").symlink_to("g.zarr")
    return tmp_path / "g.zarr"


def spellings(group, name):
    opened = xr.open_zarr(group, chunks=None, consolidated=False)
    return [
        lazy(group, name),
        lazy(f"./link/../g.zarr/{name}/"),
        lazy(f"file://{group}", f"/{name}"),
        lazy(f"simplecache::file://{group}/{name}"),
        lazy(StorePath(LocalStore("link"), name)),
        lazy(fsspec.get_mapper(f"{group}/{name}")),
        zarr.open_array(f"link/{name}"),
        zarr.open_array(f"file://{group}", path=name),
        zarr.open_array(LoggingStore(WrapperStore(LocalStore(group)), "ERROR"), path=name),
        zarr.open_array(Wrapper(LocalStore(group / name))),
        {"field": zarr.open_group(group)[name]},
        opened[name][1:].variable._data,
    ]


def test_every_spelling_of_an_array_is_that_array_and_not_its_neighbour(group):
    same, others = spellings(group, "a"), spellings(group, "ab")
    assert all(may_share_storage(a, b) for a, b in itertools.product(same, same))
    assert not any(may_share_storage(a, b) for a, b in itertools.product(same, others))
    assert all(may_share_storage(lazy(group), each) for each in same)


def test_stores_in_memory_are_the_same_if_their_dict_is():
    keys = {}
    array = zarr.create_array(MemoryStore(keys), name="a", shape=4, dtype=float)
    assert may_share_storage(array, lazy(MemoryStore(keys), "a"))
    assert may_share_storage(array, lazy(keys, "a"))
    assert not may_share_storage(array, lazy(keys, "b"))
    assert not may_share_storage(array, lazy(MemoryStore(), "a"))


def test_sessions_and_forks_of_icechunk(group):
    session = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main")
    assert may_share_storage(lazy(session.store, "a"), lazy(session.fork().store, "a"))
    assert not may_share_storage(lazy(session.store, "a"), lazy(session.store, "b"))
    assert not may_share_storage(lazy(session.store, "a"), lazy(group, "a"))


@pytest.mark.parametrize(
    ("url", "shared"),
    [
        ("s3a://bucket/data/g.zarr/a/", True),
        ("https://bucket.example/data/g.zarr/a", True),
        ("/mnt/bucket/data/g.zarr/a", True),
        ("zip::s3://bucket/other.zip", True),
        ("s3://bucket/data/g.zarr/b", False),
        ("s3://other/data/g.zarr/a", False),
        ("/data/out/g.zarr/a", False),
    ],
)
def test_urls_are_compared_without_being_opened(url, shared):
    assert may_share_storage(lazy("s3://bucket/data/g.zarr", "a"), lazy(url)) is shared


def test_an_unknown_object_may_read_any_array_that_exists(group):
    assert may_share_storage(Opaque(), lazy(group, "a"))
    assert not may_share_storage(Opaque(), lazy(group, "new"))
    assert not may_share_storage(np.arange(4), lazy(group, "a"))
