"""What an index selects along each axis, as NumPy reads it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.views import Shape

INVALID_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


class Key(NamedTuple):
    """`x[1, None, :2, rows]` of shape (3, 4, 5) has these parts, and no flags.

    ranges = [range(1, 2), range(2), range(5)]
    arrays = {2: rows}
    layout = [..., None, 1]
    """

    ranges: list[range]  # for each axis; all of one that an array indexes
    arrays: dict[int, Any]  # integers and masks, by the first axis that they index
    # The result's axes: an axis of the source, None for a new one, and ... for the broadcast ones.
    layout: list[Any]
    # True and False index no axis, but are broadcast with the arrays as shapes (1,) and (0,).
    flags: list[Any]


def parse_key(items: list[Any], shape: Shape) -> Key:
    """Each item is an int, a slice, None, an ellipsis, or an array of integers or booleans."""
    counts = list(map(_axes_used, items))
    ellipses, used = sum(item is ... for item in items), sum(counts)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {used} were indexed"
        )
    key, axis = Key(list(map(range, shape)), {}, [], []), 0
    advanced = []  # for each integer or array, its place in the index and in the layout
    for place, item in enumerate(items):
        count = counts[place]
        if type(item) is slice:
            key.ranges[axis] = key.ranges[axis][item]
            key.layout.append(axis)
        elif item is None:
            key.layout.append(None)
        elif item is ...:
            count = len(shape) - used
            key.layout.extend(range(axis, axis + count))
        else:
            advanced.append((place, len(key.layout)))
            _add(key, item, axis, shape[axis : axis + count])
        axis += count
    key.layout.extend(range(axis, len(shape)))
    if key.arrays or key.flags:
        are_adjacent = advanced[-1][0] - advanced[0][0] < len(advanced)
        key.layout.insert(advanced[0][1] if are_adjacent else 0, ...)
    return key


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return 1 if type(item) in (int, slice) or item.dtype != bool else len(item.shape)


def _add(key: Key, item: Any, axis: int, lengths: Shape) -> None:
    if isinstance(item, int):
        check_bounds(item, item, axis, lengths[0])
        key.ranges[axis] = range(item % lengths[0], item % lengths[0] + 1)
    elif not lengths:
        key.flags.append(item)
    else:
        for offset, length in enumerate(lengths if item.dtype == bool else ()):
            if item.shape[offset] not in (length, 0):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {axis + offset}; size "
                    f"of axis is {length} but size of corresponding boolean axis is "
                    f"{item.shape[offset]}"
                )
        key.arrays[axis] = item


def check_bounds(lowest: int, highest: int, axis: int, length: int) -> None:
    if lowest < -length or highest >= length:
        index = highest if highest >= length else lowest
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def broadcast_indices(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        ) from None


def along(axis: int, *key: Any) -> tuple[Any, ...]:
    """An index that applies `key` from a non-negative axis on."""
    return (*[slice(None)] * axis, *key)
