"""Jobs on the layouts of real archives, beside Dask, and for netCDF beside CDO if it is there."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from benchmarks import field
from benchmarks.archive_programs import CDO_OPERATORS, LAYOUTS, PROGRAMS, Layout
from benchmarks.comparison import compare
from benchmarks.field_jobs import FieldJob, write_answers
from benchmarks.jobs import finish, read_into_cache
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.settings import Settings
from benchmarks.timing import Runner
from benchmarks.workloads import TINY


@dataclass(frozen=True)
class ArchiveJob(FieldJob):
    """Its `packing` is the name of its layout."""

    @property
    def files(self) -> list[Path]:
        return sorted(self.source.glob("*.nc"))

    def opened(self, **opening: Any) -> xr.Dataset:
        if not self.files:
            return super().opened(**opening)
        if opening["chunks"] is None:
            return xr.concat(list(map(xr.load_dataset, self.files)), "time")
        # A file to a chunk is what Dask is quickest with. The stored chunks are single maps.
        return xr.open_mfdataset(self.files, **opening | {"chunks": {"time": -1}})

    def tiny(self, folder: Path) -> "ArchiveJob":
        return prepare(self.program.name, TINY, folder)

    def check(self) -> None:
        if (by_cdo := self.scratch / "output.nc").exists():
            xr.load_dataset(by_cdo)[["t"]].squeeze().drop_encoding().to_zarr(
                self.output, consolidated=False
            )
        super().check()


def run_cdo(job: ArchiveJob) -> None:
    job.scratch.mkdir(parents=True)
    operators = [f"-{CDO_OPERATORS[job.program.name]}", "-cat", "[", *job.files, "]"]
    command = ["cdo", "-s", "-P", str(CORES), "-f", "nc4", *operators, job.scratch / "output.nc"]
    subprocess.run(command, check=True, capture_output=True)


RUNNERS = {name: runner for name, runner in field.RUNNERS.items() if name != "io"}
TARGETS = (
    ("built", "dask", "geometric mean", 5),
    ("built", "dask", "worst case", 1.5),
    ("cold", "dask-cold", "geometric mean", 3),
)
_NETCDF_TARGETS = (("built", "dask", "worst case", 3), ("built", "cdo", "worst case", 1))
_METHOD = (
    "Plain xarray on variables of about 400 MB. Dask has flox, numbagg and bottleneck. Values are "
    "checked against xarray in memory in float64."
)


def measure(settings: Settings) -> Results:
    names = settings.pick({name: name for name in PROGRAMS})
    jobs = [prepare(name, settings.scale, settings.folder) for name in names]
    results = compare("archives", "Archives", _METHOD, {"all": jobs}, RUNNERS, TARGETS, settings)
    if not (netcdf := [job for job in jobs if job.files]):
        return results
    runners = {name: RUNNERS[name] for name in ("dask", "built")}
    if shutil.which("cdo"):
        runners["cdo"] = Runner("CDO", "benchmarks.archives:run_cdo")
    files = compare(
        "netcdf", "netCDF-4", _METHOD, {"netCDF": netcdf}, runners, _NETCDF_TARGETS, settings
    )
    files.save(settings.folder / "netcdf")
    print(f"\n{files.markdown()}", flush=True)
    return replace(results, targets=results.targets + files.targets)


def prepare(name: str, scale: float, folder: Path) -> ArchiveJob:
    """Make the input and the answers under `folder`, unless an earlier run left them there."""
    program, kind = PROGRAMS[name]
    layout, data = LAYOUTS[kind], folder / "data" / f"{kind}-{scale:g}"
    source, answers = data / "input", data / f"{name}.zarr"
    if not source.exists():
        shutil.rmtree(unfinished := data / "unfinished", ignore_errors=True)
        _write_input(unfinished, layout, scale)
        finish(unfinished, source)
    job = ArchiveJob(program, kind, source, answers, folder / "scratch" / str(os.getpid()))
    write_answers(job)
    for each in [source] if job.files else [source / name for name in program.inputs]:
        read_into_cache(each)
    return job


def _write_input(path: Path, layout: Layout, scale: float) -> None:
    """The scale shrinks the maps and their tiles, and leaves the calendar."""
    sizes, chunks = dict(layout.sizes), layout.sizes | layout.chunks
    for axis in ("lat", "lon"):
        sizes[axis] = max(12, round(sizes[axis] * scale**0.5))
        chunks[axis] = -(-chunks[axis] * sizes[axis] // layout.sizes[axis])
    coords = {
        "time": xr.date_range("2001-01-01", periods=sizes["time"], freq=layout.frequency),
        "lat": np.linspace(-89.5, 89.5, sizes["lat"]),
        "lon": np.linspace(0, 360, sizes["lon"], endpoint=False),
    }
    variables = {
        name: (tuple(sizes), make(np.random.default_rng(seed), tuple(sizes.values())))
        for seed, (name, make) in enumerate(layout.variables.items())
    }
    dataset, lengths = xr.Dataset(variables, coords), tuple(chunks[axis] for axis in sizes)
    if layout.compressor:
        encoding = {"chunks": lengths, "compressors": [layout.compressor]}
        dataset.to_zarr(path, encoding=dict.fromkeys(variables, encoding), consolidated=False)
        return
    path.mkdir(parents=True)
    encoding = {"chunksizes": lengths, "zlib": True, "complevel": 4, "shuffle": True}
    for year, part in dataset.groupby("time.year"):
        part.to_netcdf(path / f"{year}.nc", encoding=dict.fromkeys(variables, encoding))
