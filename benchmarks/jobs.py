"""A workload on disk: its inputs in Zarr, NumPy's answers, and the arrays to write into."""

import os
import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from benchmarks.chunk_files import CODECS, ChunkFiles
from benchmarks.workloads import TINY, Layout, Shape, Workload

RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-5


class WrongValues(Exception):
    """An output differs from NumPy's answer."""


@dataclass(frozen=True)
class Job:
    workload: Workload
    codec: str
    inputs: tuple[Path, ...]
    answers: tuple[Path, ...]
    output_chunks: tuple[Shape, ...]
    # Holds the outputs and the intermediate arrays of one run.
    scratch: Path
    # From the path of an input or an output to what the engines are given as its store.
    store: Callable[[Path], Any] = str

    def __str__(self) -> str:
        return f"{self.workload.name}, {self.codec}"

    @property
    def outputs(self) -> list[Path]:
        return [self.scratch / f"output-{number}.zarr" for number in range(len(self.answers))]

    def open_outputs(self) -> list[zarr.Array]:
        return [zarr.open_array(self.store(path), mode="r+") for path in self.outputs]

    def tiny(self, folder: Path) -> "Job":
        return prepare(self.workload.scaled(TINY), self.codec, folder)

    def load_libraries(self) -> None:
        """Cubed, Zarr and xarray import much on first use. Plain Cubed makes them do it."""
        pkgutil.resolve_name("benchmarks.engines:run_cubed")(self)

    def reset(self) -> None:
        """Leave nothing of an earlier run: every output reads as NaN until it is written."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for path, answer, chunks in zip(
            self.outputs, self._load_answers(), self.output_chunks, strict=True
        ):
            _create(path, answer, chunks, self.codec)

    def check(self) -> None:
        for path, answer in zip(self.outputs, self._load_answers(), strict=True):
            output = zarr.open_array(path, mode="r")
            step = output.chunks[0]
            for start in range(0, len(answer), step):
                found, wanted = output[start : start + step], answer[start : start + step]
                allowed = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.abs(wanted)
                close = np.abs(found - wanted) <= allowed
                if not close.all():
                    raise WrongValues(
                        f"{self}: {path.name} has {found[~close][0]} where NumPy has "
                        f"{wanted[~close][0]}, in the chunks that start at row {start}"
                    )

    def _load_answers(self) -> list[np.ndarray]:
        return [np.asarray(np.load(path, mmap_mode="r")) for path in self.answers]


def prepare(workload: Workload, codec: str, folder: Path) -> Job:
    """Make the inputs and the answers under `folder`, unless an earlier run left them there."""
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    inputs = [
        stored_input(data, layout, seed, codec) for seed, layout in enumerate(workload.inputs)
    ]
    import cubed  # not at the top, where the scripts that run on Dask would pay for it

    lazy_inputs = [cubed.from_zarr(str(path)) for path in inputs]
    chunks = [output.chunksize for output in workload.compute(cubed, *lazy_inputs)]
    stem = f"{workload.compute.__module__}.{workload.name}-{_spelled(workload.inputs[0].shape)}"
    answers = [data / f"{stem}-answer-{number}.npy" for number in range(len(chunks))]
    if not all(path.exists() for path in answers):
        values = workload.compute(np, *workload.input_values())
        for path, answer in zip(answers, values, strict=True):
            np.save(unfinished := path.with_suffix(".unfinished.npy"), answer)
            finish(unfinished, path)
    scratch = folder / "scratch" / str(os.getpid())
    return Job(workload, codec, tuple(inputs), tuple(answers), tuple(chunks), scratch)


def stored_input(data: Path, layout: Layout, seed: int, codec: str) -> Path:
    """An input is the one array of a group, so that xarray can open it too."""
    group = data / f"{_spelled(layout.shape)}-by-{_spelled(layout.chunks)}-{seed}-{codec}.zarr"
    if not group.exists():
        unfinished, values = group.with_suffix(".unfinished"), layout.random(seed)
        zarr.create_group(unfinished, overwrite=True)
        _create(unfinished / "values", values, layout.chunks, codec)
        files = ChunkFiles(unfinished / "values")
        for index in files.indices:
            files.write(index, values[files.region(index)])
        finish(unfinished, group)
    read_into_cache(group)
    return group / "values"


def read_into_cache(folder: Path) -> None:
    """Whichever runner comes first must find the files in the page cache, as the others will."""
    for path in folder.rglob("*"):
        if path.is_file():
            path.read_bytes()


def _create(path: Path, like: np.ndarray, chunks: Shape, codec: str) -> None:
    zarr.create_array(
        path,
        shape=like.shape,
        dtype=like.dtype,
        chunks=chunks,
        compressors=CODECS[codec],
        fill_value=np.nan,
        dimension_names=[f"axis_{axis}" for axis in range(like.ndim)],
    )


def finish(unfinished: Path, path: Path) -> None:
    """Flush now, so that the system doesn't write it out in the middle of a timing."""
    for each in (unfinished, *unfinished.rglob("*")):
        if each.is_file():
            with each.open("rb") as file:
                os.fsync(file)
    unfinished.rename(path)


def _spelled(shape: Shape) -> str:
    return "x".join(map(str, shape))
