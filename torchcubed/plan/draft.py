"""A step under construction: its operations, and exactly what its tasks need of each array."""

import math
from dataclasses import dataclass, replace

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.needs import ONCE, Need, combined, needs_of_inputs
from torchcubed.plan.steps import Op, Tasks
from torchcubed.plan.usage import Usage

Needs = dict[Need, Usage]


@dataclass(eq=False)
class Draft:
    flow: Dataflow
    tasks: Tasks
    ops: list[Op]
    roots: list[Op]  # those whose outputs have the task's own coordinates
    needs: dict[str, Needs]

    @classmethod
    def rooted_at(cls, op: Op, usages: list[Usage], flow: Dataflow) -> "Draft":
        own = dict.fromkeys(op.outputs, {Need.own(op.grids[0]): ONCE})  # noqa: RUF024
        return cls(flow, op.tasks, [], [op], own).with_op(op, usages)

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

    def merged(self, other: "Draft") -> "Draft":
        theirs = {name: _union(self.needs.get(name, {}), n) for name, n in other.needs.items()}
        ops = list(dict.fromkeys([*self.ops, *other.ops]))
        return replace(self, ops=ops, roots=[*self.roots, *other.roots], needs=self.needs | theirs)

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
