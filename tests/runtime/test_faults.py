import gc
import os
import signal
import subprocess
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cubed
import cubed.array_api as xp
import numpy as np
import psutil
import pytest
import zarr
from cubed.runtime.executors.local import SingleThreadedExecutor
from cubed.runtime.pipeline import visit_nodes

import torchcubed
from tests.support import LONG, ROOT, python_command, random, stored

DATA = random((48, 40))

# Forks for each trial, so that the imports are paid for once. A trial kills itself at a chosen
# call of the functions that touch files, and is then resumed by a new process.
KILLED_JOB = """
    import os, random, signal, sys, threading
    import cubed, cubed.array_api as xp, numpy as np, torchcubed, zarr

    folder, trials = sys.argv[1], int(sys.argv[2])

    def job(name, resume=False):
        # So little memory that some intermediates spill.
        spec = cubed.Spec(f"{folder}/work", allowed_mem=14_000, array_namespace=torchcubed)
        x = cubed.from_zarr(f"{folder}/in", spec=spec)
        y = cubed.map_blocks(np.sort, x, dtype=x.dtype)
        results = [(y - xp.mean(y, axis=0)).rechunk((8, 20)), xp.max(y, axis=1), x * 2]
        cubed.store(results, [f"{folder}/{name}/{index}" for index in range(3)], resume=resume)

    def in_child(work, kill_at=None):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            calls = []
            def on_call(frame, event, function):
                if event == "c_return" and function.__module__ in ("posix", "io", "_io"):
                    if function.__name__.startswith(("open", "write", "close", "re")):
                        calls.append(None)
                        if len(calls) == kill_at:
                            os.kill(os.getpid(), signal.SIGKILL)
            threading.setprofile(on_call)
            work()
            os.write(writer, str(len(calls)).encode())
            os._exit(0)
        os.close(writer)
        status = os.waitpid(child, 0)[1]
        return os.waitstatus_to_exitcode(status), os.read(reader, 20)

    def same_or_missing(name, complete):
        for index in range(3):
            expected = zarr.open_array(f"{folder}/whole/{index}")[...]
            if complete or os.path.exists(f"{folder}/{name}/{index}/zarr.json"):
                found = zarr.open_array(f"{folder}/{name}/{index}")[...]
                assert np.all((found == expected) | ((found == 0) & (not complete)))

    code, total = in_child(lambda: job("whole"))
    assert code == 0 and int(total) > 100, total
    for trial, point in enumerate(random.Random(0).sample(range(1, int(total) * 9 // 10), trials)):
        assert in_child(lambda: job(trial), point)[0] == -signal.SIGKILL
        assert in_child(lambda: same_or_missing(trial, False))[0] == 0
        assert in_child(lambda: job(trial, resume=True))[0] == 0
        assert in_child(lambda: same_or_missing(trial, True))[0] == 0
    print("resumed", trials)
"""


