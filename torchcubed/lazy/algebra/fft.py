"""Fourier transforms of lazy arrays. Each axis in turn is made whole, so only a lane must fit.

>>> x = cubed.from_array(np.ones(4), chunks=3, spec=spec)
>>> np.fft.rfft(x).compute().tolist()
[(4+0j), 0j, 0j]
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import torchcubed.lazy as lazy
from torchcubed.array_api import fft as on_chunks
from torchcubed.array_api.rules.fft import Lengths, passes, shifted, transform_lengths
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.fitting import ROOMY_RESULT, fit
from torchcubed.lazy.operands import lazy_of

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]


def _along(name: str, x: Lazy, n: int | None, axis: int, norm: str | None) -> Lazy:
    axis = normalize_axis_index(axis, x.ndim)
    n, length = transform_lengths(name, x.shape[axis], n)
    dtype = getattr(np.fft, name)(np.ones(2, x.dtype), norm=norm).dtype  # it checks both, too
    names = range(x.ndim)
    out = ["transformed" if each == axis else each for each in names]
    new_axes = {"transformed": length}
    scratch = np.promote_types(dtype, "complex64").itemsize
    chunks = fit(
        name,
        [(x, names)],
        [(out, dtype.itemsize)],
        whole=[axis, *new_axes],
        new_axes=new_axes,
        scratch=scratch,
        largest=ROOMY_RESULT,
    )
    return blockwise(
        name,
        partial(getattr(on_chunks, name), n=n, axis=axis, norm=norm or "backward"),
        out,
        (x, names),
        dtype=dtype,
        new_axes=new_axes,
        chunks=chunks,
        extra_bytes=scratch * sum(math.prod(chunks[n] for n in each) for each in (names, out)),
        selectable=[each for each in names if each != axis],
    )


def _described(name: str, function: Callable[..., Lazy]) -> Callable[..., Lazy]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""As `numpy.fft.{name}`, lazily and on any chunks.

    >>> x = cubed.asarray([[1, 2, 4], [0, 3, 1]], chunks=2, spec=spec)
    >>> bool(np.allclose(torchcubed.lazy.fft.{name}(x), np.fft.{name}(x.tolist())))
    True
    """
    return function


def _of_one_axis(name: str) -> Callable[..., Lazy]:
    def transform(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Lazy:
        return _along(name, lazy_of(a), n, axis, norm)

    return _described(name, transform)


def _of_axes(name: str, default_axes: Lengths) -> Callable[..., Lazy]:
    def transform(
        a: Any, s: Lengths = None, axes: Lengths = default_axes, norm: str | None = None
    ) -> Lazy:
        x = lazy_of(a)
        for kind, length, axis in passes(name, x.shape, s, axes):
            x = _along(kind, x, length, axis, norm)
        return x

    return _described(name + ("2" if default_axes else "n"), transform)


_KINDS = ("fft", "ifft", "rfft", "irfft")
fft, ifft, rfft, irfft, hfft, ihfft = map(_of_one_axis, (*_KINDS, "hfft", "ihfft"))
fft2, ifft2, rfft2, irfft2 = (_of_axes(name, (-2, -1)) for name in _KINDS)
fftn, ifftn, rfftn, irfftn = (_of_axes(name, None) for name in _KINDS)


def fftfreq(
    n: int, d: float = 1.0, device: Any = None, *, dtype: Any = None, **options: Any
) -> Lazy:
    """The frequency of each element of a transform. `options` are `chunks` and `spec`.

    >>> torchcubed.lazy.fft.fftfreq(4, spec=spec).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    index = lazy.arange(n, device=device, **options)
    steps = lazy.where(index < (n + 1) // 2, index, index - n)
    return lazy.astype(steps * (1 / (n * d)), dtype or np.float64)


def rfftfreq(
    n: int, d: float = 1.0, device: Any = None, *, dtype: Any = None, **options: Any
) -> Lazy:
    """The frequency of each element of a real transform. `options` are `chunks` and `spec`.

    >>> torchcubed.lazy.fft.rfftfreq(4, spec=spec).tolist()
    [0.0, 0.25, 0.5]
    """
    steps = lazy.arange(n // 2 + 1, device=device, **options)
    return lazy.astype(steps * (1 / (n * d)), dtype or np.float64)


def fftshift(x: Any, axes: Any = None) -> Lazy:
    """With the frequency zero moved to the middle.

    >>> np.fft.fftshift(cubed.asarray([0, 1, -1], spec=spec)).tolist()
    [-1, 0, 1]
    """
    return shifted(lazy, lazy_of(x), axes, 1)


def ifftshift(x: Any, axes: Any = None) -> Lazy:
    """The inverse of `fftshift`.

    >>> np.fft.ifftshift(cubed.asarray([-1, 0, 1], spec=spec)).tolist()
    [0, 1, -1]
    """
    return shifted(lazy, lazy_of(x), axes, -1)
