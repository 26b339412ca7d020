"""Tasks that make a run of chunks, and carry a state from each to the next."""

import math
import threading
from collections import Counter
from dataclasses import replace

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, WrapperStore

import torchcubed
from tests.support import random
from torchcubed.devices.driver import CPU
from torchcubed.runtime.schedule import schedule_of
from torchcubed.runtime.task.exchange import Exchange
from torchcubed.runtime.task.walk_state import _marks

ROWS = 96
READS, FAILURES, LOCK = Counter(), Counter(), threading.Lock()


class Counting(WrapperStore):
    async def get(self, key, prototype, byte_range=None):
        with LOCK:
            READS[key] += key.startswith("c/")
            FAILURES[key] -= 1
            if FAILURES[key] >= 0:
                raise OSError("the connection was lost")
        return await super().get(key, prototype, byte_range)


@pytest.fixture
def opened(tmp_path, make_spec):
    """A store that counts its reads, beside the same values in memory. It exceeds allowed_mem."""

    def open_as(chunks, workers, **options):
        values = random((ROWS, 128, 130))
        values[random(values.shape, seed=1) < 0.3] = np.nan
        values[10:50, :3] = np.nan
        zarr.create_array(tmp_path / "x", data=values, chunks=chunks)
        spec = make_spec(
            **{"allowed_mem": "6MB", "executor_name": "threads"} | options,
            executor_options={"max_workers": workers},
        )
        x = cubed.from_zarr(Counting(LocalStore(tmp_path / "x", read_only=True)), spec=spec)
        READS.clear()
        FAILURES.clear()
        coords = {"time": xr.date_range("2001-01-01", periods=ROWS, freq="6h")}
        return [xr.DataArray(each, coords, ("time", "y", "x")) for each in (x, values)]

    return open_as


def dry_spell(x):
    dry = x < 0.7
    days = dry.cumsum("time")
    return (days - days.where(~dry).ffill("time").fillna(0)).resample(time="8D").max()


# Each job, and how many passes over its input it may take with checkpoints and without.
JOBS = {
    "cumsum": (lambda x: x.cumsum("time"), 2, 1),
    "bfill": (lambda x: x.bfill("time"), 2, 1),
    "difference": (lambda x: (x * 2).diff("time") + x.shift(time=2)[1:], 1, 1),
    "rolling": (lambda x: x.rolling(time=7).max(), 1, 1),
    "centred": (lambda x: x - x.rolling(time=6, center=True, min_periods=2).mean(), 1, 1),
    "rolling of a scan": (lambda x: x.ffill("time").rolling(time=5).sum().mean("time"), 2, 1),
    "dry spell": (dry_spell, 3, 1),
    "both ways": (lambda x: x.ffill("time", limit=3).bfill("time"), 6, 4),
    "by season": (lambda x: x.groupby("time.season").mean(), 1, 1),
}


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("name", JOBS)
def test_a_job_streams_its_input(opened, name, workers):
    job, shared, alone = JOBS[name]
    # A reversed scan holds some twenty carries, and with less room its lanes would be cut.
    ours, theirs = opened((1, 128, 130), workers, allowed_mem="30MB" if alone > 1 else "6MB")
    result = job(ours).data
    steps = schedule_of(cubed.plan(result)).steps.values()
    np.testing.assert_allclose(result.compute(), job(theirs), rtol=1e-4, atol=1e-5)
    stored = [
        step.variables[each] for step in steps for each in step.outputs if each != result.name
    ]
    assert not {x.name: x.shape for x in stored if 8 * math.prod(x.shape) > ours.size}
    most = alone if workers == 1 else shared + 0.6  # each run reads its own halo
    assert sum(READS.values()) <= most * ROWS


