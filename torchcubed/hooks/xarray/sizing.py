"""From the many ways to ask xarray for chunks to the longest length along each axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cubed.spec import Spec
from cubed.utils import normalize_chunks

from torchcubed.lazy.build import Shape, fitted_chunks
from torchcubed.lazy.fitting import usable_chunks
from torchcubed.lazy.grids import as_asked, lists_regular_chunks
from torchcubed.lazy.operands import default_chunks


def automatic_bytes(spec: Spec) -> int:
    return default_chunks((1 << 60,), np.uint8, spec)[0]


def chunk_lengths(
    chunks: Any, shape: Shape, dtype: Any, spec: Spec, current: Shape | None = None
) -> Shape:
    """An axis that `chunks` does not name stays as it is, unless a task could not hold that."""
    if isinstance(chunks, Mapping):
        chunks = [chunks.get(axis) for axis in range(len(shape))]
    elif not isinstance(chunks, tuple | list):
        chunks = [chunks] * len(shape)
    named = [axis for axis, each in enumerate(chunks) if each is not None]
    wanted = [a if a is not None else b for a, b in zip(chunks, current or shape, strict=True)]
    return usable_chunks(_regular(wanted, shape, dtype, spec, current), dtype, spec, named)


def for_opening(
    chunks: Any, shape: Shape, dtype: Any, spec: Spec, stored: Any, limit: int | None
) -> Any:
    """Chunks in Dask's form. A variable that its file does not cut may be cut here."""
    if shape is None or not isinstance(chunks, tuple):
        return normalize_chunks(chunks, shape, limit or automatic_bytes(spec), dtype, stored)
    lengths = _regular(chunks, shape, dtype, spec, stored, limit)
    if stored == shape:
        named = [axis for axis, each in enumerate(chunks) if each != shape[axis]]
        lengths = usable_chunks(lengths, dtype, spec, named)
    return normalize_chunks(as_asked(chunks, lengths), shape)


def keeping_groups_whole(sizes: Sequence[int], at_most: int) -> tuple[int, ...]:
    """Chunks of consecutive groups of these sizes. Only one of a single group may be longer."""
    lengths = [0]
    for size in sizes:
        if lengths[-1] and lengths[-1] + size > at_most:
            lengths.append(0)
        lengths[-1] += size
    return tuple(lengths)


def _regular(
    chunks: Sequence[Any],
    shape: Shape,
    dtype: Any,
    spec: Spec,
    previous: Any,
    limit: int | None = None,
) -> Shape:
    # Cubed refuses to choose chunks for objects, whose size it cannot know.
    sized = np.dtype((np.void, max(np.dtype(dtype).itemsize, 1)))
    is_in_bytes = any(isinstance(each, str) and each != "auto" for each in chunks)
    limit = None if is_in_bytes else limit or automatic_bytes(spec)
    pairs = zip(chunks, shape, strict=True)
    chunks = tuple(c[0] if lists_regular_chunks(c) and sum(c) == n else c for c, n in pairs)
    if all(type(each) is int and each > 0 for each in chunks):
        return fitted_chunks(chunks, shape)
    axes = normalize_chunks(chunks, shape, limit, sized, previous if all(shape) else None)
    return fitted_chunks([max(along) for along in axes], shape)
