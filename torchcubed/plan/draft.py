"""A step under construction: its operations, and exactly what its tasks need of each array."""

import math
from dataclasses import dataclass, field, replace

from torchcubed.plan import walks
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.needs import ONCE, Need, Needs, combined, needs_of_inputs
from torchcubed.plan.steps import Op, Tasks, Walk
from torchcubed.plan.usage import Usage


@dataclass(eq=False)
class Draft:
    flow: Dataflow
    tasks: Tasks
    ops: list[Op]
    roots: list[Op]  # those whose outputs have the task's own coordinates
    needs: dict[str, Needs]
    walk: Walk = field(default_factory=Walk)

    @classmethod
    def rooted_at(cls, op: Op, usages: list[Usage], flow: Dataflow) -> "Draft":
        own = dict.fromkeys(op.outputs, {Need.own(op.grids[0]): ONCE})  # noqa: RUF024
        draft = cls(flow, op.tasks, [], [op], own)
        return ((op.scan and draft.scanning(op, 0)) or draft).with_op(op, usages)

    @property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    def with_op(self, op: Op, usages: list[Usage]) -> "Draft":
        needs = dict(self.needs)
        ndims = [len(self.flow.variables[name].grid.edges) for name in op.inputs]
        for need, outer in self.needs[op.outputs[0]].items():
            found = zip(op.inputs, needs_of_inputs(op, need, ndims), usages, strict=True)
            for name, inner, usage in found:
                needs[name] = _union(needs.get(name, {}), {inner: combined(outer, usage)})
        return replace(self, ops=[*self.ops, op], needs=needs)

    def keeping(self, name: str, room: int) -> "Draft | None":
        """With the latest chunks of an array kept in `room` bytes, if that saves making some."""
        variable = self.flow.variables[name]
        found = walks.keeping(self.walk, self.tasks, variable, self.needs[name], room)
        return found and replace(self, walk=found[0], needs=self.needs | {name: found[1]})

    def scanning(self, op: Op, room: int) -> "Draft | None":
        """Ready for a scan, unless the order in which its chunks are wanted is unknown."""
        assert op.scan is not None
        name = op.outputs[0]
        found = walks.scanning(self.walk, self.tasks, name, op.scan, self.needs[name], room)
        return found and replace(self, walk=found[0], needs=self.needs | {name: found[1]})

    def merged(self, other: "Draft") -> "Draft | None":
        if (walk := self.walk.merged(other.walk)) is None:
            return None
        theirs = {name: _union(self.needs.get(name, {}), n) for name, n in other.needs.items()}
        ops = list(dict.fromkeys([*self.ops, *other.ops]))
        roots = [*self.roots, *other.roots]
        return replace(self, ops=ops, roots=roots, needs=self.needs | theirs, walk=walk)

    def become(self, other: "Draft") -> None:
        vars(self).update(vars(other))

    def computes_once(self, name: str) -> bool:
        """Whether no chunk of the array would be computed twice, in one task or in two."""
        return len(self.needs[name]) == 1 and all(u.most <= 1 for u in self.needs[name].values())

    def fan_in(self, name: str) -> int:
        return sum(usage.for_each for usage in self.needs[name].values())

    def is_aligned(self, name: str) -> bool:
        """Whether each task needs just the chunk that has its own coordinates."""
        grid = self.flow.variables[name].grid
        return list(self.needs[name]) == [Need.own(grid)] and self.computes_once(name)

    def reads_per_chunk(self, name: str) -> float:
        return sum(usage.mean for usage in self.needs[name].values())


def _union(ours: Needs, theirs: Needs) -> Needs:
    """Where two ways lead to the same chunks, each figure is that of the costlier."""
    both = {
        need: Usage(*map(max, usage[:-1], theirs[need][:-1]), None)  # type: ignore[arg-type, call-arg, call-overload]
        for need, usage in ours.items()
        if need in theirs
    }
    return ours | theirs | both
