"""`halo="auto"`: how far a function sees, and at which multiples its tiles may start.

A band of NaN is put across a long strip, and the outputs show how far it spreads. NaN passes
through dead ReLUs, max-pooling and weights of zero, which would hide a gradient or a changed value.
The period is the least shift of the strip that shifts the outputs and changes nothing else.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.devices.torch_internals import tree_leaves, watching_operations
from torchcubed.lazy.build import Shape
from torchcubed.lazy.pytorch.tile_trials import Scales, TileTrials, strides_of
from torchcubed.lazy.pytorch.trials import USUAL_MULTIPLE, Row, TooLarge, made_up, rounded_up
from torchcubed.models.model import Model
from torchcubed.models.results import flattened

# The least length of a strip, by the number of spatial axes. A short one could miss a dilation.
_STRIP_LENGTHS = {1: 8192, 2: 1024, 3: 256}
# A period is one of these factors times the least that the resolution and `multiple_of` allow.
_ODD_FACTORS = (1, 3, 5, 7)
_FACTORS = [odd << power for odd in _ODD_FACTORS for power in range(8)]
_BAND = 8  # its least width
_SAMPLED = 32  # about so many values at each position are compared after a shift
_REDUCING_TO_INDICES = ("argmax", "argmin", "max", "min")
_REPLACING_NAN = ("nan_to_num", "nan_to_num_", "sign", "sgn", "fmax", "fmin", "heaviside")


class Reach(NamedTuple):
    """Along one axis, in the input's pixels."""

    period: int
    # For each output, how far before a band of the input it changes, and how far after.
    earlier: list[Fraction]
    later: list[Fraction]


