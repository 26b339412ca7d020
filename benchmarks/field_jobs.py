"""A job of the field on disk: its synthetic input, and the answers of xarray in memory."""

import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import BloscCodec

from benchmarks.field_programs import Program
from benchmarks.jobs import WrongValues, finish, read_into_cache
from benchmarks.workloads import TINY

# Two years, twice a day, on a grid of one degree.
SHAPE, CHUNK_LENGTH = (1460, 181, 360), 48
# How the input is stored: as it is, or as integers with a scale and a fill value.
PACKINGS = ("float32", "int16")
COMPRESSOR = BloscCodec(cname="lz4", clevel=5, shuffle="shuffle")
# Of the largest magnitude in the answer. Differences of float32 have no relative accuracy.
TOLERANCE = 1e-4
# Fills need numbagg or bottleneck, and the former would spend seconds on compiling.
_WITHOUT_NUMBA = {"use_numbagg": False, "use_bottleneck": True}
# The mean and the amplitude of each variable.
_VARIABLES = {"t": (280, 20), "forecast": (281, 20), "sst": (290, 8), "u": (5, 15), "v": (0, 8)}


@dataclass(frozen=True)
class FieldJob:
    program: Program
    packing: str
    source: Path
    answers: Path
    scratch: Path
    # From a path to what the engines are given as its store.
    store: Callable[[Path], Any] = str

    def __str__(self) -> str:
        return f"{self.program.name}, {self.packing}"

    @property
    def output(self) -> Path:
        return self.scratch / "output.zarr"

    def opened(self, **opening: Any) -> xr.Dataset:
        return xr.open_zarr(self.store(self.source), consolidated=False, **opening)

    def run(self, **opening: Any) -> None:
        """From the source to Zarr. `opening` goes to xarray, and chooses the engine."""
        with self.opened(**opening) as source:  # or HDF5 would keep chunks for the next run
            self._write_results(source)

    def _write_results(self, source: xr.Dataset) -> None:
        results = xr.Dataset(self.program.compute(source[list(self.program.inputs)]))
        encoding = {name: {"compressors": [COMPRESSOR]} for name in results.data_vars}
        results = results.drop_encoding()
        # Zarr needs equal chunks, which Dask's grouped results don't always have.
        uneven = {
            dimension: max(lengths)
            for each in results.data_vars.values()
            for dimension, lengths in each.chunksizes.items()
            if len(set(lengths[:-1])) > 1 or lengths[-1] > lengths[0]
        }
        results = results.chunk(uneven) if uneven else results
        results.to_zarr(self.store(self.output), encoding=encoding, consolidated=False)

    def tiny(self, folder: Path) -> "FieldJob":
        return prepare(self.program, self.packing, TINY, folder)

    def load_libraries(self) -> None:
        """xarray, Zarr and flox import much on first use."""
        with xr.set_options(**_WITHOUT_NUMBA):
            self.run(chunks=None)

    def reset(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)

    def check(self) -> None:
        output = xr.open_zarr(self.output, chunks=None, consolidated=False)
        for name, answer in xr.open_zarr(self.answers, chunks=None, consolidated=False).items():
            found, wanted = output[name].transpose(*answer.dims).values, answer.values
            allowed = TOLERANCE * np.nanmax(np.abs(wanted))
            close = (np.abs(found - wanted) <= allowed) | (np.isnan(found) & np.isnan(wanted))
            if found.shape != wanted.shape or not close.all():
                raise WrongValues(
                    f"{self}: {name} has {found[~close][0]} where xarray has {wanted[~close][0]}"
                )


def prepare(program: Program, packing: str, scale: float, folder: Path) -> FieldJob:
    """Make the input and the answers under `folder`, unless an earlier run left them there."""
    side = scale ** (1 / 3)
    shape = tuple(max(least, round(n * side)) for n, least in zip(SHAPE, (110, 9, 16), strict=True))
    data = folder / "data" / f"field-{'x'.join(map(str, shape))}-{packing}"
    source, answers = data / "input.zarr", data / f"{program.name}.zarr"
    if not source.exists():
        _write_input(unfinished := source.with_suffix(".unfinished"), shape, packing)
        finish(unfinished, source)
    job = FieldJob(program, packing, source, answers, folder / "scratch" / str(os.getpid()))
    write_answers(job)
    for name in program.inputs:
        read_into_cache(source / name)
    return job


def write_answers(job: FieldJob) -> None:
    if job.answers.exists():
        return
    exact = job.opened(chunks=None)[list(job.program.inputs)].astype("float64")
    with xr.set_options(**_WITHOUT_NUMBA), warnings.catch_warnings(action="ignore"):
        results = xr.Dataset(job.program.compute(exact)).drop_encoding()
    unfinished = job.answers.with_suffix(".unfinished")
    encoding = {name: {"dtype": "float32", "compressors": None} for name in results.data_vars}
    results.to_zarr(unfinished, mode="w", encoding=encoding, consolidated=False)
    finish(unfinished, job.answers)


def _write_input(path: Path, shape: tuple[int, ...], packing: str) -> None:
    """Smooth fields with a seasonal cycle, a trend and noise. `sst` is NaN over made-up land."""
    steps, rows, columns = shape
    coords = {
        "time": xr.date_range("2001-01-01", periods=steps, freq="12h"),
        "lat": np.linspace(-89.5, 89.5, rows, dtype="float32"),
        "lon": np.linspace(0, 360, columns, endpoint=False, dtype="float32"),
    }
    xr.Dataset(coords=coords).to_zarr(path, mode="w", consolidated=False)
    years = np.arange(steps, dtype="float32")[:, None, None] / 730
    north, east = np.deg2rad(coords["lat"])[:, None], np.deg2rad(coords["lon"])
    for seed, (name, (mean, amplitude)) in enumerate(_VARIABLES.items()):
        values = np.random.default_rng(seed).standard_normal(shape, dtype="float32")
        values += mean + amplitude * np.cos(north) * np.sin(2 * east + seed)
        values += amplitude / 4 * np.sin(north) * np.cos(2 * np.pi * years) + years
        if name == "sst":
            values[:, np.sin(3 * east) * np.cos(2 * north) > 0.35] = np.nan
        encoding = {"chunks": (CHUNK_LENGTH, rows, columns), "compressors": [COMPRESSOR]}
        if packing == "int16":
            encoding |= {"dtype": "int16", "_FillValue": -32767, "add_offset": float(mean)}
            encoding["scale_factor"] = amplitude / 8000
        variable = xr.Dataset({name: (tuple(coords), values)})
        variable.to_zarr(path, mode="a", encoding={name: encoding}, consolidated=False)


def output_bytes(job: FieldJob) -> int:
    """Of the results, in the dtype to which the input decodes."""
    itemsize = 4 if job.packing == "float32" else 8
    answers = xr.open_zarr(job.answers, chunks=None, consolidated=False)
    return sum(each.size for each in answers.data_vars.values()) * itemsize


def chunk_files(job: FieldJob) -> list[Path]:
    arrays = [zarr.open_array(job.source / name, mode="r") for name in job.program.inputs]
    return [
        job.source / name / array.metadata.encode_chunk_key(index)
        for name, array in zip(job.program.inputs, arrays, strict=True)
        for index in np.ndindex(array.cdata_shape)
    ]
