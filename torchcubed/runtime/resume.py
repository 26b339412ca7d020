"""Which steps a resumed computation must run."""

from collections.abc import Container, Sequence

import numpy as np
import zarr

from torchcubed.chunks.inventory import has_chunks
from torchcubed.chunks.layout import stored_lengths
from torchcubed.compat.internals import open_if_lazy_zarr_array
from torchcubed.compat.stores import SlottedArray
from torchcubed.plan.grid import Grid
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.schedule import Schedule


def unfinished_steps(schedule: Schedule, resident: Container[str]) -> dict[str, Step]:
    """Those with an incomplete result, and those whose lost intermediates they need."""
    needed: set[str] = set()
    unfinished = []
    for step in reversed(schedule.steps.values()):
        wanted = [
            name
            for name in step.outputs
            if name in needed or step.variables[name].role is not Role.INTERMEDIATE
        ]
        if any(name in resident or not _is_complete(step, name) for name in wanted):
            unfinished.append(step)
            needed.update(step.rereads)
    return {step.name: step for step in reversed(unfinished)}


def _is_complete(step: Step, name: str) -> bool:
    target = step.variables[name].target
    if np.dtype(target.dtype).kind == "O":  # stored as text, which Cubed cannot open as objects
        return False
    try:
        opened = open_if_lazy_zarr_array(target)
    except (FileNotFoundError, KeyError):  # not created, or not all of its fields
        return False
    arrays = opened.values() if isinstance(opened, dict) else [opened]
    blocks = Grid(target.starts) if isinstance(target, SlottedArray) else step.grid_of(name)
    return all(
        isinstance(array, zarr.Array) and _is_written(array, blocks, step.chunks)
        for array in arrays
    )


def _is_written(array: zarr.Array, blocks: Grid, tasks: Sequence[range]) -> bool:
    if not array.size:
        return True
    stored, wanted = Grid.of(stored_lengths(array), array.shape), []
    for axis, indices in zip(range(array.ndim), tasks, strict=False):
        edges = blocks.edges_along(axis)[indices.start : indices.stop + 1]
        # A chunk of which a task writes only a part may be there without that part.
        if not np.isin(edges, stored.edges_along(axis)).all():
            return False
        wanted.append(stored.covering(axis, int(edges[0]), int(edges[-1])))
    return has_chunks(array, wanted)
