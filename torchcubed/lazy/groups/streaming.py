"""Grouped reductions that add one chunk after another to the state of a chunk of groups."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.array import node_of
from torchcubed.kernels.evaluate import evaluate
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Chunk, Lazy, Picks, Shape, chunk_shape, cuts_of
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.groups.layout import HostLabels, lay_out, region_of
from torchcubed.lazy.groups.members import members_of
from torchcubed.lazy.groups.table import ROWS, Fields, Kind, Request, State, counted
from torchcubed.lazy.lineage import lanes_of
from torchcubed.lazy.separable import separable
from torchcubed.plan.declared import CHEAP
from torchcubed.plan.reduction import Reduction

# A total of so few chunks is accurate in the precision of its terms.
_FEW_CHUNKS = 16
# A state, its update, the part of it that one chunk gives, and its copies on the way to a store.
_STATE_COPIES = 6
_TALLIES = ("count", "members")


def streamed(label: str, x: Lazy, count: int, labels: Any, size: int, request: Request) -> Lazy:
    """Reduce the last `count` axes. The groups are the first axis of the result."""
    is_known, row = isinstance(labels, HostLabels), ROWS[request.name]
    reduced, source = x.shape[-count:], np.dtype(x.dtype)
    total = request.dtype
    if total.kind in "fc" or request.name == "mean":
        total = np.result_type(source, total, "float64")
    tally = np.dtype("int32" if math.prod(reduced) < 1 << 31 else "int64")
    kind = Kind(request, source, total, tally, reduced[-1])
    has_empty_groups = not is_known or not labels.lengths(size).all()

    def fields() -> Fields:
        wanted = {"count": request.min_count, "members": has_empty_groups}
        return row.fields(kind) | {name: (tally, 0) for name in _TALLIES if wanted[name]}

    def state_dtype() -> np.dtype[Any]:
        return np.dtype([(name, dtype) for name, (dtype, _) in fields().items()])

    scratch = source.itemsize + row.scratch * (2 if source.kind == "c" else 1)
    # A position and a label for each member, or for each element if the labels are lazy.
    labelling = 32 / math.prod(chunk_shape(x)[:-count]) if is_known else 0
    scratch += 0 if is_known else 48
    held = _STATE_COPIES * state_dtype().itemsize
    x, step, reads = lay_out(
        label, x, count, labels, size, scratch + labelling + 2 * source.itemsize, held
    )
    if math.prod(each.longest for each in reads) <= _FEW_CHUNKS and request.name != "prod":
        is_single = source == request.dtype == np.float32
        kind = kind._replace(total=source if is_single else total)

    chunks, lanes = chunk_shape(x), x.ndim - count
    axes = [*range(1, lanes + 1), *range(-count, 0)]
    operands = [Chunk(x, axes)]
    if not is_known:
        operands.append(Chunk(cut(labels, chunks), axes))
    adder = _Adder(
        kind, fields(), labels if is_known else None, size, step, reduced, chunks[lanes:]
    )
    state_chunks = (step, *chunks[:lanes])
    state = separable(
        label,
        Reduction(adder.start, partial(_merged, request.name), add=adder.add),
        *operands,
        shape=(size, *x.shape[:lanes]),
        chunks=(step, *cuts_of(x)[:lanes]) if is_known else state_chunks,
        dtype=state_dtype(),
        block_id=True,
        lanes=range(1, lanes + 1),
        fixed_bytes=32 * math.prod(chunks[lanes:]),
        extra_bytes=int(scratch * math.prod(chunks))
        + 2 * math.prod(state_chunks) * state_dtype().itemsize,
        loops=[Picks(0 if len(each.starts) > 1 else None, each) for each in reads],
    )
    names, finish = range(state.ndim), partial(_finished, kind)
    return blockwise(
        label,
        finish,
        names,
        (state, names),
        dtype=request.dtype,
        traits=CHEAP,
        lanes=sorted(lanes_of(state)),
    )


@dataclass(frozen=True, eq=False)
class _Adder:
    kind: Kind
    fields: Fields
    labels: HostLabels | None
    size: int
    step: int
    shape: Shape  # of the reduced axes
    chunks: Shape

    def start(self, *chunks: Any, block_id: Shape) -> State:
        return self.add({}, *chunks, block_id=block_id)

    def add(self, state: State, chunk: Any, labels: Any = None, *, block_id: Shape) -> State:
        """Only the rows of the groups in this chunk are touched, and in place."""
        first, coords = block_id[0] * self.step, block_id[-len(self.shape) :]
        size, is_new = min(self.step, self.size - first), not state
        if self.labels is not None:
            labels = self.labels.of_chunk(coords, self.chunks).astype(np.int64)
        positions = np.zeros((), np.int64)
        for length, part in zip(self.shape, region_of(coords, self.chunks), strict=True):
            positions = positions[..., None] * length + np.arange(*part.indices(length))
        ndim = chunk.ndim - len(self.shape) + 1
        state = state or {
            name: array_api.full((size, *[1] * (ndim - 1)), identity, dtype=dtype)
            for name, (dtype, identity) in self.fields.items()
        }
        for groups, members in members_of(chunk, labels - first, positions, size):
            found = ROWS[self.kind.request.name].start(self.kind, members)
            if "count" in self.fields and "count" not in found:
                found["count"] = counted(self.kind, members, self.kind.present(members.values))
            if "members" in self.fields:
                found["members"] = members.lengths(self.kind.tally)
            found = {name: members.groups_first(found[name]) for name in self.fields}
            rows: Any = groups
            if (np.diff(groups) == 1).all():
                rows = slice(int(groups[0]), int(groups[-1]) + 1)
            if not is_new:
                before = {name: each[rows] for name, each in state.items()}
                found = _merged(self.kind.request.name, before, found)
                del before
            if len(groups) == size and isinstance(rows, slice):
                return found
            evaluate(map(node_of, found.values()))  # together, and before what they read changes
            for name, part in found.items():
                shape = np.broadcast_shapes(state[name].shape, (1, *part.shape[1:]))
                if shape != state[name].shape:
                    state[name] = np.broadcast_to(state[name], shape).copy()
                state[name][rows] = part
        return state


def _merged(name: str, a: State, b: State) -> State:
    return ROWS[name].merge(a, b) | {each: a[each] + b[each] for each in _TALLIES if each in a}


def _finished(kind: Kind, state: State) -> Any:
    request = kind.request
    result = ROWS[request.name].finish(kind, state).astype(request.dtype)
    if "members" in state:
        result = np.where(state["members"] == 0, request.empty, result)
    if request.min_count:
        result = np.where(state["count"] < request.min_count, request.scarce, result)
    return result
