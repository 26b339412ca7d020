"""Scratch is checked when it is read, and deleted when it isn't needed."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import cubed
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from zarr.storage import MemoryStore

import torchcubed
from tests.support import run_python
from torchcubed.runtime import small_results, work_dirs

VALUES = np.arange(1.0, 9)
# Every operation is then a step, whose result is stored as it would be on a cluster.
STORING = {"optimize_graph": False}


@pytest.fixture(autouse=True)
def stored_results(monkeypatch):
    monkeypatch.setattr(small_results, "_SHARE_OF_MEMORY", 0)


@pytest.fixture
def x(make_spec):
    return cubed.from_array(VALUES, chunks=4, spec=make_spec())


def arrays_in(tmp_path):
    gc.collect()
    return {path.name for path in tmp_path.glob("work/*/array-*")}


def purge(tmp_path):
    chunks = [path for path in tmp_path.glob("work/**/*") if path.name in ("c", "0")]
    files = [path for path in chunks if path.is_file()]
    for path in files:
        path.unlink()
    return files


class AfterEachStep(cubed.Callback):
    def __init__(self, action):
        self.on_operation_end = lambda event: action()


def doubled(x, before=lambda: None):
    return cubed.map_blocks(lambda chunk: (before(), chunk * 2)[1], x, dtype=x.dtype)


@pytest.mark.parametrize(
    "values",
    [
        VALUES,
        np.array(3.0),
        VALUES.astype("U4"),
        VALUES.astype(object),
        np.ones(8, [("n", "i8"), ("total", "f8")]),
    ],
    ids=["numbers", "scalar", "text", "objects", "records"],
)
def test_a_purged_persisted_array(make_spec, tmp_path, values):
    kept = torchcubed.persist(cubed.from_array(values, (4,) * values.ndim, spec=make_spec()))
    assert purge(tmp_path)
    with pytest.raises(FileNotFoundError, match="purged the work_dir"):
        kept.compute()


@pytest.mark.parametrize("is_result", [True, False])
def test_a_purge_during_a_computation(x, tmp_path, is_result):
    y, options = (x + 1, {}) if is_result else (doubled(x + 1), STORING)
    with pytest.raises(FileNotFoundError, match="purged the work_dir"):
        y.compute(callbacks=[AfterEachStep(lambda: purge(tmp_path))], **options)


@pytest.mark.parametrize("is_local", [True, False])
def test_chunks_of_zeros_are_not_taken_for_lost_ones(make_spec, is_local):
    spec = make_spec() if is_local else make_spec(intermediate_store=MemoryStore())
    with zarr.config.set({"array.write_empty_chunks": False}):
        zeros = cubed.from_array(VALUES, chunks=4, spec=spec) * 0
        assert_array_equal(torchcubed.persist(zeros).compute(), np.zeros(8))
        assert_array_equal(doubled(zeros).compute(**STORING), np.zeros(8))


def test_a_result_lasts_as_long_as_its_array(x, tmp_path):
    y = x + 1
    y.compute()
    assert arrays_in(tmp_path) == {y.name}
    y = y + 1
    assert arrays_in(tmp_path) == set()
    for index in range(3):
        y[index] = 0
        y.compute()
        assert arrays_in(tmp_path) == {y.name}


def test_an_intermediate_is_deleted_after_its_last_reader(x, tmp_path):
    first = x + 1
    second = first * 2
    third = second * 3
    last, seen = third - first, []
    watch = AfterEachStep(lambda: seen.append(arrays_in(tmp_path)))
    assert_array_equal(last.compute(callbacks=[watch], **STORING), (VALUES + 1) * 5)
    assert seen[-2:] == [{first.name, third.name, last.name}, {last.name}]


def test_a_store_that_is_no_folder(make_spec):
    keys = {}
    x = cubed.from_array(VALUES, chunks=4, spec=make_spec(intermediate_store=MemoryStore(keys)))
    y = doubled(x + 1)
    y.compute(**STORING)
    assert {key.partition("/")[0] for key in keys} == {"zarr.json", y.name}
    del y
    gc.collect()
    assert list(keys) == ["zarr.json"]


@pytest.mark.parametrize("is_resumed", [True, False])
def test_a_failure_keeps_what_resuming_needs(x, tmp_path, is_resumed):
    calls, divisor = [], [0]
    first = doubled(x, lambda: calls.append(None))
    y = doubled(first, lambda: 1 / divisor[0])
    with pytest.raises(ZeroDivisionError):
        cubed.to_zarr(y, tmp_path / "out", **STORING)
    assert arrays_in(tmp_path) == {first.name}
    if is_resumed:
        calls.clear()
        divisor[0] = 1
        cubed.to_zarr(y, tmp_path / "out", resume=True, **STORING)
        assert_array_equal(zarr.open_array(tmp_path / "out")[:], VALUES * 4)
        assert not calls
    else:
        del first, y
    assert arrays_in(tmp_path) == set()


def test_two_computations_that_share_an_intermediate(x):
    shared, is_reading, has_ended = x + 1, threading.Event(), threading.Event()
    slow = doubled(shared, lambda: (is_reading.set(), has_ended.wait(30)))
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(slow.compute, max_workers=1, **STORING)
        assert is_reading.wait(30)
        assert_array_equal((shared * 3).compute(**STORING), (VALUES + 1) * 3)
        has_ended.set()
        assert_array_equal(future.result(), (VALUES + 1) * 2)


def test_the_next_job_deletes_what_a_killed_one_left(make_spec, tmp_path):
    script = """
        import os, cubed, torchcubed
        spec = cubed.Spec("work", array_namespace=torchcubed, compile=False)
        y = torchcubed.persist(cubed.arange(4, chunks=2, spec=spec)) + 1
        y.compute(optimize_graph=False)
        os._exit(0)
    """
    run_python(script, cwd=tmp_path)
    work = tmp_path / "work"
    assert sorted(name.partition("-")[0] for name in os.listdir(work)) == ["cubed", "persisted"]
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    others = {work_dirs.owned("cubed-alive"), f"cubed-far-on-{'0' * 12}-{ended.pid}", "cubed-mine"}
    for name in others:
        (work / name).mkdir()
    cubed.to_zarr(cubed.arange(4, spec=make_spec()), tmp_path / "out")
    assert set(os.listdir(work)) == others


@pytest.mark.parametrize("name", ["my scratch", "données", "run#2", "100%", "a%20b", "why?", "a;b"])
@pytest.mark.parametrize("as_url", [False, True])
def test_the_work_dir_is_the_folder_that_was_named(tmp_path, name, as_url):
    folder = tmp_path / name
    spec = cubed.Spec(folder.as_uri() if as_url else folder, array_namespace=torchcubed)
    y = torchcubed.persist(cubed.from_array(VALUES, chunks=4, spec=spec)) + 1
    assert_array_equal(y.compute(), VALUES + 1)
    assert os.listdir(tmp_path) == [name]
    assert len(os.listdir(folder)) == 2
