"""Calls on masked arrays. What is masked is NaN, and a reduction leaves it out.

A comparison's result cannot hold NaN, so it has a second lazy array beside it, as its mask.
"""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Call, Function, signature_of
from torchcubed.lazy.dispatch.results import lazies_in, replaced
from torchcubed.lazy.dispatch.view_calls import RULES
from torchcubed.lazy.elements.applying import FUNCTIONS
from torchcubed.lazy.operands import spec_of
from torchcubed.lazy.write_through import is_masked, snapshot

_SKIPPING = "argmax argmin cumprod cumsum max mean median min percentile prod quantile std sum var"
# What a missing value counts as, where NaN would count as true.
_NEUTRAL = {"all": 1, "any": 0, "count_nonzero": 0, "nonzero": 0}
# What a missing value counts as in a total, so that a count stays an integer.
_NEUTRAL_IN_TOTALS = {"sum": 0, "prod": 1}
# Functions whose results are masked wherever an operand is. `isnan` is not one: it shows the mask.
_ELEMENTWISE = {"apply_ufunc", "astype", "isclose", *FUNCTIONS}
_TESTS = ("isfinite", "isnan", "isnat")
# Functions that move elements, and so move the mask in the same way.
_MOVING = {"asarray", "copy", "rechunk", "roll", "take", *RULES}
# These take a masked array as it is: to convert it, or to write to it.
_AWARE = ("from_array", "put_along_axis")


def has_missing(call: Call) -> bool:
    named = (call.kwargs[key] for key in _own_keywords(call))
    is_found = any(is_masked(x) or _is_numpys(x) for x in _operands((*call.args, *named)))
    return is_found and call.function.__name__ not in _AWARE


def _own_keywords(call: Call) -> set[str]:
    """The keywords that the function itself takes. The rest go to a user's function unchanged."""
    return call.kwargs.keys() & signature_of(call.function).parameters if call.kwargs else set()


def _operands(values: Any) -> Iterator[Any]:
    for each in values:
        is_arrays = isinstance(each, list | tuple) and each and not np.isscalar(each[0])
        yield from _operands(each) if is_arrays else (each,)


def _is_numpys(x: Any) -> bool:
    return isinstance(x, np.ma.MaskedArray) and x.dtype.kind in "iufcmM" and np.ma.is_masked(x)


def with_nan(value: Any, **placing: Any) -> Any:
    """The same nest of lists and tuples, in which NumPy's masked arrays are lazy ones."""
    if type(value) in (list, tuple):
        return type(value)(with_nan(each, **placing) for each in value)
    return lazy.from_array(value, **placing) if _is_numpys(value) else value


def call_with_missing(call: Call) -> Any:
    function, name = call.function, call.function.__name__
    placing = {"spec": call.kwargs.get("spec") or spec_of(*lazies_in((call.args, call.kwargs)))}
    if name in ("array", "asarray"):
        placing["chunks"] = call.kwargs.get("chunks", "auto")
    args = with_nan(call.args, **placing)
    kwargs = call.kwargs | {k: with_nan(call.kwargs[k], **placing) for k in _own_keywords(call)}
    masked = [x for x in lazies_in((args, kwargs)) if is_masked(x)]
    given = signature_of(function).bind(*args, **kwargs).arguments
    x, kind = next(iter(given.values())), type(masked[0])
    if name == "set_item":
        _check_cast(x.dtype)
    elif (
        name in ("array", "asarray", "astype")
        and given.get("dtype") is not None
        and _has_nan(masked[0])
    ):
        _check_cast(any_dtype(given["dtype"]))

    def on(first: Any, function: Function = function) -> Any:
        """The call on plain arrays, with `first` in place of its first argument."""
        plain, named = replaced((args, kwargs), lambda a: first if a is x else unmasked(a))
        return function(*plain, **named)

    neutral = _NEUTRAL if not is_masked(x) or _has_nan(x) else _NEUTRAL | _NEUTRAL_IN_TOTALS
    if is_masked(x) and name in neutral:
        return on(filled(x, x.dtype.type(neutral[name])))
    if is_masked(x) and name in _SKIPPING.split() and x.dtype.kind not in "mM":
        result = on(filled(x, np.nan), getattr(lazy, f"nan{name}"))
        if name in ("sum", "prod"):
            along = {key: given[key] for key in ("axis", "keepdims") if key in given}
            result = _missing_where(lazy.all(mask_of(x), **along), result)
        elif name in ("cumsum", "cumprod"):
            result = _missing_where(lazy.reshape(mask_of(x), result.shape), result)
        return _of_class(result, kind) if _has_nan(result) else result
    result = on(unmasked(x))
    is_test = (x.__name__ if isinstance(x, np.ufunc) else name) in _TESTS
    if name in _ELEMENTWISE and not is_test:
        mask = reduce(operator.or_, map(mask_of, masked))
        return replaced(result, lambda a: _masked_by(lazy.broadcast_to(mask, a.shape), a, kind))
    if name in _MOVING and is_masked(x) and not _has_nan(x) and isinstance(result, CoreArray):
        return _masked_by(lazy.astype(on(mask_of(x)), bool), result, kind)
    return replaced(result, lambda a: _of_class(a, kind) if _has_nan(a) else a)


def unmasked(x: Any) -> Any:
    """The same values, in which NaN is a number like any other."""
    return _of_class(x, type(x).__mro__[1]) if is_masked(x) else x


def mask_of(x: Lazy) -> Lazy:
    if _has_nan(x):
        return lazy.isnan(unmasked(x))
    return snapshot(x._mask) if hasattr(x, "_mask") else lazy.zeros_like(unmasked(x), bool)


def filled(x: Lazy, value: Any) -> Lazy:
    return lazy.where(mask_of(x), value, unmasked(x))


def _has_nan(x: Lazy) -> bool:
    return x.dtype.kind in "fcmM"


def _masked_by(mask: Lazy, x: Lazy, kind: type) -> Lazy:
    result = _of_class(_missing_where(mask, x), kind)
    if not _has_nan(x):
        vars(result)["_mask"] = snapshot(mask)
    return result


def _missing_where(mask: Lazy, x: Lazy) -> Lazy:
    return lazy.where(mask, np.nan, x) if x.dtype.kind in "fc" else x


def _of_class(x: Lazy, kind: type) -> Lazy:
    x = snapshot(x)
    x.__class__ = kind
    x.__dict__.pop("_mask", None)
    return x


def _check_cast(dtype: np.dtype[Any]) -> None:
    if dtype.kind in "biu":
        raise TypeError(
            f"{dtype} has no NaN to stand for masked values: replace them first, by x.filled(0)"
        )
