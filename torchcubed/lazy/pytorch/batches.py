"""`map_batches`: a function of tensors on batches of whole rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from torchcubed.compat.internals import get_buffer_copies, memory_repr
from torchcubed.lazy.build import Chunk, Lazy, chunk_bytes, chunk_shape, operation
from torchcubed.lazy.chunking import chunk_room, rechunked
from torchcubed.lazy.pytorch.arguments import batched_function, is_text, lazy_arrays
from torchcubed.lazy.pytorch.labels import labelled_rows
from torchcubed.lazy.pytorch.trials import Budget, Row, Wording, foreseen_bytes, like_example, tried
from torchcubed.lazy.shapes.views import rearranged
from torchcubed.models import tensors
from torchcubed.models.activations import Activations, Meter
from torchcubed.models.batches import Batch, Batched, Caller
from torchcubed.models.results import Path, nested
from torchcubed.plan.declared import USERS

# Chunks with fewer rows are put together, as models are slow on very small batches.
FEWEST_IN_A_BATCH = 8
_WORDING = Wording(
    "rows",
    "Check the shapes and dtypes that it takes. If it needs real values, pass like=, an example "
    "of its result",
    "use map_tiles, or allow more memory",
)


def map_batches(
    f: Callable[..., Any],
    *arrays: Any,
    batch_size: int | None = None,
    autocast: Any = None,
    like: Any = None,
) -> Any:
    """Apply a module, or a function of tensors, to batches of the arrays' rows.

    >>> x = cubed.ones((10, 6), dtype="float32", chunks=(4, 3), spec=spec)
    >>> torchcubed.map_batches(torch.nn.Linear(6, 2), x).shape
    (10, 2)

    `f` gets a tensor of whole rows for each array, however that is chunked, or a list for strings.
    It returns a tensor with as many rows, or a tuple or a dict of them, and the result is lazy
    arrays in the same form, or DataArrays for DataArrays. To find their shapes, and the memory
    that a batch takes, `f` is called now on one made-up row and on two.

    Args:
        batch_size: The most rows in a call. By default it is chosen to fit `allowed_mem`.
        autocast: `torch.bfloat16` or `torch.float16`, for `torch.autocast`.
        like: An example of what `f` returns for a batch of any size. `f` then gets only real rows.
    """
    batched, batch_size = batched_function("map_batches", f, batch_size, autocast)
    lazies = lazy_arrays(batched.name, arrays)
    count, budget = lazies[0].shape[0], Budget.of(batched, lazies[0])
    rows = [Row(x.shape[1:], x.dtype) for x in lazies]
    what = f"rows of shape {' and '.join(str(each.shape) for each in rows)}"
    copies = 1 + max(vars(get_buffer_copies(lazies[0].spec)).values())
    row_bytes = copies * sum(each.nbytes for each in rows)
    budget.check(row_bytes, what, _WORDING.if_too_large)

    activations = None
    if like is None:
        most = min(count, batch_size or count)
        _WORDING.check(budget, foreseen_bytes(batched, rows, budget.room), rows)
        batched, nesting, activations, _ = tried(batched, rows, most, budget, _WORDING)
    else:
        batched, nesting = like_example(batched, like, f"{batched.name}, by like=,")
    row_bytes += copies * sum(Row(each.shape, each.dtype).nbytes for each in batched.outputs)
    if activations is None or any(map(is_text, lazies)):
        # Made-up rows say nothing about real text, so each task measures a row of its own.
        wanted = min(batch_size or FEWEST_IN_A_BATCH, count)
        step = _chunk_rows(lazies, wanted, budget.room // 2 // max(row_bytes, 1))
        step = max(step, wanted if batch_size else 1)
        budget.check(step * row_bytes, f"{step} {what}", "lower batch_size, or allow more memory")
        reserved = (budget.room - step * row_bytes) * 9 // 10
        size = batch_size or budget._replace(room=reserved)
    else:
        size = min(batch_size or budget.batch_size(activations, row_bytes), max(count, 1))
        reserved = activations.bytes_for(size)
        fitting = _rows_that_fit(budget, activations, row_bytes, size)
        remedy = f"batch_size={fitting} would fit" if fitting else "allow more memory"
        budget.check(reserved + size * row_bytes, f"a batch of {size} {what}", remedy)
        wanted = size if batch_size else min(size, FEWEST_IN_A_BATCH)
        step = _chunk_rows(lazies, wanted, (budget.room - reserved) // max(row_bytes, 1))
        reserved = activations.bytes_for(min(size, step))

    made = _mapped(batched, lazies, step, size, reserved)
    return nested(nesting, lambda path: labelled_rows(made[path], arrays, path))


def _rows_that_fit(budget: Budget, activations: Activations, row_bytes: int, size: int) -> int:
    while size and activations.bytes_for(size) + size * row_bytes > budget.room:
        size = size * 3 // 4
    return size


def _chunk_rows(arrays: Sequence[Lazy], fewest: int, most: int) -> int:
    """The rows in a task: those in a chunk of the largest array, or a multiple or share of them."""
    x = max(arrays, key=lambda each: each.nbytes)
    own = max(chunk_shape(x)[0], 1)
    if chunk_bytes(x) * x.shape[0] < own * x.nbytes:  # rows that are cut grow as they are joined
        most = min(most, max(fewest, chunk_room(x) // max(math.prod(x.shape[1:]), 1)))
    most = max(most, 1)
    if own > most:
        return max(-(-own // -(-own // most)), min(fewest, most))
    return min(-(-max(fewest, 1) // own) * own, most)


def _mapped(
    batched: Batched, arrays: Sequence[Lazy], step: int, size: int | Budget, reserved: int
) -> dict[Path, Lazy]:
    # The outputs of an operation have equally many axes.
    ndim = max(len(each.shape) for each in batched.outputs)
    shapes = [each.shape + (1,) * (ndim - len(each.shape)) for each in batched.outputs]
    made = operation(
        batched.name,
        partial(_on_rows, batched, size, shapes),
        *(Chunk(rechunked(x, (step, *x.shape[1:])), [0, *[None] * (x.ndim - 1)]) for x in arrays),
        shape=[(arrays[0].shape[0], *each) for each in shapes],
        chunks=[(step, *each) for each in shapes],
        dtype=[each.dtype for each in batched.outputs],
        traits=USERS,
        extra_bytes=reserved,
    )
    return {
        output.path: rearranged(batched.name, y, range(1 + len(output.shape)))
        if y.size
        else y.reshape((y.shape[0], *output.shape))
        for output, y in zip(batched.outputs, made, strict=True)
    }


def _on_rows(batched: Batched, size: int | Budget, shapes: list[Any], *chunks: Any) -> Any:
    """With a `Budget` for `size`, the row with the longest text goes first, and is measured."""
    count = len(chunks[0])
    call = Caller(batched, chunks, count / size if isinstance(size, int) else 1)
    sources = [x if is_text(x) else tensors.shared_tensor(x, call.device) for x in chunks]
    outputs = [call.empty((count, *each.shape), each.dtype) for each in batched.outputs]

    def run(rows: slice, meters: list[Meter] | None = None) -> None:
        for output, part in zip(outputs, call(partial(_batch, sources, rows), meters), strict=True):
            output[rows] = part

    runs = [range(count)]
    if count and isinstance(size, Budget):
        first, meters = _longest(chunks), list[Meter]()
        run(slice(first, first + 1), meters)
        runs, size = [range(first), range(first + 1, count)], _measured_size(size, meters)
    for rows in filter(None, runs):
        assert isinstance(size, int)
        for start in rows[::size]:
            run(slice(start, min(start + size, rows.stop)))
    return call.chunks([y.reshape(count, *each) for y, each in zip(outputs, shapes, strict=True)])


def _batch(sources: Sequence[Any], rows: slice) -> Batch:
    return [
        tensors.private_copy(x[rows]) if isinstance(x, torch.Tensor) else x[rows].tolist()
        for x in sources
    ]


def _longest(chunks: Sequence[Any]) -> int:
    texts = [x.tolist() for x in chunks if is_text(x)]
    totals = [sum(len(str(each)) for each in row) for row in zip(*texts, strict=True)]
    return int(np.argmax(totals)) if totals else 0


def _measured_size(budget: Budget, meters: list[Meter]) -> int:
    if not meters:  # the device computes lazily, and shows no tensors
        return FEWEST_IN_A_BATCH
    activations = Activations.of(meters[-1])
    if activations.bytes_for(1) > budget.room:
        raise ValueError(
            f"{budget.name} needs {memory_repr(activations.bytes_for(1))} for a single row, which "
            f"exceeds what allowed_mem leaves for it ({memory_repr(budget.room)}): allow more "
            "memory"
        )
    return max(1, activations.rows_within(min(budget.preferred, budget.room)))
