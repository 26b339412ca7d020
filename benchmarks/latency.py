"""How much of a slow store's latency is hidden behind other work."""

import math
from asyncio import sleep
from dataclasses import replace
from functools import partial
from pathlib import Path

from zarr.abc.store import Store
from zarr.storage import LocalStore, WrapperStore

from benchmarks.jobs import Job, prepare
from benchmarks.machine import CORES
from benchmarks.results import Cell, Results
from benchmarks.settings import Settings
from benchmarks.timing import CUBED, TORCHCUBED, best_times
from benchmarks.workloads import WORKLOADS, Layout

LATENCY_SECONDS = 0.03


class SlowStore(WrapperStore):
    """Waits before each read or write of a chunk, as an object store does."""

    def __init__(self, store: Store, seconds: float) -> None:
        super().__init__(store)
        self.seconds = seconds

    def _with_store(self, store: Store) -> "SlowStore":
        return SlowStore(store, self.seconds)

    def with_read_only(self, read_only: bool = False) -> "SlowStore":
        return self._with_store(self._store.with_read_only(read_only))

    async def get(self, key, prototype, byte_range=None):
        await self._wait(key)
        return await super().get(key, prototype, byte_range)

    async def set(self, key, value):
        await self._wait(key)
        await super().set(key, value)

    async def _wait(self, key: str) -> None:
        if key.startswith("c/"):
            await sleep(self.seconds)


def with_latency(job: Job, seconds: float) -> Job:
    return replace(job, store=partial(_open_slowly, seconds))


def _open_slowly(seconds: float, path: Path) -> SlowStore:
    return SlowStore(LocalStore(path), seconds)


def measure(settings: Settings) -> Results:
    workload = WORKLOADS["haversine"].with_layout(Layout(grid=(50, 1, 1), chunks=(4, 500, 500)))
    job = prepare(workload.scaled(settings.scale), "zstd", settings.folder)
    jobs = [with_latency(job, seconds) for seconds in (0, LATENCY_SECONDS)]
    requests = math.prod(job.workload.inputs[0].grid) * (len(job.inputs) + len(job.outputs))
    unhidden = requests * LATENCY_SECONDS / CORES
    rows: list[list[Cell]] = []
    for runner in (CUBED, TORCHCUBED):
        quick, slow = best_times(runner, jobs, settings.repeats, settings.folder)
        rows.append([runner.label, quick, slow, slow / quick, 1 - (slow - quick) / unhidden])
    return Results(
        "A store with latency",
        f"Seconds for {job} through a store that waits {LATENCY_SECONDS * 1000:g} ms before each "
        f"of {requests} chunk requests, and through the same store with no wait. If every worker "
        f"waited for each request in turn, that would add {unhidden:.2f} s.",
        ["Runner", "No latency", "With latency", "Ratio", "Share of the waiting hidden"],
        rows,
    )
