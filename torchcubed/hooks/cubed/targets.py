"""Fitting an array to the store that it is written to, so that no two tasks write one chunk."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import zarr
from cubed.core.array import CoreArray
from cubed.core.ops import general_blockwise
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed.compat.functions import unchanged
from torchcubed.plan.options import options_of


def store_array(
    original: Callable[..., CoreArray],
    source: CoreArray,
    target: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    blockwise_kwargs: dict[str, Any] | None = None,
) -> CoreArray:
    whole = region is None or all(part == slice(None) for part in region)
    is_ours = options_of(source.spec) is not None
    if is_ours and whole and isinstance(target, zarr.Array) and target.shards is None:
        source = _in_whole_chunks(source, target)
    stored = original(source, target, path, region, blockwise_kwargs)
    if is_ours and not source.size and target is not None and not isinstance(target, zarr.Array):
        stored._zarray.chunks = tuple(max(length, 1) for length in stored._zarray.chunks)
    if is_ours and not whole and source.size and isinstance(target, zarr.Array):
        assert region is not None
        return _store_region(source, target, region, blockwise_kwargs or {})
    return stored


def _in_whole_chunks(source: CoreArray, target: zarr.Array) -> CoreArray:
    # Where a stored chunk is too large to rechunk to, or the grid is irregular, writers take locks.
    with suppress(ValueError, NotImplementedError):
        if source.size and source.shape == target.shape:
            axes = zip(source.chunksize, target.chunks, source.shape, strict=True)
            chunks = [
                n if ours == n else max(ours // theirs, 1) * theirs for ours, theirs, n in axes
            ]
            return source.rechunk(tuple(chunks))
    return source


def _store_region(
    source: CoreArray, target: zarr.Array, region: tuple[slice, ...], options: dict[str, Any]
) -> CoreArray:
    """Cubed checks the region, but takes the source's chunks to be those of the target."""
    padded = itertools.zip_longest(region, target.shape, fillvalue=slice(None))
    bounds = [(*part.indices(length), length) for part, length in padded]  # type: ignore[arg-type, union-attr]
    if any(step != 1 for _, _, step, _ in bounds):
        raise ValueError(f"Region {region} has a step: a region is one block of the target")

    def fits(unit: tuple[int, ...]) -> bool:
        pairs = zip(bounds, unit, strict=True)
        return all(a % size == 0 and (b % size == 0 or b == n) for (a, b, _, n), size in pairs)

    unit = target.shards if target.shards and fits(target.shards) else target.chunks
    if not fits(unit):
        raise ValueError(f"Region {region} does not align with target chunks {unit}")
    source = source.rechunk(unit)
    name, first = (
        source.name,
        [start // size for (start, *_), size in zip(bounds, unit, strict=True)],
    )

    def read_for(key: ChunkKey) -> FunctionArgs[ChunkKey]:
        coords = tuple(index - offset for index, offset in zip(key.coords, first, strict=True))
        return FunctionArgs(ChunkKey(name, coords), output_name=key.name)

    tasks = [range(start, start + n) for start, n in zip(first, source.numblocks, strict=True)]
    return general_blockwise(  # type: ignore[return-value]
        unchanged,
        read_for,
        source,
        shapes=[target.shape],
        dtypes=[source.dtype],
        chunkss=[unit],
        target_stores=[target],
        output_blocks=list(map(list, itertools.product(*tasks))),
        num_tasks=source.npartitions,
        fusable_with_successors=False,
        **options,
    )
