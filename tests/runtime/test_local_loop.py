"""Stopping, retrying and backing up tasks on the local executors."""

import asyncio
import gc
import itertools
import os
import re
import signal
import threading
import time
import traceback
import tracemalloc
from collections import Counter

import cubed
import numpy as np
import pytest
import torch
import zarr
from cubed.runtime.executors.local import ThreadsExecutor

import torchcubed
from tests.support import stored
from torchcubed.chunks.stored import StoredArray
from torchcubed.runtime.task.read_ahead import ReadAhead, in_order

FORKED = {"executor_name": "processes", "executor_options": {"use_processes": "fork"}}


class OnCubedsLoop(ThreadsExecutor):
    """Runs under asyncio, as the executors for clusters do."""

    def execute_dag(self, *args, **kwargs):
        super().execute_dag(*args, **kwargs)


def mapped(function, spec, chunks=40):
    return cubed.map_blocks(function, cubed.arange(chunks, chunks=1, spec=spec), dtype="i8")


@pytest.mark.parametrize(
    "options", [{}, {"executor_name": "single-threaded"}, {"executor": OnCubedsLoop()}]
)
def test_ctrl_c_under_a_running_event_loop(make_spec, options):
    calls = itertools.count(1)

    def slow(chunk):
        if next(calls) == 4:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
        return chunk

    async def cell():
        with pytest.raises(KeyboardInterrupt):
            mapped(slow, make_spec(**options), 200).compute(max_workers=2)

    before, loop = (
        signal.signal(signal.SIGINT, signal.default_int_handler),
        asyncio.new_event_loop(),
    )
    try:
        loop.run_until_complete(cell())
    finally:
        signal.signal(signal.SIGINT, before)
        loop.close()
    assert next(calls) < 50


@pytest.mark.parametrize("options", [{}, {"executor": OnCubedsLoop()}])
def test_a_failure_gives_one_traceback(make_spec, caplog, options):
    def failing(chunk):
        raise ValueError("negative pressure")

    with pytest.raises(ValueError, match="negative pressure") as caught:
        mapped(failing, make_spec(**options)).compute(max_workers=4)
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1
    del caught
    gc.collect()
    assert not caplog.records


def test_the_error_is_that_of_the_arrays_which_the_function_takes(make_spec):
    def for_numpy(chunk):
        assert type(chunk) is np.ndarray, "refused"
        raise ValueError("negative pressure")

    def for_torch(chunk):
        return torch.sin(chunk).misspelt

    with pytest.raises(ValueError, match=r"(?s)negative pressure.*AssertionError: refused"):
        mapped(for_numpy, make_spec(), 1).compute()
    with pytest.raises(AttributeError, match="misspelt"):
        mapped(for_torch, make_spec(), 1).compute()


@pytest.mark.parametrize("failures", [2, 3])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_retry_repeats_no_other_work(make_spec, tmp_path, monkeypatch, verb, failures):
    x = cubed.from_zarr(stored(tmp_path / "in", np.arange(128), (1,)), spec=make_spec())
    original, tries, calls = getattr(StoredArray, verb), [], Counter()

    def flaky(self, region, *args):
        if region == (slice(14, 15),):
            tries.append(None)
            if len(tries) <= failures:
                raise OSError("a passing fault")
        return original(self, region, *args)

    def counted(chunk):
        calls[int(chunk[0])] += 1
        return chunk + 1

    monkeypatch.setattr(StoredArray, verb, flaky)
    y = cubed.map_blocks(counted, x, dtype="i8")
    if failures == 3:
        with pytest.raises(OSError, match=r"(?s)passing fault.*chunk \(14,\)"):
            cubed.to_zarr(y, tmp_path / "out", max_workers=2)
    else:
        cubed.to_zarr(y, tmp_path / "out", max_workers=2)
        np.testing.assert_array_equal(zarr.open_array(tmp_path / "out")[:], np.arange(1, 129))
    assert len(tries) == 3 and set(calls.values()) == {1}


def test_a_join_that_fails_is_reported(make_spec, tmp_path, monkeypatch):
    x = cubed.from_zarr(stored(tmp_path / "in", np.arange(256), (2,)), spec=make_spec())
    original, reads = StoredArray.read, itertools.count()

    def flaky(self, *args):
        if next(reads) == 20:
            raise OSError("a passing fault")
        return original(self, *args)

    monkeypatch.setattr(StoredArray, "read", flaky)
    with torchcubed.Report() as report:
        np.testing.assert_array_equal((x + 1).compute(max_workers=2), np.arange(1, 257))
    assert ["OSError: a passing fault" in each.reason for each in report.fallbacks] == [True]


