"""Reading ahead and writing behind. Overlap is shown by requests in flight, never by a clock."""

import asyncio
import threading
from collections import Counter

import cubed
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import MemoryStore, WrapperStore

from torchcubed.chunks.prefetch import Background
from torchcubed.runtime import computation

DATA = np.random.default_rng(0).random((40, 30, 20))
CHUNKS = (1, 30, 20)


class Requests:
    def __init__(self):
        self.seen = {"get": Counter(), "set": Counter()}
        self.in_flight, self.peak = Counter(), Counter()
        self.failures = Counter()  # how often each (verb, key) has yet to fail
        self.written = set()

    async def make(self, verb, key):
        self.seen[verb][key] += 1
        self.in_flight[verb] += 1
        self.peak |= self.in_flight
        try:
            await asyncio.sleep(0.05)
        finally:
            self.in_flight[verb] -= 1
        if self.failures[verb, key] > 0:
            self.failures[verb, key] -= 1
            raise OSError("the connection dropped")


class SlowStore(WrapperStore):
    def __init__(self, store, requests=None):
        super().__init__(store)
        self.requests = requests or Requests()

    def with_read_only(self, read_only=False):
        return SlowStore(self._store.with_read_only(read_only), self.requests)

    async def get(self, key, prototype, byte_range=None):
        if "c/" in key:
            await self.requests.make("get", key)
        return await super().get(key, prototype, byte_range)

    async def set(self, key, value):
        if "c/" in key:
            await self.requests.make("set", key)
        await super().set(key, value)
        self.requests.written.add(key)


def slow_array(data=None):
    memory = MemoryStore()
    array = zarr.create_array(memory, shape=DATA.shape, chunks=CHUNKS, dtype=DATA.dtype)
    if data is not None:
        array[:] = data
    store = SlowStore(memory)
    return zarr.open_array(store), store.requests, array


@pytest.fixture(params=["single-threaded", "threads"])
def spec_for(request, make_spec):
    options = {"executor_name": request.param, "device": "cpu"}
    if request.param == "threads":
        options["executor_options"] = {"max_workers": 2}
    yield lambda **more: make_spec(**options | more)
    assert not [each for each in threading.enumerate() if each.name.startswith("torchcubed-io")]


