"""Replacing the functions of other libraries. A replacement takes the original first."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torchcubed.compat.internals import function_copy

Callback = Callable[[Any], None]

# On one line, so that a traceback shows only the first line of the function that this stands for.
_FORWARD = (lambda *args, _torchcubed_hook, **kwargs: _torchcubed_hook(*args, **kwargs)).__code__


def replace_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    code = inspect.unwrap(original, stop=inspect.isfunction).__code__
    method = FunctionType(_forwarding_code(code), globals())
    method.__kwdefaults__ = {"_torchcubed_hook": functools.partial(replacement, original)}
    setattr(owner, name, functools.update_wrapper(method, original))


def replace_function(function: Any, replacement: Callable[..., Any]) -> None:
    """Change a function in place, so that modules that imported it by name get the change too."""
    original = function_copy(function)
    function.__signature__ = inspect.signature(function)
    function.__code__ = _forwarding_code(function.__code__)
    function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {
        "_torchcubed_hook": functools.partial(replacement, original)
    }


def _forwarding_code(original: CodeType) -> CodeType:
    """Code that calls a hook. It has the original's place, where `inspect` looks for the source."""
    return _FORWARD.replace(
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_filename=original.co_filename,
        co_firstlineno=original.co_firstlineno,
    )


def is_forwarding(frame: FrameType) -> bool:
    """Whether the frame only passes a call on to a hook."""
    return frame.f_code.co_varnames == _FORWARD.co_varnames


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
