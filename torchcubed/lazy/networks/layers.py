"""A layer of a network, and which part of its inputs each part of its result needs.

Positions are integers, or arrays of them with one element for each tile along an axis.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchcubed.lazy.protocol import Shape


class Window(NamedTuple):
    """An axis of `size` elements, of which a layer makes `up` for every `down`.

    The layer's function is torch's own, with its own padding. It gets a block that starts at a
    multiple of `down`, so it makes a stretch of the whole result, apart from a rim that the padding
    has spoilt. `before` and `after` are deep enough to keep that rim outside what was asked for.
    """

    size: int
    before: int = 0
    after: int = 0
    up: int = 1
    down: int = 1
    least: int = 1  # the shortest block that the function takes
    extra: int = 0  # how much longer its result may be than the ratio says

    def needed(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        low = np.minimum(starts // self.up * self.down - self.before, self.size - self.least)
        low = np.maximum(low, 0) // self.down * self.down
        high = np.maximum(-(-stops // self.up) * self.down + self.after, low + self.least)
        return low, np.minimum(high, self.size)

    def made(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Where the result of a block starts, and a bound on where it stops."""
        return low // self.down * self.up, -(-high // self.down) * self.up + self.extra


class Slice(NamedTuple):
    start: int
    step: int = 1

    def needed(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        return self.start + starts * self.step, self.start + (stops - 1) * self.step + 1


class Lookup(NamedTuple):
    """Element `i` of the result reads from `starts[i]` up to `stops[i]`. Neither ever falls."""

    starts: np.ndarray
    stops: np.ndarray

    def needed(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        return self.starts[starts], self.stops[stops - 1]


class Use(NamedTuple):
    """How a layer reads one axis of an input: by default, all of it."""

    axis: int | None = None  # of the result, which it follows
    # With none, it reads the positions that it makes. With one but no axis, it reads one element.
    reach: Window | Slice | Lookup | None = None


class Layer(NamedTuple):
    """With no function, it stands for a lazy array or a weight that the network is given."""

    label: str
    shape: Shape
    dtype: np.dtype[Any]
    function: Callable[..., Any] | None = None
    uses: Sequence[Sequence[Use]] = ()  # for each axis of each input
    takes_tensors: bool = False  # and otherwise chunks
    takes_starts: bool = False  # as `starts=`: where its first block lies in that input
    # The bytes that the function holds for each element of its first block, and of its result.
    scratch: tuple[float, float] = (0, 0)
    cost: float = 1  # the time for an element of its result, beside that of copying one


class Span(NamedTuple):
    """The part of an axis that a tile needs."""

    start: Any
    stop: Any
    root: int | None = None  # the axis of the network's result along which it moves


Region = tuple[Span, ...]


class Part(NamedTuple):
    """What one layer does for a tile."""

    wanted: Region
    made: Region  # by its function, which may be more
    blocks: list[Region]  # of its inputs


def parts_for(layers: Sequence[Layer], inputs: Sequence[Sequence[int]], tile: Region) -> list[Part]:
    """Go back from the last layer, whose result is `tile`. `inputs` are indices of layers."""
    wanted, parts = {len(layers) - 1: tile}, []
    for index, layer in reversed(list(enumerate(layers))):
        region, blocks = wanted[index], []
        made = [Span(0, n) for n in layer.shape] if layer.function else list(region)
        for source, uses in zip(inputs[index], layer.uses, strict=True):
            shape, block = layers[source].shape, []
            for (axis, reach), length in zip(uses, shape, strict=True):
                span = Span(0, 1 if reach else length) if axis is None else region[axis]
                low, high = reach.needed(span.start, span.stop) if reach else span[:2]
                block.append(Span(low, high, span.root))
                if axis is not None and isinstance(reach, Window):
                    made[axis] = Span(*reach.made(low, high), span.root)
                elif axis is not None:
                    made[axis] = span
            blocks.append(tuple(block))
            wanted[source] = tuple(map(_hull, block, wanted.get(source, block), shape))
        parts.append(Part(region, tuple(made), blocks))
    return parts[::-1]


def _hull(a: Span, b: Span, length: int) -> Span:
    if a.start is b.start and a.stop is b.stop and a.root == b.root:
        return a
    if a.root != b.root and None not in (a.root, b.root):  # as in x + x.T
        return Span(0, length)
    root = b.root if a.root is None else a.root
    return Span(np.minimum(a.start, b.start), np.maximum(a.stop, b.stop), root)


def broadcast_uses(shape: Shape, ndim: int) -> list[Use]:
    """For an input of an elementwise layer whose result has `ndim` axes."""
    return [Use(axis) if n != 1 else Use() for axis, n in enumerate(shape, ndim - len(shape))]
