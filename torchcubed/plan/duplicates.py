"""Computing equal subexpressions of a plan once.

`(x - x.mean()) / (x - x.mean()).std()` spells the mean and the subtraction twice. Operations are
visited in order, and each is compared with those before it by its function, inputs and chunks:

    second mean      has the same function and input as the first, so it is dropped
    second subtract  now reads the first mean, and so equals the first subtract: dropped too
    std              reads the first subtract

Users' functions are never merged: they may be random, or count their calls.
"""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import zarr

from torchcubed.compat.internals import CoreArray, VirtualInMemoryArray
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Grid
from torchcubed.plan.reads import Table
from torchcubed.plan.steps import Op, Role, Variable

_PLAIN = (type(None), bool, int, float, complex, bytes, slice, range, np.generic, np.dtype)
_OWN_KEYS = {type(None), bool, int, type, np.ufunc}
# A larger array that a function holds is taken to equal only itself.
_LARGEST_COMPARED = 1 << 17


def merge_duplicates(flow: Dataflow) -> Dataflow:
    """Keep the first of each set of equal operations, and point the others' readers at it."""
    produced = {name for op in flow.ops for name in op.outputs}
    first: dict[Hashable, str] = {}
    same_as: dict[str, str] = {}
    for name, variable in flow.variables.items():
        if name not in produced:
            same_as[name] = first.setdefault(_source_identity(variable), name)

    def stand_in(name: str) -> str:
        # Equal scalars stay apart, or a kernel would depend on which of them happen to be equal.
        return name if flow.variables[name].role is Role.VIRTUAL else same_as.get(name, name)

    ops = []
    for op in flow.ops:
        op = _reading(op, stand_in)
        output = flow.variables[op.outputs[0]]
        if op.traits.pure and len(op.outputs) == 1 and output.role is not Role.EXTERNAL:
            alike = _reading(op, lambda name: same_as.get(name, name))
            # An opaque operation's functions hold the names that its arrays had when it was built.
            names = alike.opaque.arrays | {output.name: "output"} if alike.opaque else {}
            key_function = op.opaque and op.opaque.key_function
            identity = (
                _frozen((op.function, key_function, op.devices, output.dtype), names),
                (alike.inputs, alike.reads, op.loops, op.split_every, op.grids, output.grid),
            )
            earlier = first.setdefault(identity, output.name)
            if earlier != output.name and output.role is Role.INTERMEDIATE:
                same_as[output.name] = earlier
                continue
        ops.append(op)
    return replace(flow, ops=ops)


def _reading(op: Op, rename: Callable[[str], str]) -> Op:
    if all(rename(name) == name for name in op.inputs):
        return op
    if op.opaque:
        arrays = {key: rename(name) for key, name in op.opaque.arrays.items()}
        return replace(op, opaque=replace(op.opaque, arrays=arrays))
    return replace(op, reads=tuple(replace(read, name=rename(read.name)) for read in op.reads))


def _source_identity(variable: Variable) -> Any:
    target = variable.target
    content: Hashable
    if isinstance(target, VirtualInMemoryArray):
        array = np.asarray(target.array)
        content = id(target) if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
    elif variable.role is Role.VIRTUAL:
        content = _frozen(getattr(target, "fill_value", None), {})
    elif isinstance(target, zarr.Array) and type(target.store) is zarr.storage.LocalStore:
        content = (str(target.store.root.absolute()), target.path)
    else:
        content = id(target)
    return type(target), content, variable.dtype, variable.grid


def _frozen(value: Any, names: dict[str, str], depth: int = 0) -> Any:
    """A hashable key that is equal only for values that behave alike, such as two equal partials.

    Any array's name within the value is first replaced by its entry in `names`.
    """
    if (kind := type(value)) in _OWN_KEYS:
        return kind, value
    if kind is str:
        return names.get(value, value)
    is_plain = kind is FunctionType and not value.__closure__
    if is_plain and "<" not in value.__qualname__:
        return value  # a module's own function is made only once
    if isinstance(value, CoreArray):
        value = value.name
    if isinstance(value, str):
        return names.get(value, value)
    if isinstance(value, np.dtype) and value.isbuiltin == 1:  # its `repr` is slow
        return kind, value.char
    if isinstance(value, _PLAIN):
        return type(value), repr(value), isinstance(value, np.generic) and value.tobytes()
    if isinstance(value, Grid | Table):
        return value
    if (
        type(value) is np.ndarray
        and value.nbytes <= _LARGEST_COMPARED
        and not value.dtype.hasobject
    ):
        return value.dtype, value.shape, value.tobytes()
    parts: list[Any]
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        if all(type(part) is int for part in value):
            return type(value), tuple(value)
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, id(value.__globals__)]
        parts += map(_contents, value.__closure__ or ())
    elif is_dataclass(value) and type(value).__module__.startswith("torchcubed."):
        parts = [getattr(value, field.name) for field in fields(value)]
    else:
        return "object", id(value)
    if depth > 20:
        return object()
    return type(value), tuple([_frozen(part, names, depth + 1) for part in parts])


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
