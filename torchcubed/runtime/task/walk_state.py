"""What a task holds as it walks: the latest chunks of some arrays, and the carries of scans."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from torchcubed.plan.grid import Coords
from torchcubed.plan.scan import Carry, Scan
from torchcubed.plan.steps import Carries, Kept


class Held:
    def __init__(self) -> None:
        self._chunks: dict[str, dict[Coords, Any]] = defaultdict(dict)
        # Each carry is filed under the chunk that it is for. The oldest comes first.
        self._carries: dict[str, dict[Coords, Carry]] = defaultdict(dict)
        self._inner: dict[Hashable, Held] = defaultdict(Held)

    def inside(self, loop: Hashable) -> "Held":
        """What a reduction's loop holds, apart from the task. It lasts from one run to the next."""
        return self._inner[loop]

    def kept_chunk(
        self, name: str, kept: Kept, coords: Coords, make: Callable[[Coords], Any]
    ) -> Any:
        """`make` gives a chunk that is not kept, or None for one that nothing wants."""
        chunks, axis = self._chunks[name], kept.axis
        if coords in chunks:
            return chunks[coords]
        missing = [coords]
        while len(missing) < kept.width:
            if (earlier := _moved(missing[-1], axis, 1 if kept.backward else -1)) in chunks:
                break
            missing.append(earlier)
        for place in reversed(missing):
            if len(chunks) >= kept.chunks:
                del chunks[max(chunks, key=lambda each: abs(each[axis] - coords[axis]))]
            if (value := make(place)) is not None:
                chunks[place] = value
        return value

    def scanned(
        self,
        name: str,
        scan: Scan,
        plan: Carries,
        coords: Coords,
        advance: Callable[[Carry, Coords], tuple[Any, Carry]],
    ) -> Any:
        """A chunk of a scan, from the nearest carry before it, or from where the scan can begin."""
        carries, axis = self._carries[name], scan.axis
        place, distance, farthest = coords, 0, scan.warm_up(coords[axis])
        while place not in carries and distance < farthest:
            place, distance = _moved(place, axis, -scan.direction), distance + 1
        carry = carries.get(place) if plan.fan and distance else carries.pop(place, None)
        marks = _marks(distance, plan.fan)
        for left in range(distance, -1, -1):
            if left in marks:
                carries[place] = carry
            while len(carries) >= plan.count + bool(left and plan.fan):
                del carries[next(iter(carries))]
            chunk, carry = advance(carry, place)
            place = _moved(place, axis, scan.direction)
        if not plan.fan:
            carries[place] = carry
        return chunk


def _marks(distance: int, fan: int) -> set[int]:
    """For a scan that is wanted from its end: how far before the wanted chunk to leave carries.

    The last of `fan` equal parts is cut again, and so on: with a fan of 2, 16 gives 8, 4, 2 and 1.
    Each chunk is then gone through once for each level, in place of once for every later chunk.
    """
    marks: set[int] = set()
    while fan and distance > 1:
        part = math.ceil((distance + 1) / fan)
        marks.update(level := range(distance - part, 0, -part))
        distance = min(level, default=0)
    return marks


def _moved(coords: Coords, axis: int, by: int) -> Coords:
    return (*coords[:axis], coords[axis] + by, *coords[axis + 1 :])
