"""Methods such as `x.std(1)` near a model, where NumPy's meaning is not a tensor's.

A lazy array can't know that it is in a module's `forward`. torch's global module hooks could tell
it, but while one is registered every compiled module in the process warns. So the plan decides.
After a layer the array would be a tensor in memory, and the call is torch's. Before any layer it is
NumPy's, and a layer that then reads its result warns.
"""

import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torchcubed.compat.frames import users_stacklevel
from torchcubed.compat.internals import CoreArray, LazyZarrArray, plan_of, storage_of
from torchcubed.compat.linked_plans import whole_dag
from torchcubed.lazy.networks.traces import TRACES

# The method that made each array, by the array's storage, until a layer reads the array.
_UNWARNED: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_TORCHS_NAMES = {"repeat": "tile"}


def follows_a_layer(x: Any) -> bool:
    return any(True for _ in _in_plan(x, TRACES))


def note_ambiguous(name: str, result: Any) -> None:
    """The method `name` gave NumPy's `result`, and a tensor's would have given another."""
    if isinstance(result, CoreArray) and isinstance(storage_of(result), LazyZarrArray):
        _UNWARNED[storage_of(result)] = name


def warn_if_ambiguous(x: Any) -> None:
    """A layer is about to read `x`."""
    for storage in _in_plan(x, _UNWARNED):
        name = _UNWARNED.pop(storage)
        warnings.warn(
            f"A lazy array's {name} is used before a model's layers. With these arguments it is "
            "NumPy's or Dask's, and gives other values than a tensor's. Call torch."
            f"{_TORCHS_NAMES.get(name, name)} for torch's, or torchcubed.lazy.{name} for this",
            stacklevel=users_stacklevel(),
        )


def _in_plan(x: Any, known: WeakKeyDictionary[Any, Any]) -> Iterator[Any]:
    """The storages among `known` of `x`, and of the arrays that it is made from."""
    for _, storage in whole_dag([plan_of(x)]).nodes(data="target") if known else ():
        if isinstance(storage, LazyZarrArray) and storage in known:
            yield storage
