"""`to_zarr`: finding or describing the target, and checking it before anything is written."""

from typing import Any

import zarr

from torchcubed.compat.internals import CoreArray
from torchcubed.compat.stores import zarr_store
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.storing.compatibility import check_dtype, is_whole, region_in
from torchcubed.lazy.storing.targets import (
    ZARR_OPTIONS,
    NewArray,
    arrays_in,
    as_array,
    check_layout,
    configured,
    found_at,
    is_array,
    name_of,
)
from torchcubed.lazy.storing.writing import Write, for_zarr, written
from torchcubed.plan.options import options_of

# Other libraries' arguments, which an executor would take and ignore.
_INSTEAD = {
    "component": "path=",
    "compressor": "compressors=",
    "dtype": "astype",
    "mode": "overwrite=",
    "name": "path=",
    "regions": "region=",
}


def to_zarr(
    x: Lazy,
    store: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    compute: bool = True,
    *,
    executor: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> Lazy | None:
    """Write a lazy array to Zarr.

    >>> x = cubed.from_array(np.arange(6), chunks=2, spec=spec)
    >>> keys = {}
    >>> torchcubed.lazy.to_zarr(x, keys, shards=(4,), dimension_names=["time"])
    >>> torchcubed.lazy.to_zarr(x[:3] * 2, keys, overwrite=True)
    >>> cubed.from_zarr(keys, spec=spec).compute().tolist()
    [0, 2, 4]

    Args:
        store: A path, a URL, a Zarr store or group, or the Zarr array to write to.
        path: Of the array within the store.
        region: Slices of an existing array, which may begin and end anywhere.
        compute: With False, returns the array whose computing does the writing.
        overwrite: Whether to replace an array that is at the path. Otherwise the values are
            written into that array, which must have their shape and a dtype that holds them.
        options: `chunks`, `shards`, `compressors`, `filters`, `serializer`, `fill_value`, `order`,
            `dimension_names`, `attributes`, `zarr_format`, `chunk_key_encoding`, `config` and
            `storage_options`, as for `zarr.create_array`. All others are for `compute`.
    """
    if not isinstance(x, CoreArray) or options_of(x.spec) is None:
        raise TypeError(
            "to_zarr takes a lazy array of a Spec with array_namespace=torchcubed: "
            "make one with cubed.from_array(values, chunks, spec=spec)"
        )
    for option in _INSTEAD.keys() & options.keys():
        raise TypeError(f"to_zarr has no argument {option}=: use {_INSTEAD[option]}")
    zarrs = {key: options.pop(key) for key in ZARR_OPTIONS if key in options}
    write = write_to(x, store, path, region, overwrite, zarrs)
    if not compute:
        return written(x, write)
    written(x, write).compute(executor=executor, _return_in_memory_array=False, **options)
    return None


def write_to(
    x: Lazy,
    store: Any,
    path: str | None,
    region: Any,
    overwrite: bool = False,
    options: dict[str, Any] | None = None,
) -> Write:
    """Describe a write without changing the store. Raises ValueError if `x` doesn't fit."""
    x, options = for_zarr(x), dict(options or {})
    if store is None:
        raise ValueError("Target store must be specified when setting a region, or saving an array")
    if isinstance(store, zarr.Group):
        store = store.store_path
    store = zarr_store(store, options.pop("storage_options", None))
    is_given = is_array(store)
    if overwrite and is_given and is_whole(region) and isinstance(store, zarr.Array):
        store, path, is_given = store.store, store.path, False
    found = store if is_given else as_array(found_at(store, path), x.dtype)

    if found is None or (overwrite and is_whole(region)):
        new = NewArray(x, store, path, options)
        return Write(new, region_in(new, region, x), overwrite, options.get("attributes"))
    if any(getattr(each, "read_only", False) for each in arrays_in(found)):
        raise ValueError(f"{name_of(found)} is read-only: open it with mode='r+' to write to it")
    part = region_in(found, region, x)
    # Whoever made the array and passed it chose its dtype. One at a path may be a leftover.
    check_dtype(x, found, may_narrow=is_given)
    if options:
        check_layout(found, NewArray(x, store, path, options), options)
    return Write(configured(found, options), part, False, options.get("attributes"))
