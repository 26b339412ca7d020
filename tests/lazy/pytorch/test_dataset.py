import collections
import json
import pickle
import threading
import tracemalloc

import cubed
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from torch.utils.data import DataLoader

import torchcubed
from tests.support import random, run_python, stored
from torchcubed import ArrayDataset
from torchcubed.runtime.task.storage import Storage

VALUES = np.arange(103 * 6, dtype="float32").reshape(103, 6)
LABELS = np.arange(103)


def labels_of(batches):
    """Of batches of `VALUES` and `LABELS`, which must have stayed together."""
    batches = list(batches)
    values, labels = (torch.cat(each).numpy() for each in zip(*batches, strict=True))
    np.testing.assert_array_equal(values, VALUES[labels], strict=True)
    return labels.tolist()


def test_rows_come_as_from_a_tensor_dataset(on_disk):
    dataset = ArrayDataset(on_disk(VALUES, (10, 4)), on_disk(LABELS, (7,)))
    expected = torch.utils.data.TensorDataset(torch.tensor(VALUES), torch.tensor(LABELS))
    assert len(dataset) == 103
    torch.testing.assert_close(list(dataset), [expected[row] for row in range(103)])
    assert labels_of(DataLoader(dataset, batch_size=8)) == LABELS.tolist()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("allowed_mem", ["500MB", "4kB"])
def test_batches(on_disk, shuffle, drop_last, allowed_mem):
    x = on_disk(VALUES, (10, 4), allowed_mem=allowed_mem)
    dataset = ArrayDataset(x, LABELS, batch_size=8, shuffle=shuffle, drop_last=drop_last)
    assert [len(each) for each, _ in dataset] == [8] * 12 + [7] * (not drop_last)
    assert len(dataset) == 13 - drop_last
    labels = labels_of(dataset)
    assert len(set(labels)) == len(labels)
    assert (labels != sorted(labels)) == shuffle


def test_the_seed_and_the_epoch_decide_the_order(on_disk):
    x = on_disk(VALUES, (10, 6))

    def order(seed, epoch):
        dataset = ArrayDataset(x, LABELS, batch_size=8, shuffle=True, seed=seed)
        dataset.set_epoch(epoch)
        assert labels_of(dataset) == labels_of(pickle.loads(pickle.dumps(dataset)))
        return tuple(labels_of(dataset))

    assert order(1, 2) == order(1, 2)
    assert len({order(1, 2), order(2, 1), order(1, 3), order(0, 2)}) == 4


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
        lambda x: x[::-2, 1:],
        lambda x: x.T,
        lambda x: np.cumsum(x, axis=0),
        lambda x: np.sort(-x, axis=0),
        lambda x: x @ x[:6],
        lambda x: x.sum(axis=1) > 900,
        lambda x: np.concatenate([x, x + 1]),
        lambda x: np.cumsum(np.concatenate([x[3:], x[:50]]), axis=0) + 1,
        lambda x: x[1:] * 2 - x[:-1],
        lambda x: np.stack([x / 2, x - x.min()], axis=1),
    ],
)
def test_any_lazy_expression(on_disk, expression):
    dataset = ArrayDataset(expression(on_disk(VALUES, (40, 4))), batch_size=16)
    found = torch.cat([each for (each,) in dataset])
    np.testing.assert_allclose(found, expression(VALUES), rtol=1e-5, atol=1e-6)


def test_what_all_rows_share_is_computed_once(on_disk):
    calls = []
    x = on_disk(VALUES, (40, 6))
    counted = cubed.map_blocks(lambda block: calls.append(1) or block, x, dtype=x.dtype)
    dataset = ArrayDataset(x - counted.mean(axis=0), batch_size=50)
    assert len(list(dataset)) == len(list(dataset)) == len(calls) == 3


def test_other_kinds_of_array(on_disk, tmp_path):
    words = np.array([f"row {each}" for each in LABELS])
    plain = zarr.open_array(stored(tmp_path / "plain.zarr", VALUES.astype("u2"), (9, 5)))
    labelled = xr.DataArray(on_disk(VALUES, (10, 6)), dims=("time", "band"))
    arrays = labelled, plain, torch.tensor(LABELS), words
    for values, small, labels, texts in ArrayDataset(*arrays, batch_size=50, shuffle=True):
        np.testing.assert_array_equal(values, VALUES[labels])
        np.testing.assert_array_equal(small.numpy(), VALUES[labels].astype("u2"), strict=True)
        assert texts == words[labels].tolist()


