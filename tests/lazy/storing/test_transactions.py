"""A write is finished, or it never happened, or it can be finished."""

import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import cubed
import numpy as np
import pytest
import zarr
from cubed.core.optimization import multiple_inputs_optimize_dag
from cubed.runtime.create import create_executor
from cubed.runtime.types import DagExecutor
from zarr.storage import LocalStore

from tests.stores import Watched, contents
from torchcubed.chunks.stored import StoredArray
from torchcubed.lazy import finish_write, to_zarr
from torchcubed.lazy.storing import transactions
from torchcubed.lazy.storing.journal import Journal

OLD = np.arange(8)


def failing_at(x, value):
    def fail(chunk):
        if int(chunk[0]) == value:
            raise ZeroDivisionError("the task's own error")
        return chunk

    return cubed.map_blocks(fail, x, dtype=x.dtype)


@pytest.fixture
def interrupted(tmp_path, lazy_spec):
    """An array whose update by `+ 1` has reached some of its chunks, and what builds updates."""
    store = Watched(LocalStore(tmp_path / "a"))
    target = zarr.create_array(store, data=OLD, chunks=(2,))

    def update(change, **options):
        to_zarr(change(cubed.from_zarr(tmp_path / "a", spec=lazy_spec())), target, **options)

    store.failing = {"c/2"}
    with pytest.raises(OSError, match="c/2") as caught:
        update(lambda x: x + 1)
    assert "finish_write" in caught.value.__notes__[-1]
    assert target[4] == 4 and target[0] == 1
    store.failing = set()
    return target, update


def test_a_repeat_finishes_an_update_and_the_next_call_is_a_new_one(interrupted, tmp_path):
    target, update = interrupted
    for times in (1, 2):
        update(lambda x: x + 1)
        assert target[:].tolist() == (OLD + times).tolist()
    assert not [*tmp_path.rglob("staged-*"), *tmp_path.rglob(".torchcubed")]


@pytest.mark.parametrize(
    "other",
    [lambda x: x + 2, lambda x: x - 1, lambda x: x[::-1] + 1, lambda x: x + np.ones(8, int)],
)
def test_another_write_waits_until_an_update_is_finished(interrupted, tmp_path, other):
    target, update = interrupted
    with pytest.raises(ValueError, match="finish_write"):
        update(other)
    assert finish_write(tmp_path / "a") and not finish_write(tmp_path / "a")
    update(other)
    assert target[:].tolist() == other(OLD + 1).tolist()


@pytest.mark.parametrize("lost", ["0/c/3", "0/c", ""])
def test_a_stage_that_was_purged_is_an_error(interrupted, tmp_path, lazy, lost):
    target, update = interrupted
    (stage,) = tmp_path.rglob("staged-*")
    shutil.rmtree(stage / lost) if (stage / lost).is_dir() else (stage / lost).unlink()
    with pytest.raises(FileNotFoundError, match=r"(is|are) gone"):
        update(lambda x: x + 1)
    assert target[4] == 4
    to_zarr(lazy(-OLD), tmp_path / "a", overwrite=True)
    assert zarr.open_array(tmp_path / "a")[:].tolist() == (-OLD).tolist()
    assert not finish_write(tmp_path / "a")


LAYOUTS = {
    "renamed": {"chunks": (2,)},
    "shards": {"chunks": (1,), "shards": (2,)},
    "format 2": {"chunks": (2,), "zarr_format": 2},
    "unaligned": {"chunks": (3,)},
}
REGION = np.s_[2:8,]


@contextmanager
def stopped_before_chunk_2(target):
    """Fail as the third chunk of the target is about to be replaced."""
    rename = os.replace
    key = str(target.store.root / target.path / target.metadata.encode_chunk_key((2,)))

    def renaming(source, destination):
        if str(destination) == key:
            raise KeyboardInterrupt
        rename(source, destination)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", renaming)
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_overwrite_leaves_old_values_or_new_ones(tmp_path, lazy, lazy_spec, layout):
    config = {"write_empty_chunks": False}
    target = zarr.create_array(tmp_path / "a", data=OLD + 1, config=config, **LAYOUTS[layout])
    before, new = contents(tmp_path / "a"), np.array([-3, -4, 0, 0, 0, 0])
    with pytest.raises(ZeroDivisionError):
        to_zarr(failing_at(lazy(OLD[2:]), 6), target, region=REGION)
    assert contents(tmp_path / "a") == before

    with stopped_before_chunk_2(target):
        to_zarr(lazy(-OLD[2:]), target, region=REGION, executor=create_executor("single-threaded"))
    x = cubed.from_zarr(tmp_path / "a", spec=lazy_spec())
    with pytest.raises(ValueError, match=f"finish_write\\('{tmp_path / 'a'}'\\)"):
        x.compute()
    with pytest.raises(ValueError, match="finish_write"):
        to_zarr(lazy(new[:2]), target, region=np.s_[2:4,])
    if layout != "unaligned":
        assert x[:2].tolist() == [1, 2]
    to_zarr(lazy(new), target, region=REGION)
    assert x.tolist() == [1, 2, *new]
    # Chunks of the fill value are not stored, and nor is anything else.
    assert len(set(before) - set(contents(tmp_path / "a"))) == (1 if layout == "unaligned" else 2)
    assert set(contents(tmp_path / "a")) < set(before)


