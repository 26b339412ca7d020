"""Replacing the functions of other libraries. A replacement takes the original first."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Callback = Callable[[Any], None]


def replace_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, method)


def replace_function(function: Any, replacement: Callable[..., Any]) -> None:
    """In place, for the sake of every module that has already imported the function by name."""
    original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)
    function.__code__ = _forward.__code__.replace(co_name=function.__name__)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_replacement": functools.partial(replacement, original)}


def _forward(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback` with a module: now if it is loaded, or else once somebody imports it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _WATCHER.waiting.setdefault(name, []).append(callback)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class _ImportWatcher:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if (callbacks := self.waiting.pop(name, None)) is None:
            return None
        try:  # with the name taken out, this search goes to the other finders
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.waiting[name] = callbacks
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                for callback in callbacks:
                    callback(module)

            spec.loader.exec_module = execute_and_call
        return spec


_WATCHER = _ImportWatcher()
