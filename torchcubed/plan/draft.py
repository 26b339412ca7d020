"""A step under construction: its operations, and exactly what its tasks need of each array."""

import math
from dataclasses import dataclass, field, replace

from torchcubed.plan import walks
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.needed_chunks import ONCE, Need, Needs, Scope, combined, needs_of_inputs
from torchcubed.plan.read_counts import ReadCounts
from torchcubed.plan.steps import Op, Tasks, Walk

# An array under this share of a step's largest is quick to make, beside the rest of the step.
_SMALL_SHARE = 1 / 8


@dataclass(eq=False)
class Draft:
    flow: Dataflow
    tasks: Tasks
    ops: list[Op]
    roots: list[Op]  # the last operations, whose outputs have the task's own coordinates
    needs: dict[str, Needs]
    walk: Walk = field(default_factory=Walk)
    running: dict[Scope, tuple[Op, ...]] = field(default_factory=dict)  # the operations, by scope
    weight_bytes: int = 0  # of the models in its operations

    @classmethod
    def rooted_at(cls, op: Op, counts: list[ReadCounts], flow: Dataflow) -> "Draft":
        own = dict.fromkeys(op.outputs, {Need.own(op.grids[0]): ONCE})  # noqa: RUF024
        draft = cls(flow, op.tasks, [], [op], own)
        return ((op.scan and draft.scanning(op, 0)) or draft).with_op(op, counts)

    @property
    def num_tasks(self) -> int:
        return math.prod(map(len, self.tasks))

    def with_op(self, op: Op, counts: list[ReadCounts]) -> "Draft":
        grown = replace(self, ops=[*self.ops], needs=dict(self.needs), running=dict(self.running))
        grown.add(op, counts)
        return grown

    def add(self, op: Op, counts: list[ReadCounts]) -> None:
        ndims = [len(self.flow.variables[name].grid.edges) for name in op.inputs]
        for need, outer in self.needs[op.outputs[0]].items():
            found = zip(op.inputs, needs_of_inputs(op, need, ndims), counts, strict=True)
            for name, inner, usage in found:
                self.needs[name] = _union(self.needs.get(name, {}), {inner: combined(outer, usage)})
        self._run(op)

    def _run(self, op: Op) -> None:
        self.ops.append(op)
        self.weight_bytes += op.weight_bytes
        for scope in self._scopes_of(op.outputs[0]):
            self.running[scope] = (*self.running.get(scope, ()), op)

    def _scopes_of(self, name: str) -> set[Scope]:
        return {need.scope for need in self.needs[name]}

    def around(self, name: str) -> "Draft":
        """The part that is at work while an array is needed: its scopes, inner and outer ones too.

        The other files of a concatenation are not, so trying an operation on this part takes no
        longer for a thousand files than for ten.
        """
        pending = list(self._scopes_of(name))
        scopes = {scope[:depth] for scope in pending for depth in range(len(scope) + 1)}
        while pending:
            outer = pending.pop()
            for each in {each for op in self.running.get(outer, ()) for each in op.inputs}:
                for scope in self._scopes_of(each) - scopes:
                    if scope[: len(outer)] == outer:
                        inner = {scope[:depth] for depth in range(len(outer), len(scope) + 1)}
                        pending += inner - scopes
                        scopes |= inner
        running = {scope: self.running[scope] for scope in scopes if scope in self.running}
        ops = list(dict.fromkeys(op for each in running.values() for op in each))
        needs = {
            each: {need: usage for need, usage in self.needs[each].items() if need.scope in scopes}
            for each in {name, *(each for op in ops for each in (*op.inputs, *op.outputs))}
        }
        weights = self.weight_bytes - sum(op.weight_bytes for op in ops)
        walk = self.walk.holding("the models of other scopes", weights)
        return replace(self, ops=ops, needs=needs, running=running, walk=walk)

    @property
    def most_ops_at_once(self) -> int:
        """How many operations one scope and those round it have. Loading an input is none."""
        own = {scope: sum(not op.loads for op in ops) for scope, ops in self.running.items()}
        return max(
            sum(own.get(scope[:depth], 0) for depth in range(len(scope) + 1)) for scope in own
        )

    def keeping(self, name: str, room: int) -> "Draft | None":
        """A draft that keeps an array's latest chunks in `room` bytes. None if that saves none."""
        variable = self.flow.variables[name]
        found = walks.keeping(self.walk, self.tasks, variable, self.needs[name], room)
        return found and replace(self, walk=found[0], needs=self.needs | {name: found[1]})

    def scanning(self, op: Op, room: int) -> "Draft | None":
        """A draft that holds the scan's carries. None if its chunks are read in no known order."""
        assert op.scan is not None
        name = op.outputs[0]
        found = walks.scanning(self.walk, self.tasks, name, op.scan, self.needs[name], room)
        return found and replace(self, walk=found[0], needs=self.needs | {name: found[1]})

    def walk_in_runs(self, workers: int) -> Walk:
        """The walk, with the length of its runs chosen."""
        warm_ups = {name: each * self._share_of(name) for name, each in self.walk.warm_ups.items()}
        return walks.with_runs(replace(self.walk, warm_ups=warm_ups), self.tasks, workers)

    def _share_of(self, name: str) -> float:
        """About how much of the step's work it takes to make an array.

        A climatology that every task subtracts is small, so each task can afford to make it again.
        """
        makers = {each: op for op in self.ops for each in op.outputs}
        sources, pending = {name}, [name]
        while pending:
            if op := makers.get(pending.pop()):
                if not op.traits.pure:
                    return 1  # a user's function may be slow however small its arrays are
                pending += set(op.inputs) - sources
                sources.update(op.inputs)
        variables = self.flow.variables
        part, whole = (max(variables[x].nbytes for x in names) for names in (sources, self.needs))
        return part / whole if part < _SMALL_SHARE * whole else 1

    def merged(self, other: "Draft") -> "Draft | None":
        if (walk := self.walk.merged(other.walk)) is None:
            return None
        theirs = {name: _union(self.needs.get(name, {}), n) for name, n in other.needs.items()}
        both = Draft(
            self.flow, self.tasks, [], [*self.roots, *other.roots], self.needs | theirs, walk
        )
        for op in dict.fromkeys([*self.ops, *other.ops]):
            both._run(op)
        return both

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
    """All the needs of both. For a need that both have, each count is the larger of the two."""
    both = {
        need: ReadCounts(*map(max, usage[:-1], theirs[need][:-1]), None)  # type: ignore[arg-type, call-arg, call-overload]
        for need, usage in ours.items()
        if need in theirs
    }
    return ours | theirs | both
