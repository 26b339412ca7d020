"""Which chunks along an axis of an array a step wants at each of its ticks.

A tick is one chunk of the step's results, or inside a reduction one turn of its loop. A rolling
mean of width three over chunks of one row has the track [0, 1), [0, 2), [0, 3), [1, 4), [2, 5).
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchcubed.plan.reads import Table
from torchcubed.plan.steps import Tasks

_MOST_TICKS = 1 << 24
_NONE = np.iinfo(np.int64).max


class ByTick(Table):
    """A table with a row for each tick, where other tables have one for each chunk."""


class Track(NamedTuple):
    # What the ticks count: an axis of the tasks, a loop's index and chain, or None for one tick.
    clock: Hashable
    root: int | None  # the axis of the tasks with which the ticks advance
    places: np.ndarray  # the index along that axis at each tick
    starts: np.ndarray
    stops: np.ndarray
    is_exact: bool = True  # False if only some of the chunks in each range are wanted

    @property
    def loop(self) -> int | None:
        return self.clock[0] if isinstance(self.clock, tuple) else None

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def distinct(self) -> int:
        """How many chunks are wanted at some tick."""
        size = int(self.stops.max(initial=0)) + 1
        steps = np.bincount(self.starts, minlength=size) - np.bincount(self.stops, minlength=size)
        return max(1, int(np.count_nonzero(np.cumsum(steps))))

    @property
    def rereads(self) -> float:
        return max(1, int(self.lengths.sum())) / self.distinct

    def between(self, starts: np.ndarray, stops: np.ndarray) -> "Track":
        """The same ticks with other ranges of chunks. An empty range is always [0, 0)."""
        is_used = starts < stops
        return self._replace(starts=starts * is_used, stops=stops * is_used)


def track_of(chain: Any, tasks: Tasks) -> Track | None:
    """The track of one axis of a `Need`. None if an operation on the way declares no reads."""
    start, tables = chain
    track: Track | None
    if start is None:
        zero = np.zeros(1, np.int64)
        track = Track(None, None, zero, zero, zero + 1)
    elif not isinstance(start, int):
        return None
    elif start >= 0:
        places = np.arange(tasks[start].start, tasks[start].stop)
        track = Track(start, start, places, places, places + 1)
    else:
        loop, *tables = tables
        if (track := _turns(start, loop, tasks)) is None:
            return None
    for table in tables:
        track = _through(track, table)
    return track


def hull(tracks: list[Track]) -> Track | None:
    """At each tick, the shortest range that holds those of all the tracks."""
    first = tracks[0]
    if any(each.clock != first.clock or not each.is_exact for each in tracks):
        return None
    starts = np.min([np.where(each.lengths > 0, each.starts, _NONE) for each in tracks], axis=0)
    return first.between(starts, np.max([each.stops for each in tracks], axis=0))


def _turns(index: int, loop: Any, tasks: Tasks) -> Track | None:
    """One tick for each turn of a loop, whose chain ends in the table of what it goes through."""
    start, tables = loop
    listed = tables[-1].values if tables and isinstance(tables[-1], Table) else None
    outer = track_of(loop if listed is None else (start, tables[:-1]), tasks)
    if outer is None or outer.lengths.sum() > _MOST_TICKS:
        return None
    places, turns = _spelled_out(outer.places, outer.starts, outer.stops)
    if listed is not None:
        starts, stops = tables[-1].starts[turns], tables[-1].stops[turns]
        if (stops - starts).sum() > _MOST_TICKS:
            return None
        places, turns = _spelled_out(places, starts, stops)
        turns = listed[turns]
    return Track((index, loop), outer.root, places, turns, turns + 1, outer.is_exact)


def _spelled_out(
    places: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Every integer of each range, beside that range's place."""
    lengths = stops - starts
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return np.repeat(places, lengths), np.arange(len(shifts)) + shifts


def _through(track: Track, table: Table) -> Track:
    if isinstance(table, ByTick):
        return track.between(table.starts, table.stops)
    starts, stops, is_exact = table.starts, table.stops, track.is_exact
    if table.values is not None and len(table.values):
        starts = _of_ranges(np.minimum, table.values, table.starts, table.stops)
        stops = _of_ranges(np.maximum, table.values, table.starts, table.stops) + 1
        lengths = table.stops - table.starts
        is_exact &= bool(((stops - starts <= lengths) | (lengths == 0)).all())
    is_used = table.starts < table.stops
    starts, stops = np.where(is_used, starts, _NONE), np.where(is_used, stops, 0)
    stops = _of_ranges(np.maximum, stops, track.starts, track.stops) * (track.lengths > 0)
    starts = _of_ranges(np.minimum, starts, track.starts, track.stops)
    return track.between(starts, stops)._replace(is_exact=is_exact)


def _of_ranges(ufunc: np.ufunc, values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Any:
    """The least or greatest value in each range. Long ranges are judged by their ends."""
    last = len(values) - 1
    found = ufunc(values[np.minimum(starts, last)], values[np.clip(stops - 1, 0, last)])
    lengths = stops - starts
    if lengths.max(initial=0) > 2 and lengths.sum() <= 8 * len(values):
        edges = np.stack([starts, stops], axis=1).reshape(-1)
        if (np.diff(starts) >= 0).all():
            found = ufunc.reduceat(np.append(values, values[-1]), edges)[::2]
    return found
