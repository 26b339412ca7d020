"""Where a region of an array meets a regular grid of chunks."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Region = tuple[slice, ...]


class Overlap(NamedTuple):
    coords: tuple[int, ...]
    in_chunk: Region
    in_region: Region
    complete: bool  # nothing of the chunk that lies within the array is left out


def shape_of(region: Region) -> Shape:
    return tuple([part.stop - part.start for part in region])


def whole(shape: Shape) -> Region:
    return tuple([slice(0, length) for length in shape])


def select(array: np.ndarray, region: Region) -> np.ndarray:
    """A view, also of a 0-d array."""
    return array[region] if region else array


def chunk_at(region: Region, chunks: Shape) -> tuple[int, ...] | None:
    """The coordinates of the chunk that is exactly `region`. Far cheaper than `overlaps`."""
    coords = []
    for part, chunk in zip(region, chunks, strict=True):
        index, offset = divmod(part.start, chunk)
        if offset or part.stop - part.start != chunk:
            return None
        coords.append(index)
    return tuple(coords)


def overlaps(region: Region, chunks: Shape, shape: Shape) -> Iterator[Overlap]:
    """One for each chunk that a non-empty region touches, in C order."""
    if not region:
        yield Overlap((), (), (), True)
        return
    for parts in itertools.product(*map(_along_axis, region, chunks, shape)):
        coords, in_chunk, in_region, complete = zip(*parts, strict=True)
        yield Overlap(coords, in_chunk, in_region, all(complete))


def _along_axis(part: slice, chunk: int, length: int) -> list[tuple[int, slice, slice, bool]]:
    found = []
    for index in range(part.start // chunk, (part.stop - 1) // chunk + 1):
        origin = index * chunk
        end = min(origin + chunk, length)
        start, stop = max(part.start, origin), min(part.stop, end)
        in_chunk = slice(start - origin, stop - origin)
        in_region = slice(start - part.start, stop - part.start)
        found.append((index, in_chunk, in_region, start == origin and stop == end))
    return found
