"""`cubed.Spec` with torchcubed's options, and how a Spec spreads to arrays made without one."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from cubed.spec import Spec

from torchcubed.compat.loading import is_default_backend
from torchcubed.lazy.operands import is_unchosen
from torchcubed.plan.options import Options, names_torchcubed, options_of, parse_bytes

_OPTIONS = tuple(each.name for each in fields(Options))
_CUBEDS = Spec.__init__.__code__.co_varnames[1 : 2 + Spec.__init__.__code__.co_kwonlyargcount]


def init(
    original: Callable[..., None],
    spec: Spec,
    *args: Any,
    array_namespace: Any = None,
    **kwargs: Any,
) -> None:
    ours = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    if not (is_default_backend() if array_namespace is None else names_torchcubed(array_namespace)):
        if ours:
            raise TypeError(
                f"Spec() got an unexpected keyword argument {next(iter(ours))!r}: "
                "it is an option of array_namespace=torchcubed, so pass that too"
            )
        original(spec, *args, **kwargs)
        return
    if unknown := kwargs.keys() - set(_CUBEDS):
        raise TypeError(
            f"Spec() got an unexpected keyword argument {min(unknown)!r}. "
            f"The options are: {', '.join((*_CUBEDS, 'array_namespace', *_OPTIONS))}"
        )
    for name in ("allowed_mem", "reserved_mem"):
        if str(kwargs.get(name)).strip().lower().endswith("ib"):  # Cubed reads the other units
            kwargs[name] = parse_bytes(name, kwargs[name])
    original(spec, *args, **kwargs)
    spec._torchcubed = Options.parse(**ours)  # type: ignore[attr-defined]


def equals(original: Callable[..., bool], spec: Spec, other: object) -> bool:
    return spec is other or (options_of(spec) == options_of(other) and original(spec, other))


def describe(original: Callable[..., str], spec: Spec) -> str:
    options = options_of(spec)
    return f"{original(spec)[:-1]}, {options})" if options else original(spec)


def option_property(name: str) -> property:
    def get(spec: Spec) -> Any:
        options = options_of(spec)
        if options is None:
            raise AttributeError(f"'Spec' object has no attribute {name!r}")
        if name == "array_namespace":
            return sys.modules["torchcubed"]
        return ",".join(options.device) if name == "device" else getattr(options, name)

    return property(get)


PROPERTIES = {name: option_property(name) for name in ("array_namespace", *_OPTIONS)}


def common_spec(original: Callable[..., Spec], arrays: Sequence[Any]) -> Spec:
    """Cubed's check that arrays have one Spec, in which an array made with none has no say."""
    specs = [array.spec for array in arrays if hasattr(array, "spec")]
    if any(map(options_of, specs)) and any(spec is not specs[0] for spec in specs):
        arrays = [array for array in arrays if hasattr(array, "spec")]
        chosen = [array for array in arrays if not is_unchosen(array.spec)]
        chosen = chosen or [array for array in arrays if options_of(array.spec)][:1]
        if options_of(chosen[0].spec):
            return original(chosen)
    return original(arrays)
