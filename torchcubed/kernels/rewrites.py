"""The idioms for missing values, recognised as they are recorded and given one operation each.

A mask of NaN and its use are several passes through booleans, which the CPU is slow to make.
"""

import math
from typing import Any

import numpy as np

from torchcubed.kernels.node import Node, Operation
from torchcubed.kernels.operations import cast_operation, pointwise_operation

DType = np.dtype[Any]

_BOOL = np.dtype(bool)
_NAN_FILLS = {
    0: "nan_to_zero",
    -math.inf: "nan_to_lowest",
    math.inf: "nan_to_highest",
}
# Operations that test for NaN, such as `x != x`, and whether each is true for one.
_TESTS = {
    f"{name}[{dtype}]": finds_nan
    for name, finds_nan in (("isnan", True), ("not_equal", True), ("equal", False))
    for dtype in ("float32", "float64")
}
_NEGATIONS = ("logical_not[bool]", "invert[bool]")


def quicker_chain(
    operation: Operation, inputs: tuple[Node, ...], dtype: DType
) -> tuple[Node, list[tuple[Operation, DType]]] | None:
    """An operand, and operations to apply to it in turn, that give the same result."""
    if not (test := _nan_test(inputs[0])):
        return None
    x, finds_nan = test
    if operation.name.startswith("where["):
        fill, kept = inputs[1:] if finds_nan else inputs[:0:-1]
        if kept is x and fill.constant is not None and (name := _fill_name(fill.constant.item())):
            return x, [(pointwise_operation(name, dtype), dtype)]
    elif not finds_nan and dtype.kind in "if" and operation is cast_operation(_BOOL, dtype):
        ones = [(pointwise_operation("one_if_number", x.dtype), x.dtype)]
        return x, ones if dtype == x.dtype else [*ones, (cast_operation(x.dtype, dtype), dtype)]
    return None


def _fill_name(value: float) -> str | None:
    is_negative_zero = value == 0 and math.copysign(1, value) < 0
    return None if is_negative_zero else _NAN_FILLS.get(value)


def _nan_test(mask: Node) -> tuple[Node, bool] | None:
    """What a pending mask tests for NaN, and whether it is true where it finds one."""
    name = mask.operation.name if mask.operation else None
    if name in _NEGATIONS and (test := _nan_test(mask.inputs[0])):
        return test[0], not test[1]
    if name in _TESTS and mask.inputs[0] is mask.inputs[-1]:
        return mask.inputs[0], _TESTS[name]
    return None
