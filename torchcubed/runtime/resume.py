"""Which steps and chunks a resumed computation must make."""

import hashlib
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from torchcubed.chunks.inventory import is_blank, present_chunks
from torchcubed.chunks.layout import stored_lengths
from torchcubed.chunks.packed_records import is_kept_as_bytes
from torchcubed.compat.internals import open_if_lazy_zarr_array
from torchcubed.compat.stores import SlottedArray, address_of
from torchcubed.kernels.cache_files import directory
from torchcubed.plan.grid import Grid, Region
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.schedule import Schedule


def unfinished_steps(
    schedule: Schedule, lost: Container[str], begun_blank: Container[str]
) -> dict[str, Step]:
    """The steps with an incomplete result, and those that make lost intermediates for them.

    No stored chunk of a `lost` array counts. A step goes on from the chunks that it had finished,
    if its outputs are scratch or were `begun_blank`, so that none of those can be an old one.
    """
    needed: set[str] = set()
    unfinished = []
    for step in reversed(schedule.steps.values()):
        finished, is_ours = np.ones(tuple(map(len, step.chunks)), bool), True
        for name in step.outputs:
            role = step.variables[name].role
            if name in needed or role is not Role.INTERMEDIATE:
                finished &= name not in lost and _finished_chunks(step, name)
                is_ours &= role is not Role.EXTERNAL or name in begun_blank
        if not finished.all():
            goes_on = is_ours and finished.any()
            unfinished.append(replace(step, finished=finished) if goes_on else step)
            needed.update(step.rereads)
    return {step.name: step for step in reversed(unfinished)}


def _finished_chunks(step: Step, name: str) -> Any:
    """Booleans that broadcast to the step's chunks."""
    target = step.variables[name].target
    if (arrays := stored_arrays(target)) is None:
        return False
    blocks = Grid(target.starts) if isinstance(target, SlottedArray) else step.grid_of(name)
    return reduce(np.logical_and, (_written(array, blocks, step.chunks) for array in arrays), True)


def stored_arrays(target: Any) -> list[zarr.Array] | None:
    """The array, or one for each of its fields. None unless they exist and are Zarr's."""
    dtype = np.dtype(target.dtype)
    if dtype.kind == "O" or is_kept_as_bytes(dtype):  # Cubed cannot open it as text or bytes
        return None
    try:
        opened = open_if_lazy_zarr_array(target)
    except (FileNotFoundError, KeyError):  # not created, or not all of its fields
        return None
    arrays = list(opened.values()) if isinstance(opened, dict) else [opened]
    return arrays if all(isinstance(each, zarr.Array) for each in arrays) else None


def _written(array: zarr.Array, blocks: Grid, chunks: Sequence[range]) -> Any:
    """For each of these blocks, whether all the stored chunks in it are there."""
    if not array.size:
        return True
    stored, firsts = Grid.of(stored_lengths(array), array.shape), []
    for axis, indices in zip(range(array.ndim), chunks, strict=False):
        edges = blocks.edges_along(axis)[indices.start : indices.stop + 1]
        # A chunk of which a task writes only a part may be there without that part.
        if not np.isin(edges, stored.edges_along(axis)).all():
            return False
        firsts.append(np.searchsorted(stored.edges_along(axis), edges))
    present = present_chunks(array, [range(each[0], each[-1]) for each in firsts])
    for axis, each in enumerate(firsts):
        # The last element stands for an empty block at the end.
        padded = np.insert(present, present.shape[axis], True, axis)
        present = np.logical_and.reduceat(padded, each[:-1] - each[0], axis)
    return present


# Flags that keep `resume=True` from taking a target's old chunks for finished ones.
#
# A flag is a file that stands from the start of a computation until the step that writes the target
# has ended, and says whether the target was blank at that start. It is in torchcubed's cache, as
# the target must stay plain Zarr, and `work_dir` is freed after a kill.


_BLANK = "blank"


class OldChunks:
    """The flags of one computation."""

    def __init__(self, steps: Iterable[Step], *, resume: bool) -> None:
        self._flags = {step.name: _flags_of(step) for step in steps}
        # The arrays whose last write did not finish. If flags cannot be kept, that is every array.
        self.may_be_old: set[str] = set()
        self.begun_blank: set[str] = set()
        flags = (each for of_step in self._flags.values() for each in of_step.items())
        for name, flag in flags if resume else ():
            if _may_be_old(flag):
                self.may_be_old.add(name)
            elif flag.exists():
                self.begun_blank.add(name)

    def flag(self, steps: Iterable[Step]) -> None:
        """Mark the targets of these steps as being written, before any of their tasks runs."""
        for step in steps:
            for name, flag in self._flags[step.name].items():
                if name not in self.begun_blank:
                    _raise_flag(flag, _BLANK if _is_blank(step.variables[name].target) else "")

    def finished(self, steps: Iterable[str]) -> None:
        for step in steps:
            for flag in self._flags.pop(step, {}).values():
                _lower_flag(flag)


def may_be_old(target: Any, region: Region) -> bool:
    """Whether the last write to a region began over other chunks, and did not finish."""
    return (flag := _flag_of(target, region)) is not None and _may_be_old(flag)


@contextmanager
def flagged(regions: Iterable[tuple[Any, Region]]) -> Iterator[None]:
    """Flag targets whose new values go to a stage first, until the block ends without an error."""
    flags = [flag for each in regions if (flag := _flag_of(*each))]
    for flag in flags:
        _raise_flag(flag, "")
    yield
    for flag in flags:
        _lower_flag(flag)


def _may_be_old(flag: Path) -> bool:
    return flag.read_text() != _BLANK if flag.exists() else not _is_writable(directory())


def _raise_flag(flag: Path, text: str) -> None:
    if _is_writable(directory()):
        with suppress(OSError):  # a full home directory must not stop the job
            flag.write_text(text)


def _lower_flag(flag: Path) -> None:
    with suppress(OSError):
        flag.unlink()


def _flags_of(step: Step) -> dict[str, Path]:
    flags = {}
    for name in step.outputs:
        variable = step.variables[name]
        if variable.role is Role.EXTERNAL:
            grid, tasks = step.grid_of(name), step.producers[name].tasks
            region = tuple(
                slice(edges[chunks.start], edges[chunks.stop])
                for edges, chunks in zip(grid.edges, tasks, strict=False)
            )
            if flag := _flag_of(variable.target, region):
                flags[name] = flag
    return flags


def _flag_of(target: Any, region: Region) -> Path | None:
    """Jobs that write other regions at the same time have flags of their own."""
    if not (address := address_of(target)):
        return None
    bounds = [[int(part.start), int(part.stop)] for part in region]
    digest = hashlib.sha256(repr((address, bounds)).encode()).hexdigest()[:32]
    return directory() / f"writing-{digest}"


def _is_blank(target: Any) -> bool:
    """Whether a target holds no chunks, as one that does not exist yet."""
    return all(
        each.store.supports_listing and is_blank(each) for each in stored_arrays(target) or ()
    )


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)
