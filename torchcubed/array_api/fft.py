"""The Fourier transform extension."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.data_types import astype
from torchcubed.array_api.manipulation import roll
from torchcubed.array_api.operands import (
    Axis,
    as_array,
    axes_of,
    cast,
    computed,
    numpy_fallback,
    operand,
    promoted,
    scalar,
)
from torchcubed.array_api.ranges import arange
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Lengths = Sequence[int] | None
_FROM_REAL = ("rfft", "ihfft")
_TO_REAL = ("irfft", "hfft")


def _along(name: str, node: Node, n: int | None, axis: int, norm: str | None) -> Node:
    """One of torch's transforms along one axis."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f"Invalid norm value {norm!r}; should be 'backward', 'ortho' or 'forward'")
    if name in _FROM_REAL and node.dtype.kind == "c":
        raise TypeError(f"{name} takes real values, not {node.dtype}")
    axis = normalize_axis_index(axis, len(node.shape))
    if n is None:
        n = 2 * (node.shape[axis] - 1) if name in _TO_REAL else node.shape[axis]
    if operator.index(n) < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    as_complex = promoted(node.dtype, complex)
    as_real = np.finfo(as_complex).dtype
    dtype = as_real if name in _TO_REAL else as_complex
    if 0 in node.shape:  # MKL refuses these
        shape = (*node.shape[:axis], n // 2 + 1 if name in _FROM_REAL else n)
        return record.broadcast(scalar(0, dtype, node.device), shape + node.shape[axis + 1 :])
    node = cast(node, as_real if name in _FROM_REAL else as_complex)
    return computed(name, lambda t: getattr(torch.fft, name)(t, n, axis, norm), [node], dtype)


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
    for i in range(len(axes)) if name in _TO_REAL else reversed(range(len(axes))):
        length = None if s is None else shape[axes[i]] if s[i] == -1 else s[i]
        yield name if i == len(axes) - 1 else name.replace("r", ""), length, axes[i]


def _across(name: str, x: Any, s: Lengths, axes: Lengths, norm: str | None) -> Array:
    node = operand(x)
    for transform, length, axis in passes(name, node.shape, s, axes):
        node = _along(transform, node, length, axis, norm)
    return wrap(node)


@numpy_fallback
def fft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("fft", operand(x), n, axis, norm))


@numpy_fallback
def ifft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("ifft", operand(x), n, axis, norm))


@numpy_fallback
def rfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("rfft", operand(x), n, axis, norm))


@numpy_fallback
def irfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("irfft", operand(x), n, axis, norm))


@numpy_fallback
def hfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("hfft", operand(x), n, axis, norm))


@numpy_fallback
def ihfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return wrap(_along("ihfft", operand(x), n, axis, norm))


@numpy_fallback
def fftn(x: Any, /, *, s: Lengths = None, axes: Lengths = None, norm: str = "backward") -> Array:
    return _across("fft", x, s, axes, norm)


@numpy_fallback
def ifftn(x: Any, /, *, s: Lengths = None, axes: Lengths = None, norm: str = "backward") -> Array:
    return _across("ifft", x, s, axes, norm)


@numpy_fallback
def rfftn(x: Any, /, *, s: Lengths = None, axes: Lengths = None, norm: str = "backward") -> Array:
    return _across("rfft", x, s, axes, norm)


@numpy_fallback
def irfftn(x: Any, /, *, s: Lengths = None, axes: Lengths = None, norm: str = "backward") -> Array:
    return _across("irfft", x, s, axes, norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Array:
    return astype(ifftshift(arange(-(n // 2), (n + 1) // 2, device=device)) * (1 / (n * d)), dtype)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Array:
    return astype(arange(n // 2 + 1, device=device) * (1 / (n * d)), dtype)


@numpy_fallback
def fftshift(x: Any, /, *, axes: Axis = None) -> Array:
    return _shifted(as_array(x), axes, 1)


@numpy_fallback
def ifftshift(x: Any, /, *, axes: Axis = None) -> Array:
    return _shifted(as_array(x), axes, -1)


def _shifted(x: Array, axes: Axis, direction: int) -> Array:
    axes = axes_of(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axis=axes)
