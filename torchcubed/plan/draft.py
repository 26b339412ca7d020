"""A step under construction: its operations, and the chunks that a sample of its tasks need."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Op, Role, Tasks

# For each sampled task, the chunks of one array.
Needs = tuple[frozenset[Coords], ...]


@dataclass(eq=False)
class Draft:
    flow: Dataflow
    tasks: Tasks
    samples: list[Coords]
    ops: list[Op]
    roots: list[Op]  # those whose outputs have the task's own coordinates
    needs: dict[str, Needs]
    # The part of `needs` that a task holds at one time, as it walks a stream chunk by chunk.
    holds: dict[str, Needs]

    @classmethod
    def rooted_at(cls, op: Op, flow: Dataflow) -> "Draft":
        samples = sample_tasks(op.tasks)
        own = dict.fromkeys(op.outputs, tuple(frozenset([coords]) for coords in samples))
        return cls(flow, op.tasks, samples, [], [op], own, own).with_op(op)

    @property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    def with_op(self, op: Op) -> "Draft":
        needs, holds = dict(self.needs), dict(self.holds)
        for table, at_once in ((needs, False), (holds, True)):
            found: dict[str, list[set[Coords]]] = defaultdict(lambda: [set() for _ in self.samples])
            for index, wanted in enumerate(table[op.outputs[0]]):
                for coords in wanted:
                    for name, source_coords in op.reads(coords, at_once=at_once):
                        found[name][index].add(source_coords)
            for _, name in op.inputs:
                table[name] = _union(table.get(name), found[name])
        return self._with([*self.ops, op], self.roots, needs, holds)

    def merged(self, other: "Draft") -> "Draft":
        needs, holds = dict(self.needs), dict(self.holds)
        for table, theirs in ((needs, other.needs), (holds, other.holds)):
            table.update({name: _union(table.get(name), each) for name, each in theirs.items()})
        ops = list(dict.fromkeys([*self.ops, *other.ops]))
        return self._with(ops, [*self.roots, *other.roots], needs, holds)

    def become(self, other: "Draft") -> None:
        vars(self).update(vars(other))

    def fan_in(self, name: str) -> int:
        return max(map(len, self.needs[name]), default=0)

    def is_aligned(self, name: str) -> bool:
        """Whether each task needs just the chunk that has its own coordinates."""
        pairs = zip(self.needs[name], self.samples, strict=True)
        return all(chunks == {coords} for chunks, coords in pairs)

    def reads_per_chunk(self, name: str) -> float:
        """An estimate of how many tasks need each chunk of an array, if any does."""
        needs = self.needs[name]
        total, distinct = sum(map(len, needs)), len(frozenset().union(*needs))
        if not total:
            return 0
        overall = total / len(needs) * self.num_tasks / self.flow.variables[name].grid.size
        # Samples over-represent full tasks, so only a large overall figure is believed alone.
        return max(total / distinct, overall if total > distinct or overall >= 2 else 1)

    def task_bytes(self, order: dict[str, int]) -> int:
        """A bound on the data that a task holds, built from Cubed's bound for each operation."""
        flow, ops = self.flow, sorted(self.ops, key=lambda op: order[op.name])
        if len(ops) == 1:
            return _cubeds_bound(flow, ops[0]) + ops[0].weight_bytes

        def size(name: str) -> int:
            variable = flow.variables[name]
            held = max(map(len, self.holds[name]), default=1)
            return 0 if variable.role is Role.VIRTUAL else variable.chunk_bytes * held

        last_use = {name: index for index, op in enumerate(ops) for _, name in op.inputs}
        computed = {name for op in ops if not op.loads for name in op.outputs}
        # Deferred work keeps what was read until the end. So do outputs, and folds their sums.
        lasting = {name: size(name) for name in last_use if name not in computed}
        lasting |= {name: size(name) for op in self.roots for name in op.outputs}
        lasting |= {op.outputs[0]: 2 * size(op.outputs[0]) for op in ops if op.fold}
        base, peak = sum(lasting.values()), 0
        live: dict[str, int] = {}
        for index, op in enumerate(ops):
            own = {*op.outputs, *op.sources.values()}
            counted_twice = sum(
                min(size(name), flow.variables[name].chunk_bytes)
                for name in own
                if name in lasting or name in live
            )
            peak = max(peak, sum(live.values()) + _cubeds_bound(flow, op) - counted_twice)
            live |= {name: size(name) for name in op.outputs if name not in lasting}
            live = {name: held for name, held in live.items() if last_use.get(name, 0) > index}
        return base + peak + sum(op.weight_bytes for op in ops)

    def _with(
        self, ops: list[Op], roots: list[Op], needs: dict[str, Needs], holds: dict[str, Needs]
    ) -> "Draft":
        return Draft(self.flow, self.tasks, self.samples, ops, roots, needs, holds)


def _cubeds_bound(flow: Dataflow, op: Op) -> int:
    primitive = flow.primitives[op.name]
    return int(primitive.projected_mem - primitive.reserved_mem)


def _union(ours: Needs | None, theirs: Iterable[Iterable[Coords]]) -> Needs:
    if ours is None:
        return tuple(map(frozenset, theirs))
    return tuple(a.union(b) for a, b in zip(ours, theirs, strict=True))


def sample_tasks(tasks: Tasks) -> list[Coords]:
    """The first task, the last, and one in the middle with its neighbour along each axis."""
    if not all(tasks):
        return []
    middle = tuple(axis[(len(axis) - 1) // 2] for axis in tasks)
    neighbours = [
        (*middle[:index], middle[index] + 1, *middle[index + 1 :])
        for index, axis in enumerate(tasks)
        if len(axis) > 1
    ]
    ends = [tuple(axis[end] for axis in tasks) for end in (0, -1)]
    return list(dict.fromkeys([*ends, middle, *neighbours]))