class _Seen(NamedTuple):
    """One output, for each position along a strip."""

    values: np.ndarray  # a sample of those without the band
    is_touched: np.ndarray  # by the band

    @classmethod
    def of(cls, clean: torch.Tensor, marked: torch.Tensor, axis: int) -> "_Seen":
        clean, marked = (y.movedim(axis, 0).reshape(y.shape[axis], -1) for y in (clean, marked))
        differs = (clean != marked) & ~(clean.isnan() & marked.isnan())
        sample = clean[:, :: clean.shape[1] // _SAMPLED | 1]
        return cls(sample.to(torch.complex128).numpy(), differs.any(1).numpy())


def measured_reach(trials: TileTrials, tile: Shape) -> tuple[Shape, Scales, list[Reach]]:
    """Widths that the function takes, its outputs' resolutions, and its reach along each axis."""
    widths = _small_widths(trials, tile)
    scales = _scales(trials, widths)
    if not all(map(all, scales)):
        raise _refusal(trials, "it takes or returns only one size")
    reaches = []
    for axis, unit in enumerate(map(math.lcm, trials.units, strides_of(scales))):
        length = max(4 * tile[axis], _STRIP_LENGTHS.get(len(tile), 0))
        strip = _Strip(trials, widths, axis, [each[axis] for each in scales])
        reaches.append(strip.reach(length, unit))
    return widths, scales, reaches


def _small_widths(trials: TileTrials, tile: Shape) -> Shape:
    """Strips are quicker the narrower they are, but a function may need a least size."""
    longest = _STRIP_LENGTHS.get(len(tile), 0) // 2
    sides = [(n,) * len(tile) for n in range(USUAL_MULTIPLE, longest + 1) if n.bit_count() == 1]
    *guesses, last = (tuple(map(rounded_up, each, trials.units)) for each in [*sides, tile])
    for widths in [*guesses[:1], last, *guesses[1:]]:
        try:
            trials.sizes(widths)
        except ValueError:
            continue
        return widths
    trials.sizes(last)  # to raise the error for the user's own tile
    return last


def _scales(trials: TileTrials, widths: Shape) -> Scales:
    """A function that pools and scales up again grows evenly only in steps of its period."""
    for odd in _ODD_FACTORS[:-1]:
        with suppress(ValueError):
            return trials.scales(widths, range(len(widths)), [odd * each for each in widths])
    return trials.scales(widths, range(len(widths)), [_ODD_FACTORS[-1] * each for each in widths])


def _refusal(trials: TileTrials, reason: str) -> ValueError:
    return ValueError(
        f"halo='auto' finds no halo with which {trials.name} gives the same in tiles as on the "
        f"whole image: {reason}. Choose a halo, and hide the seams with blend='linear'"
    )


class _Strip:
    """A made-up image that is long along one axis."""

    def __init__(
        self, trials: TileTrials, widths: Shape, axis: int, scales: list[Fraction]
    ) -> None:
        self._trials, self._widths, self._axis, self._scales = trials, widths, axis, scales
        self._model = Model(trials.batched.function.function)
        self._rows: list[Row] = []
        self._length = 0

    def reach(self, length: int, unit: int) -> Reach:
        band = rounded_up(_BAND, unit)
        self._resize(length, unit)
        start = self._length // 2 // unit * unit
        rough = self._spread(self._seen(start, band), start, band)
        furthest = max(0, *map(math.ceil, (*rough[0], *rough[1])))
        if self._length < 6 * furthest + 4 * band:
            self._resize(6 * furthest + 4 * band, unit)
            start = self._length // 2 // unit * unit
        seen = self._seen(start, band)
        for period in (unit * factor for factor in _FACTORS):
            edge = furthest + period
            is_tested = 4 * edge + band < self._length
            if is_tested and self._is_shifted(seen, self._seen(start, band, period), period, edge):
                # Tiles meet only at multiples of the period, so only the reach from those counts.
                self._resize(self._length, period)
                start, band = self._length // 2 // period * period, rounded_up(band, period)
                return Reach(period, *self._spread(self._seen(start, band), start, band))
        raise _refusal(
            self._trials,
            f"its result depends on the place in the tile along spatial axis {self._axis}, as with "
            "position embeddings or align_corners=True, or it sees too far for allowed_mem",
        )

    def _resize(self, length: int, unit: int) -> None:
        """To about this length, or as near to it as fits in memory."""
        widths, axis = self._widths, self._axis
        self._length = rounded_up(length, unit, widths[axis])
        strip = (*widths[:axis], self._length, *widths[axis + 1 :])
        try:
            self._trials.sizes(strip)
        except TooLarge:
            if length <= widths[axis]:
                raise
            self._resize(length * 2 // 3, unit)
        except ValueError as error:
            raise _refusal(self._trials, f"it fails on a strip of shape {strip}") from error
        else:
            self._rows = self._trials.rows(strip)

    def _spread(
        self, seen: list[_Seen], start: int, band: int
    ) -> tuple[list[Fraction], list[Fraction]]:
        earlier, later = [], []
        for (_, is_touched), scale in zip(seen, self._scales, strict=True):
            if is_touched[0] or is_touched[-1]:
                raise _refusal(
                    self._trials,
                    f"it sees everything along spatial axis {self._axis} of a strip of "
                    f"{self._length} pixels, as attention, global pooling, and instance or group "
                    "normalisation do",
                )
            touched = np.flatnonzero(is_touched).tolist()
            earlier.append(start - touched[0] / scale if touched else Fraction(0))
            later.append((touched[-1] + 1) / scale - start - band if touched else Fraction(0))
        return earlier, later

    def _is_shifted(self, seen: list[_Seen], moved: list[_Seen], shift: int, edge: int) -> bool:
        """Whether the outputs moved with the input, apart from `edge` pixels at each end."""
        for first, second, scale in zip(seen, moved, self._scales, strict=True):
            rim, step = math.ceil(edge * scale), int(shift * scale)
            inner = np.arange(rim, len(first.values) - rim - step)
            a, b = first.values[inner], second.values[inner + step]
            rounding = 1e-2 if self._trials.batched.autocast else 1e-4
            tolerance = rounding * np.abs(a[np.isfinite(a)]).max(initial=0)
            # Rounding may tip a few classes or comparisons.
            is_alike = np.isclose(a, b, 0, tolerance, equal_nan=True).mean() > 0.999
            if not is_alike or (first.is_touched[inner] != second.is_touched[inner + step]).any():
                return False
        return True

    def _seen(self, start: int, band: int, shift: int = 0) -> list[_Seen]:
        """Integers hold no NaN, so they are first tried as floats, which most functions take."""
        floats = [r if r.dtype.kind in "fc" else Row(r.shape, np.dtype("f4")) for r in self._rows]
        for rows in dict.fromkeys([tuple(floats), tuple(self._rows)]):
            try:
                clean, marked = self._results(rows, start, band, shift)
                break
            except Exception as error:
                failure = error
        else:
            reason = f"it fails on the NaN that measure its reach, with {failure!r}"
            raise _refusal(self._trials, reason) from failure
        axis = self._axis - len(self._widths)
        seen = [_Seen.of(*pair, axis) for pair in zip(clean, marked, strict=True)]
        if any(np.isnan(each.values).all() for each in seen):
            raise _refusal(self._trials, "it returns only NaN for made-up values")
        return seen

    def _results(
        self, rows: Sequence[Row], start: int, band: int, shift: int
    ) -> Iterator[list[torch.Tensor]]:
        """The outputs without the band, and then with it."""
        carrier, axis = _Carrier(), self._axis - len(self._widths)
        for is_marked in (False, True):
            batch = [made_up(1, row) for row in rows]
            batch = [x.roll(shift, axis) if _holds_nan(x) else x for x in batch]
            for x in batch if is_marked else ():
                x.narrow(axis, start + shift, band).fill_(math.nan if _holds_nan(x) else 0)
            watching = watching_operations(carrier.carry if is_marked else carrier.record)
            result = self._trials.batched.trial(self._model, batch, watching)
            yield [each.clone() for each in flattened(result, self._trials.name).values()]


class _Carrier:
    """Carries NaN through the operations that would lose it, such as `argmax` and `x > 0`.

    It records their results without the band. With the band, an integer that was made from NaN is
    made to differ from its record, and a float that differs from its record becomes NaN again.
    """

    def __init__(self) -> None:
        self._records: list[torch.Tensor] = []

    def record(self, name: str, args: Sequence[Any], result: Any) -> None:
        self._records += [each.clone() for each in _lossy_results(name, args, result)]

    def carry(self, name: str, args: Sequence[Any], result: Any) -> None:
        for each in _lossy_results(name, args, result):
            record = self._records.pop(0) if self._records else None
            if record is None or record.shape != each.shape:  # the shape depends on values
                continue
            if _holds_nan(each):
                each.masked_fill_(each != record, math.nan)
                continue
            for is_nan in (x.isnan() for x in _tensors(args) if _holds_nan(x)):
                if name in _REDUCING_TO_INDICES and args[1:] and isinstance(args[1], int):
                    is_nan = is_nan.any(args[1]).reshape(each.shape)
                if is_nan.shape == each.shape:
                    each.copy_(torch.where(is_nan, (record == 0).to(each.dtype), each))


def _lossy_results(name: str, args: Sequence[Any], result: Any) -> list[torch.Tensor]:
    """Those that are floats made from integers or the reverse, or from which NaN was removed."""
    kinds, results = set(map(_holds_nan, _tensors(args))), _tensors(result)
    if len(results) > 1 and name not in _REDUCING_TO_INDICES:
        return []  # indices that come beside values, as from max-pooling, would point astray
    return [each for each in results if name in _REPLACING_NAN or kinds - {_holds_nan(each)}]


def _tensors(values: Any) -> list[torch.Tensor]:
    found = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return [each for each in found if each.layout == torch.strided and not each.is_quantized]


def _holds_nan(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
