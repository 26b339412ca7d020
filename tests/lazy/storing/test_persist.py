import copy
import gc
import pickle

import cubed
import numpy as np
import pytest
import xarray as xr
from zarr.core.sync import sync
from zarr.storage import MemoryStore

import torchcubed


def kept(tmp_path):
    gc.collect()
    return len(list(tmp_path.glob("work/persisted-*")))


def test_each_chunk_is_computed_once(lazy):
    calls = []

    def counted(chunk):
        calls.append(None)
        return chunk * 2

    x = cubed.map_blocks(counted, lazy(np.arange(5)), dtype=int)
    doubled, total, again, eager, empty = torchcubed.persist(x, cubed.sum(x), x, 7, lazy([]))
    assert len(calls) == 3
    assert (doubled + total + again).compute().tolist() == [20, 24, 28, 32, 36]
    assert (len(calls), eager, empty.shape) == (3, 7, (0,))
    assert (doubled.chunks, doubled.spec) == (x.chunks, x.spec)


def test_the_values_last_as_long_as_any_array_that_reads_them(tmp_path, lazy):
    held = [torchcubed.persist(lazy([1, 2, 3]) + 1)]
    sent = pickle.dumps(held[0]._zarray)
    for successor in (cubed.negative, copy.deepcopy):
        held[0] = successor(held[0])
        assert kept(tmp_path) == 1
        assert held[0].compute().tolist() == [-2, -3, -4]
    held.clear()
    assert kept(tmp_path) == 0
    with pytest.raises(FileNotFoundError, match="persisted"):
        pickle.loads(sent)


def test_records(lazy):
    records = np.array([(1, 0.5), (2, 1.5), (3, 2.5)], [("n", "i8"), ("total", "f8")])
    fields = torchcubed.persist(lazy(records)).compute()
    assert (fields["n"].tolist(), fields["total"].tolist()) == ([1, 2, 3], [0.5, 1.5, 2.5])


def test_a_failure_leaves_nothing(tmp_path, lazy):
    with pytest.raises(ZeroDivisionError):
        torchcubed.persist(cubed.map_blocks(lambda chunk: 1 // 0, lazy([1, 2, 3]), dtype=int))
    assert kept(tmp_path) == 0


def test_an_intermediate_store(lazy_spec):
    keys = {}
    spec = lazy_spec(intermediate_store=MemoryStore(keys))
    x = torchcubed.persist(cubed.from_array(np.arange(3), chunks=2, spec=spec) + 1)
    assert x.compute().tolist() == [1, 2, 3]
    del x
    gc.collect()
    assert not [key for key in keys if key.startswith("persisted")]


def test_a_work_directory_that_is_a_url():
    spec = cubed.Spec(
        "memory://persisting", array_namespace=torchcubed, compile=False, allowed_mem="100MB"
    )
    x = torchcubed.persist(cubed.from_array(np.arange(3), chunks=2, spec=spec) + 1)
    assert x.compute().tolist() == [1, 2, 3]
    store = x._zarray.store
    assert sync(store.exists("c/1"))
    del x
    gc.collect()
    assert not sync(store.exists("zarr.json"))
    assert not sync(store.exists("c/1"))


def test_xarrays_objects(tmp_path, lazy):
    def dataset(wrap):
        coords = {"t": [10, 20, 30], "height": ("t", wrap([4, 5, 6]) + 1)}
        return xr.Dataset({"a": ("t", wrap([1, 2, 3]) * 2, {"units": "K"})}, coords)

    given, expected = dataset(lazy), dataset(np.array)
    before = given.a.data
    results = torchcubed.persist(
        given, given.a, given.a.variable, xr.DataTree.from_dict({"g": given})
    )
    assert given.a.data is before
    assert kept(tmp_path) == 2
    whole, array, variable, tree = results
    assert len({each.data.name for each in (whole.a, array, variable, tree["g/a"])}) == 1
    assert whole.a.data.name != before.name
    assert array.height.data.name == whole.height.data.name != given.height.data.name
    xr.testing.assert_identical(whole.compute(), expected)
