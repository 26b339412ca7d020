"""The one list of what torchcubed replaces in xarray, cubed-xarray and flox.

Those are optional and release often, so each target is checked before it is replaced.
"""

import importlib.util
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torchcubed.hooks.replacing import replace_function, replace_method, when_imported

Replacement = TypeVar("Replacement", bound=Callable[..., Any])


class Hook(NamedTuple):
    target: str  # "module:function" or "module:Class.method"
    # The target's, by name and in order, as in "self, dim, *args". They may end with ", ...".
    parameters: str
    replacement: Callable[..., Any]


class MovedTargetWarning(UserWarning):
    """A library is not as torchcubed's hooks expect it."""


HOOKS: list[Hook] = []
# Why each hook or module of hooks that is not installed was left out.
PROBLEMS: list[str] = []


def hook(target: str, parameters: str) -> Callable[[Replacement], Replacement]:
    """Replace `target` by the decorated function, which takes the original first.

    That happens once the target's module is imported, and only if its parameters are as given.
    """

    def declare(replacement: Replacement) -> Replacement:
        declared = Hook(target, parameters, replacement)
        HOOKS.append(declared)
        when_imported(target.replace(":", ".").partition(".")[0], lambda _: _await(declared))
        return replacement

    return declare


def report_problem(problem: str) -> None:
    PROBLEMS.append(problem)
    warnings.warn(
        f"torchcubed cannot hook into this version of a library: {problem}. On torchcubed's "
        "arrays, calls that depend on it may fail or load whole arrays into memory. Upgrade "
        "torchcubed, or install an earlier version of that library",
        MovedTargetWarning,
        stacklevel=2,
    )


def parameters_of(function: Callable[..., Any]) -> str:
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(stars.get(each.kind, "") + each.name for each in parameters)  # type: ignore[call-overload]


def _agree(actual: str, declared: str) -> bool:
    is_open = declared.endswith("...")
    return f"{actual}, ".startswith(declared[:-3]) if is_open else actual == declared


def _await(declared: Hook) -> None:
    """A module that its library leaves for later may be slow to import, as xarray's rolling is."""
    module = declared.target.partition(":")[0]
    try:
        exists = module in sys.modules or importlib.util.find_spec(module) is not None
    except ImportError:
        exists = False
    if exists:
        when_imported(module, lambda _: _install(declared))
    else:
        report_problem(f"{declared.target} does not exist")


def _install(declared: Hook) -> None:
    module, _, path = declared.target.partition(":")
    *owners, name = path.split(".")
    try:
        owner = importlib.import_module(module)
        for each in owners:
            owner = getattr(owner, each)
        found = inspect.getattr_static(owner, name)
    except (ImportError, AttributeError):
        report_problem(f"{declared.target} does not exist")
        return
    is_method = bool(owners) and inspect.isfunction(found)
    function = found if is_method else inspect.unwrap(getattr(found, "fget", found))
    if not inspect.isfunction(function) or (function.__closure__ and not is_method):
        report_problem(f"{declared.target} is not a plain function")
    elif not _agree(actual := parameters_of(function), declared.parameters):
        report_problem(f"{declared.target} takes ({actual}), not ({declared.parameters})")
    elif is_method:
        replace_method(owner, name, declared.replacement)
    else:
        replace_function(function, declared.replacement)
