"""xarray picks a chunk manager by an option. Here the data, or the Spec given, picks it."""

from collections.abc import Callable
from typing import Any

import xarray as xr
from cubed import config
from cubed.spec import spec_from_config
from cubed_xarray.cubedmanager import CubedManager
from xarray.namedarray.parallelcompat import guess_chunkmanager

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.manager import Manager
from torchcubed.hooks.xarray.recognising import is_ours, spec_in
from torchcubed.plan.options import options_of

Original = Callable[..., Any]


def chosen(named: Any, from_array_kwargs: Any, *held: Any) -> Any:
    """torchcubed's manager if it is meant, or else `named` as it was."""
    if isinstance(named, Manager):
        return named
    if named not in (None, "cubed") and not isinstance(named, CubedManager):
        return named
    spec = (from_array_kwargs or {}).get("spec") or spec_in(*held)
    if spec is None and isinstance(guess_chunkmanager(named), CubedManager):
        spec = spec_from_config(config)
    return Manager(spec) if options_of(spec) else named


def _names_our_spec(options: dict[str, Any]) -> bool:
    return options_of((options.get("from_array_kwargs") or {}).get("spec")) is not None


@hook("xarray.core.dataset:Dataset.chunk", "self, chunks, ...")
@hook("xarray.namedarray.core:NamedArray.chunk", "self, chunks, ...")
def chunk(original: Original, held: Any, /, *args: Any, **options: Any) -> Any:
    if len(args) <= 1:
        named, given = options.get("chunked_array_type"), options.get("from_array_kwargs")
        options["chunked_array_type"] = chosen(named, given, held)
    return original(held, *args, **options)


@hook(
    "xarray.backends.api:_chunk_ds",
    "backend_ds, filename_or_obj, engine, chunks, overwrite_encoded_chunks, inline_array, "
    "chunked_array_type, from_array_kwargs, ...",
)
def chunk_opened(original: Original, /, *args: Any, **tokens: Any) -> Any:
    return original(*args[:6], chosen(args[6], args[7]), *args[7:], **tokens)


@hook("xarray.backends.api:open_dataset", "filename_or_obj, ...")
@hook("xarray.backends.api:open_dataarray", "filename_or_obj, ...")
@hook("xarray.backends.api:open_datatree", "filename_or_obj, ...")
@hook("xarray.backends.api:open_groups", "filename_or_obj, ...")
def open_lazily(original: Original, /, *args: Any, **options: Any) -> Any:
    """Without `chunks`, xarray would ignore the Spec and later load whole variables."""
    return original(*args, **({"chunks": {}} if _names_our_spec(options) else {}) | options)


@hook("xarray.backends.api:open_mfdataset", "paths, ...")
def open_many(original: Original, /, *args: Any, **options: Any) -> Any:
    """`parallel=True` would send the opened datasets through Dask."""
    named, given = options.get("chunked_array_type"), options.get("from_array_kwargs")
    if options.get("parallel") and isinstance(chosen(named, given), Manager):
        options["parallel"] = False
    return original(*args, **options)


@hook(
    "xarray.core.common:_full_like_variable",
    "other, fill_value, dtype, chunks, chunked_array_type, from_array_kwargs",
)
def full_like(
    original: Original,
    other: xr.Variable,
    fill_value: Any,
    dtype: Any = None,
    chunks: Any = None,
    chunked_array_type: Any = None,
    from_array_kwargs: Any = None,
) -> xr.Variable:
    manager = chunked_array_type
    if is_ours(other._data) or manager is not None or from_array_kwargs:
        manager = chosen(manager, from_array_kwargs, other)
    if isinstance(manager, Manager) and isinstance(chunks, dict):
        chunks = tuple(chunks.get(dim, -1) for dim in other.dims)
    return original(other, fill_value, dtype, chunks, manager, from_array_kwargs)


@hook("xarray.core.groupby:GroupBy._binary_op", "self, other, f, reflexive")
def grouped_arithmetic(original: Original, grouped: Any, other: Any, *args: Any, **kw: Any) -> Any:
    """xarray chunks an operand that is in memory, and nothing tells it whose chunks to use."""
    spec = spec_in(grouped._original_obj)
    if spec is not None and isinstance(other, xr.DataArray | xr.Dataset) and not other.chunks:
        other = other.chunk(chunked_array_type=Manager(spec))
    return original(grouped, other, *args, **kw)
