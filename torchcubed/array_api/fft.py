"""The Fourier transform extension."""

from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.creation import arange
from torchcubed.array_api.data_types import astype
from torchcubed.array_api.operands import (
    Axis,
    as_array,
    cast,
    computed,
    numpy_fallback,
    operand,
    promoted,
    scalar,
)
from torchcubed.array_api.rules.fft import (
    FROM_REAL,
    TO_REAL,
    Lengths,
    passes,
    shifted,
    transform_lengths,
)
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


def _along(name: str, node: Node, n: int | None, axis: int, norm: str | None) -> Node:
    """One of torch's transforms along one axis."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f"Invalid norm value {norm!r}; should be 'backward', 'ortho' or 'forward'")
    if name in FROM_REAL and node.dtype.kind == "c":
        raise TypeError(f"{name} takes real values, not {node.dtype}")
    axis = normalize_axis_index(axis, len(node.shape))
    n, length = transform_lengths(name, node.shape[axis], n)
    as_complex = promoted(node.dtype, complex)
    as_real = np.finfo(as_complex).dtype
    dtype = as_real if name in TO_REAL else as_complex
    if 0 in node.shape:  # MKL refuses these
        shape = (*node.shape[:axis], length, *node.shape[axis + 1 :])
        return record.broadcast(scalar(0, dtype, node.device), shape)
    node = cast(node, as_real if name in FROM_REAL else as_complex)

    def transform(tensor: torch.Tensor) -> torch.Tensor:
        if name in TO_REAL and not tensor.is_cpu:
            tensor = _with_real_ends(tensor, length, axis)
        return getattr(torch.fft, name)(tensor, n, axis, norm)  # type: ignore[no-any-return]

    return computed(name, transform, [node], dtype)


def _with_real_ends(spectrum: torch.Tensor, length: int, axis: int) -> torch.Tensor:
    """The terms that a real signal of `length` has, with its mean and its Nyquist term made real.

    NumPy ignores the imaginary parts of those two. cuFFT's result is undefined if they have any.
    """
    terms = spectrum.narrow(axis, 0, min(spectrum.shape[axis], length // 2 + 1)).clone()
    terms.imag.select(axis, 0).zero_()
    if length % 2 == 0 and length // 2 < terms.shape[axis]:
        terms.imag.select(axis, length // 2).zero_()
    return terms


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
    return shifted(api, as_array(x), axes, 1)


@numpy_fallback
def ifftshift(x: Any, /, *, axes: Axis = None) -> Array:
    return shifted(api, as_array(x), axes, -1)
