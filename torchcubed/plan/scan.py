"""The one form of every operation whose chunks are made in order, each from the one before."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcubed.plan.reduction import Reduction

# A dict of arrays or of such dicts, which stays on the task's device.
Carry = Any


@dataclass(frozen=True)
class Scan:
    """A task walks along `axis` and hands a carry from each chunk to the next.

    A running sum is `advance = lambda carry, x: (y := carry + cumsum(x), y[-1:])`.
    """

    # From the carry and a chunk of each operand to the result's chunk and the next carry. The
    # carry is None wherever the walk begins.
    advance: Callable[..., tuple[Any, Carry]]
    axis: int
    count: int  # of the chunks along that axis
    carry_bytes: int
    backward: bool = False
    # How many earlier chunks can affect a chunk, as in a window. None stands for all of them.
    reach: int | None = None
    # Reduces chunks to the carry that they would leave, which is one row of `carry_dtype`. With
    # it, the planner can store checkpoints, from which several tasks share the axis.
    totals: Reduction | None = None
    carry_dtype: np.dtype[Any] | None = None
    # The planner's choice: how many chunks lie between two checkpoints.
    spacing: int | None = None

    @property
    def direction(self) -> int:
        return -1 if self.backward else 1

    def warm_up(self, index: Any) -> Any:
        """How many chunks a task must go through before it can make the chunk at `index`."""
        behind = self.count - 1 - index if self.backward else index
        if self.spacing:
            offset = index % self.spacing
            return np.minimum(self.spacing - 1 - offset if self.backward else offset, behind)
        return behind if self.reach is None else np.minimum(self.reach, behind)

    def visited(self, wanted: range) -> range:
        """The chunks that it goes through to make the wanted ones."""
        if not wanted:
            return wanted
        if self.backward:
            return range(wanted.start, wanted.stop + int(self.warm_up(wanted[-1])))
        return range(wanted.start - int(self.warm_up(wanted.start)), wanted.stop)
