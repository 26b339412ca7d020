"""Cubed's `store`, `to_zarr` and `store_icechunk` write through torchcubed's store operation."""

from collections.abc import Callable
from typing import Any

import zarr
from cubed.core import ops
from cubed.core.array import CoreArray

from torchcubed.chunks.layout import stored_chunks
from torchcubed.hooks.replacing import replace_function
from torchcubed.lazy.storing import saving
from torchcubed.lazy.storing.compatibility import region_in
from torchcubed.lazy.storing.writing import written
from torchcubed.plan.options import options_of


def install() -> None:
    replace_function(ops._store_array, _store_array)
    replace_function(ops.to_zarr, _to_zarr)


def _store_array(
    original: Callable[..., CoreArray],
    source: CoreArray,
    target: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    blockwise_kwargs: dict[str, Any] | None = None,
) -> CoreArray:
    if target is None or options_of(source.spec) is None:
        return original(source, target, path, region, blockwise_kwargs)
    return written(source, saving.write_to(source, target, path, region), **blockwise_kwargs or {})


def _to_zarr(
    original: Callable[..., Any],
    x: CoreArray,
    store: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    compute: bool = True,
    **options: Any,
) -> Any:
    if options_of(x.spec) is None:
        return original(x, store, path, region, compute, **options)
    if region is not None and isinstance(store, zarr.Array) and stored_chunks(store):
        _check_aligned(x, store, region)
    return saving.to_zarr(x, store, path, region, compute, **options)


def _check_aligned(x: CoreArray, target: zarr.Array, region: tuple[slice, ...]) -> None:
    """Cubed promises this refusal, which tells parallel jobs that their regions would collide."""
    for part, chunk, n in zip(
        region_in(target, region, x), target.chunks, target.shape, strict=True
    ):
        if part.start % chunk or (part.stop % chunk and part.stop != n):
            raise ValueError(
                f"Region {region} does not align with target chunks {target.chunks}. "
                "torchcubed.lazy.to_zarr and cubed.store write any region"
            )
