"""Telling Dask's arrays from everything else, without importing Dask."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

_SOURCES = "torchcubed.lazy.dask.sources"
# By the type of an array that Dask may wrap: what gives its lazy array, from chunks and a Spec.
OPENERS: dict[type, Callable[..., Any]] = {}


def dasks_array_class() -> type | None:
    """`dask.array.Array`, once somebody has imported it."""
    return getattr(sys.modules.get("dask.array.core"), "Array", None)


def is_dasks_class(kind: type) -> bool:
    dasks = dasks_array_class()
    return dasks is not None and issubclass(kind, dasks)


def is_dasks(x: Any) -> bool:
    """Whether it really is Dask's array. A lazy array passes `isinstance` too."""
    return is_dasks_class(type(x))


def is_dasks_task(x: Any) -> bool:
    """Whether it stands for a value that only Dask can fill in, as a `Delayed` does."""
    places = ("dask.delayed", "Delayed"), ("dask.blockwise", "BlockwiseDep")
    return any(isinstance(x, getattr(sys.modules.get(module), name, ())) for module, name in places)


def holds_dasks(value: Any) -> bool:
    """Whether it is Dask's array, or a nest of lists, tuples and dicts with one."""
    if dasks_array_class() is None:
        return False
    if not isinstance(value, list | tuple | dict):
        return is_dasks(value)
    items = value.values() if isinstance(value, dict) else value
    return any(holds_dasks(each) for each in items if type(each) not in (int, float))


def adopted(value: Any, spec: Any) -> Any:
    """The same nest, with a lazy array of this Spec for each of Dask's."""
    if not holds_dasks(value):
        return value
    if isinstance(value, dict):
        return {key: adopted(each, spec) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [adopted(each, spec) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return importlib.import_module(_SOURCES).from_dask(value, spec)


def source_repeats(op: Any) -> float:
    """`sources.repeats`, which is one for any operation but a Dask source."""
    sources = sys.modules.get(_SOURCES)
    return sources.repeats(op) if sources else 1


def staged_sources(ops: Any, spec: Any, in_process: bool) -> AbstractContextManager[None]:
    """`sources.staged`. A plan can have no Dask source unless that module has been imported."""
    sources = sys.modules.get(_SOURCES)
    return sources.staged(ops, spec, in_process) if sources else nullcontext()
