"""Keeping xarray from importing, for a job on torchcubed's arrays, what only other arrays need."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from xarray.namedarray.daskmanager import DaskManager

from torchcubed._imports import collector_paused, postponed
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import holds_ours

_GROUPBY = "xarray.core.groupby:GroupBy"


@hook("xarray.namedarray.daskmanager:DaskManager.__init__", "self")
def dask_manager(original: Callable[..., None], manager: DaskManager, /) -> None:
    """xarray makes every manager to choose one, and Dask's imports `dask.array` and SciPy."""
    if "dask.array" in sys.modules or not importlib.util.find_spec("dask"):
        original(manager)


class _DasksArrayClass:
    """The `array_cls` of a manager that was made before `dask.array` was imported."""

    def __get__(self, manager: DaskManager | None, owner: type) -> Any:
        return self if manager is None else importlib.import_module("dask.array").Array


DaskManager.array_cls = _DasksArrayClass()  # type: ignore[assignment]


@hook("xarray.namedarray.pycompat:array_type", "mod")
def array_type(original: Callable[..., Any], /, mod: str) -> Any:
    """xarray imports a library to ask whether an array is of its class. Before that, none is."""
    return original(mod) if {"dask": "dask.array"}.get(mod, mod) in sys.modules else ()


@hook(f"{_GROUPBY}._flox_reduce", "self, dim, keep_attrs, **kwargs")
@hook(f"{_GROUPBY}._flox_scan", "self, dim, ...")
def with_flox(original: Callable[..., Any], grouped: Any, /, *args: Any, **kwargs: Any) -> Any:
    """flox imports its engines, and they import numba. torchcubed's groups use none of them."""
    if "flox" not in sys.modules and holds_ours(grouped._original_obj):
        with collector_paused(), postponed("numbagg", "numpy_groupies"):
            importlib.import_module("flox")
    return original(grouped, *args, **kwargs)
