"""NumPy's products of arrays."""

import operator
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import torchcubed.lazy as lazy
from torchcubed.array_api.rules.axes import paired_axes
from torchcubed.array_api.rules.linalg import cross_components
from torchcubed.lazy.algebra.contraction import as_factor, contract
from torchcubed.lazy.algebra.cores import along_cores
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_operand, lazy_of

_SUBSCRIPTS = re.compile(r"[^\W\d_]*(\.\.\.)?[^\W\d_]*")


def einsum(
    *operands: Any,
    dtype: Any = None,
    order: str = "K",
    casting: Any = "safe",
    optimize: Any = False,
    split_every: int | None = None,
) -> Lazy:
    """Einstein's summation, with NumPy's subscripts. It always chooses the order of its products.

    >>> x = cubed.from_array(np.arange(6).reshape(2, 3), chunks=2, spec=spec)
    >>> torchcubed.lazy.einsum("ij,ij->i", x, x).compute().tolist()
    [5, 50]
    """
    given, terms, out = _parsed(operands)
    arrays = list(map(as_factor, given))
    named = [_spelled_out(term, x.ndim) for x, term in zip(arrays, terms, strict=True)]
    counts = Counter(name for term in terms for name in term if name is not ...)
    broadcast = sorted({name for names in named for name in names if name not in counts})
    if out is None:
        out = [..., *sorted(name for name, count in counts.items() if count == 1)]
    if len(set(out)) < len(out) or not set(out) <= {..., *counts}:
        raise ValueError("einsum: each subscript of the output must be an operand's, and come once")
    if broadcast and ... not in out:
        raise ValueError("einsum: the output needs '...' for the axes that have no subscript")
    for x in arrays if dtype is not None else ():
        if not np.can_cast(x.dtype, dtype, casting):
            raise TypeError(f"einsum cannot cast {x.dtype} to {dtype} by the rule {casting!r}")
    names = [each for name in out for each in (broadcast if name is ... else [name])]
    pairs = zip(arrays, named, strict=True)
    return contract("einsum", names, *pairs, dtype=dtype, split_every=split_every)


def _parsed(operands: Sequence[Any]) -> tuple[Sequence[Any], list[list[Any]], list[Any] | None]:
    """The arrays, the subscripts of each, and those of the output if they are given."""
    if len(operands) < 2:
        raise ValueError("einsum takes subscripts and at least one operand")
    if not isinstance(operands[0], str):
        out = list(operands[-1]) if len(operands) % 2 else None
        return operands[:-1:2], list(map(list, operands[1::2])), out
    inputs, arrow, output = operands[0].replace(" ", "").partition("->")
    texts = [*inputs.split(","), output]
    if not all(map(_SUBSCRIPTS.fullmatch, texts)):
        raise ValueError(f"einsum: subscripts are letters and '...', unlike {operands[0]!r}")
    if len(texts) != len(operands):
        raise ValueError(f"einsum: {operands[0]!r} does not describe {len(operands) - 1} operands")
    *terms, out = ([... if c == "." else c for c in text.replace("...", ".")] for text in texts)
    return operands[1:], terms, out if arrow else None


def _spelled_out(term: list[Any], ndim: int) -> list[Any]:
    """The axes of an ellipsis are named from -1 down, so that they broadcast."""
    spare = ndim - len(term) + term.count(...)
    if spare < 0 or (spare and ... not in term) or term.count(...) > 1:
        text = "".join("..." if name is ... else str(name) for name in term)
        raise ValueError(f"einsum: subscripts {text!r} do not suit an operand of {ndim} dimensions")
    return [each for name in term for each in (range(-spare, 0) if name is ... else [name])]


def matmul(x1: Any, x2: Any, /, split_every: int | None = None, *, dtype: Any = None) -> Lazy:
    """The matrix product, of each pair if the operands are stacks.

    >>> x = cubed.from_array(np.arange(4).reshape(2, 2), chunks=1, spec=spec)
    >>> torchcubed.lazy.matmul(x, x).compute().tolist()
    [[2, 3], [6, 11]]
    """
    a, b = as_factor(x1), as_factor(x2)
    if not a.ndim or not b.ndim:
        raise ValueError("matmul: an operand has no dimensions: use * to multiply by a scalar")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: dimension mismatch between the shapes {a.shape} and {b.shape}")
    rows, columns = "i" * (a.ndim > 1), "j" * (b.ndim > 1)
    return contract(
        "matmul",
        [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns],
        (a, [*range(2 - a.ndim, 0), *rows, "k"]),
        (b, [*range(2 - b.ndim, 0), "k", *columns]),
        dtype=dtype,
        split_every=split_every,
    )


def tensordot(a: Any, b: Any, /, axes: Any = 2, *, split_every: int | None = None) -> Lazy:
    """The sum of products over pairs of axes, or over the last `axes` of one and the first.

    >>> x = cubed.from_array(np.arange(4).reshape(2, 2), chunks=1, spec=spec)
    >>> torchcubed.lazy.tensordot(x, x, axes=([0], [0])).compute().tolist()
    [[4, 6], [6, 10]]
    """
    return _paired("tensordot", as_factor(a), as_factor(b), axes, split_every)


