"""Letting a tensor function keep the chunks that it is called on, and so spare a copy."""

from dataclasses import replace
from functools import partial
from typing import Any

from torchcubed.models.function import TensorFunction
from torchcubed.models.tensors import taken_tensor
from torchcubed.plan.declared import PURE
from torchcubed.plan.steps import Step


def handing_over(step: Step) -> Step:
    """A function that the task calls directly has arrays that nothing reads afterwards."""
    functions = [_taking(op.function) for op in step.ops]
    if not any(functions):
        return step
    pairs = zip(step.ops, functions, strict=True)
    # Like Cubed's own functions, it takes our arrays, and needs no second try with NumPy's.
    ops = (replace(op, function=f, traits=PURE) if f else op for op, f in pairs)
    return replace(step, ops=tuple(ops))


def _taking(function: Any) -> Any:
    if isinstance(function, TensorFunction):
        return partial(function.apply, taken_tensor)
    if isinstance(function, partial) and not function.args and (inner := _taking(function.func)):
        return partial(inner, **function.keywords)
    return None
