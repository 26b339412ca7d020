"""Operations whose operands line up by the names of their axes, as in `einsum`.

An operand is a pair of an array and a name for each of its axes. It may be in memory, and chunked
in any way. An axis of length one is broadcast.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from cubed.core.array import CoreArray

from torchcubed.lazy.build import Chunk, Lazy, Picks, chunk_shape, operation
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.operands import as_lazy, default_chunks, on_host, spec_of
from torchcubed.lazy.recipes import has_recipe
from torchcubed.plan.declared import POINTWISE, PURE, Traits
from torchcubed.plan.reads import Table
from torchcubed.plan.reduction import Reduction

Names = Sequence[Hashable]
Named = tuple[Any, Names]
Lengths = Mapping[Any, int]


def aligned(
    operands: Sequence[Named], chunks: Lengths | None = None
) -> tuple[list[Named], dict[Hashable, int], dict[Hashable, int]]:
    """Lazy operands whose chunks agree, and each name's length and chunk length.

    A name that `chunks` leaves open takes the chunks of the largest lazy operand that cuts it.
    Of equal ones, one that can be rebuilt in other chunks gives way.
    """
    spec = spec_of(*(x for x, _ in operands))
    given = [(x if isinstance(x, CoreArray) else np.asarray(on_host(x)), n) for x, n in operands]
    lengths: dict[Hashable, int] = {}
    for x, names in given:
        for name, length in zip(names, x.shape, strict=True):
            if lengths.get(name, 1) != 1 and length not in (1, lengths[name]):
                shapes = " ".join(str(each.shape) for each, _ in given)
                raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
            lengths[name] = lengths.get(name, 1) if length == 1 else length
    steps = dict(chunks or {})
    by_size = sorted(
        given, key=lambda p: (-isinstance(p[0], CoreArray), -p[0].size, has_recipe(p[0]))
    )
    for x, names in by_size:
        own = chunk_shape(x) if isinstance(x, CoreArray) else default_chunks(x.shape, x.dtype, spec)
        for name, length, step in zip(names, x.shape, own, strict=True):
            if length == lengths[name]:
                steps.setdefault(name, step)
    steps = {name: max(1, min(steps[name], length)) for name, length in lengths.items()}
    lazies: list[Named] = []
    for x, names in given:
        wanted = [steps[name] for name in names]
        lazies.append((rechunked(as_lazy(x, spec, wanted), wanted), names))
    return lazies, lengths, steps


def blockwise(
    label: str,
    function: Callable[..., Any],
    out: Names,
    *operands: Named,
    dtype: Any,
    new_axes: Lengths | None = None,
    chunks: Lengths | None = None,
    **options: Any,
) -> Lazy:
    """Apply `function` to each set of chunks. `options` are those of `build.operation`.

    An axis that `out` lacks must have one chunk: see `chunking.whole_axes_chunks`, and `chunks`.
    `new_axes` gives the length of each that no operand has. A list of dtypes gives several results.
    """
    lazies, lengths, steps = aligned(operands, chunks)
    shape, chunk = (
        tuple((dict(new_axes or {}) | each)[n] for n in out) for each in (lengths, steps)
    )
    count = len(dtype) if isinstance(dtype, list) else 0
    out = list(out)
    return operation(
        label,
        function,
        *(Chunk(x, [out.index(n) if n in out else None for n in names]) for x, names in lazies),
        shape=[shape] * count if count else shape,
        chunks=[chunk] * count if count else chunk,
        dtype=dtype,
        **options,
    )


def pointwise(
    label: str, function: Callable[..., Any], *operands: Any, dtype: Any, **options: Any
) -> Lazy:
    """Apply an elementwise function with NumPy's broadcasting. Scalars reach it as they are."""
    scalars = {
        index: x
        for index, x in enumerate(operands)
        if isinstance(x, int | float | complex | np.generic)
    }
    arrays = [x for index, x in enumerate(operands) if index not in scalars]
    ndims = [x.ndim if hasattr(x, "ndim") else np.ndim(x) for x in arrays]
    return blockwise(
        label,
        partial(_with_scalars, function, scalars) if scalars else function,
        range(-max(ndims), 0),
        *((x, range(-ndim, 0)) for x, ndim in zip(arrays, ndims, strict=True)),
        dtype=dtype,
        **{"traits": POINTWISE} | options,
    )


def _with_scalars(function: Callable[..., Any], scalars: dict[int, Any], *chunks: Any) -> Any:
    arguments = list(chunks)
    for index, value in scalars.items():
        arguments.insert(index, value)
    return function(*arguments)


def reduce(
    label: str,
    reduction: Reduction,
    out: Names,
    *operands: Named,
    state_dtype: Any,
    dtype: Any = None,
    new_axes: Lengths | None = None,
    chunks: Lengths | None = None,
    traits: Traits = PURE,
    extra_bytes: int = 0,
    **options: Any,
) -> Lazy:
    """Reduce the axes that `out` lacks, however many chunks they have.

    The state has the axes `out`, and a field of `state_dtype` for each key if it is a dict. With
    `block_id=True` the reduction gets the chunk's index along each of `out`, and then along each
    reduced axis in the order in which the operands name them. Reductions whose operands have the
    same chunks and whose states have the same axes share one pass over their input.
    """
    lazies, lengths, steps = aligned(operands, chunks)
    shape, chunk = (
        tuple((dict(new_axes or {}) | each)[n] for n in out) for each in (lengths, steps)
    )
    reduced = [name for name in lengths if name not in out]
    place = {name: index for index, name in enumerate(out)}
    place |= {name: index - len(reduced) for index, name in enumerate(reduced)}
    counts = [max(1, -(-lengths[name] // steps[name])) for name in reduced]
    state = operation(
        label,
        reduction,
        *(Chunk(x, [place[name] for name in names]) for x, names in lazies),
        shape=shape,
        chunks=chunk,
        dtype=np.dtype(state_dtype),
        traits=traits,
        # A chunk's own state exists beside the running one until they are merged.
        extra_bytes=extra_bytes + math.prod(chunk) * np.dtype(state_dtype).itemsize,
        loops=[Picks(None, Table.of_ranges([0], [count])) for count in counts],
        **options,
    )
    if reduction.finish is None:
        return state
    finishing = traits._replace(cheap=traits.pure)
    return blockwise(label, reduction.finish, out, (state, out), dtype=dtype, traits=finishing)
