"""How coarse a grid a model works on, from the operations of one call.

A U-Net that pools by two three times gives each block of 8 pixels one value inside. Its results
agree between tiles only if those start at multiples of 8.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_POOL = re.compile(r"(max|avg)_pool\dd")
_RESIZING = re.compile(r"_?upsample_|pixel_unshuffle")


class Strided(NamedTuple):
    """An operation that keeps one of every so many pixels."""

    shape: tuple[int, ...]  # of its input
    strides: tuple[int, ...]  # along the last axes


def strided(name: str, args: Sequence[Any], result: Any) -> Strided | None:
    """`name` and `args` are those of torch's dispatcher."""
    if name == "convolution" and not args[6]:  # not transposed
        strides, ndim = args[3], args[1].ndim - 2
    elif _POOL.match(name):
        strides, ndim = (args[2:] and args[2]) or args[1], int(name[8])
    elif _RESIZING.match(name):
        lengths = zip(args[0].shape, result.shape, strict=True)
        strides, ndim = [max(round(n / max(m, 1)), 1) for n, m in lengths], result.ndim
    else:
        return None
    return Strided(tuple(args[0].shape), tuple(np.broadcast_to(strides, ndim).tolist()))


def period_along(axis: int, width: int, operations: Sequence[Strided]) -> int:
    """The multiple at which tiles of this width must start. `axis` counts from the end."""
    pitches = {1}  # the sizes of the pixels that have been made so far, in the tile's own
    for shape, strides in operations:
        # A stride as long as the input is global pooling, which no multiple makes up for.
        if len(strides) >= -axis and 1 < strides[axis] < shape[axis]:
            fitting = [each for each in pitches if each * (shape[axis] - 1) < width]
            pitches |= {max(fitting) * strides[axis]} if fitting else set()
    return math.lcm(*pitches)