PROGRAMS = {
    "across tasks": lambda xp, x: x + 1,
    "within a task": lambda xp, x: xp.sum(x, axis=0),
    "used twice": lambda xp, x: x - xp.mean(x, axis=0),
    "a part": lambda xp, x: x[:20] * 2,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_reads_overlap_and_none_is_repeated_or_wasted(spec_for, name):
    source, requests, _ = slow_array(DATA)
    found = PROGRAMS[name](cubed, cubed.from_array(source, spec=spec_for())).compute()
    np.testing.assert_allclose(np.asarray(found), PROGRAMS[name](np, DATA))
    assert requests.peak["get"] >= 8
    assert list(requests.seen["get"].values()) == [1] * (20 if name == "a part" else 40)


def test_what_xarray_opened_is_read_ahead(spec_for):
    memory = MemoryStore()
    dataset = xr.Dataset({"v": (("t", "y", "x"), DATA)})
    dataset.to_zarr(memory, encoding={"v": {"chunks": CHUNKS}}, consolidated=False)
    store = SlowStore(memory)
    options = {"chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec_for()}}
    opened = xr.open_zarr(store, chunks={}, consolidated=False, **options)
    np.testing.assert_array_equal((opened.v + 1).values, DATA + 1)
    assert store.requests.peak["get"] >= 8
    assert set(store.requests.seen["get"].values()) == {1}


def test_a_worker_process_reads_ahead_within_its_task(make_spec, monkeypatch):
    # As on such a worker, though in this process, so that the requests can be counted.
    monkeypatch.setattr("torchcubed.runtime.executors.is_in_process", lambda executor: False)
    source, requests, _ = slow_array(DATA)
    x = cubed.from_array(source, spec=make_spec(executor_name="single-threaded"))
    np.testing.assert_allclose(np.asarray(cubed.sum(x, axis=0).compute()), DATA.sum(0))
    assert requests.peak["get"] >= 4
    assert set(requests.seen["get"].values()) == {1}


def test_writes_overlap_and_no_task_is_reported_before_its_write(spec_for):
    (target, requests, stored), reported = slow_array(), []

    class Check(cubed.Callback):
        def on_task_end(self, event):
            if event.name != "create-arrays":
                reported.append(len(requests.written))

    with Check():
        cubed.store(cubed.from_array(DATA, CHUNKS, spec=spec_for()) + 1, target)
    np.testing.assert_array_equal(stored[:], DATA + 1)
    assert requests.peak["set"] > 2
    assert len(reported) == 40
    assert all(written >= count for count, written in enumerate(reported, 1))


def test_what_is_in_flight_fits_the_memory_budget(make_spec):
    (source, reads, _), (target, writes, stored) = slow_array(DATA), slow_array()
    spec = make_spec(executor_name="single-threaded", allowed_mem=36 * DATA[0].nbytes)
    cubed.store(cubed.from_array(source, spec=spec) + 1, target)
    np.testing.assert_array_equal(stored[:], DATA + 1)
    # A third of three quarters of what is spare, at two buffers each, and the task's own.
    assert 1 < reads.peak["get"] <= 5 and 1 < writes.peak["set"] <= 5


@pytest.mark.parametrize("verb", ["get", "set"])
def test_a_request_that_fails_once_is_retried(make_spec, verb):
    (source, reads, _), (target, writes, stored) = slow_array(DATA), slow_array()
    requests = reads if verb == "get" else writes
    requests.failures[verb, "c/7/0/0"] = 1
    cubed.store(cubed.from_array(source, spec=make_spec(executor_name="threads")) + 1, target)
    np.testing.assert_array_equal(stored[:], DATA + 1)
    assert requests.seen[verb]["c/7/0/0"] == 2


@pytest.mark.parametrize("verb", ["get", "set"])
def test_a_request_that_keeps_failing_fails_its_own_task(spec_for, verb):
    (source, reads, _), (target, writes, _) = slow_array(DATA), slow_array()
    (reads if verb == "get" else writes).failures[verb, "c/7/0/0"] = 99
    with pytest.raises(OSError, match=r"(?s)connection dropped.*chunk \(7, 0, 0\) of array"):
        cubed.store(cubed.from_array(source, spec=spec_for()) + 1, target)


def test_an_interrupt_leaves_nothing_in_flight(make_spec):
    (source, reads, _), (target, writes, _) = slow_array(DATA), slow_array()

    def interrupted(chunk, block_id):
        if block_id[0] == 3:
            raise KeyboardInterrupt
        return chunk

    x = cubed.from_array(source, spec=make_spec(executor_name="single-threaded"))
    with pytest.raises(KeyboardInterrupt):
        cubed.store(cubed.map_blocks(interrupted, x, dtype=x.dtype), target)
    assert len(writes.written) == 3
    Background().schedule(asyncio.sleep(0.1)).result()
    assert not +reads.in_flight and not +writes.in_flight
    assert not [each for each in threading.enumerate() if each.name.startswith("torchcubed-io")]


@pytest.mark.parametrize(
    ("cores", "device", "rows", "debug", "overlaps"),
    [
        (1, "cpu", 512, False, False),
        (4, "cpu", 512, False, True),
        (4, "cpu", 8, False, False),
        (1, "sim:0", 512, False, True),
        (4, "sim:0", 512, True, False),
    ],
)
def test_a_local_store_is_overlapped_only_when_something_would_be_idle(
    sim, make_spec, tmp_path, monkeypatch, mocker, cores, device, rows, debug, overlaps
):
    monkeypatch.setattr(computation, "core_count", lambda: cores)
    calls, data = mocker.spy(Background, "call"), np.random.default_rng(0).random((4, rows, 256))
    zarr.create_array(tmp_path / "in", data=data, chunks=(1, rows, 256))
    spec = make_spec(device=device, debug=debug, executor_name="single-threaded")
    found = (cubed.from_zarr(tmp_path / "in", spec=spec) + 1).compute()
    np.testing.assert_array_equal(np.asarray(found), data + 1)
    assert calls.call_count == (3 + 4 if overlaps else 0)
