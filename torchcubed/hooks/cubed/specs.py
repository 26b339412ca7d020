"""`cubed.Spec` with torchcubed's options, and how a Spec spreads to arrays made without one."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from types import ModuleType, SimpleNamespace
from typing import Any

import cubed
import donfig
import torch
from cubed.core.array import check_array_specs
from cubed.spec import Spec, spec_from_config

from torchcubed.compat.loading import is_default_backend
from torchcubed.devices.names import Device
from torchcubed.hooks.cubed.processes import keep_names_repeatable
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.lazy.operands import is_unchosen
from torchcubed.plan.options import (
    Options,
    is_automatic,
    names_torchcubed,
    options_of,
    parse_bytes,
    parse_executor_options,
)
from torchcubed.runtime import budget, executors

_OPTIONS = tuple(each.name for each in fields(Options))
_CUBEDS = Spec.__init__.__code__.co_varnames[1 : 2 + Spec.__init__.__code__.co_kwonlyargcount]


def install() -> None:
    replace_method(Spec, "__init__", init)
    replace_method(Spec, "__eq__", equals)
    replace_method(Spec, "__repr__", describe)
    for name, option in PROPERTIES.items():
        setattr(Spec, name, option)
    replace_function(check_array_specs, common_spec)
    replace_function(spec_from_config, from_config)
    _mark_cubeds_defaults()


def _mark_cubeds_defaults() -> None:
    """Cubed's configuration merges its default sizes with the user's, who may also write "2GB".

    So each default becomes an equal string of its own, which `is` tells from any other.
    """
    defaults, current = cubed.config.defaults[0]["spec"], cubed.config.config["spec"]
    for name in ("allowed_mem", "reserved_mem"):
        marked = "".join(list(defaults[name]))
        if current.get(name) is defaults[name]:
            current[name] = marked
        defaults[name] = marked


def init(
    original: Callable[..., None],
    spec: Spec,
    *args: Any,
    array_namespace: Any = None,
    **kwargs: Any,
) -> None:
    # YAML's habit is hyphens, which Cubed's configuration mends only for keys that have a default.
    kwargs = {name.replace("-", "_"): value for name, value in kwargs.items()}
    array_namespace = kwargs.pop("array_namespace", array_namespace)
    ours = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    if kwargs.get("intermediate_store") is not None:
        keep_names_repeatable()
    if not _is_ours(array_namespace):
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
    if is_automatic(kwargs.get("allowed_mem")):
        kwargs.pop("allowed_mem", None)
    for name in ("allowed_mem", "reserved_mem"):
        if isinstance(kwargs.get(name), str):
            kwargs[name] = parse_bytes(name, kwargs[name])
    args = tuple(map(_expanded, args))  # the only positional argument is work_dir
    for name in kwargs.keys() & {"work_dir", "intermediate_store"}:
        kwargs[name] = _expanded(kwargs[name])
    if kwargs.get("executor_options"):
        kwargs["executor_options"] = parse_executor_options(kwargs["executor_options"])
    original(spec, *args, **kwargs)
    spec._torchcubed = Options.parse(**ours)  # type: ignore[attr-defined]
    if "allowed_mem" not in kwargs:
        budget.assign_default_memory(spec, executors.workers_of(spec))


def _is_ours(array_namespace: Any) -> bool:
    return is_default_backend() if array_namespace is None else names_torchcubed(array_namespace)


def _expanded(path: Any) -> Any:
    """The path with a leading `~` expanded, as no shell has done for one in a file or in code."""
    is_from_home = isinstance(path, str | os.PathLike) and str(path).startswith("~")
    return os.path.expanduser(path) if is_from_home else path


def from_config(original: Callable[..., Spec], config: Any) -> Spec:
    """Cubed caches Specs by their settings as JSON, which has no modules, devices or paths."""
    settings = _as_json(config.config)
    chosen, defaults = settings["spec"], cubed.config.defaults[0]["spec"]
    is_ours = _is_ours(chosen.get("array_namespace", chosen.get("array-namespace")))
    if is_ours and chosen.get("allowed_mem") is defaults["allowed_mem"]:
        settings["spec"] = {k: v for k, v in chosen.items() if v is not defaults.get(k, ...)}
    return original(SimpleNamespace(serialize=lambda: donfig.serialize(settings)))


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, ModuleType):
        return value.__name__
    return str(value) if isinstance(value, torch.device | Device | os.PathLike) else value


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
