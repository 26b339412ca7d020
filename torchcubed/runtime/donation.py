"""Letting a tensor function keep the chunks that it is called on, and so spare a copy."""

from dataclasses import replace
from functools import partial
from typing import Any

from torchcubed.models.batches import Batched
from torchcubed.models.function import TensorFunction
from torchcubed.models.tensors import taken_tensor
from torchcubed.plan.declared import PURE
from torchcubed.plan.steps import Op, Step


def donating_chunks(step: Step) -> Step:
    """The step, with its tensor functions free to write to their arguments.

    That is safe when the task calls one directly, as nothing reads those arrays afterwards.
    """
    ops = tuple(map(_donating, step.ops))
    return step if ops == step.ops else replace(step, ops=ops)


def _donating(op: Op) -> Op:
    # Like Cubed's own functions, these take our arrays, and need no second try with NumPy's.
    if isinstance(op.function, partial) and isinstance(next(iter(op.function.args), None), Batched):
        return replace(op, traits=PURE._replace(takes_text=True))
    taking = _taking(op.function)
    return replace(op, function=taking, traits=PURE) if taking else op


def _taking(function: Any) -> Any:
    if isinstance(function, TensorFunction):
        return partial(function.apply, taken_tensor)
    if isinstance(function, partial) and not function.args and (inner := _taking(function.func)):
        return partial(inner, **function.keywords)
    return None
