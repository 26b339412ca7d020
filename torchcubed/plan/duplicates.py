"""Computing equal subexpressions of a plan once."""

import hashlib
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import zarr
from cubed.core.array import CoreArray
from cubed.storage.virtual import VirtualInMemoryArray

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.steps import Role, Variable

_PLAIN = (type(None), bool, int, float, complex, bytes, slice, range, np.generic, np.dtype)


def merge_duplicates(flow: Dataflow) -> Dataflow:
    """Users' functions are never merged: they may be random, or count their calls."""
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
        op = replace(op, inputs=tuple((key, stand_in(name)) for key, name in op.inputs))
        output = flow.variables[op.outputs[0]]
        if op.trusted and len(op.outputs) == 1 and output.role is not Role.EXTERNAL:
            names = {key: same_as.get(key, key) for key, _ in op.inputs} | {output.name: "output"}
            identity = (
                _frozen((op.function, op.key_function, op.devices, output.dtype), names),
                tuple(names[key] for key, _ in op.inputs),
                op.grids,
                output.grid,
            )
            earlier = first.setdefault(identity, output.name)
            if earlier != output.name and output.role is Role.INTERMEDIATE:
                same_as[output.name] = earlier
                continue
        ops.append(op)
    return replace(flow, ops=ops)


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
    """Equal only for values that behave alike, once arrays are called by `names`."""
    if isinstance(value, CoreArray):
        value = value.name
    if isinstance(value, str):
        return names.get(value, value)
    if isinstance(value, _PLAIN):
        return type(value), value.tobytes() if isinstance(value, np.generic) else repr(value)
    parts: list[Any]
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        if all(type(part) is int for part in value):
            return type(value), tuple(value)
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, FunctionType) and value.__closure__:
        parts = [value.__code__, value.__defaults__, *map(_contents, value.__closure__)]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, value.__defaults__, id(value.__globals__)]
    else:
        return "object", id(value)
    if depth > 20:
        return object()
    return type(value), tuple(_frozen(part, names, depth + 1) for part in parts)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
