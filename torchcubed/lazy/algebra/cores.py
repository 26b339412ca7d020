"""Operations that need all of some axes, the core, and loop over the others."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Chunk, Lazy, chunk_shape, cuts_of, operation
from torchcubed.lazy.fitting import ROOMY_RESULT, Named, Names, fit, lengths_of
from torchcubed.plan.declared import COPY


def along_cores(
    label: str,
    function: Callable[..., Any],
    inputs: Sequence[Named],
    outputs: Sequence[tuple[Names, Any]],
    *,
    sizes: Mapping[Any, int] | None = None,
    scratch: float = 0,
    extra_bytes: int = 0,
    **options: Any,
) -> tuple[Lazy, ...]:
    """Apply `function` to chunks that are whole along their last axes, which have names.

    Args:
        outputs: The names of each result's last axes, and its dtype.
        sizes: The lengths of the names that no input has.
        scratch: The bytes that the function needs for each element of an input or a result.
    """
    depth = max(x.ndim - len(core) for x, core in inputs)
    loop = list(range(-depth, 0))
    named = [(x, [*range(len(core) - x.ndim, 0), *core]) for x, core in inputs]
    results = [([*loop, *core], np.dtype(dtype).itemsize) for core, dtype in outputs]
    whole = {name for _, core in inputs for name in core} | {n for c, _ in outputs for n in c}
    lengths: dict[Hashable, int] = lengths_of(named) | dict(sizes or {})
    steps = fit(
        label,
        named,
        results,
        whole=whole,
        new_axes=sizes,
        scratch=scratch,
        fixed_bytes=extra_bytes,
        largest=ROOMY_RESULT,
        squares=not whole,
    )
    lazies, _, cuts = unified(named, steps)
    elements = sum(math.prod(chunk_shape(x)) for x, _ in lazies)
    elements += sum(math.prod(steps[name] for name in names) for names, _ in results)
    # The results of one operation have as many axes as each other, so some get spare ones.
    ndim = max(len(names) for names, _ in results)
    spare = tuple(ndim - len(names) for names, _ in results)
    shapes, chunks = (
        [(*(each[n] for n in names), *[1] * (ndim - len(names))) for names, _ in results]
        for each in (lengths, steps | cuts)
    )
    made = operation(
        label,
        partial(_with_spare_axes, function, spare) if any(spare) else function,
        *(Chunk(x, [None if n in whole else n + depth for n in names]) for x, names in lazies),
        shape=shapes,
        chunks=chunks,
        dtype=[dtype for _, dtype in outputs],
        extra_bytes=extra_bytes + int(scratch * elements),
        by_edges=True,
        **options,
    )
    return tuple(_without_spare_axes(label, x, count) for x, count in zip(made, spare, strict=True))


def _with_spare_axes(function: Callable[..., Any], spare: tuple[int, ...], *chunks: Any) -> Any:
    results = function(*chunks)
    if not isinstance(results, tuple | list) or len(results) != len(spare):
        raise ValueError(f"the function must return a tuple of {len(spare)}, as its signature says")
    arrays = (x if hasattr(x, "ndim") else np.asarray(x) for x in results)
    return tuple(x[(..., *[None] * count)] for x, count in zip(arrays, spare, strict=True))


def _without_spare_axes(label: str, x: Lazy, count: int) -> Lazy:
    if not count:
        return x
    ndim = x.ndim - count
    return operation(
        label,
        partial(np.squeeze, axis=tuple(range(ndim, x.ndim))),
        Chunk(x, [*range(ndim), *[None] * count]),
        shape=x.shape[:ndim],
        chunks=cuts_of(x)[:ndim],
        dtype=x.dtype,
        traits=COPY,
    )
