"""Trying a function on made-up rows, to learn what it returns and how much memory it takes."""

import math
from collections.abc import Sequence
from contextlib import suppress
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
# No ordinary layer makes more than this many bytes of each byte of a model's input.
_MOST_GROWTH = 1024
# The sides of a shrunken row are multiples of this, which most models that pool accept.
USUAL_MULTIPLE = 32
_SHORTEST_SIDE = 8


class TooLarge(ValueError):
    """A function needs more than a task's memory."""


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
        if not _is_on_cpu(x):
            return cls(batched.name, room, weights, room // 2)
        # Each batch reads all the weights, so a large model is quicker with larger batches. But
        # malloc may hold as much again in the holes that activations leave.
        return cls(batched.name, room, weights, min(room // 5, max(_QUICKEST_ON_CPU, weights)))

    def batch_size(self, activations: Activations, row_bytes: int) -> int:
        """`row_bytes` is what the task's chunks take for each row."""
        fitting = activations.rows_within(self.preferred)
        return max(1, min(fitting, self.room // 2 // max(row_bytes, 1)))

    def check(self, needed: int, what: str, remedy: str) -> None:
        if needed > self.room:
            raise TooLarge(
                f"{self.name} needs at least {memory_repr(needed)} for {what}, and "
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


class Tried(NamedTuple):
    batched: Batched  # with its outputs
    nesting: Any
    activations: Activations
    meter: Meter  # of the last call, which has the operations that it ran


class Wording(NamedTuple):
    """For the errors of a trial."""

    rows: str  # what the user calls them
    if_failed: str
    if_too_large: str

    def check(self, budget: Budget, needed: int, rows: Sequence[Row]) -> None:
        shapes = " and ".join(str(each.shape) for each in rows)
        budget.check(needed, f"a batch of 1 {self.rows} of shape {shapes}", self.if_too_large)


def tried(
    batched: Batched, rows: Sequence[Row], most_rows: int, budget: Budget, wording: Wording
) -> Tried:
    """`like_example` from calls on one row and on two, and the activations of those."""
    model, meters, results = Model(batched.function.function), list[Meter](), []
    for count in range(1, min(max(most_rows, 1), 2) + 1):
        if meters and max(meters[0].levels) * count > 2 * budget.room:
            break
        batch = [made_up(count, row) for row in rows]
        given, meter = described(batch), Meter(batch, budget.room)
        try:
            result = batched.trial(model, batch, meter.watching)
        except Exception as error:
            if meters and max(meter.levels) > budget.room:
                break
            wording.check(budget, max(meter.levels), rows)
            remedy = wording.if_failed
            if any(row.dtype.kind in "biu" for row in rows):
                remedy += ". Integers are not cast: for bytes, write lambda x: model(x / 255)"
            raise ValueError(
                f"{batched.name} failed on a made-up batch of {given}, with "
                f"{type(error).__name__}: {error}\n{remedy}"
            ) from error
        meters.append(meter)
        results.append((result, count, given))
    result, _, given = results[-1]
    batched, nesting = like_example(batched, result, f"{batched.name}, given {given},")
    for result, count, given in reversed(results):
        checked(batched, flattened(result, batched.name), count, given)
    return Tried(batched, nesting, Activations.of(*meters), meters[-1])


def foreseen_bytes(batched: Batched, rows: Sequence[Row], room: int, units: Shape = ()) -> int:
    """The least memory that a row takes, from smaller ones. No row is tried that would not fit.

    A meter sees a tensor only once it exists, so a large row is approached by doubling its sides,
    which stay multiples of `units`. Memory is taken to grow by the same power of the size as in
    the step before.
    """
    ladder = [list(rows)]
    while _may_outgrow(ladder[-2:][0], room):  # a forecast takes two rungs that are safe to try
        smaller = [_halved(row, units) for row in ladder[-1]]
        if smaller == ladder[-1]:
            break
        ladder.append(smaller)
    sizes, peaks, foreseen = list[int](), list[int](), 0
    model = Model(batched.function.function)
    for rung in reversed(ladder):
        size = sum(each.nbytes for each in rung)
        if len(peaks) > 1 and foreseen <= room:
            power = math.log(peaks[-1] / peaks[-2], sizes[-1] / sizes[-2])
            foreseen = int(peaks[-1] * (size / sizes[-1]) ** power)
        if foreseen > room or rung is ladder[0]:
            break
        batch = [made_up(1, row) for row in rung]
        meter = Meter(batch, room)
        with suppress(Exception):  # the function may take only the full size
            batched.trial(model, batch, meter.watching)
            sizes.append(size)
            peaks.append(max(meter.levels))
        foreseen = max(meter.levels)
    return foreseen


def _may_outgrow(rows: Sequence[Row], room: int) -> bool:
    """Wide layers multiply a row's bytes, and attention has a float for each pair of positions."""
    return any(
        max(_MOST_GROWTH * row.nbytes, 4 * math.prod(row.shape[1:]) ** 2) > room for row in rows
    )


def _halved(row: Row, units: Shape) -> Row:
    """With shorter axes, apart from the first, which usually holds channels."""
    shape = list(row.shape)
    for axis in range(1 - len(shape), 0):
        usual = USUAL_MULTIPLE if shape[axis] > USUAL_MULTIPLE else _SHORTEST_SIDE
        half = rounded_up(shape[axis] // 2 or 1, usual, units[axis] if units else 1)
        shape[axis] = min(shape[axis], half)
    return row._replace(shape=tuple(shape))


def rounded_up(length: int, *units: int) -> int:
    """The next multiple of all the units."""
    unit = math.lcm(*units)
    return -(-length // unit) * unit


def made_up(count: int, row: Row) -> Any:
    """Floats that are neither zero nor equal, and otherwise ones, which index any table."""
    shape, dtype = (count, *row.shape), native(row.dtype)
    if is_text(row):
        return np.full(shape, b"1" if dtype.kind == "S" else "1").tolist()
    tensor = to_torch(from_numpy(np.ones(shape, dtype)), dtype)
    if tensor.is_floating_point():
        tensor.uniform_(0.25, 0.75, generator=torch.Generator())
    return tensor
