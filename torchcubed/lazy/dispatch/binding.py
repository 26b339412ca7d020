"""Deciding by signatures alone whether a lazy function can take a call meant for another."""

from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed import lazy
from torchcubed.array_api.operands import any_dtype
from torchcubed.array_api.rules.calls import is_default, signature_of, takes

Function = Callable[..., Any]
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
# These say how NumPy may use memory, and a lazy array has none of its own.
_HINTS = ("overwrite_input", "subok", "like")


class Call(NamedTuple):
    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any = None

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def lazy_function(name: str, chapter: str = "") -> Function | None:
    """The function of this name in `torchcubed.lazy`, or in its `linalg` or `fft`."""
    if chapter:
        found = getattr(getattr(lazy, chapter, None), name, None)
    else:
        found = getattr(lazy, name) if name in lazy.__all__ else None
    return found if callable(found) and not isinstance(found, type) else None


def bound(function: Function | None, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """The call, if the function has parameters for these very arguments."""
    if function is None or not takes(function, len(args), tuple(kwargs)):
        return None
    if isinstance(kwargs.get("dtype"), torch.dtype):
        kwargs = kwargs | {"dtype": any_dtype(kwargs["dtype"])}
    return Call(function, tuple(args), kwargs)


def translated(theirs: Function, ours: Function, args: Any, kwargs: dict[str, Any]) -> Call | None:
    """The call of `ours` that means what this call of NumPy's function does, if there is one."""
    signature, parameters = signature_of(theirs), signature_of(ours).parameters
    given = signature.bind(*args, **kwargs).arguments
    out = given.pop("out", None)
    places = [each for each in parameters.values() if each.kind in _POSITIONAL]
    takes_many = any(each.kind is Parameter.VAR_POSITIONAL for each in parameters.values())
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for index, (name, parameter) in enumerate(signature.parameters.items()):
        value = given.get(name, parameter.default)
        own = parameters.get(name)
        has_name = own is not None and own.kind is not Parameter.POSITIONAL_ONLY
        in_line = len(positional) == index and parameter.kind in _POSITIONAL
        in_line = in_line and (index < len(places) or takes_many)
        is_essential = parameter.default is Parameter.empty
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional += given.get(name, ())
        elif parameter.kind is Parameter.VAR_KEYWORD:
            named |= given.get(name, {})
        elif name == "out" or value is np._NoValue:  # type: ignore[attr-defined]
            continue
        elif in_line and is_essential:
            positional.append(value)
        elif name not in given:
            # NumPy's default counts where the standard has another, as for the axis of `cumsum`.
            if has_name and not is_default(value, own.default) and _is_plain(value):  # type: ignore[union-attr]
                named[name] = value
        elif in_line and parameter.kind is Parameter.POSITIONAL_ONLY:
            positional.append(value)
        elif has_name or not (name in _HINTS or is_default(value, parameter.default)):
            named[name] = value
    call = bound(ours, positional, named)
    return call and call._replace(out=out)


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | tuple)
