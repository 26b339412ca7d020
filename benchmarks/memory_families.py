"""The peak resident memory of each family of lazy operations, on ten times the bound."""

import math
import multiprocessing
import os
import shutil
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import cubed
import numpy as np
import xarray as xr
import zarr

import torchcubed
from benchmarks.engines import spec_for
from benchmarks.jobs import WrongValues, finish
from benchmarks.machine import resident_megabytes
from benchmarks.memory_programs import FAMILIES, Family
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import TINY, Layout
from torchcubed.devices.heap import trim_heap

WORKERS = 2
ALLOWED_MEM = 40_000_000
# Of the largest magnitude in the answer. Differences of float32 have no relative accuracy.
TOLERANCE = 1e-4
LETTERS = 200
_PACKING = {"scale_factor": 1e-4, "add_offset": 280.0}


@dataclass(frozen=True)
class FamilyJob:
    family: Family
    source: Path
    scratch: Path

    def run(self) -> None:
        options = {"array_namespace": torchcubed, "device": "cpu", "compile": False}
        spec = spec_for(self, WORKERS, ALLOWED_MEM, zarr_compressor=None, **options)
        opening = {"chunks": {}, "chunked_array_type": "cubed", "from_array_kwargs": {"spec": spec}}
        results = self._results(self._open(**opening))
        outputs = [
            zarr.create_array(
                self._output(n), shape=x.shape, dtype=x.dtype, chunks=x.chunksize, compressors=None
            )
            for n, x in enumerate(results)
        ]
        cubed.store(results, outputs)

    def check(self) -> None:
        """Where longitudes are independent, five of them from edge to edge stand for all."""
        data = self._open(chunks=None)
        chosen: Any = slice(None)
        if self.family.by_longitude:
            chosen = np.linspace(0, data.sizes["lon"] - 1, 5).astype(int)
            data = data.isel(lon=chosen)
        with xr.set_options(use_numbagg=False), warnings.catch_warnings(action="ignore"):
            answers = self._results(data.load())
        for number, wanted in enumerate(answers):
            found = zarr.open_array(self._output(number), mode="r").oindex[..., chosen]
            if found.shape != wanted.shape or not _agree(found, wanted):
                raise WrongValues(f"{self.family.name}: result {number} differs from NumPy's")

    def _open(self, **opening: Any) -> xr.DataArray:
        if files := sorted(self.source.glob("*.nc")):
            return xr.open_mfdataset(files, **opening)["values"]
        return xr.open_zarr(self.source, consolidated=False, **opening)["values"]

    def _results(self, data: xr.DataArray) -> list[Any]:
        results = self.family.compute(data)
        results = results if isinstance(results, tuple) else (results,)
        return [x.data if isinstance(x, xr.DataArray) else x for x in results]

    def _output(self, number: int) -> Path:
        return self.scratch / f"output-{number}.zarr"


def _agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    if wanted.dtype.kind not in "fc":
        return np.array_equal(found, wanted)
    return np.allclose(found, wanted, 0, TOLERANCE * np.nanmax(np.abs(wanted)), True)


