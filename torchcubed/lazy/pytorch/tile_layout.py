"""Choosing the halo and the step of `map_tiles`, and the part of each output that is kept.

Along an axis, a function makes `width * scale - lost` pixels of a tile. Its first one stands for
the tile's pixel at `rim`: a convolution without padding has a rim, and one with padding has none.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from torchcubed.lazy.build import Shape
from torchcubed.lazy.pytorch.reach import Reach, measured_reach
from torchcubed.lazy.pytorch.tile_trials import Scales, TileTrials, strides_of
from torchcubed.lazy.pytorch.tiling import Cut, Tiling
from torchcubed.lazy.pytorch.trials import TooLarge, Tried, rounded_up
from torchcubed.models.strides import period_along

_DEEPEN = (
    "Its last axes must be those that it was given, at any one resolution, less at most the halo "
    "on each side: deepen the halo, pass halo='auto', or resize the result in the function"
)


class _Axis(NamedTuple):
    """How one output lies along one axis of its tile."""

    scale: Fraction
    rim: Fraction

    def start(self, halo: int) -> Fraction:
        """The output's first pixel beyond the halo."""
        return (halo - self.rim) * self.scale


def laid_out(
    trials: TileTrials, space: Shape, tile: Shape, halos: Shape | None, blend: str | None
) -> tuple[Tried, list[Tiling], list[Cut]]:
    """With None for `halos`, they are measured."""
    axes, reaches = range(len(tile)), list[Reach]()
    if halos is None:
        widths, scales, reaches = measured_reach(trials, tile)
        units, is_fixed = [each.period for each in reaches], False
        # Such a function takes any multiple, so it gets no pixels that would be thrown away.
        tile = tuple(
            rounded_up(n, u) if n <= t else max(t // u, 1) * u
            for n, t, u in zip(space, tile, units, strict=True)
        )
    else:
        units = list(trials.units) if blend else _with_periods(trials, space, tile, halos)
        tile = tuple(t if n <= t else max(t, u) for n, t, u in zip(space, tile, units, strict=True))
        widths = _widths(tile, halos, units)
        scales, is_fixed = _scales(trials, widths, tile, halos)
    strides = strides_of(scales)
    units = list(map(math.lcm, units, strides))
    # Only a multiple of the stride shows the rim without the effect of rounding.
    widths = tuple(map(rounded_up, widths, units))
    outputs = [
        [_axis(scale[a], widths[a], made[a], tile[a], halos[a] if halos else None) for a in axes]
        for scale, made in zip(scales, trials.sizes(widths), strict=True)
    ]
    tilings = []
    for a, along in enumerate(zip(*outputs, strict=True)):
        least, period = (halos[a], 1) if halos else (_depth(along, reaches[a]), units[a])
        if faulty := [i for i, each in enumerate(along) if halos and not _suits(each, least)]:
            raise trials.misfit(widths, faulty[0], f"With tile={tile} and halo={halos}: {_DEEPEN}")
        halo = _aligned_halo(trials.name, along, least, period)
        tilings.append(_tiling(space[a], tile[a], halo, units[a], strides[a]))

    widths = tuple(t.width for t in tilings)
    found = trials.on(widths, batches=True)
    cuts = [_cut(trials, i, each, tilings, blend) for i, each in enumerate(outputs)]
    if not is_fixed:
        cuts = [
            c._replace(space=_whole(trials, i, outputs[i], tilings)) for i, c in enumerate(cuts)
        ]
    return found, tilings, cuts


def _widths(tile: Shape, halos: Shape, units: Sequence[int]) -> Shape:
    return tuple(rounded_up(t + 2 * h, u) for t, h, u in zip(tile, halos, units, strict=True))


def _with_periods(trials: TileTrials, space: Shape, tile: Shape, halos: Shape) -> list[int]:
    """`multiple_of`, raised to the strides within the function where tiles meet with a halo.

    Without that, each tile of a U-Net would pool other pixels together than the whole image does.
    """
    units = list(trials.units)
    widths = _widths(tile, halos, units)
    operations = trials.on(widths, batches=True).meter.strided
    periods = list(units)
    for a in range(-len(tile), 0):
        if halos[a] and space[a] > tile[a]:
            periods[a] = math.lcm(units[a], period_along(a, widths[a], operations))
    try:
        trials.on(_widths(tuple(map(max, tile, periods)), halos, periods), batches=True)
    except TooLarge:
        raise
    except ValueError:  # it takes only one size
        return units
    return periods


def _scales(trials: TileTrials, widths: Shape, tile: Shape, halos: Shape) -> tuple[Scales, bool]:
    """The outputs' resolutions, and whether any was found without a second size to compare."""
    trials.on(widths, batches=True)
    made = trials.sizes(widths)
    # A result of the input's size could be a finer one that has lost a quarter on each side. Its
    # width is then the step to a second size, as that suits however the function pools.
    is_same = [all(each[a] == w for each in made) for a, w in enumerate(widths)]
    unclear = [a for a, w in enumerate(widths) if w <= 4 * halos[a] or not is_same[a]]
    steps = [w if is_same[a] else trials.units[a] for a, w in enumerate(widths)]
    scales = trials.scales(widths, unclear, steps)

    def of_one_size(index: int, axis: int) -> Fraction:
        width, size, halo = widths[axis], made[index][axis], halos[axis]
        scale, rim = Fraction(size, width), _axis(Fraction(1), width, size, tile[axis], halo).rim
        could_be_cut = _suits(_Axis(Fraction(1), rim), halo)
        if halo % scale.denominator or tile[axis] % scale.denominator or scale == 1:
            return Fraction(1)
        if not could_be_cut:
            return scale
        # Both fit, as 64 of 128 does with a halo of 32. The first pixel beyond the rim tells.
        found = trials.place_of_change(widths, index, axis, int(rim))
        return scale if 2 * found > rim * scale else Fraction(1)

    found = [
        tuple(s or of_one_size(i, a) for a, s in enumerate(each)) for i, each in enumerate(scales)
    ]
    return found, found != scales


def _axis(scale: Fraction, width: int, made: int, tile: int, halo: int | None) -> _Axis:
    """An odd loss is split as torch splits `padding="same"`: the lesser part comes first."""
    lost, stride = width * scale - made, scale.denominator
    if halo is not None and scale == 1:
        return _Axis(scale, Fraction(halo) if made == tile else lost / 2)
    if stride == 1:
        return _Axis(scale, lost // 2 / scale)
    # Rounding hides the exact rim of a strided function, so any halo that makes up for it is one.
    if halo is not None and lost > 0 and abs(2 * halo * scale - lost) < 1:
        return _Axis(scale, Fraction(halo))
    return _Axis(scale, Fraction(lost / scale // 2))


def _suits(axis: _Axis, halo: int) -> bool:
    """Whether the rim is within the halo. A function that keeps the resolution may only cut."""
    return axis.rim <= halo and (axis.scale != 1 or (axis.rim >= 0 and axis.rim.denominator == 1))


def _depth(along: Sequence[_Axis], reach: Reach) -> int:
    """The shallowest halo that holds all that the outputs see of the input."""
    sides = zip(along, reach.earlier, reach.later, strict=True)
    depths = (each for a, early, late in sides for each in (a.rim, early - a.rim, late + a.rim))
    return max(0, *map(math.ceil, depths))


def _aligned_halo(name: str, along: Sequence[_Axis], least: int, period: int) -> int:
    """Deepened until a tile begins at a whole pixel of each output, and on the function's grid."""
    for halo in range(least, least + math.lcm(period, *(a.scale.denominator for a in along))):
        is_on_grid = (halo - math.floor(along[0].rim)) % period == 0
        if is_on_grid and all(each.start(halo).denominator == 1 for each in along):
            return halo
    raise ValueError(
        f"{name} returned outputs whose pixels are offset from one another, so no halo suits them "
        "all. Pad its strided layers, or map each output by itself"
    )


def _tiling(length: int, tile: int, halo: int, unit: int, stride: int) -> Tiling:
    # A model that pools sees the whole image's grid only in tiles that start at a multiple.
    step = rounded_up(tile, stride) if length <= tile else max(tile // unit, 1) * unit
    return Tiling(length, halo, rounded_up(max(tile, step) + 2 * halo, unit), step)


def _cut(
    trials: TileTrials,
    index: int,
    axes: Sequence[_Axis],
    tilings: Sequence[Tiling],
    blend: str | None,
) -> Cut:
    widths = tuple(t.width for t in tilings)
    output, starts, margins = trials.on(widths).batched.outputs[index], [], []
    for axis, t, made in zip(axes, tilings, trials.sizes(widths)[index], strict=True):
        start = int(axis.start(t.halo))
        spare = min(start, made - start - int(t.step * axis.scale), int(t.halo * axis.scale))
        if spare < 0:
            raise trials.misfit(widths, index, _DEEPEN)
        margins.append(spare if blend else 0)
        starts.append(start - margins[-1])
    channels = output.shape[0] if len(output.shape) > len(axes) else None
    dtype = np.promote_types(output.dtype, "f4") if any(margins) else output.dtype
    scales = tuple(each.scale for each in axes)
    space = tuple(math.ceil(t.length * scale) for t, scale in zip(tilings, scales, strict=True))
    return Cut(channels, scales, space, tuple(starts), tuple(margins), dtype)


def _whole(
    trials: TileTrials, index: int, axes: Sequence[_Axis], tilings: Sequence[Tiling]
) -> Shape:
    """The shape of the whole result. An image may end within a pixel, which pooling leaves out."""
    exact = [t.length * axis.scale for t, axis in zip(tilings, axes, strict=True)]
    space = list(map(math.ceil, exact))
    if space == exact:
        return tuple(space)
    padded = [t.length + 2 * axis.rim for t, axis in zip(tilings, axes, strict=True)]
    # A tile that ends as the image does shows what the function makes of that end.
    widths = [
        t.width + int(n % a.scale.denominator)
        for t, n, a in zip(tilings, padded, axes, strict=True)
    ]
    with suppress(ValueError):  # it takes only multiples
        for a, made in enumerate(trials.sizes(tuple(widths))[index]):
            length = math.floor(made + (padded[a] - widths[a]) * axes[a].scale)
            space[a] = min(max(length, math.floor(exact[a]), 1), space[a])
    return tuple(space)