def _paired(label: str, a: Any, b: Any, axes: Any, split_every: Any = None) -> Lazy:
    of_a, of_b = paired_axes(label, a.shape, b.shape, axes)
    names = [of_a[of_b.index(i)] if i in of_b else a.ndim + i for i in range(b.ndim)]
    out = [name for name in (*range(a.ndim), *names) if name not in of_a]
    return contract(label, out, (a, range(a.ndim)), (b, names), split_every=split_every)


def dot(a: Any, b: Any) -> Lazy:
    """The sum of products over the last axis of `a` and the last but one of `b`.

    >>> x = cubed.from_array(np.arange(4), chunks=3, spec=spec)
    >>> int(torchcubed.lazy.dot(x, x).compute())
    14
    """
    a, b = as_factor(a), as_factor(b)
    return _paired("dot", a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)


def inner(a: Any, b: Any, /) -> Lazy:
    """The sum of products over the last axis of each.

    >>> x = cubed.from_array(np.arange(4).reshape(2, 2), chunks=1, spec=spec)
    >>> torchcubed.lazy.inner(x, [1, 10]).compute().tolist()
    [10, 32]
    """
    a, b = as_factor(a), as_factor(b)
    return _paired("inner", a, b, (-1, -1) if a.ndim and b.ndim else 0)


def outer(a: Any, b: Any) -> Lazy:
    """The product of every element of one with every element of the other, as a matrix.

    >>> x = cubed.from_array(np.array([1, 2]), chunks=1, spec=spec)
    >>> torchcubed.lazy.outer(x, x).compute().tolist()
    [[1, 2], [2, 4]]
    """
    return _paired("outer", _flat(a), _flat(b), 0)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, split_every: int | None = None) -> Lazy:
    """The dot products of the vectors along an axis, of which the first is conjugated.

    >>> x = cubed.from_array(np.arange(4).reshape(2, 2), chunks=1, spec=spec)
    >>> torchcubed.lazy.vecdot(x, x).compute().tolist()
    [1, 13]
    """
    a, b = as_operand(x1), as_operand(x2)
    if a.shape[normalize_axis_index(axis, a.ndim)] != b.shape[normalize_axis_index(axis, b.ndim)]:
        raise ValueError(f"vecdot: shapes {a.shape} and {b.shape} differ along axis {axis}")
    named = []
    for x in (conjugated(a), b):
        names: list[Hashable] = list(range(1 - x.ndim, 0))
        names.insert(axis % x.ndim, "k")
        named.append((x, names))
    return contract("vecdot", range(1 - max(a.ndim, b.ndim), 0), *named, split_every=split_every)


def vdot(a: Any, b: Any, /) -> Lazy:
    """The dot product of all the elements, of which those of `a` are conjugated.

    >>> x = cubed.from_array(np.array([1j, 2]), chunks=1, spec=spec)
    >>> complex(torchcubed.lazy.vdot(x, x).compute())
    (5+0j)
    """
    a, b = as_operand(a), as_operand(b)
    if a.shape != b.shape:
        a, b = _flat(a), _flat(b)
    return _paired("vdot", conjugated(a), b, a.ndim)


def kron(a: Any, b: Any) -> Lazy:
    """Kronecker's product: a block of `b` for each element of `a`, scaled by it.

    >>> x = cubed.from_array(np.array([1, 10]), chunks=1, spec=spec)
    >>> torchcubed.lazy.kron(x, [1, 2]).compute().tolist()
    [1, 2, 10, 20]
    """
    a, b = as_operand(a), as_operand(b)
    named = [(x, [(axis, side) for axis in range(-x.ndim, 0)]) for side, x in enumerate((a, b))]
    product = contract("kron", sorted(named[0][1] + named[1][1]), *named)
    ndim = max(a.ndim, b.ndim)
    shapes = [(1,) * (ndim - x.ndim) + x.shape for x in (a, b)]
    return lazy.reshape(product, tuple(map(operator.mul, *shapes)))


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Lazy:
    """The cross products of vectors of three elements, or of two.

    >>> x = cubed.from_array(np.array([1, 0, 0]), chunks=2, spec=spec)
    >>> torchcubed.lazy.cross(x, [0, 1, 0]).compute().tolist()
    [0, 0, 1]
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = lazy.moveaxis(lazy_of(a, b), axisa, -1), lazy.moveaxis(lazy_of(b, a), axisb, -1)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ValueError("incompatible dimensions for cross product (dimension must be 2 or 3)")
    is_flat = a.shape[-1] == b.shape[-1] == 2
    (product,) = along_cores(
        "cross",
        partial(_cross, is_flat),
        [(a, "a"), (b, "b")],
        [("" if is_flat else "c", np.promote_types(a.dtype, b.dtype))],
        sizes={"c": 3},
        scratch=max(a.dtype.itemsize, b.dtype.itemsize),
    )
    return product if is_flat else lazy.moveaxis(product, -1, axisc)


def _cross(is_flat: bool, *vectors: Any) -> Any:
    a, b = ([x[..., i] if i < x.shape[-1] else 0 for i in range(3)] for x in vectors)
    parts = cross_components(a, b)
    return parts[2] if is_flat else np.stack(parts, axis=-1)


def conjugated(x: Any) -> Any:
    if x.dtype.kind != "c":
        return x
    return np.conj(x) if isinstance(x, np.ndarray) else pointwise("conj", np.conj, x, dtype=x.dtype)


def _flat(x: Any) -> Any:
    x = as_operand(x)
    if x.ndim == 1:
        return x
    return x.reshape(-1) if isinstance(x, np.ndarray) else lazy.reshape(x, (-1,))