@pytest.mark.parametrize("batch_size", [None, 4])
def test_no_rows(lazy_spec, batch_size):
    dataset = ArrayDataset(cubed.ones((0, 3), spec=lazy_spec()), batch_size=batch_size)
    assert (len(dataset), list(dataset)) == (0, [])


@pytest.mark.parametrize("chunks", [(1, 2, 4, 6), (2, 1, 5, 7), (3, 2, 9, 13)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_patches(on_disk, chunks, shuffle):
    images = np.arange(3 * 2 * 9 * 13).reshape(3, 2, 9, 13)
    arrays = on_disk(images, chunks), on_disk(-images[:, 0], (2, 3, 3)), np.arange(3)
    dataset = ArrayDataset(*arrays, patch=(4, 3), shuffle=shuffle)
    expected = [
        [images[n, :, y : y + 4, x : x + 3], -images[n, 0, y : y + 4, x : x + 3], np.array(n)]
        for n in range(3)
        for y in (0, 4)
        for x in (0, 3, 6, 9)
    ]
    found = [[each.tolist() for each in sample] for sample in dataset]
    assert len(dataset) == 24
    assert (sorted(found) if shuffle else found) == [[a.tolist() for a in e] for e in expected]


@pytest.mark.parametrize("computed", [False, True])
def test_shuffling_mixes_many_chunks_within_the_bound(on_disk, monkeypatch, computed):
    values = random((3200, 1024))
    values[:, 0] = np.arange(3200)
    x = on_disk(values, (50, 1024), allowed_mem="8MB")
    dataset = ArrayDataset(x * 1 if computed else x, batch_size=64, shuffle=True)
    reads, read = collections.Counter(), Storage.read

    def counting(self, region, *args, **options):
        if region[1:] == (slice(0, 1024),):
            reads.update(range(region[0].start // 50, -(-region[0].stop // 50)))
        return read(self, region, *args, **options)

    monkeypatch.setattr(Storage, "read", counting)
    rows = [batch[:, 0].int().tolist() for (batch,) in dataset]
    assert sorted(row for each in rows for row in each) == list(range(3200))
    assert np.mean([len({row // 50 for row in each}) for each in rows]) > 12
    assert reads == dict.fromkeys(range(64), 1)


@pytest.mark.parametrize(("allowed_mem", "shuffle"), [(2e6, True), (9e6, True), (9e6, False)])
def test_the_memory_that_an_epoch_holds(on_disk, monkeypatch, allowed_mem, shuffle):
    # So that a small array takes several windows, and tracemalloc sees every buffer.
    monkeypatch.setattr("torchcubed.lazy.pytorch.pieces._LEAST_POOL", 0)
    monkeypatch.setattr("torchcubed.devices.buffers.SMALLEST_POOLED", 1 << 60)
    values = random((3200, 1024))
    x = on_disk(values, (16, 1024), allowed_mem=int(allowed_mem))
    dataset = ArrayDataset(x, np.arange(3200), batch_size=16, shuffle=shuffle)
    tracemalloc.start()
    try:
        assert all(np.array_equal(batch, values[rows]) for batch, rows in dataset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (0.3 * allowed_mem if shuffle else 0) < peak < 0.75 * allowed_mem


def test_a_loop_that_stops_early_leaves_no_thread(on_disk):
    before = set(threading.enumerate())  # the manual's examples leave a pass open
    next(iter(ArrayDataset(on_disk(random((400, 1024)), (16, 1024)))))
    assert not [t for t in set(threading.enumerate()) - before if "torchcubed-dataset" in t.name]


def test_a_copy_keeps_its_plan(on_disk):
    x = cubed.map_blocks(lambda block: block + 1, on_disk(VALUES, (10, 6)), dtype="f4")
    dataset = ArrayDataset(x - x.min(), LABELS, batch_size=50)
    assert labels_of(pickle.loads(pickle.dumps(dataset))) == LABELS.tolist()


def test_an_error_in_a_function_says_where(on_disk):
    x = cubed.map_blocks(lambda block: {}["key"], on_disk(VALUES, (103, 6)), dtype="f4")
    with pytest.raises(KeyError, match=r"While computing chunk \(0, 0\)"):
        list(ArrayDataset(x))


def test_an_expression_on_a_plain_spec(tmp_path):
    x = cubed.from_array(VALUES, chunks=40, spec=cubed.Spec(str(tmp_path), allowed_mem="100MB"))
    ((found,),) = ArrayDataset(x - cubed.mean(x, axis=0), batch_size=200)
    np.testing.assert_allclose(found, VALUES - VALUES.mean(0))


@pytest.mark.slow
def test_a_worker_computes_on_one_thread(on_disk):
    def threads(block):
        return block * 0 + torch.get_num_threads()

    x = cubed.map_blocks(torchcubed.tensor_function(threads), on_disk(VALUES, (103, 6)), dtype="f4")
    loader = DataLoader(ArrayDataset(x, batch_size=103), None, num_workers=1)
    assert [batch.unique().tolist() for (batch,) in loader] == [[1]]


def test_bad_arguments(on_disk):
    x = on_disk(VALUES, (10, 6))
    with pytest.raises(ValueError, match=r"equally many rows.*\(103, 6\), \(5,\)"):
        ArrayDataset(x, LABELS[:5])
    with pytest.raises(ValueError, match=r"patch=\(7,\).*\(103, 6\)"):
        ArrayDataset(x, patch=(7,))
    with pytest.raises(ValueError, match="batch_size=0"):
        ArrayDataset(x, batch_size=0)
    with pytest.raises(ValueError, match="pass patch="):
        ArrayDataset(cubed.ones((2, 20_000, 20_000), chunks=1000, spec=x.spec))


TRAINING = """
    import json, sys
    import cubed, numpy as np, torch, torchcubed
    from torch import distributed, multiprocessing
    from torch.utils.data import DataLoader

    folder, ranks, context = sys.argv[1], int(sys.argv[2]), sys.argv[3]

    def epochs(dataset, workers):
        options = {"multiprocessing_context": context, "persistent_workers": True}
        loader = DataLoader(dataset, None, num_workers=workers, **options if workers else {})
        found = []
        for epoch in (None, None, 0):
            if epoch is not None:
                dataset.set_epoch(epoch)
            batches = list(loader)
            assert len(batches) == len(loader)
            assert all(torch.equal(x[:, 0], 6.0 * (y - 51)) for x, y in batches)
            found.append([y.tolist() for _, y in batches])
        return found

    def train(rank):
        store = distributed.FileStore(folder + "/meeting", ranks)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        spec = cubed.Spec(folder, allowed_mem="100MB", array_namespace=torchcubed, compile=False)
        x = cubed.from_zarr(folder + "/x.zarr", spec=spec)
        arrays, options = (x - x.mean(axis=0), np.arange(103)), {"batch_size": 8, "shuffle": True}
        whole = torchcubed.ArrayDataset(*arrays, **options)
        even = torchcubed.ArrayDataset(*arrays, **options, drop_last=True)
        found = epochs(whole, 2 if context == "fork" else int(rank == 1)), epochs(even, 0)
        with open(f"{folder}/{rank}.json", "w") as file:
            json.dump(found, file)
        distributed.barrier()
        distributed.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=train, args=(rank,)) for rank in range(1, ranks)]
    for each in others:
        each.start()
    train(0)
    for each in others:
        each.join()
        assert each.exitcode == 0
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "context"), [(3, "fork"), (2, "spawn")])
def test_ranks_and_their_workers_share_out_the_rows(tmp_path, ranks, context):
    stored(tmp_path / "x.zarr", VALUES, (10, 6))
    run_python(TRAINING, tmp_path, ranks, context, GLOO_SOCKET_IFNAME="lo")
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    for epoch in range(3):
        whole = [row for each, _ in found for batch in each[epoch] for row in batch]
        assert sorted(whole) == LABELS.tolist()
        even = np.array([each[epoch] for _, each in found])
        assert even.shape == (ranks, 103 // (8 * ranks), 8)
        assert len(np.unique(even)) == even.size
    assert all(first == again != second for each in found for first, second, again in each)


@pytest.mark.parametrize("is_centred", [False, True])
def test_the_tasks_of_a_dask_source_run_once(lazy_spec, is_centred):
    da, calls = pytest.importorskip("dask.array"), []
    d = da.from_array(VALUES, (3, 6)).map_blocks(lambda x: calls.append(1) or x, meta=VALUES[:0])
    x = torchcubed.lazy.from_array(d - d.mean(0) if is_centred else d, spec=lazy_spec())
    dataset = ArrayDataset(x * 2, batch_size=103)
    assert len(calls) == d.npartitions * is_centred  # a source that shares nothing is not copied
    [(found,)] = dataset
    np.testing.assert_allclose(found, 2 * (VALUES - VALUES.mean(0) * is_centred), atol=1e-3)
    assert len(calls) == d.npartitions
