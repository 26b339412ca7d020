"""Choosing which operations run together, so that data crosses memory and storage seldom.

Operations are visited from the last to the first. Each joins the steps that read its result, or
else starts a step. Steps that read the same chunks are joined.
"""

from collections import defaultdict

from torchcubed.backend.functions import is_cheap
from torchcubed.backend.graph import Graph
from torchcubed.backend.group import Group
from torchcubed.backend.steps import Op, Role

# Bounds the depth of a task's recursion, and the size of its graph.
MAX_OPS = 96
# How many cheap operations may be repeated in two steps rather than have their result stored.
_MAX_REPEATED = 8


class Fusion:
    def __init__(
        self, graph: Graph, least_tasks: int, host_bytes: int, device_bytes: int | None
    ) -> None:
        self.graph = graph
        self.order = {op.name: index for index, op in enumerate(graph.ops)}
        self.groups: dict[Group, None] = {}
        self.reasons: dict[str, str] = {}  # why each array is stored
        self.readers: dict[str, list[Group]] = defaultdict(list)
        self._least_tasks = least_tasks
        self._host_bytes, self._device_bytes = host_bytes, device_bytes
        self._producers = {name: op for op in graph.ops for name in op.outputs}
        self._consumers: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for name in self._inputs(op):
                self._consumers[name].append(op)

        for op in reversed(graph.ops):
            self._place(op)
        for name, variable in graph.variables.items():
            if name not in self._producers and variable.role is not Role.VIRTUAL:
                self._join_readers(name)

    def _place(self, op: Op) -> None:
        name = op.outputs[0]
        for output in op.outputs:
            self._join_readers(output)
        readers = list(self.readers[name])
        reason = self._must_be_stored(op)
        if reason is None and not readers:
            return  # only a duplicate of it was needed
        grown = []
        for group in readers:
            if reason := reason or self._cannot_enter(op, group):
                break
            grown.append(group.with_op(op))
            reason = self._too_large(grown[-1])
        if reason is None:
            for group, larger in zip(readers, grown, strict=True):
                group.become(larger)
                self._register(group, op)
            return
        self.reasons.update(dict.fromkeys(op.outputs, reason))
        group = Group.rooted_at(op, self.graph)
        self.groups[group] = None
        self._register(group, op)
        for reader in readers:
            if reader in self.groups:
                self._try_join(group, reader)

    def _must_be_stored(self, op: Op) -> str | None:
        name = op.outputs[0]
        if len(op.outputs) > 1:
            return "its operation has several outputs"
        if self.graph.variables[name].role is not Role.INTERMEDIATE:
            return "it was asked for"
        if op.loads:
            return None
        if not self._is_shareable(name):
            return "its chunks are cut anew, moved to another device, or written over an input"
        if len(self.readers[name]) > 1 and not self._is_repeatable(op):
            return "several steps read it, and computing it in each would cost more"
        return None

    def _cannot_enter(self, op: Op, group: Group) -> str | None:
        name = op.outputs[0]
        if op.loads:
            return None
        if op.devices != group.ops[0].devices:
            return "it is read on another device"
        if group.reads_per_chunk(name) > 1:
            return "several tasks read each chunk, and each would compute it again"
        if group.fan_in(name) > 1 and not is_cheap(op.function):
            if op.fold and op.fan_in > 1:
                return "one reduction after another in a task would leave too few tasks"
            if group.num_tasks < self._least_tasks:
                return "fusing it would leave too few tasks for the cores"
        return None

    def _too_large(self, group: Group) -> str | None:
        if sum(not op.loads for op in group.ops) > MAX_OPS:
            return f"a step holds at most {MAX_OPS} operations"
        needed = group.task_bytes(self.order)
        if needed > self._host_bytes:
            return "the fused step would exceed allowed_mem"
        if self._device_bytes and needed > self._device_bytes and group.ops[0].devices != ("cpu",):
            return "the fused step would exceed allowed_device_mem"
        return None

    def _is_shareable(self, name: str) -> bool:
        """Whether an array's readers could take its chunks straight from its operation."""
        op, primitives = self._producers[name], self.graph.primitives
        return (
            primitives[op.name].fusable_with_successors
            and len(op.outputs) == 1
            and op.grids[0] == self.graph.variables[name].grid
            and all(
                primitives[reader.name].fusable_with_predecessors
                and name not in self.graph.side_inputs[reader.name]
                for reader in self._consumers[name]
            )
        )

    def _is_repeatable(self, op: Op) -> bool:
        """Whether it is cheap, and made from no more stored bytes than it would take to store."""
        repeated, read, pending = set[Op](), {}, [op.outputs[0]]
        while pending and len(repeated) <= _MAX_REPEATED:
            variable = self.graph.variables[pending.pop()]
            producer = self._producers.get(variable.name)
            if producer and variable.role is Role.INTERMEDIATE and is_cheap(producer.function):
                repeated.add(producer)
                pending += producer.sources.values()
            elif variable.role is not Role.VIRTUAL:
                read[variable.name] = variable.nbytes
        own_bytes = self.graph.variables[op.outputs[0]].nbytes
        return op in repeated and not pending and sum(read.values()) <= 1.1 * own_bytes

    def _join_readers(self, name: str) -> None:
        apart: list[Group] = []
        for group in list(self.readers[name]):
            needs = group.needs.get(name)
            # Only the latest few, so that planning stays linear in the number of readers.
            alike = [other for other in apart[-8:] if needs and other.needs.get(name) == needs]
            if not any(self._try_join(other, group) for other in alike):
                apart.append(group)

    def _try_join(self, group: Group, other: Group) -> bool:
        if group.tasks != other.tasks or group.ops[0].devices != other.ops[0].devices:
            return False
        if not (self._can_feed(group, other) and self._can_feed(other, group)):
            return False
        joined = group.joined(other)
        if self._too_large(joined):
            return False
        group.become(joined)
        del self.groups[other]
        for op in other.ops:
            for name in self._inputs(op):
                self.readers[name] = [each for each in self.readers[name] if each is not other]
            self._register(group, op)
        return True

    def _can_feed(self, first: Group, second: Group) -> bool:
        """Whether whatever `second` takes from `first` could be passed within one task."""
        pending = []
        for name in self._stored_by(first):
            for reader in self.readers[name]:
                if reader is second:
                    if not (self._is_shareable(name) and second.is_aligned(name)):
                        return False
                elif reader is not first:
                    pending.append(reader)
        seen = set(pending)
        while pending:  # through a third step, which would have to run in between
            for name in self._stored_by(pending.pop()):
                pending += [reader for reader in self.readers[name] if reader not in seen]
                seen.update(self.readers[name])
        return second not in seen

    def _stored_by(self, group: Group) -> list[str]:
        return [name for op in group.roots for name in op.outputs]

    def _register(self, group: Group, op: Op) -> None:
        for name in self._inputs(op):
            if group not in self.readers[name]:
                self.readers[name].append(group)

    def _inputs(self, op: Op) -> list[str]:
        return [*op.sources.values(), *self.graph.side_inputs[op.name]]
