"""Grouped reductions that add one chunk after another to the state of a chunk of groups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.array import node_of
from torchcubed.array_api.grouping import is_known_to_lack_nan
from torchcubed.kernels.evaluate import evaluate
from torchcubed.lazy.aggregations.folds import Fold, State, beside, counter
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.table import fold_of
from torchcubed.lazy.aggregations.values import cast
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Chunk, Lazy, Picks, Shape, chunk_shape, cuts_of, is_only_uneven
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.groups.layout import HostLabels, lay_out, reads_by_edges
from torchcubed.lazy.groups.members import WIDE, Grouped, members_of
from torchcubed.lazy.lineage import lanes_of
from torchcubed.lazy.separable import separable
from torchcubed.plan.declared import CHEAP
from torchcubed.plan.grid import Grid
from torchcubed.plan.reduction import Reduction

# A total of so few chunks is accurate in the precision of its terms.
_FEW_CHUNKS = 16
# A state, its update, the part of it that one chunk gives, and its copies on the way to a store.
_STATE_COPIES = 6


def streamed(label: str, x: Lazy, count: int, labels: Any, size: int, statistic: Statistic) -> Lazy:
    """Reduce the last `count` axes. The groups are the first axis of the result."""
    is_known = isinstance(labels, HostLabels)
    reduced, source, total = x.shape[-count:], statistic.source, statistic.dtype
    if total.kind in "fc" or statistic.name == "mean":
        total = np.result_type(source, total, "float64")
    period = reduced[-1] if count > 1 else None
    statistic = statistic._replace(total=total, size=math.prod(reduced), period=period)
    has_empty_groups = not is_known or not labels.lengths(size).all()
    fold = _fold(statistic, has_empty_groups)
    scratch = source.itemsize + fold.scratch * (2 if source.kind == "c" else 1)
    # A position and a label for each member, or for each element if the labels are lazy.
    labelling = 32 / math.prod(chunk_shape(x)[:-count]) if is_known else 0
    scratch += 0 if is_known else 48
    held = _STATE_COPIES * fold.dtype.itemsize
    x, step, reads = lay_out(
        label, x, count, labels, size, scratch + labelling + 2 * source.itemsize, held
    )
    if by_edges := is_known and is_only_uneven(x):
        reads = reads_by_edges(x, labels, size, step)
    is_single = source == statistic.dtype == np.float32 and statistic.name != "prod"
    if is_single and math.prod(each.longest for each in reads) <= _FEW_CHUNKS:
        statistic = statistic._replace(total=source)
        fold = _fold(statistic, has_empty_groups)

    chunks, lanes = chunk_shape(x), x.ndim - count
    axes = [*range(1, lanes + 1), *range(-count, 0)]
    operands = [Chunk(x, axes)]
    if not is_known:
        operands.append(Chunk(cut(labels, chunks), axes))
    plain = None
    if fold.shows_nan and statistic.counts_present and source.kind == "f":
        plain = _fold(
            statistic._replace(skips=False, min_count=0), "members" in (fold.dtype.names or ())
        )
    known = labels if is_known else None
    grid = Grid.of((cuts_of(x) if by_edges else chunks)[lanes:], reduced)
    adder = _Adder(statistic, fold, plain, known, size, step, reduced, grid)
    reduction = Reduction(partial(adder.add, {}), fold.merge, add=adder.add)
    if is_known and _meets_few_groups(labels, chunks[lanes:], math.prod(chunks[:lanes])):
        add = adder.add_by_rows
        reduction = Reduction(partial(add, {}), fold.merge, add=add, close=adder.stacked)
    state_chunks = (step, *chunks[:lanes])
    state = separable(
        label,
        reduction,
        *operands,
        shape=(size, *x.shape[:lanes]),
        chunks=(step, *cuts_of(x)[:lanes]) if is_known else state_chunks,
        dtype=fold.dtype,
        block_id=True,
        by_edges=by_edges,
        lanes=range(1, lanes + 1),
        fixed_bytes=32 * math.prod(chunks[lanes:]),
        extra_bytes=int(scratch * math.prod(chunks))
        + 2 * math.prod(state_chunks) * fold.dtype.itemsize,
        loops=[Picks(0 if len(each.starts) > 1 else None, each) for each in reads],
    )
    names, finish = range(state.ndim), partial(_finished, statistic, fold)
    return blockwise(
        label,
        finish,
        names,
        (state, names),
        dtype=statistic.dtype,
        traits=CHEAP,
        lanes=sorted(lanes_of(state)),
        selectable=range(1, lanes + 1),
    )


def _fold(statistic: Statistic, has_empty_groups: bool) -> Fold:
    everything = statistic._replace(name="members", skips=False, min_count=0)
    fold = fold_of(statistic)
    # With a `min_count`, a group that has no members is scarce.
    tells_empty = has_empty_groups and not statistic.min_count
    return beside(fold, counter(everything, "members")) if tells_empty else fold


def _meets_few_groups(labels: HostLabels, chunks: Shape, lanes: int) -> bool:
    """Whether a chunk holds so few groups, and so much of each, that each repays its own calls."""
    if math.prod(chunks) == 1:
        return True
    changes = np.count_nonzero(np.diff(labels.labels)) if len(chunks) == 1 else math.inf
    return bool(lanes >= WIDE and changes * chunks[0] <= 2 * labels.shape[0])


class _Rows:
    """A state for each group. A task looks through dicts for pending work, but not through this."""

    def __init__(self, size: int, ndim: int) -> None:
        self.size, self.ndim = size, ndim
        self.states: dict[int, State] = {}


@dataclass(frozen=True, eq=False)
class _Adder:
    statistic: Statistic
    fold: Fold
    plain: Fold | None  # the same without masks, for a chunk that has no NaN
    labels: HostLabels | None
    size: int
    step: int
    shape: Shape  # of the reduced axes
    grid: Grid  # of their chunks

    def add(self, state: State, chunk: Any, labels: Any = None, *, block_id: Shape) -> State:
        """Only the rows of the groups in this chunk are touched, and in place."""
        size, is_new = self._size(block_id), not state
        state = state or self._empty(size, chunk.ndim - len(self.shape) + 1)
        for groups, found in self._states(chunk, labels, block_id):
            rows: Any = groups
            if (np.diff(groups) == 1).all():
                rows = slice(int(groups[0]), int(groups[-1]) + 1)
            if not is_new:
                found = self.fold.merge({name: each[rows] for name, each in state.items()}, found)
            if len(groups) == size and isinstance(rows, slice):
                return found
            _put(state, rows, found)
        return state

    def add_by_rows(self, held: dict[str, Any], chunk: Any, *, block_id: Shape) -> dict[str, Any]:
        """Each group's state is its own array, so an update is one kernel and copies nothing."""
        rows = held.get("rows") or _Rows(self._size(block_id), chunk.ndim - len(self.shape) + 1)
        updated = []
        for groups, found in self._states(chunk, None, block_id):
            for index, group in enumerate(groups.tolist()):
                row = found
                if len(groups) > 1:
                    row = {name: each[index : index + 1] for name, each in found.items()}
                if group in rows.states:
                    row = self.fold.merge(rows.states[group], row)
                rows.states[group] = row
                updated.append(row)
        return {"rows": rows, "updated": updated}

    def stacked(self, held: dict[str, Any]) -> State:
        rows: _Rows = held["rows"]
        if rows.size == len(rows.states) == 1:
            return rows.states[0]
        state = self._empty(rows.size, rows.ndim)
        while rows.states:
            group, row = rows.states.popitem()
            _put(state, slice(group, group + 1), row)
        return state

    def _size(self, block_id: Shape) -> int:
        return min(self.step, self.size - block_id[0] * self.step)

    def _empty(self, size: int, ndim: int) -> State:
        return {
            name: array_api.full((size, *[1] * (ndim - 1)), empty, dtype=dtype)
            for name, dtype, empty in self.fold.fields
        }

    def _states(self, chunk: Any, labels: Any, block_id: Shape) -> Iterator[tuple[Any, State]]:
        """Some groups of this task that the chunk holds, and their states, until all are given."""
        coords, size = block_id[-len(self.shape) :], self._size(block_id)
        region = self.grid.region(coords)
        if self.labels is not None:
            labels = self.labels.within(region).astype(np.int64)
        labels = labels - block_id[0] * self.step
        if self.labels is not None and math.prod(self.grid.largest) == 1:
            if 0 <= labels.item() < size:
                yield labels.reshape(1), self._lifted(chunk, coords)
            return
        positions = np.zeros((), np.int64)
        for length, part in zip(self.shape, region, strict=True):
            positions = positions[..., None] * length + np.arange(*part.indices(length))
        for groups, members in members_of(chunk, labels, positions, size):
            found = self._reduced(members)
            yield groups, {name: members.groups_first(found[name]) for name, *_ in self.fold.fields}

    def _lifted(self, chunk: Any, coords: Shape) -> State:
        row = np.squeeze(chunk, tuple(range(-len(coords), 0)))[None]
        if not self.fold.takes_positions:
            return self.fold.lift(row)
        position = np.ravel_multi_index(coords, self.shape)
        return self.fold.lift(
            row, array_api.full([1] * row.ndim, position, dtype=self.statistic.index_dtype)
        )

    def _reduced(self, members: Grouped) -> State:
        """Most chunks have no NaN, and their totals show that far sooner than a mask would."""
        if (plain := self.plain) and (numbers := members.without_gaps(self.statistic)):
            assert plain.reduce is not None and plain.shows_nan is not None
            state, tally = plain.reduce(numbers), self.statistic.tally
            evaluate(map(node_of, state.values()))
            if is_known_to_lack_nan(state[plain.shows_nan]):
                state |= {"members": members.lengths(tally)} if "members" in state else {}
                return state if "count" in state else state | {"count": numbers.lengths(tally)}
        assert self.fold.reduce is not None
        state = self.fold.reduce(members)
        if members.is_pending:  # alone, so that one kernel serves every stretch
            evaluate(map(node_of, state.values()))
        return state


def _put(state: State, rows: Any, found: State) -> None:
    evaluate(map(node_of, found.values()))  # together, and before what they read changes
    for name, part in found.items():
        shape = np.broadcast_shapes(state[name].shape, (1, *part.shape[1:]))
        if shape != state[name].shape:
            state[name] = np.broadcast_to(state[name], shape).copy()
        state[name][rows] = part


def _finished(statistic: Statistic, fold: Fold, state: State) -> Any:
    assert fold.finish is not None
    result = cast(fold.finish(state), statistic.dtype)
    return (
        np.where(state["members"] == 0, statistic.empty, result) if "members" in state else result
    )
