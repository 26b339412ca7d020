"""What a small job costs: one small slice of a large array, built and computed."""

import timeit

import cubed
import dask.array as da
import numpy as np
import zarr

import torchcubed
from benchmarks.engines import spec_for
from benchmarks.jobs import prepare
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import WORKLOADS

_CALLS = 25
_CASES = (("small-chunks", np.s_[1, :2]), ("z-score", np.s_[1, :3, 1:3]))


def measure(settings: Settings) -> Results:
    rows: list[list[Cell]] = []
    targets = []
    for name, key in _CASES:
        for codec in settings.codecs:
            job = prepare(WORKLOADS[name].scaled(settings.scale), codec, settings.folder)
            stored = zarr.open_array(job.inputs[0], mode="r")
            spec = spec_for(job, array_namespace=torchcubed, device="cpu")
            arrays = da.from_zarr(stored), cubed.from_zarr(job.inputs[0], spec=spec)
            theirs, ours = (_milliseconds(x, key, stored[key], settings.repeats) for x in arrays)
            case = f"chunks of {stored.chunks}, {codec}"
            rows.append([case, theirs, ours])
            targets.append(Target(f"Times Dask's time: {case}", ours / theirs, "at most", 1.5))
    return Results(
        "One small slice",
        f"Milliseconds to index an open array and compute a few elements: the mean of {_CALLS} "
        f"calls, at best of {settings.repeats + 1}. Values are checked against zarr.",
        ["Array", "Dask", "torchcubed"],
        rows,
        targets,
    )


def _milliseconds(x, key, expected: np.ndarray, repeats: int) -> float:
    if not np.array_equal(x[key].compute(), expected):
        return float("nan")
    seconds = timeit.repeat(lambda: x[key].compute(), number=_CALLS, repeat=repeats + 1)
    return 1000 * min(seconds) / _CALLS
