"""Five jobs on 20 GB of daily maps, with a hundredth of that as `allowed_mem`. Linux only."""

import math
import multiprocessing
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import xarray as xr
import zarr

from benchmarks.field_jobs import COMPRESSOR, TOLERANCE
from benchmarks.jobs import finish
from benchmarks.machine import CORES, resident_megabytes
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.threads import blas_on_one_thread, in_threads

DAYS, MAP = 5500, (721, 1440)
ALLOWED_MEM = 200_000_000
# Dask has no bound, so a run is stopped before it takes the machine down, or after this long.
_SHARE_OF_MACHINE, _MOST_SECONDS = 0.6, 240
_POINTS, _TIMES_CHECKED = 40, 24


def dry_spell(rain):
    is_dry = rain < 1
    days = is_dry.cumsum("time")
    return (days - days.where(~is_dry).ffill("time").fillna(0)).resample(time="YS").max()


JOBS = {
    "mean": lambda rain: rain.mean("time"),
    "climatology": lambda rain: rain.groupby("time.month").mean(),
    "rolling-maximum": lambda rain: rain.rolling(time=7).max(),
    "dry-spell": dry_spell,
    "percentile": lambda rain: rain.quantile(0.9, "time"),
}


class Run(NamedTuple):
    seconds: Cell
    megabytes: Cell  # of resident memory, above what the process had with the store open
    scratch_megabytes: float


