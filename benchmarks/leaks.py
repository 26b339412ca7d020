"""A thousand computations in one process should leave no memory, threads or open files behind."""

import asyncio
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import cubed
import numpy as np
import psutil
import zarr
from zarr.core.sync import sync

import torchcubed
from benchmarks.jobs import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE
from benchmarks.machine import in_fresh_process
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Layout

_LAYOUT = Layout(grid=(2, 2), chunks=(128, 128))
_BACKENDS = {
    "Cubed": {},
    "compile=False": {"array_namespace": torchcubed.__name__, "device": "cpu", "compile": False},
    "compile=True": {"array_namespace": torchcubed.__name__, "device": "cpu", "compile": True},
}
# One chunk kept from each computation would come to 65 MB.
_LIMITS = {"Resident MB": 10, "Threads": 0, "Open files": 0}


def measure(settings: Settings) -> Results:
    count = max(1, round(1000 * settings.scale))
    cache = settings.folder / "kernels"
    cache.mkdir(parents=True, exist_ok=True)
    rows: list[list[Cell]] = [
        [label, *in_fresh_process(growth, options, count, kernel_cache=cache)]
        for label, options in _BACKENDS.items()
    ]
    targets = [
        Target(f"{name} gained by torchcubed", max(row[at] for row in rows[1:]), "at most", limit)
        for at, (name, limit) in enumerate(_LIMITS.items(), start=1)
    ]
    return Results(
        "Leaks",
        f"What one process gains over {count} computations, each with a new plan and a new "
        "scalar, after half as many have filled its caches and thread pools.",
        ["Backend", *_LIMITS],
        rows,
        targets,
    )


def growth(options: dict[str, Any], count: int) -> list[float]:
    values = _LAYOUT.random(seed=0)
    sync(_fill_zarrs_thread_pool())
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(folder) / "source.zarr")
        zarr.create_array(source, data=values, chunks=_LAYOUT.chunks)
        spec = cubed.Spec(work_dir=folder, allowed_mem="100MB", **options)

        def usage_after(numbers: range) -> list[float]:
            for number in numbers:
                found = anomaly(cubed, cubed.from_zarr(source, spec=spec), number).compute()
                wanted = anomaly(np, values, number)
                np.testing.assert_allclose(found, wanted, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE)
            return _usage()

        before, after = usage_after(range(-(count // 2) - 1, 0)), usage_after(range(count))
    return [last - first for first, last in zip(before, after, strict=True)]


async def _fill_zarrs_thread_pool() -> None:
    """It grows to its limit only as requests happen to overlap, which would pass for a leak."""
    await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.05) for _ in range(64)))


def anomaly(xp, x, number):
    shifted = x + number / 1000
    return shifted - xp.mean(shifted, axis=0)


def _usage() -> list[float]:
    # Cubed doesn't wait for its worker threads to end.
    time.sleep(0.2)
    gc.collect()
    process = psutil.Process()
    return [process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()]
