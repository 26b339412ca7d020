"""From the many ways to ask xarray for chunks to one length for each axis."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cubed.spec import Spec
from cubed.utils import normalize_chunks

from torchcubed.lazy.build import Shape, fitted_chunks
from torchcubed.lazy.operands import default_chunks, shrunk

# Few operations fit in a task that cannot hold this many chunks.
_FEWEST_IN_A_TASK = 8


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
    return _affordable(_regular(wanted, shape, dtype, spec, current), dtype, spec, named)


def for_opening(
    chunks: Any, shape: Shape, dtype: Any, spec: Spec, stored: Any, limit: int | None
) -> Any:
    """Chunks in Dask's form. A variable that its file does not cut may be cut here."""
    if shape is None or not isinstance(chunks, tuple):
        return normalize_chunks(chunks, shape, limit or automatic_bytes(spec), dtype, stored)
    lengths = _regular(chunks, shape, dtype, spec, stored, limit)
    if stored == shape:
        named = [axis for axis, each in enumerate(chunks) if each != shape[axis]]
        lengths = _affordable(lengths, dtype, spec, named)
    return normalize_chunks(lengths, shape)


def keeping_groups_whole(sizes: Sequence[int], at_least: int) -> int:
    """The shortest chunks whose edges all lie between consecutive groups of these sizes."""
    edges = np.cumsum(sizes)
    total, between = int(edges[-1]), set(edges.tolist())
    fitting = (n for n in sorted(between) if n >= at_least)
    return next((n for n in fitting if between.issuperset(range(n, total, n))), total)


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
    axes = normalize_chunks(tuple(chunks), shape, limit, sized, previous if all(shape) else None)
    lengths = fitted_chunks([max(along) for along in axes], shape)
    for axis, (asked, along, length) in enumerate(zip(chunks, axes, lengths, strict=True)):
        if not isinstance(asked, str) and any(each != length for each in along[:-1]):
            warnings.warn(
                f"Chunks along axis {axis} were asked to differ in length, which Cubed's cannot. "
                f"Each is {length} long instead, which matters only to a function that is applied "
                "chunk by chunk, as by map_blocks",
                stacklevel=2,
            )
    return lengths


def _affordable(lengths: Shape, dtype: Any, spec: Spec, named: Sequence[int]) -> Shape:
    itemsize = max(np.dtype(dtype).itemsize, 1)
    if math.prod(lengths) * itemsize * _FEWEST_IN_A_TASK <= spec.allowed_mem - spec.reserved_mem:
        return lengths
    return shrunk(lengths, automatic_bytes(spec) // itemsize, keep=named)
