"""`rechunk`, and the ways in which Cubed and Dask let chunks be spelled."""

import operator
from typing import Any

import numpy as np

from torchcubed.compat.internals import Spec, convert_to_bytes
from torchcubed.lazy.build import Lazy, Shape, chunk_shape, cuts_of, fitted_chunks
from torchcubed.lazy.chunking import consolidated, recut
from torchcubed.lazy.grids import as_asked, entries_of, is_listed
from torchcubed.lazy.operands import default_chunks, shrunk
from torchcubed.lazy.recipes import snapshot
from torchcubed.lazy.shapes.moves import lazy


def rechunk(
    x: Any,
    chunks: Any = "auto",
    *,
    min_mem: int | None = None,
    block_size_limit: int | str | None = None,
    balance: bool = False,
    allow_irregular: bool = False,
) -> Lazy:
    """The same values in other chunks.

    >>> cubed.ones((4, 6), chunks=2, spec=spec).rechunk({0: -1}).chunks
    ((4,), (2, 2, 2))

    Args:
        chunks: For each axis a length, -1 for all of it, None to leave it, "auto", a size such as
            "10MB", or every chunk's length. A dict leaves the axes that it lacks, and a single
            entry stands for every axis.
        min_mem: The least bytes that a piece may hold between two stages.
        block_size_limit: The bytes that "auto" fills.
        balance: Whether to even out the lengths, so that the last chunk is not much shorter.
    """
    x = lazy(x)
    lengths = chunk_lengths(chunks, x.shape, chunk_shape(x), x.dtype, x.spec, block_size_limit)
    if balance:
        counts = [max(1, round(n / c)) for n, c in zip(x.shape, lengths, strict=True)]
        lengths = tuple(-(-n // count) for n, count in zip(x.shape, counts, strict=True))
    return snapshot(recut(x, as_asked(chunks, lengths, cuts_of(x)), min_mem))


def chunk_lengths(
    chunks: Any, shape: Shape, present: Shape, dtype: Any, spec: Spec, limit: Any = None
) -> Shape:
    """One chunk length for each axis, from any spelling of `chunks`."""
    entries = entries_of(chunks, len(shape))
    free = [axis for axis, entry in enumerate(entries) if isinstance(entry, str)]
    lengths = fitted_chunks(list(map(_length, entries, shape, present)), shape)
    if not free:
        return lengths
    limit = next((entries[axis] for axis in free if entries[axis] != "auto"), limit)
    if limit is None:
        (room,) = default_chunks((1 << 60,), dtype, spec)
    else:
        room = convert_to_bytes(limit) // max(np.dtype(dtype).itemsize, 1)
    fixed = [axis for axis in range(len(shape)) if axis not in free]
    return consolidated(shrunk(lengths, room, keep=fixed), shape, room, free)


def _length(entry: Any, length: int, present: int) -> int:
    if entry is None or isinstance(entry, str):
        return present
    if is_listed(entry):
        if sum(entry) != length or min(entry, default=0) < 0:
            raise ValueError(f"chunks of lengths {entry} do not add up to an axis of {length}")
        return int(max(entry, default=1))
    entry = int(entry) if isinstance(entry, float) and entry.is_integer() else operator.index(entry)
    if entry < -1 or entry == 0 < length:
        raise ValueError(f"a chunk's length must be positive, or -1 for a whole axis, not {entry}")
    return length if entry == -1 else entry
