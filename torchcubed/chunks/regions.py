"""Where a region of an array meets a regular grid of chunks."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Region = tuple[slice, ...]
# Along each axis a slice, or an array of rising positions. It takes every combination of those.
Selection = tuple[Any, ...]


class Overlap(NamedTuple):
    coords: tuple[int, ...]
    in_chunk: Selection
    in_region: Region
    complete: bool  # nothing of the chunk that lies within the array is left out


def shape_of(region: Selection) -> Shape:
    return tuple([part.stop - part.start if type(part) is slice else len(part) for part in region])


def is_region(selection: Selection) -> bool:
    return np.ndarray not in map(type, selection)


def simplest(positions: np.ndarray) -> Any:
    """One axis of a selection: a slice if these rising positions are consecutive."""
    start, stop = int(positions[0]), int(positions[-1]) + 1
    return slice(start, stop) if stop - start == len(positions) else positions


def enclosing(selection: Selection) -> tuple[Region, Selection]:
    """The least region that holds a selection, and the same selection from that region."""
    region = tuple(
        part if type(part) is slice else slice(int(part[0]), int(part[-1]) + 1)
        for part in selection
    )
    return region, tuple(
        slice(None) if type(part) is slice else part - part[0] for part in selection
    )


def whole(shape: Shape) -> Region:
    return tuple([slice(0, length) for length in shape])


def select(array: np.ndarray, selection: Selection) -> np.ndarray:
    """A view if the selection is a region, also of a 0-d array."""
    if is_region(selection):
        return array[selection] if selection else array
    array = array[tuple(part if type(part) is slice else slice(None) for part in selection)]
    for axis, part in enumerate(selection):
        if type(part) is not slice:
            array = array.take(part, axis)
    return array


def chunk_at(region: Selection, chunks: Shape) -> tuple[int, ...] | None:
    """The coordinates of the chunk that is exactly `region`. Far cheaper than `overlaps`."""
    coords = []
    for part, chunk in zip(region, chunks, strict=True):
        if type(part) is not slice:
            return None
        index, offset = divmod(part.start, chunk)
        if offset or part.stop - part.start != chunk:
            return None
        coords.append(index)
    return tuple(coords)


def overlaps(region: Selection, chunks: Shape, shape: Shape) -> Iterator[Overlap]:
    """One for each chunk that a non-empty region touches, in C order."""
    if not region:
        yield Overlap((), (), (), True)
        return
    for parts in itertools.product(*map(_along_axis, region, chunks, shape)):
        coords, in_chunk, in_region, complete = zip(*parts, strict=True)
        yield Overlap(coords, in_chunk, in_region, all(complete))


def _along_axis(part: Any, chunk: int, length: int) -> list[tuple[int, Any, slice, bool]]:
    found = []
    if type(part) is not slice:
        if (index := int(part[0]) // chunk) == part[-1] // chunk:  # the usual case, done quickly
            return [(index, simplest(part - index * chunk), slice(0, len(part)), False)]
        indices, firsts = np.unique(part // chunk, return_index=True)
        places = itertools.pairwise([*firsts.tolist(), len(part)])
        for index, place in zip(indices.tolist(), itertools.starmap(slice, places), strict=True):
            found.append((index, simplest(part[place] - index * chunk), place, False))
        return found
    for index in range(part.start // chunk, (part.stop - 1) // chunk + 1):
        origin = index * chunk
        end = min(origin + chunk, length)
        start, stop = max(part.start, origin), min(part.stop, end)
        in_chunk = slice(start - origin, stop - origin)
        in_region = slice(start - part.start, stop - part.start)
        found.append((index, in_chunk, in_region, start == origin and stop == end))
    return found
