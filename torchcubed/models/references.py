"""What a callable refers to: the contents of its partials, closures, globals and modules."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from torchcubed.devices.torch_internals.dynamo import compiler_and_source

CONTAINERS = (dict, list, tuple, set)
_LIBRARIES = {"cubed", "numpy", "torch", "torchcubed", "triton", "xarray", *sys.stdlib_module_names}
_PLAIN = {bool, int, float, str, type(None)}
# A longer container holds data, and looking through it would take time.
_MOST_ITEMS = 10_000


class Compiled:
    """Stands for a function that the user passed to `torch.compile`. Unlike that, it pickles."""

    def __init__(self, compiler: Any, source: Callable[..., Any]) -> None:
        self.compiler = compiler
        self.source = source

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return self.compiler(self.source)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"compiler": self.compiler, "source": self.source}


def compilation_of(each: Any) -> tuple[Any, Callable[..., Any]] | None:
    """The compiler and the source of a function that the user compiled."""
    return (each.compiler, each.source) if type(each) is Compiled else compiler_and_source(each)


def reachable(root: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each object that `root` leads to, once, with the objects that it holds."""
    seen, stack = {id(root)}, [root]
    while stack:
        each = stack.pop()
        held = [part for part in _parts(each) if type(part) not in _PLAIN]
        yield each, held
        for part in held:
            if id(part) not in seen:
                seen.add(id(part))
                stack.append(part)


def globals_of(function: FunctionType) -> dict[str, Any]:
    """The globals that a user's function names, apart from other modules' functions."""
    scope = function.__globals__
    if _is_library(scope.get("__name__")):
        return {}
    named = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
    return {
        name: value
        for name, value in named.items()
        if not isinstance(value, FunctionType) or value.__globals__ is scope
    }


def _parts(each: Any) -> list[Any]:
    if isinstance(each, torch.jit.ScriptModule):
        return [*each.parameters(), *each.buffers()]
    if compilation := compilation_of(each):
        return [compilation[1]]
    if isinstance(each, CONTAINERS):
        if len(each) > _MOST_ITEMS or (isinstance(each, dict) and "__builtins__" in each):
            return []
        return list(each.values() if isinstance(each, dict) else each)
    for kind, parts in _PARTS.items():
        if isinstance(each, kind):
            return parts(each)
    held = list(vars(each).values()) if is_users_object(each) else []
    return held if callable(each) or any(isinstance(part, nn.Module) for part in held) else []


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # it is empty
        return [cell.cell_contents]
    return []


def _method_parts(method: MethodType) -> list[Any]:
    owner = method.__self__
    # An object that is not callable and holds no module is looked into only by way of its method.
    return [owner, method.__func__, *(vars(owner).values() if is_users_object(owner) else ())]


_PARTS: dict[type, Callable[[Any], list[Any]]] = {
    nn.Module: lambda module: list(vars(module).values()),
    partial: lambda bound: [bound.func, *bound.args, *bound.keywords.values()],
    MethodType: _method_parts,
    CellType: _contents,
    np.vectorize: lambda vectorized: [vectorized.pyfunc],
    FunctionType: lambda function: [
        *(function.__closure__ or ()),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *globals_of(function).values(),
    ],
}


def is_users_object(each: Any) -> bool:
    plain = hasattr(each, "__dict__") and not isinstance(each, type | nn.Module | torch.Tensor)
    return plain and not _is_library(type(each).__module__)


def is_users_callable(each: Any) -> bool:
    while isinstance(each, partial):
        each = each.func
    return not _is_library(getattr(each, "__module__", None))


def adds_hooks(each: Any) -> bool:
    """Whether it is a user's function that registers a hook when it is called."""
    names = each.__code__.co_names if isinstance(each, FunctionType) else ()
    return any(n.startswith("register_") and n.endswith("_hook") for n in names) and (
        is_users_callable(each)
    )


def _is_library(module: str | None) -> bool:
    return module != "__main__" and (module or "").partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return (*names, *(name for each in inner for name in _global_names(each)))
