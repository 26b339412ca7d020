"""Random lazy arrays, in which a value follows from the seed and the element's position alone.

Automatic chunks depend on the memory of a worker, so a stream for each chunk would give other
values on another machine. Each element hashes its own index instead, with SplitMix64's function.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from random import getrandbits
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed import array_api, lazy
from torchcubed.array_api.array import node_of, wrap
from torchcubed.array_api.operands import any_dtype, computed
from torchcubed.compat.internals import CoreArray, Spec
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.elements.applying import elementwise, mapped
from torchcubed.lazy.elements.creation import lengths_of
from torchcubed.lazy.elements.ranges import from_positions
from torchcubed.lazy.operands import as_operand, spec_of

__all__ = [
    "Generator",
    "choice",
    "default_rng",
    "normal",
    "permutation",
    "randint",
    "random",
    "seed",
    "standard_normal",
    "uniform",
]

_STEP, _FIRST_MIX, _SECOND_MIX = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_LOW_HALF = np.uint64(0xFFFFFFFF)
# So few distinct elements are chosen at the call, as sorting a large population would take long.
_MOST_CHOSEN_AT_ONCE = 1 << 16


class Generator:
    """NumPy's distributions as lazy arrays. Each method also takes `chunks` and `spec`.

    >>> rng = torchcubed.lazy.random.default_rng(0)
    >>> rng.normal(10, 2, size=(4, 6), chunks=(2, 6), spec=spec).chunks
    ((2, 2), (6,))

    The values differ from those that NumPy or Dask give for the same seed.
    """

    def __init__(self, seed: Any = None) -> None:
        self._keys = np.random.default_rng(seed)

    def random(
        self, size: Any = None, dtype: Any = float, *, chunks: Any = "auto", spec: Any = None
    ) -> Lazy:
        """Floats from 0 up to 1, which is left out."""
        dtype = _float_dtype(dtype)
        return elementwise("random", _fraction, self._words(_shape(size), chunks, spec), to=dtype)

    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        *,
        chunks: Any = "auto",
        spec: Any = None,
    ) -> Lazy:
        """Floats from `low` up to `high`. Either may be an array."""
        low, high = _real(low), _real(high)
        shape, spec = _shape(size, low, high), spec or spec_of(low, high)
        return self.random(shape, chunks=chunks, spec=spec) * (high - low) + low

    def standard_normal(
        self, size: Any = None, dtype: Any = float, *, chunks: Any = "auto", spec: Any = None
    ) -> Lazy:
        """Normal values with a mean of 0 and a standard deviation of 1."""
        dtype = _float_dtype(dtype)
        words = [self._words(_shape(size), chunks, spec) for _ in range(2)]
        function = partial(_normal, to=dtype)
        return mapped("standard_normal", function, words, dtype, temporaries=24 // dtype.itemsize)

    def normal(
        self,
        loc: Any = 0.0,
        scale: Any = 1.0,
        size: Any = None,
        *,
        chunks: Any = "auto",
        spec: Any = None,
    ) -> Lazy:
        """Normal values of mean `loc` and standard deviation `scale`. Either may be an array."""
        loc, scale = _real(loc), _real(scale)
        if not isinstance(scale, CoreArray) and (scale < 0).any():
            raise ValueError("scale is a standard deviation, so it must not be negative")
        shape, spec = _shape(size, loc, scale), spec or spec_of(loc, scale)
        return self.standard_normal(shape, chunks=chunks, spec=spec) * scale + loc

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = np.int64,
        endpoint: bool = False,
        *,
        chunks: Any = "auto",
        spec: Any = None,
    ) -> Lazy:
        """Integers from `low` up to `high`, or from 0 up to `low`. The bounds may be arrays."""
        low, high = (0, low) if high is None else (low, high)
        if isinstance(low, CoreArray) or isinstance(high, CoreArray):
            raise TypeError("the bounds of integers must be in memory: compute them first")
        dtype = any_dtype(dtype)
        # NumPy refuses bounds that leave no value, or that the dtype cannot hold.
        np.random.default_rng(0).integers(low, high, dtype=dtype, endpoint=endpoint)
        first, stop = (np.frompyfunc(int, 1, 1)(np.asarray(each, object)) for each in (low, high))
        count = stop + bool(endpoint) - first
        shape = _shape(size, low, high)
        words = [self._words(shape, chunks, spec) for _ in range(1 + int(np.any(count > 2**32)))]
        bounds = [np.asarray(each % 2**64, np.uint64) for each in (first, count)]
        return elementwise("integers", _integers, *bounds, *words, to=dtype)

    def permutation(self, x: Any, axis: int = 0, *, chunks: Any = "auto", spec: Any = None) -> Lazy:
        """The integers below `x` in a random order, or an array shuffled along an axis."""
        x, spec = as_operand(x), spec or spec_of(x)
        order = lazy.argsort(self._words((_population(x, axis),), "auto", spec))
        return _in_chunks(_taken(x, order, axis), chunks)

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: int = 0,
        shuffle: bool = True,
        *,
        chunks: Any = "auto",
        spec: Any = None,
    ) -> Lazy:
        """A sample of the integers below `a`, or of an array along an axis.

        `p` has each one's probability. The sample is in a random order, whatever `shuffle` says.
        """
        a, shape, spec = as_operand(a), _shape(size), spec or spec_of(a, p)
        total, count = _population(a, axis), math.prod(shape)
        p = None if p is None else _probabilities(p, total)
        available = total if p is None or replace else int(np.count_nonzero(p))
        if count > available and not (replace and available):
            raise ValueError(
                f"cannot choose {count} of {available} possible values"
                + ("" if replace else " with replace=False")
            )
        own = chunks if a.ndim <= 1 else "auto"
        if not count:
            picks = lazy.zeros(shape, np.int64, spec=spec)
        elif not replace:
            picks = lazy.reshape(self._distinct(total, count, p, spec), shape)
        elif p is None:
            picks = self.integers(total, size=shape, chunks=own, spec=spec)
        else:
            edges = np.cumsum(p)
            drawn = self.random(shape, chunks=own, spec=spec)
            picks = lazy.searchsorted(edges / edges[-1], drawn, side="right")
        return _in_chunks(_taken(a, picks, axis), chunks)

    def _distinct(self, total: int, count: int, p: Any, spec: Spec) -> Lazy:
        if p is not None:  # those that arrive first, if each arrives at the rate of its probability
            waits = -np.log1p(-self.random(total, spec=spec))
            return lazy.argsort(lazy.where(p > 0, waits / p, np.inf))[:count]
        if count <= _MOST_CHOSEN_AT_ONCE:
            return lazy.asarray(self._keys.choice(total, count, replace=False), spec=spec)
        return self.permutation(total, spec=spec)[:count]

    def _words(self, shape: Shape, chunks: Any, spec: Spec | None) -> Lazy:
        """64 random bits for each element, unrelated to those of any earlier call."""
        function = partial(_hashed, shape, *self._keys.bit_generator.random_raw(2))
        return from_positions("random", function, shape, np.uint64, chunks, spec)


def default_rng(seed: Any = None) -> Generator:
    """A `Generator`, from any seed that NumPy's `default_rng` takes.

    >>> rng = torchcubed.lazy.random.default_rng(7)
    >>> set(rng.integers(1, 7, size=100, chunks=30, spec=spec).tolist())
    {1, 2, 3, 4, 5, 6}
    """
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(seed: Any = None) -> None:
    """Seed this module's functions. Without a seed, Python's `random` decides their values.

    >>> torchcubed.lazy.random.seed(None)
    """
    global _seeded
    _seeded = None if seed is None else Generator(seed)


def _function(name: str, method: str, arguments: str) -> Callable[..., Lazy]:
    def draw(*args: Any, **kwargs: Any) -> Lazy:
        return getattr(_seeded or Generator(getrandbits(128)), method)(*args, **kwargs)

    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"""`Generator.{method}`, of the generator that `seed` sets.

    >>> torchcubed.lazy.random.{name}({arguments}, chunks=2, spec=spec).chunks
    ((2, 2),)
    """
    return draw


_seeded: Generator | None = None
choice = _function("choice", "choice", "6, size=4")
normal = _function("normal", "normal", "10, 2, size=4")
permutation = _function("permutation", "permutation", "4")
randint = _function("randint", "integers", "1, 7, size=4")
random = _function("random", "random", "4")
standard_normal = _function("standard_normal", "standard_normal", "4")
uniform = _function("uniform", "uniform", "-1, 1, size=4")


def _shape(size: Any, *parameters: Any) -> Shape:
    common = np.broadcast_shapes(*map(np.shape, parameters))
    shape = common if size is None else lengths_of(size)
    if np.broadcast_shapes(common, shape) != shape:
        raise ValueError(f"parameters of shape {common} do not broadcast to size={size!r}")
    return shape


def _float_dtype(dtype: Any) -> np.dtype[Any]:
    if (dtype := any_dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, not {dtype}")
    return dtype


def _real(parameter: Any) -> Any:
    return as_operand(parameter).astype(np.float64, casting="same_kind")


def _population(a: Any, axis: int) -> int:
    return a.shape[normalize_axis_index(axis, a.ndim)] if a.ndim else len(range(operator.index(a)))


def _probabilities(p: Any, total: int) -> Any:
    p = as_operand(p)
    if p.shape != (total,):
        raise ValueError(f"p must have one probability for each of {total} values, not {p.shape}")
    precision = np.finfo(p.dtype if p.dtype.kind == "f" else np.float64).eps
    p = _real(p)
    if not bool((p >= 0).all() & (abs(p.sum() - 1) <= math.sqrt(precision))):
        raise ValueError("the probabilities p must sum to 1, and none may be negative or NaN")
    return p


def _taken(a: Any, picks: Lazy, axis: int) -> Lazy:
    return lazy.take(a, picks, axis=axis) if a.ndim else picks


def _in_chunks(x: Lazy, chunks: Any) -> Lazy:
    return x if isinstance(chunks, str) and chunks == "auto" else lazy.rechunk(x, chunks)


def _hashed(shape: Shape, start: np.uint64, key: np.uint64, *indices: Any) -> Any:
    state: Any = array_api.asarray(start)
    for axis, index in enumerate(indices):
        step = np.uint64(int(_STEP) * math.prod(shape[axis + 1 :]) % 2**64)
        state = state + index.astype(np.uint64) * step
    # Without the key, two arrays would be stretches of one sequence, and might overlap.
    state = ((state ^ (state >> 30)) * _FIRST_MIX) ^ key
    state = (state ^ (state >> 27)) * _SECOND_MIX
    return state ^ (state >> 31)


def _fraction(word: Any, to: Any = np.float64) -> Any:
    digits = np.finfo(to).nmant + 1
    return (word >> (64 - digits)).astype(np.int64).astype(to) * 2.0**-digits


def _normal(first: Any, second: Any, to: np.dtype[Any]) -> Any:
    """A kernel's logarithm differs in its last bit, so this is never compiled."""
    fractions = [node_of(1 - _fraction(first)), node_of(_fraction(second))]
    return wrap(computed("standard_normal", _box_muller, fractions, np.dtype(float))).astype(to)


def _box_muller(length: torch.Tensor, turn: torch.Tensor) -> torch.Tensor:
    return length.log().mul_(-2).sqrt_().mul_((2 * math.pi * turn).cos_())


def _integers(first: Any, count: Any, *words: Any, to: np.dtype[Any]) -> Any:
    """The words are the digits of a fraction, which is multiplied by `count` and rounded down."""
    offset = _high_word(words[0], count)
    if len(words) > 1:
        rest = words[0] * count
        offset = offset + (rest + _high_word(words[1], count) < rest).astype(np.uint64)
        offset = np.where(count == 0, words[0], offset)  # a count of 2**64 has wrapped to 0
    return (offset + first).astype(to)


def _high_word(a: Any, b: Any) -> Any:
    """The upper 64 bits of the product of two unsigned integers."""
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & _LOW_HALF) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & _LOW_HALF)) >> 32)
