"""Arrays that are costly to make and can also be made in smaller chunks, as tiled models' can."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torchcubed.compat.internals import LazyZarrArray, storage_of
from torchcubed.lazy.build import Lazy, grid_of

# Small chunks are slower for each element, so they must save this much of the work.
_OF_THE_CHUNKS, _OF_THE_ARRAY = 1 / 2, 1 / 4

_FINER_FORMS: WeakKeyDictionary[Any, Callable[[], Lazy]] = WeakKeyDictionary()


def with_finer_form(x: Lazy, build: Callable[[], Lazy]) -> Lazy:
    """Record how to build the values of `x` in smaller chunks, for a slice that wants few."""
    _FINER_FORMS[storage_of(x)] = build
    return x


def form_for(x: Lazy, ranges: Sequence[range]) -> Lazy:
    """The form of `x` from which these ranges cost least."""
    storage = storage_of(x)
    # A stored Zarr array has no hash.
    if not (isinstance(storage, LazyZarrArray) and storage in _FINER_FORMS and all(ranges)):
        return x
    finer = _FINER_FORMS[storage]()
    limit = min(_OF_THE_CHUNKS * _made_for(x, ranges), _OF_THE_ARRAY * x.size)
    return finer if _made_for(finer, ranges) <= limit else x


def _made_for(x: Lazy, ranges: Sequence[range]) -> int:
    """How many elements the chunks have that the ranges span."""
    grid, lengths = grid_of(x), []
    for axis, each in enumerate(ranges):
        chunks = grid.covering(axis, min(each[0], each[-1]), max(each[0], each[-1]) + 1)
        lengths.append(grid.edges[axis][chunks.stop] - grid.edges[axis][chunks.start])
    return math.prod(lengths)
