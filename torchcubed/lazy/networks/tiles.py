"""Choosing the tiles of a network: within the memory bound, and large beside their halos."""

import math
from typing import NamedTuple

import numpy as np

from torchcubed.compat.internals import (
    CoreArray,
    VirtualEmptyArray,
    get_buffer_copies,
    source_array,
)
from torchcubed.lazy.build import (
    Lazy,
    Shape,
    chunk_bytes,
    fitted_chunks,
    task_memory,
)
from torchcubed.lazy.fitting import Steps, fit
from torchcubed.lazy.networks.layers import Layer, Part, Region, Slice, Span, parts_for
from torchcubed.lazy.networks.traces import Trace
from torchcubed.lazy.operands import default_chunks
from torchcubed.models.activations import MARGIN

# Tiles grow until their halos add no more than this to the work.
_SLIGHT_WASTE = 1.15
# The share of a task's memory in which it decodes its inputs' chunks. Larger ones are cut first.
_ROOM_TO_DECODE = 1 / 3
# Tiles differ only at the ends and by the rounding of strides, so these many stand for an axis.
_TILES_MEASURED = 48


class Tiling(NamedTuple):
    steps: Shape
    parts: list[Part]
    activations: int  # the most bytes that the layers hold at once
    nbytes: int  # all that a task holds
    work: float  # of all tiles, in copies of an element