def layouts(scale: float) -> dict[str, tuple[Layout, str]]:
    """Each input and its dtype. A chunk of float32 takes a tenth of `allowed_mem`."""
    count, side = max(3, round(200 * scale)), 250 if scale >= 0.01 else 20
    return {
        "field": (Layout((count, 1, 1), (16, side, side)), "float32"),
        "packed": (Layout((2 * count, 1, 1), (16, side, side)), "int16"),
        "netcdf": (Layout((max(2, count * 2 // 5), 1, 1), (40, side, side)), "float32"),
        "text": (Layout((4 * count, 1), (20, side)), "str"),
        "table": (Layout((count, 1), (200 * side, 20)), "float32"),
    }


def prepare(family: Family, scale: float, folder: Path) -> FamilyJob:
    """Make the input under `folder`, unless an earlier run left it there."""
    layout, dtype = layouts(scale)[family.source]
    source = folder / "data" / f"{family.source}-{'x'.join(map(str, layout.shape))}"
    if not source.exists():
        write = _write_files if family.source == "netcdf" else _write_input
        write(unfinished := source.with_suffix(".unfinished"), layout, dtype)
        finish(unfinished, source)
    return FamilyJob(family, source, folder / "scratch" / str(os.getpid()) / family.name)


def _write_input(path: Path, layout: Layout, dtype: str) -> None:
    names, coordinates = ["row", "lon"], {}
    if len(layout.shape) == 3:
        names = ["time", "lat", "lon"]
        coordinates = dict(zip(names, map(np.arange, layout.shape), strict=True))
        coordinates["time"] = np.datetime64("2000-01-01") + coordinates["time"]
    xr.Dataset(coords=coordinates).to_zarr(path, mode="w", consolidated=False)
    values = zarr.create_array(
        path / "values",
        shape=layout.shape,
        chunks=layout.chunks,
        dtype=dtype,
        compressors=None,
        dimension_names=names,
        attributes=_PACKING if dtype == "int16" else None,
    )
    for index in range(layout.grid[0]):
        chunk = np.random.default_rng(index).random(layout.chunks, dtype=np.float32)
        if dtype == "str":
            chunk = np.strings.rjust(chunk.astype("T"), LETTERS, "x")
        values.blocks[index] = (chunk * 30000).astype(dtype) if dtype == "int16" else chunk


def _write_files(path: Path, layout: Layout, dtype: str) -> None:
    """A file for each chunk of the layout. Values of few bits are quick to deflate."""
    path.mkdir(parents=True, exist_ok=True)
    days, *space = layout.chunks
    encoding = {"values": {"zlib": True, "complevel": 1, "chunksizes": (1, *space)}}
    for index in range(layout.grid[0]):
        values = np.random.default_rng(index).integers(0, 8, layout.chunks).astype(dtype)
        times = np.datetime64("2000-01-01") + index * days + np.arange(days)
        dataset = xr.Dataset({"values": (("time", "lat", "lon"), values)}, {"time": times})
        dataset.to_netcdf(path / f"{index:05}.nc", encoding=encoding)


def measure(settings: Settings) -> Results:
    rows: list[list[Cell]] = []
    for family in settings.pick(FAMILIES):
        rehearsal, job = (prepare(family, n, settings.folder) for n in (TINY, settings.scale))
        peak = math.nan
        try:
            with ProcessPoolExecutor(1, _processes()) as process:
                measured = process.submit(peak_of_run, rehearsal, job).result()
            job.check()
            peak = measured
        except Exception:
            traceback.print_exc()
        shutil.rmtree(job.scratch, ignore_errors=True)
        print(f"{peak:6.0f} MB: {family.name}", file=sys.stderr)
        rows.append([family.name, peak])
    nbytes = 4 * math.prod(layouts(settings.scale)["field"][0].shape)
    highest, bound = np.max([peak for _, peak in rows]), WORKERS * ALLOWED_MEM / 1e6
    return Results(
        "Memory of the lazy operations",
        f"Peak resident MB for {WORKERS} workers with allowed_mem={ALLOWED_MEM / 1e6:g}MB and "
        f"{nbytes / 1e6:g} MB of input. Each family runs eagerly in a new process, and the peak is "
        "above what that holds after the same program on under 1 MB, which loads the code.",
        ["Family", "Peak"],
        rows,
        [Target("Highest peak in MB", highest, "at most", bound)],
    )


def _processes() -> BaseContext:
    """Forks of one process that has done the imports, which take longer than most families."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "cubed_xarray", "dask.array", "flox.xarray"])
    return context


def peak_of_run(rehearsal: FamilyJob, job: FamilyJob) -> float:
    rehearsal.run()
    shutil.rmtree(rehearsal.scratch)
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    baseline = resident_megabytes("VmRSS")
    job.run()
    return resident_megabytes("VmHWM") - baseline
