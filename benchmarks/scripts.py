"""Short scripts as whole processes, imports and exit included, each run five times."""

import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.field_jobs import FieldJob, prepare
from benchmarks.field_programs import PROGRAMS
from benchmarks.jobs import WrongValues
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings

RUNS = 5
_DEFAULT_PROGRAMS = ("anomalies", "statistics", "percentile")
_START = "import pickle, sys\njob = pickle.load(sys.stdin.buffer)\n"
_OURS = """
import cubed, torchcubed
spec = cubed.Spec(array_namespace=torchcubed{})
job.run(chunks=dict(), chunked_array_type="cubed", from_array_kwargs=dict(spec=spec))
"""
SCRIPTS = {
    "Dask": 'job.run(chunks={}, chunked_array_type="dask")\nassert "torch" not in sys.modules',
    "torchcubed": _OURS.format(""),
    "compile=False": _OURS.format(", compile=False"),
}


def measure(settings: Settings) -> Results:
    rows: list[list[Cell]] = []
    targets = []
    for program in settings.pick(PROGRAMS):
        if not settings.workloads and program.name not in _DEFAULT_PROGRAMS:
            continue
        seconds = _runs(prepare(program, "float32", settings.scale, settings.folder))
        rows += [[program.name, label, *each, sum(each)] for label, each in seconds.items()]
        dask, ours, eager = seconds.values()
        targets += [
            Target(f"{program.name}: all runs, over Dask's", sum(ours) / sum(dask), "at most", 1),
            Target(
                f"{program.name}: the slowest run, over that with compile=False",
                max(ours) / max(eager),
                "at most",
                1.1,
            ),
        ]
    return Results(
        "Short scripts",
        f"Seconds from the start of a process to its end, for {RUNS} runs that begin with an empty "
        "kernel cache. The engines take turns, with their default settings. Values are checked.",
        ["Job", "Engine", *(f"Run {run + 1}" for run in range(RUNS)), "All"],
        rows,
        targets,
    )


def _runs(job: FieldJob) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {label: [] for label in SCRIPTS}
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(RUNS):
            for label, script in SCRIPTS.items():
                seconds[label].append(_seconds(job, script, cache))
    job.reset()
    return seconds


def _seconds(job: FieldJob, script: str, cache: str) -> float:
    job.reset()
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _START + script],
        input=pickle.dumps(job),
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"TORCHCUBED_CACHE_DIR": cache},
    )
    seconds = time.perf_counter() - start
    try:
        done.check_returncode()
        job.check()
    except (subprocess.CalledProcessError, WrongValues) as error:
        print(f"{job}: {error}", file=sys.stderr)
        return math.nan
    return seconds
