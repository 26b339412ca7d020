"""Peak resident memory against Cubed's promise, on ten times as much data. Linux only."""

import importlib
import math
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import cubed
import numpy as np
import psutil
from torch import nn

import torchcubed
from benchmarks.engines import torchcubed_outputs
from benchmarks.inference import predict, seeded
from benchmarks.jobs import Job, prepare
from benchmarks.machine import in_fresh_process, resident_megabytes
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Layout, Workload

MEGABYTE = 1_000_000
WORKERS = 2
ALLOWED_MEM = 100 * MEGABYTE
WIDTH = 1000


def elementwise(xp, x):
    return (xp.sqrt(xp.exp(-x) + xp.sin(x) ** 2) * 3 + x,)


def reductions(xp, x):
    return (xp.sum(x * x, axis=0, dtype=xp.float64) / xp.max(x, axis=0),)


def used_twice(xp, x):
    # A user's function is never computed twice, so its result stays in memory and then spills.
    grown = np.exp(x) if xp is np else xp.map_blocks(lambda c: np.exp(c), x, dtype=x.dtype)
    return ((grown - xp.mean(grown)) / xp.std(x),)


def rechunk(xp, x):
    return (x if xp is np else x.rechunk((20 * WIDTH, WIDTH // 20)),)


def matmul(xp, x):
    return (x @ x[: 2 * WIDTH, :WIDTH],)


def _network() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, WIDTH))


def model(xp, x):
    if xp is np:
        return (predict(seeded(_network), x.reshape(-1, WIDTH), WIDTH).reshape(x.shape),)
    return (xp.map_blocks(torchcubed.tensor_function(seeded(_network)), x, dtype=x.dtype),)


def workloads(scale: float) -> dict[str, Workload]:
    """The scale changes only the number of chunks, as their size is tied to the bound."""
    inputs = (Layout(grid=(max(2, round(250 * scale)), 2), chunks=(WIDTH, WIDTH)),)
    programs = (elementwise, reductions, used_twice, rechunk, matmul, model)
    found = [Workload(program.__name__.replace("_", "-"), program, inputs) for program in programs]
    return {workload.name: workload for workload in found}


def measure(settings: Settings) -> Results:
    rows: list[list[Cell]] = []
    with tempfile.TemporaryDirectory() as cache:
        for workload in settings.pick(workloads(settings.scale)):
            job = prepare(workload, "raw", settings.folder)
            rows.append([workload.name, *_measure_job(job, Path(cache))])
    bound = WORKERS * ALLOWED_MEM / MEGABYTE
    targets = [
        Target(f"Highest peak in MB, {mode}", np.max([row[at] for row in rows]), "at most", bound)
        for at, mode in ((1, "eager"), (2, "compiled"))
    ]
    return Results(
        "Memory",
        f"Peak resident MB above that of the imports, each in a new process, for {WORKERS} "
        f"workers with allowed_mem={ALLOWED_MEM // MEGABYTE}MB and {workload.nbytes / MEGABYTE:g} "
        "MB of input. The compiled run follows precompile in another process, whose needs are "
        "the last two columns: in Python, and in the C++ compiler and its other children. For the "
        "compiled model, the imports include the compiler's.",
        ["Workload", "Eager", "Compiled", "precompile", "Its children"],
        rows,
        targets,
    )


def _measure_job(job: Job, cache: Path) -> list[float]:
    def checked_peak(compile: bool) -> float:
        job.reset()
        peak = in_fresh_process(_peak_of_run, job, compile, kernel_cache=cache)
        job.check()
        return peak

    eager = compiled = python = children = math.nan
    try:
        eager = checked_peak(compile=False)
        python, children = in_fresh_process(_peaks_of_compiler, job, kernel_cache=cache)
        compiled = checked_peak(compile=True)
    except Exception:
        traceback.print_exc()
    shutil.rmtree(job.scratch, ignore_errors=True)
    print(f"{eager:6.0f} MB eager, {compiled:.0f} MB compiled: {job}", file=sys.stderr)
    return [eager, compiled, python, children]


def _peak_of_run(job: Job, compile: bool) -> float:
    if compile and job.workload.name == "model":  # a model is traced again in each process
        importlib.import_module("torch._inductor.compile_fx")
    baseline = resident_megabytes("VmRSS")
    with torchcubed.Report() as report:
        cubed.store(_outputs(job, compile), job.open_outputs())
    if not all(compilation.cached for compilation in report.compilations):
        raise RuntimeError(f"{job}: precompile left kernels to compile, so the peak would mislead")
    modes = {chunk.mode for chunk in report.chunks}
    # A product always runs on torch's own operator, and only the sum of the products is a kernel.
    if job.workload.name == "matmul" and report.compilations:
        modes.discard("eager")
    if compile and modes & {"eager", "numpy"}:
        raise RuntimeError(f"{job}: not every chunk was compiled\n{report}")
    return resident_megabytes("VmHWM") - baseline


def _peaks_of_compiler(job: Job) -> tuple[float, float]:
    baseline, children = resident_megabytes("VmRSS"), 0
    stored = cubed.store(_outputs(job, compile=True), job.open_outputs(), compute=False)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(torchcubed.precompile, *stored)
        # A child's own high-water mark would include its parent's, so watch them instead.
        while wait([compiling], timeout=0.05).not_done:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process().children(recursive=True)
                children = max(children, sum(child.memory_full_info().uss for child in family))
        compiling.result()
    return resident_megabytes("VmHWM") - baseline, children / MEGABYTE


def _outputs(job: Job, compile: bool) -> list[cubed.Array]:
    return torchcubed_outputs(job, workers=WORKERS, allowed_mem=ALLOWED_MEM, compile=compile)
