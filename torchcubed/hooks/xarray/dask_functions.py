"""Under `chunk_manager="torchcubed"`, `dask.array`'s functions of our arrays are `lazy`'s.

Nothing in Dask is changed until that option is first set. From then on a function looks at the
option and at its arguments, and any other call reaches Dask as before.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import xarray as xr

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.replacing import replace_function, when_imported
from torchcubed.hooks.xarray.choosing import is_switched_on
from torchcubed.hooks.xarray.recognising import holds_ours, is_ours
from torchcubed.lazy.dask import methods
from torchcubed.lazy.dispatch.binding import Function, bound, lazy_function, translated
from torchcubed.lazy.dispatch.results import delivered, lazies_in, replaced

Original = Callable[..., Any]


def _cholesky(a: Any, lower: bool = False) -> Any:
    return lazy.linalg.cholesky(a, upper=not lower)


def _svd(a: Any, coerce_signs: bool = True, full_matrices: bool = False) -> Any:
    """Dask's is reduced, and turns each row of `v` so that its sum is not negative."""
    u, s, v = lazy.linalg.svd(a, full_matrices=full_matrices)
    if not coerce_signs or full_matrices:
        return u, s, v
    signs = lazy.where(lazy.real(v.sum(axis=-1)) >= 0, 1, -1).astype(v.dtype)
    return u * signs[..., None, :], s, v * signs[..., None]


# These take other arguments than their namesakes do.
_ADAPTED: dict[str, Function] = {
    "map_blocks": methods.map_blocks,
    "map_overlap": methods.map_overlap,
    "store": methods.store,
    "to_zarr": methods.to_zarr,
    "cholesky": _cholesky,
    "svd": _svd,
    "where": lazy.where,
}


# The lengths of their results depend on the values, which `lazy`'s would compute at once.
_LEFT_TO_DASK = ("argwhere", "bincount", "compress", "extract", "flatnonzero", "nonzero", "unique")


def namesakes(dask_array: ModuleType) -> Iterator[tuple[ModuleType, str, Function]]:
    """Each function of `dask.array` that has a lazy form: its module, its name and that form."""
    chapters = {dask_array: "", dask_array.linalg: "linalg", dask_array.fft: "fft"}
    chapters[dask_array.lib.stride_tricks] = ""
    for module, chapter in chapters.items():
        for name, theirs in list(vars(module).items()):
            is_dasks = inspect.isfunction(theirs) and theirs.__code__.co_filename.startswith(
                dask_array.__path__[0]
            )
            ours = _ADAPTED.get(name) or lazy_function(name, chapter)
            if is_dasks and ours is not None and name != "from_array":
                yield module, name, ours


def _unlabelled(value: Any) -> Any:
    """Dask's functions take a DataArray for the array that it holds."""
    if type(value) in (list, tuple):
        return type(value)(map(_unlabelled, value))
    return value.data if isinstance(value, xr.DataArray) and holds_ours(value.variable) else value


def _route(name: str, ours: Function, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if not is_switched_on():
        return original(*args, **kwargs)
    if name not in _ADAPTED:
        args = _unlabelled(args)
    if not any(map(is_ours, lazies_in((args, kwargs)))):
        return original(*args, **kwargs)
    if name in _LEFT_TO_DASK:
        args, kwargs = replaced((args, kwargs), methods.as_dask)
        call = None
    elif name in _ADAPTED:
        # Dask still takes `map_overlap(x, func, depth)`, and passes that on in the present order.
        is_old_order = name == "map_overlap" and args and not callable(args[0])
        call = None if is_old_order else bound(ours, args, kwargs)
    else:
        call = translated(original, ours, args, kwargs)
    if call is None:
        return original(*args, **kwargs)
    return call() if call.out is None else delivered(call(), call.out, casting="unsafe")


def _route_all(dask_array: ModuleType) -> None:
    done = set()
    for module, name, ours in namesakes(dask_array):
        theirs, route = getattr(module, name), functools.partial(_route, name, ours)
        if theirs.__closure__:  # its code cannot be exchanged
            setattr(module, name, functools.wraps(theirs)(functools.partial(route, theirs)))
        elif theirs not in done:
            done.add(theirs)
            replace_function(theirs, route)


@functools.cache
def _install() -> None:
    when_imported("dask.array", _route_all)


@hook("xarray.core.options:set_options._apply_update", "self, options_dict")
def set_options(original: Original, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    if is_switched_on():
        _install()


if is_switched_on():  # before torchcubed was imported
    _install()
