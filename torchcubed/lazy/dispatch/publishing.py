"""What holds for every public function: its results are views where NumPy's are, and else new.

So a function may return its operand, or a slice of it, wherever the values are the same.
"""

import functools
import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Call, Function
from torchcubed.lazy.dispatch.masked_calls import call_with_missing, has_missing
from torchcubed.lazy.dispatch.results import detached, lazies_in, replaced
from torchcubed.lazy.dispatch.view_calls import RULES, with_plain_order
from torchcubed.lazy.write_through import snapshot, tied

# These have one result for each argument.
_OF_EACH = ("atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays")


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
    if name in ("ravel", "reshape"):
        call = with_plain_order(call)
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


def _as_view(call: Call, base: Any, result: Lazy) -> Lazy:
    result = snapshot(result)
    has_base = isinstance(base, CoreArray) and result.size
    view = RULES[call.function.__name__](call, base, result) if has_base else None
    return result if view is None else tied(result, base, view)
