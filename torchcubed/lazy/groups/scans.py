"""Running sums and fills within each group, as a scan that carries a row for each open group.

Groups that are one stretch each, such as years, take turns in one row. Groups that recur, such as
months of the year, each have their own.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed import array_api
from torchcubed.array_api.grouping import gathered, members_by_length
from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.table import fold_of
from torchcubed.lazy.aggregations.values import widened
from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Chunk, Lazy, Shape, fitted_grid, task_memory
from torchcubed.lazy.fitting import fit
from torchcubed.lazy.separable import separable
from torchcubed.lazy.windows import carries
from torchcubed.lazy.windows.fills import last_value
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan

SCANS = ("cumsum", "nancumsum", "ffill", "bfill")
# The copies of a chunk's states that a scan works on, and its bytes for each label.
_WORKING_COPIES, _LABEL = 4, 48
# The copies of a carry: itself, the next one, and a checkpoint as it is read and written.
_CARRIES = 4
# Up to this many rows are worth handling one by one, and storing in checkpoints.
_FEW_ROWS = 32
# A task may go through this many earlier chunks in place of a checkpoint.
_LONGEST_WARM_UP = 32
# The key of a carry that is one array for all the groups, and of a total's flag for a new stretch.
_ALL, _RESTARTS = "all", "restarts"


def scan_groups(name: str, x: Lazy, labels: np.ndarray, axis: int, dtype: np.dtype[Any]) -> Lazy:
    """One of `SCANS`, with a label from zero up for each position along the axis."""
    if not x.size:
        return lazy.astype(x, dtype)
    label, backward, axes = f"groupby {name}", name == "bfill", range(x.ndim)
    fold, empty = last_value(x.dtype), math.nan
    if "fill" not in name:
        total = Statistic("sum", x.dtype, widened(dtype), "nan" in name, total=widened(dtype))
        fold, empty = fold_of(total), 0
    groups, labels = np.unique(labels, return_inverse=True)
    recurs = np.count_nonzero(np.diff(labels)) >= len(groups)
    rows, state_bytes = len(groups) if recurs else 1, fold.dtype.itemsize
    if recurs and 2 * _CARRIES * rows * state_bytes > task_memory(x):
        # Not even one lane's carry would fit, so each group is first made one stretch.
        order = np.argsort(labels, kind="stable")
        ordered = scan_groups(name, lazy.take(x, order, axis=axis), labels[order], axis, dtype)
        return lazy.take(ordered, np.argsort(order), axis=axis)

    lanes, work_bytes = [a for a in axes if a != axis], _WORKING_COPIES * state_bytes
    steps = fit(
        label,
        [(x, axes)],
        [(axes, dtype.itemsize)],
        work=[(axes, work_bytes), ([axis], _LABEL)],
        held=[(lanes, _CARRIES * (rows + 1) * state_bytes)],
        along=[axis],
        direction=-1 if backward else 1,
    )
    ((x, _),), _, cuts = unified([(x, axes)], steps)
    grid = fitted_grid([cuts[a] for a in axes], x.shape)
    edges, longest = grid.edges_along(axis), grid.largest[axis]
    narrow = labels.astype(np.min_scalar_type(-len(groups)))
    is_dense = rows > _FEW_ROWS and longest > _FEW_ROWS
    walker = _Walker(
        fold._replace(finish=None), empty, narrow, edges, axis, backward, rows, is_dense
    )
    function: Any = partial(_alone, walker)
    if reach := _reach(labels, edges):
        # A dense carry is copied for each chunk, and separate rows are replaced as they are met.
        carried = 2 * rows if is_dense else rows + min(rows, longest)
        row_bytes = math.prod(grid.largest) // longest * state_bytes
        sharing: dict[str, Any] = {"reach": reach} if reach <= _LONGEST_WARM_UP else {}
        if not sharing and rows <= _FEW_ROWS:
            fields = [(str(row), fold.dtype[0]) for row in range(rows)]
            sharing["carry_dtype"] = np.dtype(fields + [(_RESTARTS, bool)] * (not recurs))
            sharing["totals"] = Reduction(walker.totals, walker.merge_totals)
        function = Scan(
            walker.advance, axis, len(edges) - 1, carried * row_bytes, backward, **sharing
        )
    return separable(
        label,
        function,
        Chunk(x, axes),
        shape=x.shape,
        chunks=grid.cuts,
        dtype=dtype,
        by_edges=True,
        block_id=True,
        lanes=lanes,
        fixed_bytes=_LABEL * longest,
        extra_bytes=work_bytes * math.prod(grid.largest),
    )


def _reach(labels: np.ndarray, edges: np.ndarray) -> int:
    """The most boundaries of chunks between the first and the last member of a group."""
    chunks = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    first, last = (np.unique(each, return_index=True)[1] for each in (labels, labels[::-1]))
    return int((chunks[::-1][last] - chunks[first]).max())


def _alone(walker: "_Walker", chunk: Any, block_id: Shape) -> Any:
    return walker.advance(None, chunk, block_id=block_id)[0]


@dataclass(frozen=True, eq=False)
class _Walker:
    """A carry maps the number of each row to its values, which have the axes of a chunk."""

    fold: Fold
    empty: float  # the state of a group with no members so far
    labels: np.ndarray
    edges: np.ndarray  # of the chunks along the axis
    axis: int
    backward: bool
    rows: int  # one if the groups are stretches
    is_dense: bool  # whether the carry is one array instead, for chunks that meet many groups

    def advance(self, carry: State | None, chunk: Any, *, block_id: Shape) -> tuple[Any, State]:
        values, labels, goes_on = self._in_order(chunk, block_id)
        carry = dict(carry or {}) if goes_on else {}
        if labels.min() == labels.max() and not self.is_dense:
            result = self._one_group(carry, self._key(labels[0]), values)
        else:
            result = self._several_groups(carry, values, labels)
        return np.moveaxis(self._directed(result), 0, self.axis), carry

    def _in_order(self, chunk: Any, block_id: Shape) -> tuple[Any, np.ndarray, bool]:
        """The chunk's rows and labels as the scan meets them, and whether its carry still holds."""
        start, stop = self.edges[block_id[self.axis] :][:2]
        labels = self._directed(self.labels[start:stop].astype(np.int64))
        before = stop if self.backward else start - 1
        goes_on = self.rows > 1 or (
            0 <= before < len(self.labels) and self.labels[before] == labels[0]
        )
        return self._directed(np.moveaxis(chunk, self.axis, 0)), labels, goes_on

    def _directed(self, rows: Any) -> Any:
        return np.flip(rows, 0) if self.backward and len(rows) > 1 else rows

    def _key(self, group: int) -> str:
        return str(group if self.rows > 1 else 0)

    def _running(self, before: Any, values: Any, axis: int) -> tuple[Any, Any]:
        carry = None if before is None else {"value": before}
        state, after = carries.advance(self.fold, axis, False, carry, values)
        assert after is not None
        return state["value"], after["value"]

    def _one_group(self, carry: State, key: str, values: Any) -> Any:
        before = np.moveaxis(carry[key], self.axis, 0) if key in carry else None
        result, after = self._running(before, values, 0)
        carry[key] = np.moveaxis(after, 0, self.axis)
        return result

    def _several_groups(self, carry: State, values: Any, labels: np.ndarray) -> Any:
        """Groups of equal length are stacked, as (group, member, *lanes), and scanned together."""
        dtype, lanes = self.fold.dtype[0], values.shape[1:]
        result: Any = array_api.empty(values.shape, dtype=dtype)
        if self.rows == 1:  # only the first stretch takes the carry, and only the last leaves one
            head, tail = np.count_nonzero(labels == labels[0]), np.argmax(labels == labels[-1])
            result[:head] = self._one_group(carry, "0", values[:head])
            carry.clear()
            result[tail:] = self._one_group(carry, "0", values[tail:])
            labels = np.where((labels == labels[0]) | (labels == labels[-1]), -1, labels)
        elif self.is_dense and _ALL in carry:
            carry[_ALL] = carry[_ALL].copy()  # a task may go back to an earlier carry
        elif self.is_dense:
            carry[_ALL] = array_api.full((self.rows, *lanes), self.empty, dtype=dtype)
        blank = array_api.full((1, *lanes), self.empty, dtype=dtype)
        for groups, members in members_by_length(labels):
            keys = list(map(str, groups.tolist())) if self.rows > 1 and not self.is_dense else []
            before = carry[_ALL][groups][:, None] if self.is_dense else None
            if any(key in carry for key in keys):
                rows = [np.moveaxis(carry[k], self.axis, 0) if k in carry else blank for k in keys]
                before = np.stack(rows)
            result[members], after = self._running(before, gathered(values, members), 1)
            if self.is_dense:
                carry[_ALL][groups] = after[:, 0]
            for index, key in enumerate(keys):  # copied, as a view would keep all the others
                carry[key] = np.moveaxis(np.take(after[:, 0], [index], 0), 0, self.axis)
        return result

    def totals(self, chunk: Any, *, block_id: Shape) -> State:
        """The carry that a chunk would leave. A group that it lacks has a scalar for its row."""
        values, labels, goes_on = self._in_order(chunk, block_id)
        blank = array_api.asarray(self.empty, dtype=self.fold.dtype[0])
        found = dict.fromkeys(map(str, range(self.rows)), blank)
        if self.rows == 1:
            found[_RESTARTS] = array_api.asarray(not goes_on or bool(labels[0] != labels[-1]))
        for group in np.unique(labels) if self.rows > 1 else labels[-1:]:
            at = np.flatnonzero(labels == group)
            own = values if len(at) == len(labels) else gathered(values, at[None])[0]
            total = carries.chunk_total(self.fold, 0, False, own)["value"]
            found[self._key(group)] = np.moveaxis(total, 0, self.axis)
        return found

    def merge_totals(self, a: State, b: State) -> State:
        merged = dict(a)
        for key in map(str, range(self.rows)):
            if b[key].ndim:
                merged[key] = self.fold.merge({"value": a[key]}, {"value": b[key]})["value"]
        if _RESTARTS in a:
            merged["0"] = np.where(b[_RESTARTS], b["0"], merged["0"])
            merged[_RESTARTS] = a[_RESTARTS] | b[_RESTARTS]
        return merged
