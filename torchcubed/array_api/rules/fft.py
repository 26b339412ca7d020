"""The lengths and the order of Fourier transforms."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torchcubed.array_api.operands import Axis, axes_of

Lengths = Sequence[int] | None
FROM_REAL, TO_REAL = ("rfft", "ihfft"), ("irfft", "hfft")


def transform_lengths(name: str, length: int, n: int | None) -> tuple[int, int]:
    """For an axis of this length: `n` with its default filled in, and the result's length."""
    if n is None:
        n = 2 * (length - 1) if name in TO_REAL else length
    if operator.index(n) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    return n, n // 2 + 1 if name in FROM_REAL else n


def passes(
    name: str, shape: Sequence[int], s: Lengths, axes: Lengths
) -> Iterator[tuple[str, int | None, int]]:
    """A transform over several axes as transforms along one: the name, length and axis of each.

    `name` is along the last of the axes, and the complex transform along the others.
    """
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    for i in range(len(axes)) if name in TO_REAL else reversed(range(len(axes))):
        length = None if s is None else shape[axes[i]] if s[i] == -1 else s[i]
        yield name if i == len(axes) - 1 else name.replace("r", ""), length, axes[i]


def shifted(xp: Any, x: Any, axes: Axis, direction: int) -> Any:
    """`fftshift` if `direction` is 1, and `ifftshift` if it is -1."""
    axes = axes_of(axes, x.ndim)
    return xp.roll(x, tuple(direction * (x.shape[axis] // 2) for axis in axes), axis=axes)