def measure(settings: Settings) -> Results:
    days = max(20, round(DAYS * settings.scale))
    whole, tenth = (prepare(n, MAP, settings.folder) for n in (days, days // 10))
    rows: list[list[Cell]] = []
    slowdowns, peaks = [], []
    for name in settings.pick({name: name for name in JOBS}):
        small, ours = (run(name, "torchcubed", each, settings.folder) for each in (tenth, whole))
        theirs = run(name, "dask", whole, settings.folder)
        rows.append([name, *ours, *small[:2], *theirs[:2]])
        print(rows[-1], file=sys.stderr, flush=True)
        slowdowns.append(float(ours.seconds) / float(small.seconds))
        peaks += [float(ours.megabytes), float(small.megabytes)]
    gigabytes = _bytes_in(whole / "input.zarr") / 1e9
    return Results(
        "Larger than memory",
        f"{days:,} daily maps of {MAP[0]} by {MAP[1]:,} float32, one to a chunk: {gigabytes:.1f} "
        "GB in Blosc LZ4. From Zarr to Zarr, one run each, with allowed_mem of "
        f"{ALLOWED_MEM // 10**6} MB. Values are checked at {_POINTS} points against xarray.",
        [
            *("Job", "Seconds", "Peak MB", "Peak MB in work_dir"),
            *("A tenth: seconds", "A tenth: peak MB", "Dask: seconds", "Dask: peak MB"),
        ],
        rows,
        [
            Target("Ten times the data, in time", float(np.max(slowdowns)), "at most", 12),
            Target("Peak MB", float(np.max(peaks)), "at most", CORES * ALLOWED_MEM / 1e6),
        ],
    )


def prepare(days: int, shape: tuple[int, int], folder: Path) -> Path:
    """Made-up rain, and its series at a few points, unless an earlier run left them there."""
    data = folder / "data" / f"rain-{days}x{shape[0]}x{shape[1]}"
    if data.exists():
        return data
    shutil.rmtree(unfinished := data.with_suffix(".unfinished"), ignore_errors=True)
    coords = {"time": xr.date_range("2001-01-01", periods=days)}
    xr.Dataset(coords=coords).to_zarr(unfinished / "input.zarr", consolidated=False)
    rain = zarr.open_group(unfinished / "input.zarr").create_array(
        "rain",
        shape=(days, *shape),
        chunks=(1, *shape),
        dtype="float32",
        compressors=COMPRESSOR,
        dimension_names=("time", "lat", "lon"),
    )
    points, series = _points(shape), np.empty((days, _POINTS), "float32")

    def write(some_days):
        for day in some_days:
            values = np.random.default_rng(day).standard_exponential(shape, "float32")
            rain[day] = values = values * np.float32(1.5 + math.sin(day / 58.1))
            series[day] = values[points]

    in_threads(write, range(days))
    np.save(unfinished / "series.npy", series)
    finish(unfinished, data)
    return data


def run(name: str, engine: str, data: Path, folder: Path) -> Run:
    """In a process of its own, which is watched from here. Wrong values give NaN."""
    shutil.rmtree(scratch := folder / "scratch" / "large", ignore_errors=True)
    spawn = multiprocessing.get_context("spawn")
    answer, sending = spawn.Pipe(duplex=False)
    process = spawn.Process(target=_report, args=(sending, name, engine, data, scratch))
    process.start()
    start, stored, found = time.monotonic(), 0, (math.nan, math.nan)
    try:
        while process.is_alive():
            process.join(1)
            stored = max(stored, _bytes_in(scratch / "work"))
            if engine == "dask" and (beyond := _limit_passed(process.pid, start)):
                return Run(*beyond, 0)
        if answer.poll() and is_right(name, data, scratch / "output.zarr"):
            found = answer.recv()
        return Run(*found, stored / 1e6)
    finally:
        process.kill()
        process.join()
        shutil.rmtree(scratch, ignore_errors=True)


def compute(name: str, engine: str, data: Path, scratch: Path) -> tuple[float, float]:
    """The seconds and the peak of memory."""
    if engine == "dask":
        import dask

        dask.config.set(scheduler="threads", num_workers=CORES)
        opening = {"chunked_array_type": "dask"}
    else:
        import cubed

        import torchcubed

        spec = cubed.Spec(scratch / "work", allowed_mem=ALLOWED_MEM, array_namespace=torchcubed)
        opening = {"from_array_kwargs": {"spec": spec}}
    rain = xr.open_zarr(data / "input.zarr", consolidated=False, **opening).rain.drop_encoding()
    JOBS[name](rain[:20, :2, :2].compute())  # xarray and flox import much on first use
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_megabytes("VmRSS"), time.perf_counter()
    with blas_on_one_thread():
        result = JOBS[name](rain).to_dataset(name="result").drop_encoding()
        if engine == "dask":  # Zarr needs equal chunks, which its results don't always have
            result = result.chunk({axis: max(each) for axis, each in result.chunksizes.items()})
        encoding = {"result": {"compressors": [COMPRESSOR]}}
        result.to_zarr(scratch / "output.zarr", encoding=encoding, consolidated=False)
    return time.perf_counter() - start, resident_megabytes("VmHWM") - before


def is_right(name: str, data: Path, output: Path) -> bool:
    found = xr.open_zarr(output, chunks=None, consolidated=False).result
    series = np.load(data / "series.npy").astype("float64")
    days = {"time": xr.date_range("2001-01-01", periods=len(series))}
    wanted = JOBS[name](xr.DataArray(series, days, ("time", "point")))
    if "time" in found.dims:
        times = np.unique(np.linspace(0, found.sizes["time"] - 1, _TIMES_CHECKED).astype(int))
        found, wanted = found.isel(time=times), wanted.isel(time=times)
    lat, lon = (xr.Variable("point", x) for x in _points((found.sizes["lat"], found.sizes["lon"])))
    found = found.load().isel(lat=lat, lon=lon).transpose(*wanted.dims)
    return bool(np.allclose(found, wanted, rtol=TOLERANCE, equal_nan=True))


def _report(sending, *arguments) -> None:
    sending.send(compute(*arguments))


def _limit_passed(pid: int, start: float) -> tuple[str, str] | None:
    with suppress(psutil.Error):
        resident, seconds = psutil.Process(pid).memory_info().rss, time.monotonic() - start
        if resident > _SHARE_OF_MACHINE * psutil.virtual_memory().total or seconds > _MOST_SECONDS:
            return f"stopped at {seconds:.0f}", f"{resident / 1e6:.0f} when stopped"
    return None


def _points(shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """The corners, and others at random."""
    random = np.random.default_rng(0)
    return tuple(np.r_[0, n - 1, random.integers(n, size=_POINTS - 2)] for n in shape)


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # freed meanwhile
                total += os.path.getsize(os.path.join(parent, name))
    return total
