"""What the result of a model's layer knows of the layers before it, so that the next can join."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torchcubed.compat.internals import CoreArray, LazyZarrArray, storage_of
from torchcubed.lazy.networks.layers import Layer


@dataclass(eq=False)
class Trace:
    layer: Layer
    inputs: tuple["Trace", ...] = ()
    given: Any = None  # the lazy array or the weight, for a layer with no function
    depth: int = 0
    # Whether branches have just met, as after a residual block. No later layer reaches behind that.
    follows_join: bool = False
    # Whether an operation reads it, or a later layer, so that it is computed in any case.
    is_spent: bool = False


# By the array's storage, because item assignment gives the array object other values.
TRACES: WeakKeyDictionary[Any, Trace] = WeakKeyDictionary()
_are_hidden: ContextVar[bool] = ContextVar("torchcubed_traces_hidden", default=False)


def record(x: Any, trace: Trace) -> None:
    if isinstance(storage_of(x), LazyZarrArray):
        TRACES.setdefault(storage_of(x), trace)


def trace_of(x: Any) -> Trace | None:
    """The layers that make `x`, if a later layer should repeat them rather than read `x`."""
    if not (TRACES and isinstance(x, CoreArray)) or _are_hidden.get():
        return None
    trace = TRACES.get(storage_of(x)) if isinstance(storage_of(x), LazyZarrArray) else None
    return None if trace is None or trace.is_spent else trace


def spend(arrays: Iterable[Any]) -> None:
    """Note that an operation reads these arrays.

    A norm reads its input for the mean. If the layers after it began from the image again, a
    network with a norm in each of n blocks would run its first block n times.
    """
    pending = [trace for trace in map(trace_of, arrays) if trace]
    while pending:
        if not (trace := pending.pop()).is_spent:
            trace.is_spent = True
            pending += trace.inputs


@contextmanager
def hidden() -> Iterator[None]:
    """Operations that are built meanwhile neither join a network nor spend one."""
    token = _are_hidden.set(True)
    try:
        yield
    finally:
        _are_hidden.reset(token)