def test_a_killed_job_resumes_to_the_same_output(tmp_path):
    stored(tmp_path / "in", DATA, (4, 40))
    trials = 50 if LONG else 6
    done = subprocess.run(
        python_command(KILLED_JOB, tmp_path, trials), cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.strip() == f"resumed {trials}", done.stderr


def test_resuming_skips_what_is_finished(make_spec, tmp_path):
    x = cubed.from_array(DATA, chunks=(4, 40), spec=make_spec())
    arrays, targets = (
        [x - xp.mean(x, axis=0), xp.sum(x, axis=1)[1:]],
        [tmp_path / "a", tmp_path / "b"],
    )
    cubed.store(arrays, targets)
    (tmp_path / "b" / "c" / "3").unlink()
    with torchcubed.Report() as report:
        cubed.store(arrays, targets, resume=True)
    assert {len(chunk.coords) for chunk in report.chunks} == {1}
    np.testing.assert_allclose(zarr.open_array(targets[1])[...], DATA.sum(1)[1:], rtol=1e-6)


def test_a_retried_task_finds_its_resident_inputs(make_spec):
    failed = set()

    def flaky(chunk, block_id=None):
        chunk += 1
        if block_id not in failed:
            failed.add(block_id)
            raise OSError("try again")
        return chunk

    y = cubed.map_blocks(
        np.sort, cubed.from_array(DATA, chunks=(4, 40), spec=make_spec()), dtype="f4"
    )
    result = cubed.map_blocks(flaky, y - xp.max(y, axis=0), dtype="f4").compute()
    np.testing.assert_array_equal(result, np.sort(DATA) - np.sort(DATA).max(0) + 1)


def test_each_of_many_small_tasks_is_retried_and_reported_alone(make_spec):
    failed, events = set(), []

    def flaky(chunk, block_id=None):
        if block_id not in failed:
            failed.add(block_id)
            raise OSError("try again")
        return chunk + 1

    class Recorder(cubed.Callback):
        def on_task_end(self, event):
            events.append(event)

    y = cubed.map_blocks(flaky, xp.arange(601, chunks=1, spec=make_spec()), dtype="i8")
    result = y.compute(callbacks=[Recorder()], max_workers=3)
    np.testing.assert_array_equal(result, np.arange(601) + 1)
    assert len(events) == y.plan().num_tasks and {event.result for event in events} == {None}


class RepeatsEveryTaskLater(SingleThreadedExecutor):
    """Like backup tasks that start when their step has ended and its inputs have been freed."""

    def execute_dag(self, dag, callbacks=None, **options):
        super().execute_dag(dag, callbacks=callbacks, **options)
        for _, node in visit_nodes(dag):
            for item in node["pipeline"].mappable:
                node["pipeline"].function(item, config=node["pipeline"].config)


def test_late_backup_tasks_change_nothing(make_spec):
    y = cubed.map_blocks(
        np.sort, cubed.from_array(DATA, chunks=(4, 40), spec=make_spec()), dtype="f4"
    )
    result = (y - xp.max(y, axis=0)).compute(executor=RepeatsEveryTaskLater())
    np.testing.assert_array_equal(result, np.sort(DATA) - np.sort(DATA).max(0))


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_the_tasks_that_have_not_started_and_frees_chunks(make_spec, interruptible):
    started, tensors = [], []

    def remember(chunk):
        result = chunk + 1
        tensors.append(weakref.ref(torchcubed.array_api.array.node_of(result)))
        return result

    def interrupt(chunk):
        started.append(None)
        if len(started) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
        return chunk

    y = cubed.map_blocks(remember, xp.ones(400, chunks=2, spec=make_spec()), dtype="f8")
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt) as interruption:
        cubed.map_blocks(interrupt, y - xp.max(y), dtype="f8").compute(max_workers=2)
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(60)
    gc.collect()
    assert len(started) < 100
    assert interruption.traceback and len(tensors) == 200 and not any(ref() for ref in tensors)


def test_two_computations_at_once(make_spec):
    y = cubed.map_blocks(
        np.sort, cubed.from_array(DATA, chunks=(4, 40), spec=make_spec()), dtype="f4"
    )
    shared = y - xp.max(y, axis=0)
    scales = [1, 1, 2, 3] * 2
    arrays = {scale: shared * scale for scale in scales}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: arrays[scale].compute(), scales))
    for scale, result in zip(scales, results, strict=True):
        np.testing.assert_array_equal(result, (np.sort(DATA) - np.sort(DATA).max(0)) * scale)


def test_computations_leave_no_threads_files_or_inputs_behind(make_spec):
    def compute():
        data = DATA.copy()
        xp.mean(cubed.from_array(data, chunks=(8, 40), spec=make_spec()) + 1).compute()
        return weakref.ref(data)

    def usage():
        gc.collect()
        for thread in threading.enumerate():
            if thread.name.startswith("ThreadPoolExecutor"):
                thread.join(1)
        ours = [thread for thread in threading.enumerate() if not thread.name.startswith("asyncio")]
        return len(ours), psutil.Process().num_fds()

    compute()
    before = usage()
    inputs = [compute() for _ in range(30)]
    assert all(now <= then for now, then in zip(usage(), before, strict=True))
    assert not any(ref() is not None for ref in inputs)