@pytest.mark.parametrize("loss", [None, b"", b"short"])
def test_renamed_chunks_replace_old_ones_only_if_a_power_cut_spared_them(tmp_path, lazy, loss):
    target = zarr.create_array(tmp_path / "a", data=OLD, chunks=(2,))
    with stopped_before_chunk_2(target):
        to_zarr(lazy(OLD + 10), target)
    if loss is None:
        assert finish_write(tmp_path / "a")
    else:
        next(tmp_path.glob("a/.torchcubed/*/0/c/3")).write_bytes(loss)
        with pytest.raises(FileNotFoundError, match="are gone"):
            finish_write(tmp_path / "a")
        assert target[:].tolist() == [10, 11, 12, 13, 4, 5, 6, 7]
        to_zarr(lazy(OLD + 10), target)
    assert target[:].tolist() == (OLD + 10).tolist()
    assert not (tmp_path / "a/.torchcubed").exists()


def test_a_replacement_that_a_power_cut_emptied_destroys_nothing(tmp_path, lazy, monkeypatch):
    def cut(journal):
        next(tmp_path.glob("a/.torchcubed/*/new/c/1")).write_bytes(b"")
        raise KeyboardInterrupt

    target = zarr.create_array(tmp_path / "a", data=OLD, chunks=(2,))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "clear", cut)
        to_zarr(lazy(-OLD), tmp_path / "a", overwrite=True)
    with pytest.raises(FileNotFoundError, match="are gone"):
        finish_write(tmp_path / "a")
    assert target[:].tolist() == OLD.tolist()


@pytest.mark.parametrize("layout", ["renamed", "unaligned"])
def test_values_that_workers_wrote_elsewhere_destroy_nothing(tmp_path, lazy, layout):
    class Elsewhere(DagExecutor):
        name = "elsewhere"

        def execute_dag(self, dag, **options):
            pass

    target = zarr.create_array(tmp_path / "a", data=OLD, **LAYOUTS[layout])
    before = contents(tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="Every worker"):
        to_zarr(lazy(-OLD[2:]), target, region=REGION, executor=Elsewhere())
    assert contents(tmp_path / "a") == before


def test_a_region_without_chunks_needs_no_stage(tmp_path, lazy):
    class Keys(Watched):
        async def set(self, key, value):
            keys.append(key)
            await super().set(key, value)

    keys = []
    target = zarr.create_array(Keys(LocalStore(tmp_path / "a")), shape=8, chunks=2, dtype=int)
    for start in (0, 4):
        to_zarr(lazy(OLD[1:5]), target, region=np.s_[start : start + 4,])
    assert sorted(keys) == ["c/0", "c/1", "c/2", "c/3", "zarr.json"]


def test_jobs_that_overwrite_at_once_may_share_an_array(tmp_path, lazy):
    def job(start, **options):
        sources, regions = (
            [lazy(-OLD[start : start + 4]), lazy(OLD * 2)],
            [np.s_[start : start + 4,], None],
        )
        cubed.store(sources, [own, shared], regions=regions, **options)

    class Meanwhile(cubed.Callback):
        def on_compute_end(self, event):
            job(4)

    own, shared = (zarr.create_array(tmp_path / n, data=OLD + 1, chunks=(2,)) for n in "ab")
    job(0, callbacks=[Meanwhile()])
    assert (own[:].tolist(), shared[:].tolist()) == ((-OLD).tolist(), (OLD * 2).tolist())


def test_jobs_take_turns_at_a_chunk_of_a_store_without_locks(tmp_path, lazy, monkeypatch):
    def pause(seconds):
        assert target[:].tolist() == [0] * 8
        store.failing = set()
        to_zarr(lazy(OLD[:3] + 1), target, region=np.s_[:3,])

    store = Watched(LocalStore(tmp_path / "a"))
    target = zarr.create_array(store, shape=8, chunks=4, dtype=int)
    store.failing = {"c/0"}
    with pytest.raises(OSError, match="c/0"):
        to_zarr(lazy(OLD[:3] + 1), target, region=np.s_[:3,])
    monkeypatch.setattr(transactions, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pause))
    to_zarr(lazy(OLD[3:] + 1), target, region=np.s_[3:,])
    assert target[:].tolist() == (OLD + 1).tolist()


