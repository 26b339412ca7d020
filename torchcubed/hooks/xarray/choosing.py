"""Which chunk manager xarray uses: ours if it is named, or if the data or the Spec is ours."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import xarray as xr
from cubed import config
from cubed.spec import spec_from_config
from cubed_xarray.cubedmanager import CubedManager
from xarray.backends import H5NetCDFStore, NetCDF4DataStore
from xarray.core.options import OPTIONS
from xarray.namedarray.core import NamedArray
from xarray.namedarray.daskmanager import DaskManager
from xarray.namedarray.parallelcompat import guess_chunkmanager

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.dask_arrays import on_dask, without_dask
from torchcubed.hooks.xarray.manager import Manager
from torchcubed.hooks.xarray.quantities import in_units_of, magnitude_of, wraps_ours
from torchcubed.hooks.xarray.recognising import arrays_in, is_ours, spec_in
from torchcubed.lazy.operands import unchosen_spec
from torchcubed.lazy.sparse_operands import is_sparse
from torchcubed.plan.options import options_of

Original = Callable[..., Any]
_MOST_OPEN_FILES = 8
# Counts the files of the call of `open_mfdataset` that is under way.
_files_opened: ContextVar[Iterator[int] | None] = ContextVar("torchcubed_files", default=None)
_NAME = "torchcubed"


def is_switched_on() -> bool:
    """Whether `xr.set_options(chunk_manager="torchcubed")` is in force."""
    return OPTIONS["chunk_manager"] == _NAME


def _is_named(named: Any) -> bool:
    return is_switched_on() if named is None else named == _NAME


@hook("xarray.namedarray.parallelcompat:guess_chunkmanager", "manager")
def guess(original: Original, manager: Any) -> Any:
    """In xarray's own table of managers, ours would compete with cubed-xarray's for its arrays."""
    return Manager(unchosen_spec()) if _is_named(manager) else original(manager)


def chosen(named: Any, from_array_kwargs: Any, *held: Any) -> Any:
    """torchcubed's manager if it is meant, or else `named` as it was."""
    if isinstance(named, Manager):
        return named
    if named not in (None, "cubed", _NAME) and not isinstance(named, CubedManager):
        return named
    spec = (from_array_kwargs or {}).get("spec") or spec_in(*held)
    if spec is None and _is_named(named):
        spec = unchosen_spec()
    if spec is None and isinstance(guess_chunkmanager(named), CubedManager):
        spec = spec_from_config(config)
    if options_of(spec):
        return Manager(spec)
    if spec is not None and _is_named(named):
        raise ValueError(
            "The chunk manager is torchcubed's, but the Spec in from_array_kwargs is plain "
            "Cubed's: give it array_namespace=torchcubed, or pass chunked_array_type='cubed'"
        )
    return named


def _asks_for_ours(options: dict[str, Any]) -> bool:
    spec = (options.get("from_array_kwargs") or {}).get("spec")
    return options_of(spec) is not None or _is_named(options.get("chunked_array_type"))


@hook("xarray.core.dataset:Dataset.chunk", "self, chunks, ...")
@hook("xarray.namedarray.core:NamedArray.chunk", "self, chunks, ...")
def chunk(original: Original, held: Any, /, *args: Any, **options: Any) -> Any:
    if isinstance(held, NamedArray) and wraps_ours(held._data):
        bare = held._replace(data=magnitude_of(held._data)).chunk(*args, **options)
        return bare._replace(data=in_units_of(held._data, bare._data))
    if len(args) <= 1:
        named, given = options.get("chunked_array_type"), options.get("from_array_kwargs")
        options["chunked_array_type"] = chosen(named, given, *map(magnitude_of, arrays_in(held)))
        data = held._data if isinstance(held, NamedArray) else None
        manager = options["chunked_array_type"]
        if is_ours(data) and isinstance(guess_chunkmanager(manager), DaskManager):
            held = on_dask(held)
        elif isinstance(manager, Manager) and is_sparse(getattr(data, "_meta", data)):
            # Only Dask has sparse chunks.
            options |= {"chunked_array_type": "dask", "from_array_kwargs": {}}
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
    opened = original(*args, **({"chunks": {}} if _asks_for_ours(options) else {}) | options)
    counter, path = _files_opened.get(), args[0] if args else None
    is_file = isinstance(path, str | os.PathLike) and os.path.isfile(path)
    if counter and is_file and next(counter) > _MOST_OPEN_FILES:
        _close_for_now(opened)
    return opened


def _close_for_now(dataset: Any) -> None:
    """An open netCDF-4 file takes about 1 MB. If its library is needed, xarray opens it again."""
    store = getattr(dataset._close, "__self__", None)
    if isinstance(store, NetCDF4DataStore | H5NetCDFStore):
        store.close()


@hook("xarray.backends.api:open_mfdataset", "paths, ...")
def open_many(original: Original, /, *args: Any, **options: Any) -> Any:
    """`parallel=True` would send the opened datasets through Dask."""
    named, given = options.get("chunked_array_type"), options.get("from_array_kwargs")
    if not isinstance(chosen(named, given), Manager):
        return original(*args, **options)
    token = _files_opened.set(itertools.count(1))
    try:
        return original(*args, **options | {"parallel": False})
    finally:
        _files_opened.reset(token)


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
    if wraps_ours(other._data):  # in memory and on Dask too, the result has no units
        other = other._replace(data=magnitude_of(other._data))
    is_asked = manager is not None or from_array_kwargs or (chunks is not None and is_switched_on())
    if is_ours(other._data) or is_asked:
        manager = chosen(manager, from_array_kwargs, other)
    if isinstance(manager, Manager) and isinstance(chunks, dict):
        chunks = tuple(chunks.get(dim, -1) for dim in other.dims)
    return original(other, fill_value, dtype, chunks, manager, from_array_kwargs)


@hook("xarray.core.groupby:GroupBy._binary_op", "self, other, f, reflexive")
def grouped_arithmetic(original: Original, grouped: Any, other: Any, *args: Any, **kw: Any) -> Any:
    """xarray chunks an operand that is in memory, and nothing tells it whose chunks to use."""
    spec = spec_in(grouped._original_obj)
    if (ours := without_dask(other, spec)) is not other:
        other = ours.unify_chunks()  # Dask and torchcubed chunk the groups differently
    if spec is not None and isinstance(other, xr.DataArray | xr.Dataset) and not other.chunks:
        other = other.chunk(chunked_array_type=Manager(spec))
    return original(grouped, other, *args, **kw)
