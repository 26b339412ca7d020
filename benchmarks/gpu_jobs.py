"""The jobs that are timed on a GPU, and how Dask runs each, with or without CuPy."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock

from benchmarks import archives, engines, field, field_jobs, jobs
from benchmarks.field_programs import PROGRAMS, Program
from benchmarks.workloads import WORKLOADS, Layout

# Every input byte goes up, and next to nothing comes back.
STREAMING = WORKLOADS["quadratic-means"].with_layout(Layout((100, 1, 1), (32, 512, 512)))


def zonal_spectrum(ds):
    def power(values):
        return abs(np.fft.rfft(values)[..., 1:]) ** 2

    dims = {"input_core_dims": [["lon"]], "output_core_dims": [["wavenumber"]]}
    return {"power": xr.apply_ufunc(power, ds.v, dask="allowed", **dims).mean("time")}


def degree_days(ds):
    return {"total": (ds.t - 278).clip(min=0).cumsum("time")}


def long_window(ds):
    return {"warmest": ds.t.rolling(time=90, min_periods=1).mean().max("time")}


def sparse_regridding(ds):
    """Each of a quarter as many cells is a weighted mean of nine, as a regridder's weights say."""
    import scipy.sparse

    cells = ds.sizes["lat"] * ds.sizes["lon"]
    targets = np.arange(cells // 4).repeat(9)
    sources = (4 * targets + np.random.default_rng(0).integers(400, size=len(targets))) % cells
    entries = np.full(len(targets), 1 / 9, "float32"), (sources, targets)
    weights = scipy.sparse.csr_array(entries, shape=(cells, cells // 4))
    maps = ds.t.data.reshape(-1, cells)
    if _is_dasks(maps):
        chunks = maps.chunks[0], (cells // 4,)
        regridded = maps.map_blocks(lambda block: block @ weights, chunks=chunks, dtype=maps.dtype)
    else:
        regridded = maps @ weights
    return {"t": xr.DataArray(regridded, dims=("time", "cell"))}


def lazy_layers(ds):
    """`model(x)`. NumPy's and Dask's arrays go through the model a few maps at a time."""
    from benchmarks import inference

    model = inference.seeded(_filters)
    maps = ((ds.t.data - 280) / 20).astype("float32")[:, None]
    predict = partial(inference.predict, model, batch_size=inference.BATCH_SIZE)
    if _is_dasks(maps):
        filtered = maps.map_blocks(predict, meta=maps._meta)
    else:
        filtered = predict(maps) if type(maps) is np.ndarray else model(maps)
    return {"t": ds.t.copy(data=filtered[:, 0])}


def _filters():
    from torch import nn

    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))


def _is_dasks(array: Any) -> bool:
    return type(array).__module__.startswith("dask.")  # ours pass for Dask's with `isinstance`


def first_field(ds):
    return {"t": ds.t[0]}


_OWN_PROGRAMS = (
    Program("fft", zonal_spectrum, ("v",)),
    Program("layers", lazy_layers, ("t",)),
    Program("scan", degree_days, ("t",)),
    Program("window", long_window, ("t",)),
    Program("sparse", sparse_regridding, ("t",)),
)
_PROGRAMS = {each.name: each for each in _OWN_PROGRAMS} | PROGRAMS
# The package that a job needs, and a GPU machine may lack.
NEEDS = {"netcdf": "netCDF4", "sparse": "scipy"}
WITHOUT_CUPY = ("model", "layers", "sparse")
# If time runs out, the last are left out.
NAMES = ("streaming", "matmul", "model", "netcdf", *_PROGRAMS)


def prepare(name: str, scale: float, folder: Path) -> Any:
    if name in _PROGRAMS:
        with FileLock(folder / "input.lock"):  # the field's jobs share their input
            field_jobs.prepare(Program("first", first_field, ("t",)), "float32", scale, folder)
        return field_jobs.prepare(_PROGRAMS[name], "float32", scale, folder)
    if name == "netcdf":
        return archives.prepare("monthly-means", scale, folder)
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