def test_an_update_is_finished_through_any_store_of_its_session(lazy_spec, monkeypatch):
    from icechunk import Repository, in_memory_storage

    def failing(array, region, data):
        if not array.direct and region[0].start == 4:
            raise OSError("the bucket is gone")
        write(array, region, data)

    def opened():
        return cubed.from_zarr(zarr.open_array(session.store, path="a"), spec=spec)

    session = Repository.create(in_memory_storage()).writable_session("main")
    spec, write = lazy_spec(), StoredArray.write
    zarr.create_array(session.store, name="a", data=OLD, chunks=(2,))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="bucket"):
        patch.setattr(StoredArray, "write", failing)
        to_zarr(opened() + 1, session.store, "a")
    with pytest.raises(ValueError, match="mixture"):
        opened().compute()
    to_zarr(opened() + 1, session.store, "a")
    assert opened().tolist() == (OLD + 1).tolist()


def test_a_failed_replacement_leaves_every_byte(tmp_path, lazy):
    to_zarr(lazy(OLD), tmp_path / "a")
    before = contents(tmp_path / "a")
    with pytest.raises(ZeroDivisionError):
        to_zarr(failing_at(lazy(OLD * 2), 12), tmp_path / "a", overwrite=True)
    assert contents(tmp_path / "a") == before


def test_a_new_array_that_failed_is_not_there_and_harms_no_other_file(tmp_path, lazy):
    (tmp_path / "a/2020").mkdir(parents=True)
    (tmp_path / "a/2020/notes").write_text("mine")
    before = contents(tmp_path / "a")
    with pytest.raises(ZeroDivisionError):
        to_zarr(failing_at(lazy(OLD), 6), tmp_path / "a")
    with pytest.raises(FileNotFoundError):
        zarr.open_array(tmp_path / "a", mode="r")
    assert not finish_write(tmp_path / "a")
    assert contents(tmp_path / "a") == before


def test_results_beside_an_update_see_old_values_and_those_after_it_new_ones(tmp_path, lazy_spec):
    zarr.create_array(tmp_path / "a", data=OLD, chunks=(2,))
    x = cubed.from_zarr(tmp_path / "a", spec=lazy_spec())
    stored = to_zarr(x + 1, tmp_path / "a", compute=False)
    chained = to_zarr(stored * 2, tmp_path / "b", compute=False)
    old, new, _ = cubed.compute(cubed.sum(x), cubed.sum(stored), chained)
    assert (int(old), int(new)) == (28, 36)
    assert zarr.open_array(tmp_path / "b")[:].tolist() == (OLD * 2 + 2).tolist()
    with pytest.raises(ValueError, match="old values"):
        (stored + x).compute()


@pytest.mark.parametrize("overwrite", [False, True])
def test_records_are_updated_in_place(tmp_path, lazy, lazy_spec, overwrite):
    records = np.array([(1, 0.5), (2, 1.5), (3, 2.5)], [("n", "i8"), ("total", "f8")])
    stored = to_zarr(lazy(records), tmp_path / "r", compute=False)
    stored.compute()
    counts = cubed.from_zarr(tmp_path / "r", path="n", spec=lazy_spec())
    later = to_zarr(lazy(records[::-1]), tmp_path / "r", overwrite=overwrite, compute=False)
    assert cubed.compute(later, counts * 2)[1].tolist() == [2, 4, 6]
    assert zarr.open_array(tmp_path / "r/n")[:].tolist() == [3, 2, 1]


def test_cubeds_optimiser_fuses_away_neither_a_write_nor_a_rechunk(tmp_path, lazy_spec):
    values, spec = np.arange(54).reshape(9, 6), lazy_spec()
    a, b = (
        cubed.from_array(zarr.create_array({}, data=values, chunks=chunks), spec=spec)
        for chunks in [(2, 3), (5, 6)]
    )
    stored = to_zarr(cubed.flip(b, axis=0) + a, tmp_path / "a", compute=False)
    (stored + 1).compute(optimize_function=multiple_inputs_optimize_dag)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[:], values[::-1] + values)


@pytest.mark.slow
def test_updates_by_other_processes(tmp_path, lazy_spec):
    from cubed.icechunk import store_icechunk
    from icechunk import Repository, local_filesystem_storage

    workers = create_executor("processes", {"max_workers": 1})
    repository = Repository.create(local_filesystem_storage(str(tmp_path / "repository")))
    session = repository.writable_session("main")
    zarr.create_array(session.store, name="a", data=OLD, chunks=(2,))
    session.commit("Add the array")
    session = repository.writable_session("main")
    target = zarr.open_array(session.fork().store, path="a")
    x = cubed.from_array(target, spec=lazy_spec())
    session.merge(store_icechunk(sources=x[::-1] + 1, targets=target, executor=workers))
    assert zarr.open_array(session.store, path="a")[:].tolist() == (OLD[::-1] + 1).tolist()