@pytest.mark.parametrize("options", [{}, FORKED], ids=["threads", "processes"])
@pytest.mark.parametrize("ending", ["backup", "error"])
def test_no_late_task_writes(make_spec, tmp_path, options, ending):
    began, go_on = tmp_path / "began", tmp_path / "go on"

    def straggling(chunk):
        if int(chunk[0]) == 2 and not began.exists():
            began.touch()
            deadline = time.monotonic() + 60
            while not go_on.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return chunk - 100
        if int(chunk[0]) == 3 and ending == "error":
            raise ValueError("stop")
        return chunk + 1

    target = zarr.create_array(tmp_path / "out", shape=(4,), chunks=(1,), dtype="i8")
    y = mapped(straggling, make_spec(**options), 4)
    if ending == "backup":
        cubed.store(y, target, max_workers=2, use_backups=True)
    else:
        with pytest.raises(ValueError, match="stop"):
            cubed.store(y, target, max_workers=2)
    go_on.touch()
    time.sleep(0.5)
    assert target[:].tolist() == ([1, 2, 3, 4] if ending == "backup" else [1, 2, 0, 0])


def test_steps_in_parallel_report_every_task(make_spec):
    events = []

    class Recorder(cubed.Callback):
        def on_operation_start(self, event):
            events.append("(")

        def on_task_end(self, event):
            assert event.task_create_tstamp <= event.function_start_tstamp
            events.append(".")

        def on_operation_end(self, event):
            events.append(")")

    arrays = [mapped(np.negative, make_spec(), count) for count in (3, 4)]
    found = cubed.compute(*arrays, callbacks=[Recorder()], compute_arrays_in_parallel=True)
    assert [np.asarray(each).tolist() for each in found] == [[0, -1, -2], [0, -1, -2, -3]]
    assert (events.count("("), events.count("."), events[-1]) == (events.count(")"), 7 + 2, ")")


def test_independent_steps_run_together_and_others_in_order(make_spec):
    spec, meeting, events = make_spec(executor_options={"max_workers": 2}), threading.Barrier(2), []

    def meet(chunk):
        meeting.wait(20)  # for the only task of another step
        return chunk + 1

    class Recorder(cubed.Callback):
        def on_operation_start(self, event):
            events.append((event.name, "("))

        def on_task_end(self, event):
            events.append((event.name, "."))

        def on_operation_end(self, event):
            events.append((event.name, ")"))

    sources = [cubed.from_array(np.array([i]), spec=spec) for i in range(4)]
    ones = [cubed.map_blocks(meet, each, dtype="i8") for each in sources]
    totals = [cubed.sum(mapped(np.negative, spec, count)) for count in (20, 30, 40)]
    found = cubed.compute(*ones, callbacks=[Recorder()]) + cubed.compute(
        *totals, callbacks=[Recorder()]
    )
    assert [np.sum(each) for each in found] == [1, 2, 3, 4, -190, -435, -780]
    for name in {name for name, _ in events}:
        assert re.fullmatch(r"(\(\.+\))+", "".join(kind for step, kind in events if step == name))

    events.clear()
    cubed.compute(*totals, callbacks=[Recorder()], compute_arrays_in_parallel=False)
    assert re.fullmatch(r"(\(\.+\))+", "".join(kind for _, kind in events))


def test_a_lone_task_needs_no_thread(make_spec):
    seen = []
    mapped(lambda chunk: seen.append(threading.current_thread()) or chunk, make_spec(), 1).compute()
    assert seen == [threading.current_thread()]


def test_an_unknown_option_is_refused(make_spec):
    with pytest.raises(TypeError, match=r"no option 'workers'.*max_workers"):
        mapped(np.negative, make_spec()).compute(workers=2)


def test_tasks_are_neither_listed_nor_remembered(mocker):
    step = mocker.Mock(tasks=(range(10**7), range(2)))
    tracemalloc.start()
    try:
        ahead = ReadAhead(step, None, runs_all_tasks=True)
        for coords in itertools.islice(in_order(step.tasks), 1, 30_000):  # the first never starts
            ahead.finish(ahead.start(coords))
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()
