"""What grouped reductions need beyond the standard: stacks of groups, and scattered totals."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchcubed.array_api.array import Array, device_of, is_numpy, node_of, wrap
from torchcubed.array_api.operands import DType, computed, operand
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind
from torchcubed.kernels.operations.families import families
from torchcubed.kernels.operations.integers import flip_order

_SCATTERS = {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}
# Stretches of one label that are this long on average are reduced before they are scattered.
_LONG_STRETCH = 8


def members_by_length(labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of equal length, so that one call serves them: their labels, and a row of positions.

    A negative label belongs to no group.
    """
    order = np.argsort(labels, kind="stable")
    order = order[np.count_nonzero(labels < 0) :]
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    lengths = np.diff(starts, append=len(order))
    for length in np.unique(lengths):
        members = order[starts[lengths == length, None] + np.arange(length)]
        members = members[np.argsort(members[:, 0])]
        yield labels[members[:, 0]], members


def gathered(rows: Array, members: np.ndarray) -> Array:
    """`rows[members]`, with no copy if the members are evenly spaced, as in most calendars."""
    gaps = [np.unique(np.diff(members, axis=axis)) for axis in (0, 1)]
    # On XLA, `as_strided` loses the offset of a slice.
    if any(len(each) > 1 for each in gaps) or device_of(rows) != CPU:
        return rows[members]

    def strided(tensor: torch.Tensor) -> torch.Tensor:
        steps = [int(each.sum()) * tensor.stride(0) for each in gaps]
        shape, first = (*members.shape, *tensor.shape[1:]), tensor[int(members[0, 0]) :]
        return first.as_strided(shape, (*steps, *tensor.stride()[1:]))

    return wrap(computed("getitem", strided, [node_of(rows)], rows.dtype, computes=False))


def is_pending(x: Any) -> bool:
    """Whether `x` is pointwise work that has yet to be done, and so can join a reduction."""
    return type(x) is Array and node_of(x).kind is Kind.POINTWISE


def pending_rows(x: Array, start: int, stop: int) -> Array:
    """`x[start:stop]`, which unlike a view does not evaluate `x`."""
    return wrap(record.part_of(node_of(x), (slice(start, stop), *[slice(None)] * (x.ndim - 1))))


def is_innermost(x: Array, axis: int) -> bool:
    """Whether neighbours along an axis are neighbours in memory. This evaluates the array."""
    return record.tensor_of(node_of(x)).stride(axis) == 1


def is_known_to_lack_nan(x: Array) -> bool:
    """Whether `x` surely has no NaN. False on an accelerator, where looking would mean waiting."""
    return device_of(x) == CPU and not record.tensor_of(node_of(x)).sum().isnan()


def missing_columns(x: Any) -> np.ndarray | None:
    """Which places along the last axis are NaN in every row, as land is in every map of the sea.

    None unless the first and the last row have no other NaN. The rows between them may have some.
    """
    if type(x) is not Array or device_of(x) != CPU or x.dtype not in (np.float32, np.float64):
        return None
    if not (values := record.to_host(node_of(x))).size:
        return None
    rows = tuple(range(values.ndim - 1))
    first, last = (np.isnan(values[(end,) * len(rows)]) for end in (0, -1))
    if not np.array_equal(first, last):
        return None
    is_shared = not first.any() or np.array_equal(first, np.isnan(np.fmax.reduce(values, rows)))
    return first if is_shared else None


def has_equal_rows(mask: Any) -> bool:
    """Whether a mask surely is the same in each of several lanes along its last axis."""
    if type(mask) is not Array or device_of(mask) != CPU or mask.size <= mask.shape[-1]:
        return False
    rows = record.to_host(node_of(mask)).reshape(-1, mask.shape[-1])
    return np.array_equal(rows[0], rows[1]) and bool((rows == rows[0]).all())


def scattered(
    name: str, terms: Array, labels: Any, axis: int, size: int, identity: Any, dtype: DType
) -> Array:
    """Reduce an axis to `size` groups by "add", "multiply", "maximum" or "minimum".

    The labels broadcast to the terms, and are at most `size`, which stands for no group.
    """
    node, starts = node_of(terms), None
    is_plain = terms.dtype.kind in "bif" and terms.dtype.itemsize != 2 and node.device == CPU
    if is_plain and is_numpy(labels) and axis == -1 and labels.size:
        flat = labels.reshape(-1)
        starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    if starts is not None and _LONG_STRETCH * len(starts) <= labels.size:
        # NumPy reduces stretches of the tensor's memory with vector instructions, and torch cannot.
        within = terms.dtype if terms.dtype.kind == "f" and name == "add" else dtype

        def by_stretch(tensor: torch.Tensor) -> torch.Tensor:
            values = tensor.numpy()
            # On one axis NumPy always lets other threads run, and on a few rows it doesn't.
            firsts = np.arange(0, values.size, values.shape[-1])[:, None] + starts
            with np.errstate(all="ignore"):
                found = getattr(np, name).reduceat(values.reshape(-1), firsts.ravel(), 0, within)
            return torch.from_numpy(found.reshape(*values.shape[:-1], len(starts)))

        terms, labels = wrap(computed("reduceat", by_stretch, [node], within)), labels[..., starts]
    is_flipped = name in ("maximum", "minimum") and "unsigned" in families(dtype)
    first = np.array(identity, dtype).view(f"i{dtype.itemsize}" if is_flipped else dtype).item()

    def scatter(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        shape = list(values.shape)
        shape[axis] = size + 1
        total, index = values.new_full(shape, first), index.expand(values.shape)
        if name == "add":
            return total.scatter_add_(axis, index, values).narrow(axis, 0, size)
        if is_flipped:
            total, values = flip_order(total), flip_order(values)
        elif values.dtype == torch.bool:
            total, values = total.to(torch.uint8), values.to(torch.uint8)
        total = total.scatter_reduce_(axis, index, values, _SCATTERS[name]).narrow(axis, 0, size)
        return flip_order(total) if is_flipped else total.to(STORAGE_DTYPES[dtype])

    nodes = [node_of(terms.astype(dtype)), operand(labels, node.device)]
    return wrap(computed("scatter", scatter, nodes, dtype))


def running_maximum(positions: Any, axis: int) -> Any:
    node = node_of(positions)
    return wrap(computed("cummax", lambda t: torch.cummax(t, axis).values, [node], node.dtype))
