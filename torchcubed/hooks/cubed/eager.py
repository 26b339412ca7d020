"""The top-level namespace on lazy arrays: it computes at once, through a plan, and gives Arrays."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

from torchcubed import array_api
from torchcubed.array_api.result import as_result
from torchcubed.lazy.dispatch.binding import Function, bound, lazy_function
from torchcubed.lazy.dispatch.results import computed, lazies_in, warn_if_large
from torchcubed.plan.options import options_of

# These read only a dtype, or are asked for all the values.
_AS_THEY_ARE = ("asarray", "can_cast", "finfo", "from_dlpack", "iinfo", "isdtype", "result_type")


def install() -> None:
    top = sys.modules["torchcubed"]
    _serve(top, array_api, "")
    for chapter in ("fft", "linalg"):
        source = getattr(array_api, chapter)
        module = ModuleType(f"torchcubed.{chapter}", source.__doc__)
        vars(module).update({name: getattr(source, name) for name in (*source.__all__, "__all__")})
        _serve(module, source, chapter)
        sys.modules[module.__name__] = module
        setattr(top, chapter, module)


def _serve(module: ModuleType, source: ModuleType, chapter: str) -> None:
    for name in source.__all__:
        function = getattr(source, name)
        if inspect.isfunction(function) and name not in _AS_THEY_ARE:
            served = _through_a_plan(function, name, chapter)
            served.__module__, served.__qualname__ = module.__name__, name
            setattr(module, name, served)


def _through_a_plan(function: Function, name: str, chapter: str) -> Function:
    @functools.wraps(function)
    def served(*args: Any, **kwargs: Any) -> Any:
        if not any(options_of(x.spec) for x in lazies_in((args, kwargs))):
            return function(*args, **kwargs)
        if call := bound(lazy_function(name, chapter), args, kwargs):
            return computed(call())
        warn_if_large(f"torchcubed.{name}", (args, kwargs))
        args, kwargs = computed((args, kwargs))
        return as_result(function(*args, **kwargs))

    return served
