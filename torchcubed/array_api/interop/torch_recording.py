"""The calls of torch that join a task's graph: on floats, they mean what NumPy's do."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torchcubed.array_api.array import Array

Function = Callable[..., Any]

_SAME_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan "
    "log log10 log1p log2 negative reciprocal sin sinh sqrt square tan tanh trunc"
)
_SAME_BINARY = "add subtract multiply divide true_divide pow maximum minimum hypot atan2 fmax fmin"
_RENAMED = {"sub": "subtract", "mul": "multiply", "div": "divide", "eq": "equal", "ne": "not_equal"}
_RENAMED |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


def _clamp(x: Array, min: Any = -math.inf, max: Any = math.inf) -> Array:
    return np.minimum(np.maximum(x, min), max)  # type: ignore[return-value]


def _reduction(function: Function) -> Function:
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim)


# Each with the most positional arguments that it takes, and its keywords.
_TABLE: dict[str, tuple[Function, int, set[str]]] = {
    **{name: (getattr(np, name), 1, set()) for name in _SAME_UNARY.split()},
    **{name: (getattr(np, name), 2, set()) for name in _SAME_BINARY.split()},
    **{name: (getattr(np, ours), 2, set()) for name, ours in _RENAMED.items()},
    **{
        name: (_reduction(getattr(np, name)), 3, {"dim", "keepdim"})
        for name in ("sum", "mean", "amax", "amin")
    },
    "neg": (np.negative, 1, set()),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1, set()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1, set()),
    "relu": (lambda x, inplace=False: np.maximum(x, 0), 1, {"inplace"}),
    "clamp": (_clamp, 3, {"min", "max"}),
    "clip": (_clamp, 3, {"min", "max"}),
    "where": (np.where, 3, set()),
}


def recorded_form(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
    """Our function that records this call of torch's, or None if their results might differ."""
    function, most, keywords = _TABLE.get(name, (None, 0, set()))
    if not 0 < len(args) <= most or not kwargs.keys() <= keywords or type(args[0]) is not Array:
        return None
    operands = [*args, *kwargs.values()]
    if name == "where":
        operands = operands[1:] if len(args) == 3 and args[0].dtype == bool else []
    dtypes = {each.dtype for each in operands if type(each) is Array and each.size}
    is_plain = all(type(each) in (Array, int, float, bool) for each in operands)
    is_float = dtypes in ({np.dtype("float32")}, {np.dtype("float64")})
    return function if is_plain and is_float else None
