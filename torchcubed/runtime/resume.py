"""Which steps a resumed computation must run."""

from collections.abc import Container

import zarr
from cubed.storage.zarr import open_if_lazy_zarr_array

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
    variable = step.variables[name]
    # Where tasks share a stored chunk, its being there does not mean that all have written to it.
    if not variable.grid.refines(step.grid_of(name)):
        return False
    try:
        opened = open_if_lazy_zarr_array(variable.target)
    except (FileNotFoundError, KeyError):  # not created, or not all of its fields
        return False
    arrays = list(opened.values()) if isinstance(opened, dict) else [opened]
    return all(
        isinstance(array, zarr.Array) and array.ndim and array.nchunks_initialized == array.nchunks
        for array in arrays
    )
