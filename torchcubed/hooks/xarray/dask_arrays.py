"""xarray objects that hold our arrays are Dask's collections, yet xarray keeps to our manager."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import xarray as xr
from xarray.core.indexing import ImplicitToExplicitIndexingAdapter
from xarray.namedarray.core import NamedArray

from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray import reading
from torchcubed.hooks.xarray.recognising import arrays_in, is_ours
from torchcubed.lazy.dask.methods import as_dask
from torchcubed.lazy.dask.recognising import OPENERS, adopted, is_dasks
from torchcubed.lazy.sparse_operands import is_sparse

Original = Callable[..., Any]
_NAMED_ARRAY = "xarray.namedarray.core:NamedArray"

OPENERS[ImplicitToExplicitIndexingAdapter] = reading.lazily


def without_dask(held: Any, spec: Any) -> Any:
    """An xarray object, or a copy of it in which each of Dask's dense arrays has become ours."""
    if spec is None or not any(map(_is_dasks_dense, arrays_in(held))):
        return held
    if isinstance(held, list | tuple):
        return type(held)(without_dask(each, spec) for each in held)
    if isinstance(held, NamedArray):
        return held._replace(data=adopted(held._data, spec))
    if is_dasks(held):
        return adopted(held, spec)
    held = held.copy(deep=False)
    if isinstance(held, xr.DataArray):
        variables = [held.variable, *held.coords.variables.values()]
    else:
        nodes = held.subtree if isinstance(held, xr.DataTree) else [held]
        variables = [each for node in nodes for each in node.variables.values()]
    for variable in variables:
        variable._data = without_dask(variable._data, spec)
    return held


def _is_dasks_dense(data: Any) -> bool:
    """Sparse weights stay Dask's until they are multiplied: a transposition of ours is dense."""
    return is_dasks(data) and not is_sparse(data._meta)


def on_dask(variable: Any) -> Any:
    """A variable of ours as one that holds a real Dask array."""
    return variable._replace(data=as_dask(variable._data))


@hook("xarray.convert:to_iris", "dataarray")
def to_iris(original: Original, dataarray: Any) -> Any:
    """A cube is lazy only with Dask's masked chunks."""
    if is_ours(dataarray.variable._data) and importlib.util.find_spec("dask"):
        dataarray = dataarray._replace(on_dask(dataarray.variable))
    return original(dataarray)


@hook("xarray.namedarray.utils:is_dask_collection", "x")
def is_dask_collection(original: Original, x: Any) -> bool:
    """For a Dask collection, xarray would call `dask.array`'s functions."""
    return not is_ours(x) and original(x)


def _of_the_array(name: str, original: Original, variable: Any) -> Any:
    return getattr(variable._data, name)() if is_ours(variable._data) else original(variable)


def _attribute(name: str, original: Original, variable: Any) -> Any:
    return getattr(variable._data, name) if is_ours(variable._data) else original(variable)


def _finishing(name: str, original: Original, variable: Any) -> Any:
    if not is_ours(variable._data):
        return original(variable)
    finish, arguments = getattr(variable._data, name)()
    return variable._dask_finalize, (finish, *arguments)


for _replacement, _names in (
    (_of_the_array, ("__dask_graph__", "__dask_keys__", "__dask_layers__")),
    (_attribute, ("__dask_optimize__", "__dask_scheduler__")),
    (_finishing, ("__dask_postcompute__", "__dask_postpersist__")),
):
    for _name in _names:
        hook(f"{_NAMED_ARRAY}.{_name}", "self")(partial(_replacement, _name))