@pytest.mark.parametrize("chunks", [(5, 64, 130), (3, 128, 130), (40, 30, 50)])
@pytest.mark.parametrize("name", JOBS)
def test_values_do_not_depend_on_chunks(opened, name, chunks):
    ours, theirs = opened(chunks, 5, allowed_mem="12MB")
    job = JOBS[name][0]
    np.testing.assert_allclose(job(ours), job(theirs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("key", [slice(40, 44), slice(None, None, -7), [90, 3, 50, 4]])
@pytest.mark.parametrize("name", ["cumsum", "bfill", "rolling"])
def test_any_part_of_a_scan_can_be_asked_for(opened, name, key):
    ours, theirs = opened((1, 128, 130), 4)
    job = JOBS[name][0]
    np.testing.assert_allclose(job(ours)[key], job(theirs)[key], rtol=1e-5)


@pytest.mark.parametrize(
    "options", [{"optimize_graph": False}, {"optimize_function": lambda dag, **_: dag}]
)
def test_a_scan_runs_under_cubeds_own_optimisation(opened, options):
    ours, theirs = opened((4, 128, 130), 4)
    result = (ours + 1).cumsum("time").data * 2
    np.testing.assert_allclose(result.compute(**options), (theirs + 1).cumsum("time") * 2, 1e-5)


def test_a_failed_task_repeats_only_its_own_run(opened):
    ours, theirs = opened((1, 128, 130), 4)
    result = ours.rolling(time=4).sum().data
    (step,) = schedule_of(cubed.plan(result)).steps.values()
    FAILURES["c/60/0/0"] = 1
    with torchcubed.Report() as report:
        np.testing.assert_allclose(result.compute(), theirs.rolling(time=4).sum(), rtol=1e-5)
    assert step.num_tasks >= 4
    assert sum(READS.values()) <= ROWS + 3 * step.num_tasks + step.walk.length + 4
    assert sorted(chunk.coords[0] for chunk in report.chunks) == list(range(ROWS))


def test_a_users_function_is_called_once_for_each_chunk(opened):
    calls = []
    ours, _ = opened((1, 128, 130), 4)

    def counted(chunk, block_id=None):
        calls.append(block_id)
        return chunk

    x = cubed.map_blocks(counted, ours.data, dtype="f4")
    cubed.compute(np.cumsum(x, 0), np.diff(x, axis=0))
    assert len(calls) == ROWS


def test_a_carry_is_updated_by_the_kernel_of_its_neighbours(opened):
    ours, theirs = opened((1, 128, 130), 1, compile=True)
    with torchcubed.Report() as report:
        result = np.sqrt((ours * 2).cumsum("time")).compute()
    np.testing.assert_allclose(result, np.sqrt((theirs * 2).cumsum("time")), rtol=1e-6)
    assert {chunk.mode for chunk in report.chunks} == {"compiled"}
    assert len(report.compilations) <= 2  # with no carry yet, and with one


@pytest.mark.parametrize(("length", "fan"), [(16, 2), (100, 10), (1000, 10), (77, 3)])
def test_a_reversed_scan_holds_few_carries(length, fan):
    held, visits = {0}, 0
    levels = math.ceil(math.log(length, fan) - 1e-9)
    for wanted in reversed(range(length)):
        distance = wanted - max(held)
        held |= {wanted - left for left in _marks(distance, fan)}
        assert len(held) <= (fan - 1) * levels + 1
        held.discard(wanted)
        visits += distance + 1
    assert visits <= (levels + 1) * length


def test_a_small_operand_that_every_chunk_needs_leaves_tasks_for_all_workers(opened):
    x, expected = opened((2, 128, 130), 4, allowed_mem="500MB")
    anomalies = [
        each.groupby("time.month") - each.groupby("time.month").mean() for each in (x, expected)
    ]
    *_, last = schedule_of(cubed.plan(anomalies[0].data)).steps.values()
    assert last.walk.kept
    assert last.num_tasks >= 4
    np.testing.assert_allclose(anomalies[0].values, anomalies[1].values, atol=1e-6)


@pytest.mark.parametrize(("rereads", "is_kept"), [(1.1, False), (2, True)])
def test_decoded_chunks_are_kept_only_if_most_are_read_again(tmp_path, make_spec, rereads, is_kept):
    zarr.create_array(tmp_path / "x", data=random((8, 8)), chunks=(2, 8))
    x = cubed.from_zarr(tmp_path / "x", spec=make_spec())
    (step,) = schedule_of(cubed.plan(x + 1)).steps.values()
    step = replace(step, rereads={x.name: rereads})
    exchange = Exchange({CPU: 1 << 20}, steps=(step,))
    exchange.fetch(step, step.variables[x.name], (0, 0), CPU, None, lambda *_: None)
    assert bool(exchange.table.locate(x.name, (0, 0))) == is_kept


@pytest.mark.parametrize(("budget", "is_kept"), [(1 << 10, False), (1 << 13, True)])
def test_decoded_chunks_are_kept_for_a_later_step_only_if_many_fit(
    tmp_path, make_spec, budget, is_kept
):
    zarr.create_array(tmp_path / "x", data=random((512, 8)), chunks=(2, 8))
    x = cubed.from_zarr(tmp_path / "x", spec=make_spec())
    steps = tuple(schedule_of(cubed.plan(x - x.mean(0))).steps.values())
    exchange = Exchange({CPU: budget}, steps=steps)
    exchange.fetch(steps[0], steps[0].variables[x.name], (0, 0), CPU, None, lambda *_: None)
    assert bool(exchange.table.locate(x.name, (0, 0))) == is_kept


def test_an_array_that_fits_in_memory_is_transposed_in_one_stage(tmp_path, make_spec):
    zarr.create_array(tmp_path / "x", shape=(1460, 181, 360), chunks=(48, 181, 360), dtype="f4")
    x = cubed.from_zarr(tmp_path / "x", spec=make_spec(allowed_mem="2GB"))
    assert len(schedule_of(cubed.plan(np.nanquantile(x, 0.9, axis=0))).steps) == 2
