"""Pointwise operations with the promotion, the result dtypes and the errors of NumPy's ufuncs."""

from functools import lru_cache
from typing import Any

import numpy as np

from torchcubed.array_api.operands import (
    DType,
    cast,
    kinds_of,
    nodes_or_numbers,
    scalar,
    with_bfloat16,
)
from torchcubed.array_api.reduce import stored_range
from torchcubed.array_api.views import constant_of
from torchcubed.kernels import record
from torchcubed.kernels.node import Node, Operation
from torchcubed.kernels.operations import pointwise_operation
from torchcubed.kernels.operations.integers import SMALL_EXPONENT

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_SIMPLE_POWERS = {1: "positive", 2: "square"}
_SIMPLE_FLOAT_POWERS = _SIMPLE_POWERS | {0.5: "sqrt", -1: "reciprocal"}
_BOOL = np.dtype(bool)


def ufunc(name: str, *values: Any, dtype: DType | None = None) -> Node:
    """Record `np.<name>(*values, dtype=dtype)`, for a name in the table of operations."""
    items, device = nodes_or_numbers(values)
    operation, takes, gives = _loop(name, dtype, *kinds_of(items))
    try:
        nodes = [
            cast(x, wanted) if type(x) is Node else scalar(x, wanted, device)
            for x, wanted in zip(items, takes, strict=True)
        ]
    except OverflowError:
        if name not in _COMPARISONS or takes[0].kind not in "iu":
            raise
        return _compare_out_of_range(name, items)
    if name == "power":
        return _power(operation, *nodes)
    return record.pointwise(operation, nodes, gives)


def select(condition: Node, chosen: Node, otherwise: Node) -> Node:
    """`where`, between two nodes of one dtype."""
    operation = pointwise_operation("where", _BOOL, chosen.dtype, chosen.dtype)
    return record.pointwise(operation, (cast(condition, _BOOL), chosen, otherwise), chosen.dtype)


@lru_cache(maxsize=None, typed=True)  # typed, because `float` equals the float64 dtype
def _loop(name: str, dtype: DType | None, *kinds: Any) -> tuple[Operation, list[DType], DType]:
    def resolve(wanted: DType | None, *given: Any) -> tuple[DType, ...]:
        if name.startswith("logical_"):
            return (_BOOL,) * (len(given) + 1)
        if all(type(kind) is type for kind in given):
            given = tuple(map(np.dtype, given))
        fixed = {} if wanted is None else {"signature": (*[None] * len(given), wanted)}
        return getattr(np, name).resolve_dtypes((*given, None), **fixed)

    *takes, gives = with_bfloat16(resolve, (dtype, *kinds))
    return pointwise_operation(name, *takes), takes, gives


def _compare_out_of_range(name: str, items: list[Any]) -> Node:
    """A Python integer that the dtype cannot hold compares with every element as with zero."""
    nodes = [x for x in items if type(x) is Node]
    answer = getattr(np, name)(*(0 if type(x) is Node else x for x in items))
    shape, device = (nodes[0].shape, nodes[0].device) if nodes else ((), None)
    return record.broadcast(scalar(answer, _BOOL, device), shape)


def _power(operation: Operation, base: Node, exponent: Node) -> Node:
    dtype, known = base.dtype, constant_of(exponent)
    shape, integers = np.broadcast_shapes(base.shape, exponent.shape), dtype.kind in "iu"
    if known is not None and base.constant is None:
        simple = (_SIMPLE_POWERS if integers else _SIMPLE_FLOAT_POWERS).get(known.item())
        if simple:
            return record.broadcast(ufunc(simple, base), shape)
    if integers and 0 not in shape:
        lowest, highest = stored_range(exponent)
        if lowest < 0 and dtype.kind == "i":
            raise ValueError("Integers to negative integer powers are not allowed.")
        if lowest >= 0 and highest < SMALL_EXPONENT:
            operation = pointwise_operation("small_power", dtype, dtype)
    return record.pointwise(operation, (base, exponent), dtype)
