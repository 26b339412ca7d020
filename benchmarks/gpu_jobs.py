"""The jobs that are timed on a GPU, and how Dask runs each, with or without CuPy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock

from benchmarks import engines, field, field_jobs, jobs
from benchmarks.field_programs import PROGRAMS, Program
from benchmarks.workloads import WORKLOADS, Layout

# Every input byte goes up, and next to nothing comes back.
STREAMING = WORKLOADS["quadratic-means"].with_layout(Layout((100, 1, 1), (32, 512, 512)))


def zonal_spectrum(ds):
    def power(values):
        return abs(np.fft.rfft(values)[..., 1:]) ** 2

    dims = {"input_core_dims": [["lon"]], "output_core_dims": [["wavenumber"]]}
    return {"power": xr.apply_ufunc(power, ds.v, dask="allowed", **dims).mean("time")}


def first_field(ds):
    return {"t": ds.t[0]}


_PROGRAMS = {"fft": Program("fft", zonal_spectrum, ("v",))} | PROGRAMS
# If time runs out, the last are left out.
NAMES = ("streaming", "matmul", "model", *_PROGRAMS)


def prepare(name: str, scale: float, folder: Path) -> Any:
    if name in _PROGRAMS:
        with FileLock(folder / "input.lock"):  # the field's jobs share their input
            field_jobs.prepare(Program("first", first_field, ("t",)), "float32", scale, folder)
        return field_jobs.prepare(_PROGRAMS[name], "float32", scale, folder)
    if name == "model":
        from benchmarks import inference

        return jobs.prepare(replace(inference.workloads(scale)[0], name=name), "raw", folder)
    workload = STREAMING if name == "streaming" else WORKLOADS[name]
    return jobs.prepare(workload.scaled(scale), "raw", folder)


def run_torchcubed(job: Any, **options: Any) -> None:
    (engines if isinstance(job, jobs.Job) else field).run_torchcubed(job, **options)


def run_dask(job: Any, on_gpu: bool = False) -> None:
    if isinstance(job, field_jobs.FieldJob):
        field.run_dask(replace(job, program=_through_cupy(job.program)) if on_gpu else job)
    elif job.workload.name == "model":
        engines.run_dask(replace(job, workload=replace(job.workload, compute=_embed)))
    else:
        engines.run_dask(job, on_gpu)


def _through_cupy(program: Program) -> Program:
    import cupy

    def moved(array: xr.DataArray, move: Any) -> xr.DataArray:
        return array.copy(data=array.data.map_blocks(move))

    def compute(ds: xr.Dataset) -> dict[str, xr.DataArray]:
        results = program.compute(ds.map(moved, move=cupy.asarray))
        return {name: moved(each, cupy.asnumpy) for name, each in results.items()}

    return program._replace(compute=compute)


def _embed(xp, images):
    from benchmarks import inference

    def features(block):
        return inference.embed(np, np.array(block))[0]

    meta = features(images[:1].compute())[:0]  # which also builds the model, before any thread
    chunks = (images.chunks[0], (inference.FEATURES,))
    return (images.map_blocks(features, meta=meta, chunks=chunks, drop_axis=[2, 3]),)
