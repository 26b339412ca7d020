"""Time runners on jobs. Each runner has a process of its own, so none helps or hinders another."""

import gc
import importlib
import math
import pkgutil
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from benchmarks.jobs import Job
from benchmarks.machine import in_fresh_process


@dataclass(frozen=True)
class Runner:
    label: str
    # As "module:function", so that only the runner's own process imports it.
    function: str
    options: dict[str, Any] = field(default_factory=dict)
    # What comes before the timing: the job itself, perhaps after a run that builds its kernels; a
    # tiny copy of it, for a runner with nothing to warm but its imports and its own compiler; or
    # just the imports.
    warm_up: Literal["job", "kernels", "tiny", "imports"] = "job"
    # Whether each job has a new process, and is timed once.
    is_first_run: bool = False
    # Whether kernels are kept from one benchmark run to the next. That only shortens the warm-up of
    # a runner that always compiles, but it could change what compile="auto" decides.
    keeps_kernels: bool = False
    checked: bool = True

    def run(self, job: Job) -> None:
        pkgutil.resolve_name(self.function)(job, **self.options)


CUBED = Runner("Cubed", "benchmarks.engines:run_cubed", warm_up="tiny")
DASK = Runner("Dask", "benchmarks.engines:run_dask", warm_up="tiny")
TORCHCUBED = Runner("torchcubed", "benchmarks.engines:run_torchcubed")


def best_times(runner: Runner, jobs: Sequence[Job], repeats: int, folder: Path) -> list[float]:
    """The best seconds for each job, or NaN where the runner failed or wrote wrong values."""
    cold = runner.is_first_run
    times = []
    for batch in [[job] for job in jobs] if cold else [jobs]:
        with tempfile.TemporaryDirectory() as empty:
            cache = folder / "kernels" if runner.keeps_kernels else Path(empty)
            arguments = runner, batch, 1 if cold else repeats, folder
            times += in_fresh_process(time_jobs, *arguments, kernel_cache=cache)
    return times


def time_jobs(runner: Runner, jobs: Sequence[Job], repeats: int, folder: Path) -> list[float]:
    times = []
    for job in jobs:
        try:
            _warm_up(runner, job, folder)
            best = min(_time_once(runner, job) for _ in range(repeats))
            if runner.checked:
                job.check()
        except Exception:
            traceback.print_exc()
            best = math.nan
        shutil.rmtree(job.scratch, ignore_errors=True)
        print(f"{best:8.3f} s  {runner.label}: {job}", file=sys.stderr, flush=True)
        times.append(best)
    return times


def _warm_up(runner: Runner, job: Job, folder: Path) -> None:
    if runner.warm_up == "kernels":
        _time_once(replace(runner, options=runner.options | {"compile": True}), job)
    if runner.warm_up in ("job", "kernels"):
        _time_once(runner, job)
        return
    tiny = job.tiny(folder)
    tiny.reset()
    if runner.warm_up == "tiny":
        runner.run(tiny)
    else:
        importlib.import_module("torchcubed")
        tiny.load_libraries()
    shutil.rmtree(tiny.scratch)


def _time_once(runner: Runner, job: Job) -> float:
    job.reset()
    gc.collect()
    start = time.perf_counter()
    runner.run(job)
    return time.perf_counter() - start
