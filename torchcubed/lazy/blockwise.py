"""Operations whose operands line up by the names of their axes, as in `einsum`.

An operand is a pair of an array and a name for each of its axes. It may be in memory, and chunked
in any way. An axis of length one is broadcast.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import (
    Chunk,
    Cuts,
    Lazy,
    Picks,
    chunk_shape,
    cuts_of,
    fitted_chunks,
    fitted_grid,
    operation,
    reblocked,
)
from torchcubed.lazy.chunking import rechunked, recut
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.fitting import Lengths, Named, Names, fit, fixes_chunks, lengths_and_steps
from torchcubed.lazy.grids import common_cut, keeping
from torchcubed.lazy.networks.fusing import traced
from torchcubed.lazy.networks.layers import Layer, broadcast_uses
from torchcubed.lazy.operands import as_lazy, as_operand, spec_of
from torchcubed.lazy.separable import is_generated, is_large, separable
from torchcubed.plan.declared import POINTWISE, PURE, Traits
from torchcubed.plan.grid import Cut
from torchcubed.plan.reads import Table
from torchcubed.plan.reduction import Reduction


def aligned(
    operands: Sequence[Named], chunks: Lengths | None = None
) -> tuple[list[Named], dict[Hashable, int], dict[Hashable, int]]:
    """Lazy operands whose `chunk_shape`s agree, and each name's length and chunk length.

    A name that `chunks` leaves open takes the chunks of an operand that has been cut to fit or is
    carried along an axis, or else of the largest. Of equal ones, one that can be rebuilt gives way.
    """
    spec, given = spec_of(*(x for x, _ in operands)), _as_arrays(operands)
    lengths, steps = lengths_and_steps(given, chunks, spec)
    lazies: list[Named] = []
    for x, names in _cut_to(given, steps, chunks is not None):
        wanted = [steps[name] for name in names]
        lazies.append((rechunked(as_lazy(x, spec, wanted), wanted), names))
    return lazies, lengths, steps


def unified(
    operands: Sequence[Named], chunks: Lengths | None = None
) -> tuple[list[Named], dict[Hashable, int], dict[Hashable, Cut]]:
    """`aligned`, for an operation that works by edges: uneven operands keep their boundaries."""
    spec, given = spec_of(*(x for x, _ in operands)), _as_arrays(operands)
    lengths, steps = lengths_and_steps(given, chunks, spec)
    given = _cut_to(given, steps, chunks is not None)
    own: dict[Hashable, list[Cut]] = {name: [] for name in lengths}
    for x, names in given:
        for name, length, each in zip(names, x.shape, _cuts_if_lazy(x), strict=False):
            own[name] += [each] * (length == lengths[name])
    cuts = {name: common_cut(own[name], lengths[name], steps[name]) for name in lengths}
    lazies: list[Named] = []
    for x, names in given:
        wanted = [cuts[name] if n > 1 else 1 for name, n in zip(names, x.shape, strict=True)]
        lazies.append((recut(as_lazy(x, spec, [steps[name] for name in names]), wanted), names))
    return lazies, lengths, cuts


def _cuts_if_lazy(x: Any) -> Cuts:
    return cuts_of(x) if isinstance(x, CoreArray) else ()


def _as_arrays(operands: Sequence[Named]) -> list[Named]:
    return [(as_operand(x), names) for x, names in operands]


def _cut_to(given: list[Named], steps: Lengths, are_fitted: bool) -> list[Named]:
    """Chunks that are too large are cut at the read. A transposition is left to the caller."""
    follows_cut = any(fixes_chunks(x) for x, _ in given)
    found = []
    for x, names in given:
        if isinstance(x, CoreArray) and (is_large(x) or is_generated(x)):
            own, wanted = chunk_shape(x), fitted_chunks([steps[name] for name in names], x.shape)
            grown = [axis for axis in range(x.ndim) if own[axis] < wanted[axis]]
            is_transposed = any(wanted[axis] == x.shape[axis] for axis in grown)
            if (follows_cut and not is_transposed) or (are_fitted and not grown) or is_generated(x):
                x = cut(x, wanted)
        found.append((x, names))
    return found


def blockwise(
    label: str,
    function: Callable[..., Any],
    out: Names,
    *operands: Named,
    dtype: Any,
    new_axes: Lengths | None = None,
    chunks: Lengths | None = None,
    lanes: Names = (),
    **options: Any,
) -> Lazy:
    """Apply `function` to each set of chunks. `options` are those of `separable`.

    An axis that `out` lacks must have one chunk: see `fitting.fit`, and `chunks`.
    `new_axes` gives the length of each that no operand has. A list of dtypes gives several results.
    `lanes` are the names along which the function treats each position alone.
    The chunks may be uneven, unless the function takes `block_id`.
    """
    by_edges = not options.get("block_id")
    lazies, lengths, steps = (unified if by_edges else aligned)(operands, chunks)
    shape, chunk = (
        tuple((dict(new_axes or {}) | each)[n] for n in out) for each in (lengths, steps)
    )
    count = len(dtype) if isinstance(dtype, list) else 0
    out = list(out)
    return separable(
        label,
        function,
        *(Chunk(x, [out.index(n) if n in out else None for n in names]) for x, names in lazies),
        shape=[shape] * count if count else shape,
        chunks=[chunk] * count if count else chunk,
        dtype=dtype,
        lanes=[out.index(name) for name in lanes],
        by_edges=by_edges,
        **options,
    )


def pointwise(
    label: str,
    function: Callable[..., Any],
    *operands: Any,
    dtype: Any,
    scratch: int = 0,
    **options: Any,
) -> Lazy:
    """Apply an elementwise function with NumPy's broadcasting, in chunks that fit in a task.

    Scalars reach it as they are. It may hold `scratch` more bytes for each element of its result.
    """
    scalars = {
        index: x
        for index, x in enumerate(operands)
        if isinstance(x, int | float | complex | np.generic)
    }
    arrays = [x for index, x in enumerate(operands) if index not in scalars]
    ndims = [x.ndim if hasattr(x, "ndim") else np.ndim(x) for x in arrays]
    out, named = (
        range(-max(ndims), 0),
        [(x, range(-n, 0)) for x, n in zip(arrays, ndims, strict=True)],
    )
    itemsize = sum(np.dtype(d).itemsize for d in (dtype if isinstance(dtype, list) else [dtype]))
    traits, chunks = options.pop("traits", POINTWISE), options.pop("chunks", None)
    function = partial(_with_scalars, function, scalars) if scalars else function

    def build() -> Lazy:
        steps = fit(label, named, [(out, itemsize)], work=[(out, scratch)], chunks=chunks)
        return blockwise(
            label,
            function,
            out,
            *named,
            dtype=dtype,
            chunks=steps,
            extra_bytes=scratch * math.prod(steps.values()),
            traits=traits,
            lanes=out if traits.pure and not options.get("block_id") else (),
            **options,
        )

    def as_layer() -> Layer:
        shapes = list(map(np.shape, arrays))
        uses = [broadcast_uses(shape, len(out)) for shape in shapes]
        shape = np.broadcast_shapes(*shapes)
        return Layer(label, shape, np.dtype(dtype), function, uses, scratch=(0, scratch))

    is_plain = traits.pure and traits.pointwise and not (options or isinstance(dtype, list))
    return traced(build, as_layer, *arrays) if is_plain else build()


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
    selectable: Sequence[int] = (),
    **options: Any,
) -> Lazy:
    """Reduce the axes that `out` lacks, however many chunks they have.

    The state has the axes `out`, and a field of `state_dtype` for each key if it is a dict. With
    `block_id=True` the reduction gets the chunk's index along each of `out`, and then along each
    reduced axis in the order in which the operands name them. Reductions whose operands have the
    same chunks and whose states have the same axes share one pass over their input.
    A reduction that takes `block_id` gets regular chunks.
    """
    by_edges = not options.get("block_id")
    lazies, lengths, steps = (unified if by_edges else aligned)(operands, chunks)
    shape = tuple({**(new_axes or {}), **lengths}[name] for name in out)
    chunk = tuple({**(new_axes or {}), **steps}[name] for name in out)
    reduced = [name for name in lengths if name not in out]
    place = {name: index for index, name in enumerate(out)}
    place |= {name: index - len(reduced) for index, name in enumerate(reduced)}
    counts = fitted_grid([steps[name] for name in reduced], [lengths[n] for n in reduced]).counts
    state_bytes = np.dtype(state_dtype).itemsize * math.prod(fitted_grid(chunk, shape).largest)
    state = operation(
        label,
        reduction,
        *(Chunk(x, [place[name] for name in names]) for x, names in lazies),
        shape=shape,
        chunks=chunk,
        dtype=np.dtype(state_dtype),
        traits=traits,
        # A chunk's own state exists beside the running one until they are merged.
        extra_bytes=extra_bytes + state_bytes,
        by_edges=by_edges,
        selectable=selectable,
        loops=[Picks(None, Table.of_ranges([0], [count])) for count in counts],
        **options,
    )
    if reduction.finish is None:
        return state
    finishing: Any = {"traits": traits._replace(cheap=traits.pure), "selectable": selectable}
    result = blockwise(label, reduction.finish, out, (state, out), dtype=dtype, **finishing)
    own = {
        n: cut for x, names in lazies for n, cut in zip(names, cuts_of(x), strict=True) if cut != 1
    }
    return reblocked(result, keeping([own.get(name) for name in out], chunk_shape(result)))
