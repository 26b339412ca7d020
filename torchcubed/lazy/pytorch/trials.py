"""Trying a function on made-up rows, to learn what it returns and how much memory it takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed.compat.internals import memory_repr
from torchcubed.devices.dtypes import from_numpy, native, to_torch
from torchcubed.devices.names import resolve_devices
from torchcubed.lazy.build import Lazy, Shape, task_memory
from torchcubed.lazy.placement import device_of
from torchcubed.lazy.pytorch.arguments import is_text
from torchcubed.models.activations import Activations, Meter
from torchcubed.models.batches import Batched, Output, checked
from torchcubed.models.function import weight_bytes
from torchcubed.models.model import Model
from torchcubed.models.results import described, flattened, nested, place, stored_dtype
from torchcubed.plan.options import options_of

# On the CPU, batches whose activations outgrow the caches are slower for each row.
_QUICKEST_ON_CPU = 12 << 20


class Row(NamedTuple):
    """One row of an argument."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Budget(NamedTuple):
    """The memory of a task, beside the weights."""

    name: str
    room: int
    weights: int
    preferred: int  # for the activations of a batch whose size is ours to choose

    @classmethod
    def of(cls, batched: Batched, x: Lazy) -> "Budget":
        weights = weight_bytes(batched.function)
        room = task_memory(x) - weights
        # Each batch reads all the weights, so a large model is quicker with larger batches.
        most = max(_QUICKEST_ON_CPU, weights) if _is_on_cpu(x) else room
        return cls(batched.name, room, weights, min(room // 2, most))

    def batch_size(self, activations: Activations, row_bytes: int) -> int:
        """`row_bytes` is what the task's chunks take for each row."""
        fitting = activations.rows_within(self.preferred)
        return max(1, min(fitting, self.room // 2 // max(row_bytes, 1)))

    def check(self, needed: int, what: str, remedy: str) -> None:
        if needed > self.room:
            raise ValueError(
                f"{self.name} needs {memory_repr(needed)} for {what}, and "
                f"{memory_repr(self.weights)} for its weights. That exceeds allowed_mem "
                f"({memory_repr(self.room + self.weights)}): {remedy}"
            )


def _is_on_cpu(x: Lazy) -> bool:
    names = str(device_of(x)) if options_of(x.spec) else "cpu"
    return names == "cpu" or (names == "auto" and resolve_devices((names,))[0].type == "cpu")


def like_example(batched: Batched, example: Any, name: str) -> tuple[Batched, Any]:
    """The function with the outputs of an example of its result, and that example's nesting."""
    outputs = []
    for path, each in flattened(example, name).items():
        if not each.ndim:
            raise ValueError(
                f"{name} returned a scalar{place(path)}, but its first axis must be the batch's"
            )
        outputs.append(Output(path, tuple(each.shape[1:]), stored_dtype(each)))
    if not outputs:
        raise TypeError(f"{name} returned no tensor")
    return batched._replace(outputs=tuple(outputs)), nested(example, lambda path: 0)


def tried(
    batched: Batched, rows: Sequence[Row], most_rows: int, budget: Budget, remedy: str
) -> tuple[Batched, Any, Activations]:
    """`like_example` from calls on one row and on two, and the activations of those."""
    model, meters, results = Model(batched.function.function), list[Meter](), []
    for count in range(1, min(max(most_rows, 1), 2) + 1):
        if meters and Activations.of(meters[0]).bytes_for(1) * count > 2 * budget.room:
            break
        batch = [_made_up(count, row) for row in rows]
        given = described(batch)
        try:
            result, meter = batched.trial(model, batch)
        except Exception as error:
            if any(row.dtype.kind in "biu" for row in rows):
                remedy += ". Integers are not cast: for bytes, write lambda x: model(x / 255)"
            raise ValueError(
                f"{batched.name} failed on a made-up batch of {given}, with "
                f"{type(error).__name__}: {error}\n{remedy}"
            ) from error
        meters.append(meter)
        results.append((result, count, given))
    batched, nesting = like_example(batched, result, f"{batched.name}, given {given},")
    for result, count, given in reversed(results):
        checked(batched, flattened(result, batched.name), count, given)
    return batched, nesting, Activations.of(*meters)


def _made_up(count: int, row: Row) -> Any:
    """Floats that are neither zero nor equal, and otherwise ones, which index any table."""
    shape, dtype = (count, *row.shape), native(row.dtype)
    if is_text(row):
        return np.full(shape, b"1" if dtype.kind == "S" else "1").tolist()
    tensor = to_torch(from_numpy(np.ones(shape, dtype)), dtype)
    if tensor.is_floating_point():
        tensor.uniform_(0.25, 0.75, generator=torch.Generator())
    return tensor
