"""NumPy's functions on lazy arrays: each goes to the lazy function of its name."""

import sys
from typing import Any

import numpy as np
import torch

from torchcubed import lazy
from torchcubed.array_api.array import Array
from torchcubed.array_api.rules.calls import GENERIC_FUNCTIONS
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.dask.recognising import is_dasks_class
from torchcubed.lazy.dispatch.binding import Function, lazy_function, translated
from torchcubed.lazy.dispatch.results import call_on_values, delivered, lazies_in
from torchcubed.lazy.dispatch.view_calls import shares_memory
from torchcubed.lazy.sparse_operands import is_sparse_class

_CHAPTERS = {"numpy": "", "numpy.fft": "fft", "numpy.linalg": "linalg"}
_CHAPTERS["numpy.lib.stride_tricks"] = ""
_GENERIC = (*GENERIC_FUNCTIONS.split(), "tril_indices_from", "triu_indices_from")
_OTHER_NAMES = {"amax": "max", "amin": "min"}
# These change their first argument.
_WRITERS: set[Function] = {np.copyto, np.fill_diagonal, np.nan_to_num, np.place, np.put}
_WRITERS |= {np.put_along_axis, np.putmask}


def is_plain(kind: type) -> bool:
    """Whether an array of this class holds nothing but values: no mask, labels or units."""
    is_known = issubclass(kind, Array | CoreArray | torch.Tensor) or is_dasks_class(kind)
    return is_known or is_sparse_class(kind) or kind in (np.ndarray, np.memmap)


def call_function(function: Function, args: Any, kwargs: dict[str, Any], plain: bool = True) -> Any:
    """`plain` is false if NumPy must see the other arguments for itself, as for masked arrays."""
    ours = _lazy_form(function) if plain else None
    if call := ours and translated(function, ours, args, kwargs):
        result = call()
        return result if call.out is None else delivered(result, call.out, casting="unsafe")
    if function.__module__ == "numpy" and function.__name__ in _GENERIC:
        return function.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]
    written = [*args, *kwargs.values()][0] if function in _WRITERS else ()
    name = f"{function.__module__}.{function.__name__}"
    # Without its dispatcher, which a lazy array in an unusual container would bring back here.
    direct = getattr(function, "__wrapped__", function) if plain else function
    return call_on_values(name, direct, args, kwargs, written)


def _lazy_form(function: Function) -> Function | None:
    if function in _OWN:
        return _OWN[function]
    module, name = function.__module__, function.__name__
    if module not in _CHAPTERS or getattr(sys.modules[module], name, None) is not function:
        return None
    return lazy_function(_OTHER_NAMES.get(name, name), _CHAPTERS[module])


def _copy_to(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if type(src) in (int, float, complex):
        src = np.asarray(src, np.result_type(dst.dtype, src))
    is_lazy = next(lazies_in(src), None) is not None
    delivered(lazy.asarray(src) if is_lazy else np.asarray(src), dst, where, casting)


def _shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    return shares_memory(a, b)


def _may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    return shares_memory(a, b, np.may_share_memory)


_OWN: dict[Function, Function] = {
    np.copyto: _copy_to,
    np.may_share_memory: _may_share_memory,
    np.shares_memory: _shares_memory,
}
