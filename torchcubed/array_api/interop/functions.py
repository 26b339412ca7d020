"""NumPy's functions on an Array: one table, and NumPy itself for whatever is not in it.

An entry takes NumPy's arguments, with NumPy's defaults, but only those that it honours. A call
with any other argument goes to NumPy. So does one that an entry refuses, with the reason reported.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from torchcubed.array_api.array import Array, extend_array, is_plain_numpy, node_of, overwrite
from torchcubed.array_api.interop import algebra, numerics, ordering, reductions, shapes
from torchcubed.array_api.interop.fallback import (
    NOT_IMPLEMENTED,
    OTHER_LIBRARY,
    REFUSALS,
    fall_back,
    reason_for,
)
from torchcubed.array_api.operands import NeedsNumpy
from torchcubed.array_api.rules.calls import GENERIC_FUNCTIONS, is_default, signature_of, takes

Function = Callable[..., Any]

IMPLEMENTATIONS: dict[Function, Function] = {
    **{getattr(np, name): getattr(np, name).__wrapped__ for name in GENERIC_FUNCTIONS.split()},
    **algebra.FUNCTIONS,
    **numerics.FUNCTIONS,
    **ordering.FUNCTIONS,
    **reductions.FUNCTIONS,
    **shapes.FUNCTIONS,
}


def call_function(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    reason = NOT_IMPLEMENTED
    if implementation := IMPLEMENTATIONS.get(function):
        given = dict(kwargs and _without_defaults(function, kwargs))
        out = given.pop("out", None)
        try:
            if not takes(implementation, len(args), tuple(given)):
                reason = "torchcubed lacks these arguments"
            elif out is None:
                return implementation(*args, **given)
            else:
                return _stored(out, implementation, args, given)
        except REFUSALS as error:
            reason = reason_for(error)
    # Without its dispatcher, which an Array inside an unusual container would bring back here.
    plain = getattr(function, "__wrapped__", function)
    return fall_back(_name(function), reason, plain, args, kwargs)


def _name(function: Function) -> str:
    return f"{function.__module__}.{function.__name__}"


def _without_defaults(function: Function, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(function)
    return {
        name: value
        for name, value in kwargs.items()
        if not is_default(value, defaults.get(name, inspect.Parameter.empty))
    }


@cache
def _defaults(function: Function) -> dict[str, Any]:
    parameters = signature_of(function).parameters
    return {"out": None} | {name: each.default for name, each in parameters.items()}


def _stored(out: Any, implementation: Function, args: Any, kwargs: dict[str, Any]) -> Array:
    if type(out) is not Array:
        raise NeedsNumpy("out= is not a torchcubed array")
    result = implementation(*args, **kwargs)
    if type(result) is not Array or (result.shape, result.dtype) != (out.shape, out.dtype):
        raise NeedsNumpy("out= differs from the result in its shape or dtype")
    overwrite(out, node_of(result))
    return out


@extend_array
class _Protocol:
    def __array_function__(
        self, function: Function, types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        for each in types:
            if each is not Array and not is_plain_numpy(each):
                return fall_back(_name(function), OTHER_LIBRARY, function, args, kwargs)
        return call_function(function, args, kwargs)
