"""Tasks that walk along an axis, and what they hold from one chunk to the next.

`x[1:] - x[:-1]` wants chunks i and i + 1 of x for chunk i of its result. A task that makes chunks
0 to 99 in order and keeps two chunks of x therefore makes each of those once, and only chunk 100
is made by the next task too. That chunk is the next task's warm-up. A scan holds a carry instead.

A tick is one chunk of the result, or one turn of a reduction's loop: see `tracks.py`.

All of this decides only what a step costs. A task makes again whatever it finds that it lacks.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchcubed.plan.needed_chunks import Need, Needs, Scope, loops_around
from torchcubed.plan.read_counts import ReadCounts
from torchcubed.plan.scan import Scan
from torchcubed.plan.steps import Carries, Kept, Tasks, Variable, Walk
from torchcubed.plan.tracks import ByTick, Track, hull, track_of

# Runs are as short as they can be while warming up adds no more than this to a step's time.
_TOLERANCE = 1.03
# To keep workers busy, the warm-ups of all runs may add up to this many passes over the axis.
_MOST_WARM_UP = 2


class _Choice(NamedTuple):
    """One way to serve the needs of an array."""

    walk: Walk
    needs: Needs
    nbytes: int  # of the kept chunks

    @property
    def makes(self) -> float:
        return sum(usage.mean for usage in self.needs.values())


def keeping(
    walk: Walk, tasks: Tasks, variable: Variable, needs: Needs, room: int
) -> tuple[Walk, Needs] | None:
    """Keep an array's latest chunks, if they fit in `room` and fewer are then made or read.

    Returns the new walk, and the needs that are left: at each tick, the chunks that are not kept.
    """
    by_loops: dict[Scope, Needs] = defaultdict(dict)
    for need, usage in needs.items():
        by_loops[loops_around(need)][need] = usage
    left: Needs = {}
    for alike in by_loops.values():
        before = sum(usage.mean for usage in alike.values())
        choices = [
            choice
            for choice in (_ways_to_keep(walk, tasks, variable, alike) if before > 1 else ())
            if choice.nbytes <= room and choice.makes < before - 1e-6
        ]
        best = min(choices, key=lambda each: (round(each.makes, 6), each.nbytes), default=None)
        walk, left = best.walk if best else walk, left | (best.needs if best else alike)
    if (kept := walk.kept.get(variable.name)) is None:
        return None
    # Each reduction's loop keeps chunks of its own.
    nbytes = len(by_loops) * kept.chunks * variable.chunk_bytes
    return (walk.holding(variable.name, nbytes), left) if nbytes <= room else None


def _ways_to_keep(walk: Walk, tasks: Tasks, variable: Variable, needs: Needs) -> list[_Choice]:
    """A choice for each axis along which a window of kept chunks could slide."""
    tracks = [_tracks(need, tasks) for need in needs]
    if not all(tracks):
        return []
    hulls = [each for along in zip(*tracks, strict=True) if (each := hull(list(along)))]
    if len(hulls) < len(variable.shape) or not all(each.lengths.any() for each in hulls):
        return []
    # How often the step goes over the array, as it does for each row that it is broadcast to.
    repeats = max(
        usage.mean / math.prod(track.rereads for track in own)
        for usage, own in zip(needs.values(), tracks, strict=True)
    )
    deepest = max(needs, key=lambda need: len(need.scope))
    choices = []
    for axis, track in enumerate(hulls):
        turned = _turned(walk, track, hulls, backward=False)
        earlier = _earlier(turned, track)
        shared = np.minimum(track.stops, earlier.stops) - np.maximum(track.starts, earlier.starts)
        shared = np.maximum(shared, 0)
        fresh = track.between(
            np.where(track.stops > earlier.stops, track.starts + shared, track.starts),
            np.where(track.stops > earlier.stops, track.stops, track.stops - shared),
        )
        backward = bool((track.starts < earlier.starts).sum() > (track.stops > earlier.stops).sum())
        # One reader goes through its chunks in order, so only the last few are wanted again.
        is_in_order = len(needs) == 1 and not backward and _across(hulls, axis) == 1
        width = int((shared if is_in_order else track.lengths).max())
        kept = Kept(
            axis, max(width, 1) * _across(hulls, axis), 1 if is_in_order else width, backward
        )
        if other := walk.kept.get(variable.name):
            kept = kept._replace(chunks=max(kept.chunks, other.chunks))
        new = [fresh if each == axis else hulls[each] for each in range(len(hulls))]
        makes = repeats * math.prod(each.rereads for each in new)
        for_each = max(usage.for_each for usage in needs.values())
        for_each = math.ceil(for_each * fresh.rereads / track.rereads)
        need = Need(
            (*deepest.scope, ("kept", variable.name)), tuple(map(_chain, new)), deepest.gates
        )
        grown = _warmed(walk, turned, variable.name, tasks, fresh, shared)
        grown = replace(grown, kept={**walk.kept, variable.name: kept})
        usage = ReadCounts(math.inf, makes, for_each, 1, None)
        choices.append(_Choice(grown, {need: usage}, kept.chunks * variable.chunk_bytes))
    return choices


def scanning(
    walk: Walk, tasks: Tasks, name: str, scan: Scan, needs: Needs, room: int
) -> tuple[Walk, Needs] | None:
    """Carry a scan along with the step's ticks. The needs then count each chunk that it visits."""
    if any(each.fan for each in walk.carries.values()):
        return None  # a scan that runs against the walk asks for chunks in no simple order
    left: Needs = {}
    carries = Carries(0)
    for need, usage in needs.items():
        if not (tracks := _tracks(need, tasks)):
            return None
        track, lanes = tracks[scan.axis], _across(tracks, scan.axis)
        ways = [_turned(walk, track, tracks, backward=each) for each in (False, True)]
        visits = [_visits(scan, each, track) for each in ways]
        best = int(visits[1].sum() < visits[0].sum())
        begins = _begins(scan, track)
        covered = track.between(
            np.minimum(begins, track.starts), np.maximum(begins + 1, track.stops)
        )
        passes = visits[best].sum() / covered.distinct
        fan, count = 0, 1
        if passes > 2 and scan.carry_dtype is not None and _is_reversed(scan, ways[best], track):
            length = int(scan.warm_up(np.arange(scan.count)).max()) + 1
            fan, levels = _fan(length, room // max(lanes * scan.carry_bytes, 1))
            passes, count = levels + 1, (fan - 1) * levels + 1
        if track.lengths.any():
            warm_ups = abs(begins - (track.stops - 1 if scan.backward else track.starts))
            walk = _warmed(walk, ways[best], name, tasks, track, warm_ups * (track.lengths > 0))
        carries = Carries(carries.count + count * lanes, max(carries.fan, fan))
        left[need] = usage._replace(mean=usage.mean * max(passes, 1) / track.rereads)
    walk = replace(walk, carries={**walk.carries, name: carries})
    return walk.holding(name + " carries", carries.count * scan.carry_bytes), left


def with_runs(walk: Walk, tasks: Tasks, workers: int) -> Walk:
    """Choose how many chunks a task makes: the fewest with which the step ends about as soon."""
    walk, by_array = replace(walk, warm_ups={}), walk.warm_ups
    if not walk.carries:
        walk = replace(walk, kept={name: x._replace(width=1) for name, x in walk.kept.items()})
    if walk.axis is None or not all(tasks):
        return walk
    count = len(tasks[walk.axis])
    lanes = math.prod(map(len, tasks)) // count
    warm_ups = sum(by_array.values(), np.zeros(count))

    def duration(length: int) -> float:
        """The step's time in ticks with runs of `length`. Infinite if they are too wasteful."""
        firsts = np.arange(0, count, length)
        warm = warm_ups[np.minimum(firsts + length, count) - 1 if walk.backward else firsts]
        longest = length + warm.max()
        # A run that must go through the whole axis would end no sooner than a single one.
        is_wasteful = warm.sum() > _MOST_WARM_UP * count
        if length < count and (is_wasteful or longest >= count + warm.min()):
            return math.inf
        rounds = math.ceil(lanes * len(firsts) / workers)
        return max(longest, rounds * (length + warm.mean()))

    counts = {
        rounded(rounds * workers / lanes)
        for rounds in (1, 2, 3, 4, 8)
        for rounded in (math.floor, math.ceil)
    }
    lengths = {math.ceil(count / runs) for runs in counts if runs}
    lengths |= {count, *(1 << power for power in range(count.bit_length()))}
    durations = {length: duration(length) for length in lengths}
    # No worker is left idle where that can be helped, as the estimates are rough.
    busy = [
        n for n in lengths if lanes * math.ceil(count / n) >= workers and durations[n] < math.inf
    ]
    durations = {length: durations[length] for length in busy or lengths}
    limit = _TOLERANCE * min(durations.values())
    return replace(walk, length=min(n for n in durations if durations[n] <= limit))


def _tracks(need: Need, tasks: Tasks) -> list[Track]:
    """The need's track along each axis. The list is empty if any track is unknown."""
    tracks = [track_of(chain, tasks) for chain in need.axes]
    return [] if any(each is None for each in tracks) else tracks  # type: ignore[return-value]


def _chain(track: Track) -> tuple[object, ...]:
    ticks = ByTick(track.starts, track.stops)
    if isinstance(track.clock, tuple):
        return track.clock[0], (track.clock[1], ticks)
    return track.clock, (ticks,)


def _turned(walk: Walk, track: Track, tracks: list[Track], *, backward: bool) -> Walk:
    """The walk that follows a track's ticks, or one with no axis if the step cannot."""
    has_outer_loop = track.loop is not None and any(
        each.loop is not None and each.loop < track.loop and len(each.places) > 1 for each in tracks
    )
    if walk.axis is not None:
        backward = walk.backward
    # A reduction's loop always goes forwards.
    is_possible = walk.axis in (None, track.root) and not (backward and track.loop is not None)
    return Walk(track.root, backward) if is_possible and not has_outer_loop else Walk()


def _earlier(walk: Walk, track: Track) -> Track:
    """At each tick, the range that the same task wanted last. It is empty where a task begins."""
    used = np.flatnonzero(track.lengths)[:: -1 if walk.backward else 1]
    later, earlier = used[1:], used[:-1]
    if walk.axis is None:
        is_same_task = track.places[later] == track.places[earlier]
        later, earlier = later[is_same_task], earlier[is_same_task]
    starts, stops = np.zeros((2, len(track.starts)), np.int64)
    starts[later], stops[later] = track.starts[earlier], track.stops[earlier]
    return track.between(starts, stops)


def _across(tracks: list[Track], axis: int) -> int:
    """How many chunks along the other axes are wanted between two ticks of this one."""
    count, loop = 1, tracks[axis].loop
    for other in (*tracks[:axis], *tracks[axis + 1 :]):
        is_inside = other.loop is not None and (loop is None or other.loop > loop)
        most = np.bincount(other.places, other.lengths) if is_inside else other.lengths
        count *= max(1, min(int(most.max(initial=0)), other.distinct))
    return count


def _begins(scan: Scan, track: Track) -> np.ndarray:
    """The chunk from which a scan with no carry gets to the chunks of each tick."""
    first = np.maximum(track.stops - 1, 0) if scan.backward else track.starts
    return (first - scan.direction * scan.warm_up(first)) * (track.lengths > 0)


def _visits(scan: Scan, walk: Walk, track: Track) -> np.ndarray:
    """How many chunks a scan goes through at each tick."""
    earlier, begins = _earlier(walk, track), _begins(scan, track)
    if scan.backward:
        cold, gap = begins + 1 - track.stops, earlier.starts - track.stops
    else:
        cold, gap = track.starts - begins, track.starts - earlier.stops
    goes_on = (earlier.lengths > 0) & (gap >= 0)
    visits = track.lengths + np.where(goes_on, np.minimum(gap, cold), cold)
    if scan.backward:  # the chunks of one tick are asked for in increasing order
        visits = np.where(track.lengths > 1, track.lengths * (cold + track.lengths), visits)
    return visits * (track.lengths > 0)


def _is_reversed(scan: Scan, walk: Walk, track: Track) -> bool:
    """Whether the ticks go through a scan's chunks from its last to its first."""
    earlier = _earlier(walk, track)
    steps = (track.starts - earlier.starts)[earlier.lengths > 0]
    goes_against = (steps * scan.direction < 0).all()
    return bool(2 * len(steps) >= np.count_nonzero(track.lengths) and goes_against)


def _fan(length: int, most_carries: int) -> tuple[int, int]:
    """Into how many parts to cut a stretch of a reversed scan, and how often to cut again."""
    for levels in range(1, max(length.bit_length(), 2)):
        fan = max(2, math.ceil(length ** (1 / levels)))
        if (fan - 1) * levels < most_carries:
            return fan, levels
    return 2, length.bit_length()


def _warmed(
    walk: Walk, turned: Walk, name: str, tasks: Tasks, track: Track, warm_ups: np.ndarray
) -> Walk:
    """The walk, with the cost of warming up `name` for a task that begins at each place.

    If warming up costs nothing anywhere, tasks need not walk, and `walk` is returned as it was.
    """
    if turned.axis is None or len(along := tasks[turned.axis]) < 2:
        return walk
    used = np.flatnonzero(track.lengths)
    places, firsts = np.unique(track.places[used], return_index=True)
    # In ticks of the step, as one chunk of this array may serve many of those, or one need many.
    costs = np.zeros(len(along))
    costs[places - along.start] = warm_ups[used[firsts]] * len(along) / track.distinct
    if idle := len(along) - len(places):  # the ticks that only use kept chunks
        costs[np.setdiff1d(np.arange(len(along)), places - along.start)] = idle / max(
            len(places), 1
        )
    if not costs.any():
        return walk
    costs = np.maximum(costs, walk.warm_ups.get(name, 0))
    return replace(
        walk, axis=turned.axis, backward=turned.backward, warm_ups={**walk.warm_ups, name: costs}
    )
