"""Chunk functions that use only some elements of their operand, and can tell the planner which."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from torchcubed.chunks.values import map_fields
from torchcubed.plan.grid import Coords
from torchcubed.plan.reads import Read

# For each axis of an array that has been narrowed, the rising positions that it still has.
Positions = dict[int, np.ndarray]


class Picking(ABC):
    """The function of an operation with one operand, such as a strided slice or a `take`."""

    @abstractmethod
    def used(self, read: Read, axis: int, most: int) -> np.ndarray | None:
        """The rising positions that it uses along an axis. None for all, or for over `most`."""

    @abstractmethod
    def narrowed(self, axis: int, kept: np.ndarray) -> Self:
        """The function for an operand that has only the `kept` positions, in the same chunks.

        Those are the ones that it uses, and one for each chunk of which it uses none.
        """


def picked(positions: Positions, edges: Positions, block: Any, *, block_id: Coords) -> Any:
    """A chunk's share of the positions, from a block that begins with the first of them."""

    def pick(field: Any) -> Any:
        for axis, every in positions.items():
            own = every[edges[axis][block_id[axis]] : edges[axis][block_id[axis] + 1]]
            if len(own) < field.shape[axis]:
                field = field[(*[slice(None)] * axis, own - own[0])]
        return field

    return map_fields(pick, block)