class Graph:
    """The layers behind a trace, in the order in which `Network` takes them."""

    def __init__(self, last: Trace) -> None:
        found: dict[object, Trace] = {}

        def visit(trace: Trace) -> None:
            if _identity(trace) not in found:
                for each in trace.inputs:
                    visit(each)
                found[_identity(trace)] = trace

        visit(last)
        self.sources = [t.given for t in found.values() if isinstance(t.given, CoreArray)]
        self.weights = [t.given for t in found.values() if isinstance(t.given, np.ndarray)]
        traces = sorted(
            found.values(), key=lambda t: (t.given is None, isinstance(t.given, np.ndarray))
        )
        places = {_identity(trace): index for index, trace in enumerate(traces)}
        self.layers: list[Layer] = [trace.layer for trace in traces]
        self.inputs = [[places[_identity(each)] for each in trace.inputs] for trace in traces]
        self.shape, self.memory = last.layer.shape, task_memory(self.sources[0])
        self.copies = get_buffer_copies(self.sources[0].spec)
        decoding = (1 + self.copies.read) * sum(map(chunk_bytes, self.sources))
        # The share of each source's chunk that there is room to decode.
        self.decoded_share = min(1, _ROOM_TO_DECODE * self.memory / decoding)
        # A convolution lays its weights out anew.
        sizes = [each.nbytes for each in self.weights]
        self.weight_bytes = sum(sizes) + max(sizes, default=0)
        self._tilings: dict[Shape, Tiling] = {}

    def waste(self, tiling: Tiling) -> float:
        """How many times the work of one tile for the whole result it takes."""
        return tiling.work / self.tiling(self.shape).work

    def tiling(self, steps: Shape) -> Tiling:
        if steps not in self._tilings:
            self._tilings[steps] = self._measured(steps)
        return self._tilings[steps]

    def fitted(self, start: Shape) -> Tiling:
        """Grow these tiles where that saves work, and then cut them until they fit, if any do."""
        whole, haloed = self._axes()
        steps = tuple(n if a in whole else start[a] for a, n in enumerate(self.shape))

        def narrowest(steps: Shape) -> Tiling:
            return self.tiling(tuple(n if a in whole | haloed else 1 for a, n in enumerate(steps)))

        while self.waste(narrowest(steps)) > _SLIGHT_WASTE:
            doubled = ((*steps[:a], 2 * steps[a], *steps[a + 1 :]) for a in sorted(haloed - whole))
            larger = {fitted_chunks(each, self.shape) for each in doubled} - {steps}
            best = min(sorted(larger), key=lambda each: narrowest(each).work, default=None)
            if best is None or narrowest(best).nbytes > self.memory:
                break
            steps = best
        # Chunks of the usual size leave room for the result's readers, and tasks for the cores.
        (usual,) = default_chunks((1 << 60,), self.layers[-1].dtype, self.sources[0].spec)
        smaller = self.tiling(self._cut(steps, whole, haloed, usual))
        if math.prod(steps) <= usual or self.waste(smaller) <= _SLIGHT_WASTE:
            return smaller
        return self.tiling(self._cut(steps, whole, haloed, math.inf))

    def _cut(self, steps: Shape, whole: set[int], haloed: set[int], most: float) -> Shape:
        """Tiles that fit in a task, and have at most so many elements."""
        last, axes = self.layers[-1], range(len(steps))

        def needed(steps: Steps) -> float:
            lengths = tuple(steps[axis] for axis in axes)
            is_too_long = math.prod(lengths) > max(most, math.prod(self.shape[a] for a in whole))
            return math.inf if is_too_long else self.tiling(lengths).nbytes

        # The fitter takes its lengths from an operand, so one of no bytes stands for the result.
        result: Lazy = source_array(
            last.label, VirtualEmptyArray(self.shape, np.dtype("V0"), steps), self.sources[0].spec
        )
        found = fit(
            last.label,
            [(result, axes)],
            held=[needed],
            along=haloed,
            direction=0,
            new_axes={axis: self.shape[axis] for axis in whole},
        )
        return tuple(found[axis] for axis in axes)

    def _axes(self) -> tuple[set[int], set[int]]:
        """The result's axes that some layer makes whole, and those along which one has a halo."""
        whole, haloed = set[int | None](), set[int | None]()
        for layer, part in zip(self.layers, self.tiling(self.shape).parts, strict=True):
            for wanted, made, length in zip(part.wanted, part.made, layer.shape, strict=True):
                if made.root is None and length > 1:
                    whole.add(wanted.root)
            for axis, reach in layer.uses[0] if layer.uses else ():
                if axis is not None and reach and not isinstance(reach, Slice):
                    haloed.add(part.wanted[axis].root)
        axes = set(range(len(self.shape)))
        return axes & whole, axes & haloed

    def parts(self, steps: Shape, most: float = math.inf) -> list[Part]:
        """For all tiles, or for at most so many along each axis, spread from end to end."""
        tile = []
        for axis, (n, step) in enumerate(zip(self.shape, steps, strict=True)):
            count = -(-n // step)
            starts = step * np.linspace(0, count - 1, int(min(count, most))).round().astype(int)
            span = (starts, np.minimum(starts + step, n)) if count > 1 else (0, n)
            tile.append(Span(span[0], span[1], axis))
        return parts_for(self.layers, self.inputs, tuple(tile))

    def _measured(self, steps: Shape) -> Tiling:
        parts = self.parts(steps, _TILES_MEASURED)
        last_uses = {source: index for index, each in enumerate(self.inputs) for source in each}
        live: dict[int, int] = {}
        peak, work = 0.0, 0.0
        for index in range(len(self.sources) + len(self.weights), len(self.layers)):
            layer, part = self.layers[index], parts[index]
            made, (for_given, for_made) = most_elements(part.made), layer.scratch
            live[index] = made * layer.dtype.itemsize
            scratch = for_made * made + for_given * most_elements(part.blocks[0])
            peak = max(peak, sum(live.values()) + scratch)
            work += layer.cost * _mean_elements(part.made)
            live = {each: nbytes for each, nbytes in live.items() if last_uses.get(each, 0) > index}
        # The result is counted again, as a copy of what the last layer made.
        nbytes = (1 + self.copies.write) * math.prod(steps) * self.layers[-1].dtype.itemsize
        for x, part in zip(self.sources, parts, strict=False):
            nbytes += most_elements(part.made) * x.dtype.itemsize
            nbytes += math.ceil((1 + self.copies.read) * chunk_bytes(x) * self.decoded_share)
        count = math.prod(-(-n // step) for n, step in zip(self.shape, steps, strict=True))
        activations = math.ceil(MARGIN * peak)
        return Tiling(
            steps, parts, activations, nbytes + activations + self.weight_bytes, work * count
        )


def _identity(trace: Trace) -> object:
    return trace.given.name if isinstance(trace.given, CoreArray) else trace


def longest(region: Region) -> Shape:
    lengths = (each.stop - each.start for each in region)
    return tuple(int(n.max() if isinstance(n, np.ndarray) else n) for n in lengths)


def most_elements(region: Region) -> int:
    return math.prod(longest(region))


def _mean_elements(region: Region) -> float:
    lengths = (each.stop - each.start for each in region)
    return math.prod(n.sum() / len(n) if isinstance(n, np.ndarray) else float(n) for n in lengths)
