"""What holds for every public function: its results are views where NumPy's are, and else new.

So a function may return its operand, or a slice of it, wherever the values are the same.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dask.recognising import adopted, holds_dasks
from torchcubed.lazy.dispatch.binding import Call, Function
from torchcubed.lazy.dispatch.masked_calls import call_with_missing, has_missing
from torchcubed.lazy.dispatch.results import detached, lazies_in, replaced
from torchcubed.lazy.dispatch.view_calls import RULES, with_plain_order
from torchcubed.lazy.operands import spec_of
from torchcubed.lazy.write_through import snapshot, tied

# These have one result for each argument.
_OF_EACH = ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays")
# The packages whose arrays are on disk, and the functions that are told how to cut such an array.
_STORING = ("h5netcdf", "h5py", "netCDF4", "zarr")
_OPENING = ("array", "asarray", "from_array", "from_zarr")
# These make a lazy array of Dask's themselves, in the chunks that they are asked for.
_CHUNKING = ("array", "asarray", "from_array")


def publish(module: ModuleType, names: Iterable[str]) -> None:
    """Replace a namespace's functions by their public forms."""
    for name in names:
        function = getattr(module, name)
        if inspect.isfunction(function) and function.__module__.startswith("torchcubed.lazy"):
            public = published(function)
            public.__module__, public.__qualname__ = module.__name__, name  # for pickle
            setattr(module, name, public)


def published(function: Function) -> Function:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        return result_of(Call(function, args, kwargs))

    return public


def result_of(call: Call) -> Any:
    name = call.function.__name__
    call = _with_sources(call)
    if name in ("ravel", "reshape"):
        call = with_plain_order(call)
    if holds_dasks((call.args, call.kwargs)) and name not in _CHUNKING:
        call = _with_dask_sources(call)
    arguments = call.args, call.kwargs
    result = call_with_missing(call) if has_missing(call) else call()
    if name in RULES:
        bases = list(lazies_in(arguments))
        if name in _OF_EACH and isinstance(result, tuple):
            return tuple(map(functools.partial(_as_view, call), call.args, result))
        # An array that is split may have lazy positions, but a product of several is no view.
        if bases and (len(bases) == 1 or name.endswith("split")):
            return replaced(result, functools.partial(_as_view, call, bases[0]))
    may_be_same = (name in ("asarray", "from_dlpack") and not call.kwargs.get("copy")) or (
        name in ("array", "astype") and not call.kwargs.get("copy", True)
    )
    return result if may_be_same else detached(result, arguments)


def _with_sources(call: Call) -> Call:
    """The call with a lazy array for each one on disk, which NumPy would load whole."""
    name, given = call.function.__name__, (*call.args, *call.kwargs.values())
    if name in _OPENING or not _holds_stored(given):
        return call
    spec = spec_of(*lazies_in(given))

    def opened(value: Any) -> Any:
        if not _holds_stored([value]):
            return value
        if isinstance(value, list | tuple):
            return type(value)(map(opened, value))
        return lazy.from_array(value, spec=spec)

    # What goes with a user's function is mostly meant for that function, as it is.
    has_function = any(callable(x) and not isinstance(x, type | np.ufunc) for x in given)
    if has_function:
        return call._replace(args=opened(call.args)) if name == "apply_gufunc" else call
    kwargs = {key: opened(value) for key, value in call.kwargs.items()}
    return call._replace(args=opened(call.args), kwargs=kwargs)


def _holds_stored(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if any(each.__module__.split(".")[0] in _STORING and hasattr(each, "ndim") for each in kinds):
        return True
    nests = (each for each in values if type(each) in (list, tuple))
    return not kinds.isdisjoint((list, tuple)) and any(map(_holds_stored, nests))


def _with_dask_sources(call: Call) -> Call:
    spec = call.kwargs.get("spec") or spec_of(*lazies_in((call.args, call.kwargs)))
    return call._replace(args=adopted(call.args, spec), kwargs=adopted(call.kwargs, spec))


def _as_view(call: Call, base: Any, result: Lazy) -> Lazy:
    result = snapshot(result)
    has_base = isinstance(base, CoreArray) and result.size
    view = RULES[call.function.__name__](call, base, result) if has_base else None
    return result if view is None else tied(result, base, view)
