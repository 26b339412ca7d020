"""Trying the function of `map_tiles` on tiles of several sizes, to learn its resolution."""

import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from fractions import Fraction

import torch

from torchcubed.lazy.build import Shape
from torchcubed.lazy.pytorch.trials import (
    USUAL_MULTIPLE,
    Budget,
    Row,
    TooLarge,
    Tried,
    Wording,
    foreseen_bytes,
    made_up,
    rounded_up,
    tried,
)
from torchcubed.models.batches import Batched
from torchcubed.models.model import Model
from torchcubed.models.results import flattened, place

# For each output and each spatial axis, the output's pixels for one pixel of the input.
Scales = list[tuple[Fraction, ...]]

_WORDING = Wording(
    "tiles",
    "Check that channels come just before the spatial axes, as x[..., None, :, :] puts one there, "
    "and whether it needs multiple_of=",
    "use a smaller tile, or allow more memory",
)
_MOST_GUESSES = 4


class TileTrials:
    """The function's results on made-up tiles. No size is tried twice."""

    def __init__(
        self, batched: Batched, pixels: Sequence[Row], budget: Budget, units: Shape, most_rows: int
    ) -> None:
        self.batched, self.name, self.units = batched, batched.name, units
        self._pixels, self._budget, self._most_rows = pixels, budget, most_rows
        self._tried: dict[Shape, Tried] = {}
        self._with_batches: set[Shape] = set()

    def rows(self, widths: Sequence[int]) -> list[Row]:
        return [each._replace(shape=(*each.shape, *widths)) for each in self._pixels]

    def shapes(self, widths: Sequence[int]) -> str:
        return " and ".join(str(each.shape) for each in self.rows(widths))

    def on(self, widths: Shape, *, batches: bool = False) -> Tried:
        """With `batches`, it also learns what each further tile of a batch costs."""
        if widths not in (self._with_batches if batches else self._tried):
            rows, budget, most = self.rows(widths), self._budget, self._most_rows if batches else 1
            what = f"tiles of shape {self.shapes(widths)}"
            budget.check(sum(each.nbytes for each in rows), what, _WORDING.if_too_large)
            if not any(self._foreseen(known, widths, 2) <= budget.room for known in self._tried):
                _WORDING.check(
                    budget, foreseen_bytes(self.batched, rows, budget.room, self.units), rows
                )
            self._tried[widths] = tried(self.batched, rows, most, budget, _WORDING)
            self._with_batches |= {widths} if batches else set()
        return self._tried[widths]

    def _foreseen(self, known: Shape, widths: Shape, power: int) -> float:
        """The bytes for a tile, if they grow with this power of its pixels. Attention's is two."""
        ratio = math.prod(widths) / math.prod(known)
        return float(self._tried[known].activations.first.max() * max(ratio, 1) ** power)

    def sizes(self, widths: Shape) -> list[Shape]:
        """The spatial shape of each output."""
        outputs = self.on(widths).batched.outputs
        for index, each in enumerate(outputs):
            if len(each.shape) - len(widths) not in (0, 1) or not all(each.shape):
                raise self.misfit(widths, index, f"It must end in {len(widths)} spatial axes")
        return [each.shape[-len(widths) :] for each in outputs]

    def misfit(self, widths: Shape, index: int, reason: str) -> ValueError:
        """The error for an output that cannot be placed in the image."""
        path, shape, _ = self.on(widths).batched.outputs[index]
        given = " and ".join(_batch_of(each.shape) for each in self.rows(widths))
        return ValueError(
            f"{self.name} returned shape {_batch_of(shape)}{place(path)} for {given}. {reason}"
        )

    def scales(self, widths: Shape, axes: Sequence[int], units: Sequence[int]) -> Scales:
        """How the outputs grow with the input along these axes. Zero for one of a fixed size.

        A result is a rounded multiple of its input, less any rim. So the stride is guessed, and
        then confirmed by a step in size that is a multiple of it, and too long to suit another.
        """
        made = self.sizes(widths)
        if not axes:
            return [(Fraction(1),) * len(widths)] * len(made)
        ratios = [[w / m for w, m in zip(widths, each, strict=True)] for each in made]
        strides = [min(round(max(each)) or 1, USUAL_MULTIPLE) for each in zip(*ratios, strict=True)]
        for _ in range(_MOST_GUESSES):
            steps = [_telling_step(q, units[a]) * (a in axes) for a, q in enumerate(strides)]
            try:
                other, then = self._resized(widths, steps, strides)
            except TooLarge:
                raise
            except ValueError:  # it takes only one size
                return [tuple(Fraction(a not in axes) for a in range(len(widths)))] * len(made)
            exact = [
                tuple(map(_slope, widths, other, *pair)) for pair in zip(made, then, strict=True)
            ]
            scales = [tuple(map(_simplest, each)) for each in exact]
            guessed, strides = strides, strides_of(scales)
            if scales == exact and all(map(operator.le, strides, guessed)):
                return scales
        raise ValueError(
            f"{self.name} makes {made[0]} of {widths} and {then[0]} of {other}, which is no steady "
            "resolution. If it pools, pass multiple_of="
        )

    def _resized(
        self, widths: Shape, steps: list[int], strides: list[int]
    ) -> tuple[Shape, list[Shape]]:
        """Larger widths and their outputs' sizes, or smaller ones if those would not fit."""
        larger = tuple(map(operator.add, widths, steps))
        units = map(math.lcm, strides, self.units)
        cuts = [min(n, w // 2) // u * u for n, w, u in zip(steps, widths, units, strict=True)]
        can_shrink = all(cut or not step for cut, step in zip(cuts, steps, strict=True))
        if can_shrink and self._foreseen(widths, larger, 1) > self._budget.room / 2:
            smaller = tuple(map(operator.sub, widths, cuts))
            return smaller, self.sizes(smaller)
        return larger, self.sizes(larger)

    def place_of_change(self, widths: Shape, index: int, axis: int, position: int) -> int:
        """Where along an axis one output changes most, when the input changes at `position`."""
        model, results = Model(self.batched.function.function), []
        for is_changed in (False, True):
            batch = [made_up(1, row) for row in self.rows(widths)]
            for x in batch if is_changed else ():
                x.select(axis - len(widths), position).fill_(x.is_floating_point() * 16)
            found = flattened(self.batched.trial(model, batch, nullcontext()), self.name)
            results.append([*found.values()][index].to(torch.complex64, copy=True))
        change = (results[1] - results[0]).abs().movedim(axis - len(widths), 0)
        return int(change.reshape(len(change), -1).sum(1).argmax())


def strides_of(scales: Scales) -> list[int]:
    """For each axis, the shortest length that is a whole number of pixels in every output."""
    return [math.lcm(*(each.denominator for each in axis)) for axis in zip(*scales, strict=True)]


def _telling_step(stride: int, unit: int) -> int:
    """A step in size over which this stride and the next differ by a pixel or more."""
    usual = USUAL_MULTIPLE if USUAL_MULTIPLE % stride == 0 else 1
    return rounded_up(max(16, stride * (stride + 1)), stride, unit, usual)


def _slope(width: int, other: int, made: int, then: int) -> Fraction:
    """One along an axis whose width was not changed."""
    return max(Fraction(then - made, other - width), Fraction(0)) if other != width else Fraction(1)


def _simplest(ratio: Fraction) -> Fraction:
    """The nearest scale that a model could have: a whole number, its inverse, or such as 3/2."""
    if 0 < ratio < 1:
        return 1 / _simplest(1 / ratio)
    return ratio.limit_denominator(4 if ratio < 4 else 1)


def _batch_of(shape: Shape) -> str:
    return f"(batch, {', '.join(map(str, shape))})" if shape else "(batch,)"
