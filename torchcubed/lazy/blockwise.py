"""Operations whose operands line up by the names of their axes, as in `einsum`.

An operand is a pair of an array and a name for each of its axes. It may be in memory, and chunked
in any way. An axis of length one is broadcast.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat.internals import CoreArray, Spec, get_buffer_copies
from torchcubed.lazy.build import (
    Chunk,
    Cuts,
    Lazy,
    Picks,
    chunk_shape,
    cuts_of,
    fitted_grid,
    memory_of_task,
    operation,
    reblocked,
)
from torchcubed.lazy.chunking import rechunked, recut
from torchcubed.lazy.grids import common_cut, keeping
from torchcubed.lazy.operands import as_lazy, default_chunks, on_host, shrunk, spec_of
from torchcubed.lazy.recipes import has_recipe
from torchcubed.plan.declared import POINTWISE, PURE, Traits
from torchcubed.plan.grid import Cut
from torchcubed.plan.reads import Table
from torchcubed.plan.reduction import Reduction

Names = Sequence[Hashable]
Named = tuple[Any, Names]
Lengths = Mapping[Any, int]

# An operation on two arrays holds each of their chunks and its result's twice.
CHUNKS_IN_A_TASK = 6
# A bound that needs chunks smaller than this is a mistake, which is better refused than obeyed.
_FEWEST_ELEMENTS = 16


def aligned(
    operands: Sequence[Named], chunks: Lengths | None = None
) -> tuple[list[Named], dict[Hashable, int], dict[Hashable, int]]:
    """Lazy operands whose `chunk_shape`s agree, and each name's length and chunk length.

    A name that `chunks` leaves open takes the chunks of the largest lazy operand that cuts it.
    Of equal ones, one that can be rebuilt in other chunks gives way.
    """
    spec, given = spec_of(*(x for x, _ in operands)), _as_arrays(operands)
    lengths, steps = _lengths_and_steps(given, chunks, spec)
    lazies: list[Named] = []
    for x, names in given:
        wanted = [steps[name] for name in names]
        lazies.append((rechunked(as_lazy(x, spec, wanted), wanted), names))
    return lazies, lengths, steps


def unified(
    operands: Sequence[Named], chunks: Lengths | None = None
) -> tuple[list[Named], dict[Hashable, int], dict[Hashable, Cut]]:
    """`aligned`, for an operation that works by edges: uneven operands keep their boundaries."""
    spec, given = spec_of(*(x for x, _ in operands)), _as_arrays(operands)
    lengths, steps = _lengths_and_steps(given, chunks, spec)
    own: dict[Hashable, list[Cut]] = {name: [] for name in lengths}
    for x, names in given:
        for name, length, cut in zip(names, x.shape, _cuts_if_lazy(x), strict=False):
            own[name] += [cut] * (length == lengths[name])
    cuts = {name: common_cut(own[name], lengths[name], steps[name]) for name in lengths}
    lazies: list[Named] = []
    for x, names in given:
        wanted = [cuts[name] if n > 1 else 1 for name, n in zip(names, x.shape, strict=True)]
        lazies.append((recut(as_lazy(x, spec, [steps[name] for name in names]), wanted), names))
    return lazies, lengths, cuts


def _cuts_if_lazy(x: Any) -> Cuts:
    return cuts_of(x) if isinstance(x, CoreArray) else ()


def _as_arrays(operands: Sequence[Named]) -> list[Named]:
    return [(x if isinstance(x, CoreArray) else np.asarray(on_host(x)), n) for x, n in operands]


def _lengths_and_steps(
    given: Sequence[Named], chunks: Lengths | None, spec: Spec
) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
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
    return lengths, {name: max(1, min(steps[name], length)) for name, length in lengths.items()}


def steps_that_fit(
    operands: Sequence[Named],
    out: Names,
    result_bytes: int,
    scratch: int = 0,
    fixed_bytes: int = 0,
    chunks: Lengths | None = None,
) -> dict[Hashable, int]:
    """A chunk length for each name, for a function that may be given any part of `out`.

    They are those of `aligned`, unless a task would exceed the bound, or broadcasting or a wider
    dtype would leave the next operation no room. `result_bytes` and `scratch` are for each element
    of the result, and the function needs `fixed_bytes` besides.
    """
    spec, given = spec_of(*(x for x, _ in operands)), _as_arrays(operands)
    steps = _lengths_and_steps(given, chunks, spec)[1]
    copies, memory = get_buffer_copies(spec), memory_of_task(spec)

    def sizes() -> list[int]:
        return [
            x.dtype.itemsize * math.prod(map(min, x.shape, map(steps.__getitem__, names)))
            for x, names in given
        ]

    def elements() -> int:
        return math.prod(steps[name] for name in out)

    def needed() -> int:
        made = elements() * ((1 + copies.write) * result_bytes + scratch)
        return (1 + copies.read) * sum(sizes()) + made

    room, roomy = memory - fixed_bytes, memory // CHUNKS_IN_A_TASK
    if needed() <= room and elements() * result_bytes <= max(roomy, *sizes()):
        return steps
    own = dict(steps)
    # Half of the memory is left for the operations that will run in the same task.
    while needed() > room // 2 and elements() > _FEWEST_ELEMENTS:
        steps |= zip(out, shrunk([steps[name] for name in out], -(-elements() // 2)), strict=True)
    return steps if needed() <= room else own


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
    The chunks may be uneven, unless the function takes `block_id`.
    """
    by_edges = not options.get("block_id")
    lazies, lengths, steps = (unified if by_edges else aligned)(operands, chunks)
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
    steps = steps_that_fit(named, out, itemsize, scratch, chunks=options.pop("chunks", None))
    return blockwise(
        label,
        partial(_with_scalars, function, scalars) if scalars else function,
        out,
        *named,
        dtype=dtype,
        chunks=steps,
        extra_bytes=scratch * math.prod(steps.values()),
        traits=options.pop("traits", POINTWISE),
        **options,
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
    A reduction that takes `block_id` gets regular chunks.
    """
    by_edges = not options.get("block_id")
    lazies, lengths, steps = (unified if by_edges else aligned)(operands, chunks)
    shape, chunk = (
        tuple((dict(new_axes or {}) | each)[n] for n in out) for each in (lengths, steps)
    )
    reduced = [name for name in lengths if name not in out]
    place = {name: index for index, name in enumerate(out)}
    place |= {name: index - len(reduced) for index, name in enumerate(reduced)}
    counts = fitted_grid([steps[name] for name in reduced], [lengths[n] for n in reduced]).counts
    state_bytes = math.prod(fitted_grid(chunk, shape).largest) * np.dtype(state_dtype).itemsize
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
        loops=[Picks(None, Table.of_ranges([0], [count])) for count in counts],
        **options,
    )
    if reduction.finish is None:
        return state
    finishing = traits._replace(cheap=traits.pure)
    result = blockwise(label, reduction.finish, out, (state, out), dtype=dtype, traits=finishing)
    own = {
        n: cut for x, names in lazies for n, cut in zip(names, cuts_of(x), strict=True) if cut != 1
    }
    return reblocked(result, keeping([own.get(name) for name in out], chunk_shape(result)))
