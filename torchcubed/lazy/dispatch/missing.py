"""Calls on masked arrays. What is masked is NaN, and a reduction leaves it out."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Call, signature_of
from torchcubed.lazy.dispatch.results import lazies_in, replaced
from torchcubed.lazy.operands import spec_of
from torchcubed.lazy.sharing import is_masked, snapshot

_SKIPPING = "argmax argmin cumprod cumsum max mean median min percentile prod quantile std sum var"
# What a missing value counts as, where NaN would count as true.
_NEUTRAL = {"all": 1, "any": 0, "count_nonzero": 0, "nonzero": 0}
# These take a masked array as it is: to convert it, or to write to it.
_AWARE = ("from_array", "put_along_axis")


def has_missing(call: Call) -> bool:
    named = (call.kwargs[key] for key in _own_keywords(call))
    is_found = any(is_masked(x) or _is_numpys(x) for x in _operands((*call.args, *named)))
    return is_found and call.function.__name__ not in _AWARE


def _own_keywords(call: Call) -> set[str]:
    """The rest are passed on to a user's function, which must get them as they are."""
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
    kind = next(type(x) for x in lazies_in((args, kwargs)) if is_masked(x))
    args, kwargs = replaced((args, kwargs), unmasked)
    given = signature_of(function).bind(*args, **kwargs).arguments
    if name in ("array", "asarray", "astype") and given.get("dtype") is not None:
        _check_cast(any_dtype(given["dtype"]))
    x = next(iter(given.values()))
    if name == "set_item":
        _check_cast(x.dtype)
    if name in _NEUTRAL:
        args, kwargs = replaced(
            (args, kwargs), lambda a: filled(a, _NEUTRAL[name]) if a is x else a
        )
    elif name in _SKIPPING.split() and x.dtype.kind in "fc":
        function = getattr(lazy, f"nan{name}")
    result = function(*args, **kwargs)
    if name in ("sum", "prod"):
        along = {key: given[key] for key in ("axis", "keepdims") if key in given}
        result = _missing_where(lazy.all(lazy.isnan(x), **along), result)
    elif name in ("cumsum", "cumprod"):
        result = _missing_where(lazy.reshape(lazy.isnan(x), result.shape), result)
    return replaced(result, lambda a: _of_class(a, kind) if a.dtype.kind in "fcmM" else a)


def unmasked(x: Lazy) -> Lazy:
    """The same values, in which NaN is a number like any other."""
    return _of_class(x, type(x).__mro__[1]) if is_masked(x) else x


def filled(x: Lazy, value: Any) -> Lazy:
    x = unmasked(x)
    return lazy.where(lazy.isnan(x), value, x)


def _missing_where(mask: Lazy, x: Lazy) -> Lazy:
    return lazy.where(mask, np.nan, x) if x.dtype.kind in "fc" else x


def _of_class(x: Lazy, kind: type) -> Lazy:
    x = snapshot(x)
    x.__class__ = kind
    return x


def _check_cast(dtype: np.dtype[Any]) -> None:
    if dtype.kind in "biu":
        raise TypeError(
            f"{dtype} has no NaN to stand for masked values: replace them first, by x.filled(0)"
        )
