"""The reductions of whole axes, with the signatures of NumPy, the standard and Cubed."""

from collections.abc import Callable
from typing import Any

from torchcubed.array_api.operands import Axis
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.reductions.along import reduce_by

Function = Callable[..., Lazy]

# For docstrings: a summary, and the answers along the first axis of [[1, 6], [3, nan]], without
# and with skipping NaN.
_EXAMPLES = {
    "sum": ("The sum", "[4.0, nan]", "[4.0, 6.0]"),
    "prod": ("The product", "[3.0, nan]", "[3.0, 6.0]"),
    "max": ("The greatest value", "[3.0, nan]", "[3.0, 6.0]"),
    "min": ("The least value", "[1.0, nan]", "[1.0, 6.0]"),
    "any": ("Whether any value is true", "[True, True]"),
    "all": ("Whether every value is true", "[True, True]"),
    "count_nonzero": ("The number of values that are not zero", "[2, 2]"),
    "mean": ("The mean", "[2.0, nan]", "[2.0, 6.0]"),
    "var": ("The variance", "[1.0, nan]", "[1.0, 0.0]"),
    "std": ("The standard deviation", "[1.0, nan]", "[1.0, 0.0]"),
    "argmax": ("The first position of the greatest value", "[1, 1]", "[1, 0]"),
    "argmin": ("The first position of the least value", "[0, 1]", "[0, 0]"),
}


def _published(name: str, function: Function) -> Function:
    summary, *answers = _EXAMPLES[name.removeprefix("nan")]
    skips = name.startswith("nan")
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""{summary} along axes{", skipping NaN" * skips}.

    >>> x = cubed.asarray([[1, 6], [3, np.nan]], chunks=1, spec=spec)
    >>> torchcubed.lazy.{name}(x, axis=0).compute().tolist()
    {answers[skips]}
    """
    return function


def _total(name: str) -> Function:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
        split_every: Any = None,
        device: Any = None,  # Cubed takes it to choose a default dtype, which is the same on all
    ) -> Lazy:
        options = {"dtype": dtype, "initial": initial, "where": where}
        return reduce_by(name, a, axis, keepdims, split_every, **options)

    return _published(name, function)


def _extreme(name: str) -> Function:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
        split_every: Any = None,
    ) -> Lazy:
        return reduce_by(name, a, axis, keepdims, split_every, initial=initial, where=where)

    return _published(name, function)


def _logical(name: str) -> Function:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        where: Any = True,
        split_every: Any = None,
    ) -> Lazy:
        return reduce_by(name, a, axis, keepdims, split_every, where=where)

    return _published(name, function)


def _plain(name: str) -> Function:
    def function(
        a: Any, axis: Axis = None, *, keepdims: bool = False, split_every: Any = None
    ) -> Lazy:
        return reduce_by(name, a, axis, keepdims, split_every)

    return _published(name, function)


def _mean(name: str) -> Function:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        where: Any = True,
        split_every: Any = None,
    ) -> Lazy:
        return reduce_by(name, a, axis, keepdims, split_every, dtype=dtype, where=where)

    return _published(name, function)


def _spread(name: str) -> Function:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        where: Any = True,
        correction: float | None = None,
        split_every: Any = None,
    ) -> Lazy:
        if correction is not None and ddof:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        options = {"dtype": dtype, "where": where, "ddof": correction or ddof}
        return reduce_by(name, a, axis, keepdims, split_every, **options)

    return _published(name, function)


sum, prod, nansum, nanprod = map(_total, ("sum", "prod", "nansum", "nanprod"))
max, min, nanmax, nanmin = map(_extreme, ("max", "min", "nanmax", "nanmin"))
amax, amin = max, min
any, all = map(_logical, ("any", "all"))
mean, nanmean = map(_mean, ("mean", "nanmean"))
var, std, nanvar, nanstd = map(_spread, ("var", "std", "nanvar", "nanstd"))
argmax, argmin, nanargmax, nanargmin = map(_plain, ("argmax", "argmin", "nanargmax", "nanargmin"))
count_nonzero = _plain("count_nonzero")
