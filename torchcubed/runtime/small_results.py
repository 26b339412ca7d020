"""Making the results of `compute` in memory, so that a small job writes nothing to disk."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from torchcubed.devices.dtypes import torch_holds
from torchcubed.plan.steps import Role, Step
from torchcubed.runtime.schedule import Schedule

# Results may take this share of `allowed_mem` while tasks run.
_SHARE_OF_MEMORY = 1 / 4
# A larger result is stored for a resumed computation to find, unless it is quick to make again:
# by built-in operations alone, from at most so many bytes.
_MOST_BYTES, _QUICKLY_READ = 32 << 20, 4 << 30


class _Kept(NamedTuple):
    arrays: dict[str, np.ndarray]
    given: set[str]


_kept: ContextVar[_Kept | None] = ContextVar("torchcubed_results", default=None)


@contextmanager
def returning(*, in_memory: bool) -> Iterator[None]:
    """Wraps a computation and the reading of its results, which are kept only until it exits."""
    token = _kept.set(_Kept({}, set()) if in_memory else None)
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
    room = _SHARE_OF_MEMORY * schedule.spec.allowed_mem
    room = room if _are_quick(steps) else min(room, _MOST_BYTES)
    for variable in (step.variables[name] for step in steps for name in step.outputs):
        is_result = variable.role is Role.RESULT and variable.name not in opened
        if is_result and torch_holds(variable.dtype) and 0 < variable.nbytes <= room:
            kept.arrays[variable.name] = np.empty(variable.shape, variable.dtype)
            room -= variable.nbytes
    return dict(kept.arrays)


def _are_quick(steps: Collection[Step]) -> bool:
    ops = [op for step in steps for op in step.ops]
    if not all(op.loads or (op.traits.pure and not op.traits.costly) for op in ops):
        return False
    read = (
        step.variables[name].source_bytes
        for step in steps
        for name in {*step.rereads, *(op.outputs[0] for op in step.ops if op.loads)}
    )
    return sum(read) <= _QUICKLY_READ


def kept_result(name: str) -> np.ndarray | None:
    """A result in memory, or None. A caller that asked for one array twice then gets a copy."""
    if (kept := _kept.get()) is None or name not in kept.arrays:
        return None
    if name in kept.given:
        return kept.arrays[name].copy()
    kept.given.add(name)
    return kept.arrays[name]
