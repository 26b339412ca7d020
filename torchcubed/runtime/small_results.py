"""Keeping the small results of `compute` in memory, so that a small job writes nothing to disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from torchcubed.devices.dtypes import torch_holds
from torchcubed.plan.steps import Role
from torchcubed.runtime.schedule import Schedule

# A larger result is stored, so that a computation that is resumed need not repeat it.
_MOST_BYTES = 32 << 20

_kept: ContextVar[dict[str, np.ndarray] | None] = ContextVar("torchcubed_results", default=None)


@contextmanager
def returning(*, in_memory: bool) -> Iterator[None]:
    """Wraps a computation and the reading of its results, which are kept only until it exits."""
    token = _kept.set({} if in_memory else None)
    try:
        yield
    finally:
        _kept.reset(token)


def allocate(schedule: Schedule) -> dict[str, np.ndarray]:
    """The arrays for the tasks to fill, in place of those in the work directory."""
    kept, steps = _kept.get(), schedule.steps.values()
    if kept is None:
        return {}
    opened = {name for step in steps for op in step.ops for name in op.side_inputs}
    room = min(_MOST_BYTES, schedule.spec.allowed_mem // 8)
    for variable in (step.variables[name] for step in steps for name in step.outputs):
        is_result = variable.role is Role.RESULT and variable.name not in opened
        if is_result and torch_holds(variable.dtype) and 0 < variable.nbytes <= room:
            kept[variable.name] = np.empty(variable.shape, variable.dtype)
            room -= variable.nbytes
    return dict(kept)


def kept_result(name: str) -> np.ndarray | None:
    """A copy of a result in memory, or None. The caller may have asked for one array twice."""
    found = (_kept.get() or {}).get(name)
    return None if found is None else found.copy()
