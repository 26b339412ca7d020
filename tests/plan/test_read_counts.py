"""What the planner works out from a read map, against a count of every task's reads."""

import random
from collections import Counter

import cubed
import numpy as np
import pytest
import zarr
from cubed.core.ops import general_blockwise
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from tests.programs.updates import random_update
from torchcubed.plan.read_counts import count_reads
from torchcubed.runtime.schedule import schedule_of


def steps_of(*arrays):
    return list(schedule_of(cubed.plan(*arrays)).steps.values())


@pytest.mark.parametrize("seed", range(25))
def test_usage_bounds_every_read(make_spec, tmp_path, seed):
    results, _ = random_update(random.Random(seed)).on_cubed(tmp_path, make_spec())
    for op in (op for step in steps_of(*results.values()) for op in step.ops):
        if len(set(op.inputs)) < len(op.inputs):
            continue
        tasks = np.array(np.meshgrid(*op.tasks)).reshape(len(op.tasks), -1).T.tolist()
        reads = Counter(key for at in tasks for keys in op.keys(tuple(at)) for key in keys)
        for name, usage in zip(op.inputs, count_reads(op), strict=True):
            own = {at: count for (array, at), count in reads.items() if array == name}
            assert max(own.values(), default=0) <= usage.most
            for at in own if usage.bounds else ():
                assert all(index in within for index, within in zip(at, usage.bounds, strict=True))


@pytest.fixture
def counted(make_spec):
    """An array of a user's function, and how often that has been called for each chunk."""
    calls = Counter()

    def make(shape, chunks):
        def function(block, block_id=None):
            calls[block_id] += 1
            return block

        x = cubed.ones(shape, chunks=chunks, spec=make_spec(executor_name="single-threaded"))
        return cubed.map_blocks(function, x, dtype=x.dtype)

    return make, calls


def test_rolls_along_an_uncut_axis_call_a_function_once_for_each_chunk(counted):
    make, calls = counted
    x = make((40, 10), (10, 10))
    for _ in range(10):
        x = cubed.roll(x, 1, axis=1)
    x.compute()
    assert list(calls.values()) == [1] * 4


@pytest.mark.parametrize("chunks", [20, 1100])
def test_an_opaque_operation_that_reads_one_chunk_twice(counted, chunks):
    make, calls = counted
    x = make(chunks, 1)

    def keys(key):
        return FunctionArgs(
            ChunkKey(x.name, key.coords if key.coords != (5,) else (2,)), output_name=key.name
        )

    general_blockwise(
        np.negative, keys, x, shapes=[x.shape], dtypes=[x.dtype], chunkss=[1]
    ).compute()
    assert set(calls.values()) == {1}


def test_only_the_chunks_that_are_read_are_computed(counted):
    make, calls = counted
    x = make((1000, 4), (10, 4))
    assert np.asarray((x - cubed.max(x[:30], axis=0))[15].compute()).tolist() == [0] * 4
    assert calls == {(0, 0): 1, (1, 0): 1, (2, 0): 1}


def test_ten_million_chunks_are_planned_without_listing_them(make_spec, tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "x", shape=(10**4, 2 * 10**3), chunks=(1, 2), dtype="f4")
    x = cubed.from_zarr(tmp_path / "x", spec=make_spec())
    monkeypatch.setattr("torchcubed.plan.steps.Opaque.keys", None)
    monkeypatch.setattr("torchcubed.plan.reads.Axis.at", None)
    steps = steps_of((x - cubed.mean(x, axis=0))[1:] * x[:-1])
    assert steps[-1].chunks == (range(10**4 - 1), range(10**3))


def test_a_reduction_is_planned_for_the_executor_that_runs_it(make_spec):
    class Tasks(cubed.Callback):
        def on_compute_start(self, event):
            self.counts = [step.num_tasks for step in schedule_of(event.plan).steps.values()]

    total = cubed.sum(cubed.ones((48, 2), chunks=(1, 2), spec=make_spec()), axis=0)
    for workers, counts in ((3, [6, 1]), (4, [8, 1])):
        total.compute(callbacks=[tasks := Tasks()], max_workers=workers)
        assert tasks.counts == counts
