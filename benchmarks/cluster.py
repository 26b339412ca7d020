"""The field's thirteen jobs on one local Dask cluster: torchcubed beside Dask's own arrays."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from benchmarks.comparison import targets
from benchmarks.engines import spec_for
from benchmarks.field_jobs import FieldJob, prepare
from benchmarks.field_programs import PROGRAMS
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.settings import Settings
from benchmarks.timing import Runner, best_times

_LOOPBACK = "127.0.0.1"
TARGETS = (("ours", "dask", "geometric mean", 1),)


@contextmanager
def local_cluster() -> Iterator[str]:
    """The address of a worker process for each core. They start with no kernels."""
    from distributed import LocalCluster

    with (
        tempfile.TemporaryDirectory() as kernels,
        LocalCluster(
            n_workers=CORES,
            threads_per_worker=1,
            host=_LOOPBACK,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},
            env={"TORCHCUBED_CACHE_DIR": kernels},
        ) as cluster,
    ):
        yield cluster.scheduler_address


@cache
def _connect(address: str) -> Any:
    """Once for the runner's process, as a notebook does."""
    from distributed import Client

    return Client(address)


def run_dask(job: FieldJob, address: str) -> None:
    _connect(address)
    job.run(chunks={}, chunked_array_type="dask")


def run_torchcubed(job: FieldJob, address: str) -> None:
    from cubed.runtime.executors.dask import DaskExecutor

    import torchcubed

    _connect(address)
    executor = DaskExecutor(compute_kwargs={"address": address})
    spec = spec_for(
        job, array_namespace=torchcubed, device="cpu", executor=executor, executor_options=None
    )
    job.run(chunks={}, chunked_array_type="cubed", from_array_kwargs={"spec": spec})


def measure(settings: Settings) -> Results:
    jobs = [
        prepare(program, packing, settings.scale, settings.folder)
        for packing in settings.packings or ("float32",)
        for program in settings.pick(PROGRAMS)
    ]
    with local_cluster() as address:
        options = {"address": address}
        runners = {
            "dask": Runner("Dask", "benchmarks.cluster:run_dask", options, "tiny"),
            "ours": Runner("torchcubed", "benchmarks.cluster:run_torchcubed", options, "tiny"),
        }
        times = {
            name: np.array(best_times(runner, jobs, settings.repeats, settings.folder))
            for name, runner in runners.items()
        }
    cases = list(map(str, jobs))
    columns = cases, times["dask"], times["ours"], times["dask"] / times["ours"]
    return Results(
        "On a Dask cluster",
        f"Seconds from Zarr to Zarr, planning included, on one cluster of {CORES} worker processes "
        f"with a thread each and the files in the page cache: the best of {settings.repeats}, "
        f"after a tiny copy of the job, at {settings.scale:g} times the standard sizes. The kernel "
        "cache starts empty. Values are checked against xarray in memory in float64.",
        ["Job", "Dask's arrays", "torchcubed", "Times as fast"],
        list(map(list, zip(*columns, strict=True))),
        targets("on a cluster", cases, times, runners, TARGETS),
    )
