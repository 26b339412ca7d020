"""Choosing which operations run together, so that data crosses memory and storage seldom.

Operations are visited from the last to the first. Each enters the steps that read its result, or
else starts a step. Steps that read the same chunks are merged.
"""

from collections import defaultdict

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.draft import Draft
from torchcubed.plan.footprint import task_bytes
from torchcubed.plan.reads import Form
from torchcubed.plan.steps import Op, Role
from torchcubed.plan.usage import usages

# Bounds the depth of a task's recursion, and the size of its graph.
MAX_OPS = 96
# How many cheap operations may be repeated in two steps rather than have their result stored.
_MAX_REPEATED = 8
# How often, on average, a step may make the same chunk from its inputs: a halo on each side.
_MOST_REMADE = 3


class Fusion:
    def __init__(
        self, flow: Dataflow, least_tasks: int, host_bytes: int, device_bytes: int | None
    ) -> None:
        self.flow = flow
        self.order = {op.name: index for index, op in enumerate(flow.ops)}
        self.drafts: dict[Draft, None] = {}
        self.reasons: dict[str, str] = {}  # why each array is stored
        self.readers: dict[str, list[Draft]] = defaultdict(list)
        self._least_tasks = least_tasks
        self._host_bytes, self._device_bytes = host_bytes, device_bytes
        self._producers = {name: op for op in flow.ops for name in op.outputs}
        self._consumers: dict[str, list[Op]] = defaultdict(list)
        for op in flow.ops:
            for name in self._inputs(op):
                self._consumers[name].append(op)

        for op in reversed(flow.ops):
            self._place(op)
        for name, variable in flow.variables.items():
            if name not in self._producers and variable.role is not Role.VIRTUAL:
                self._merge_readers(name)

    def _place(self, op: Op) -> None:
        name = op.outputs[0]
        for output in op.outputs:
            self._merge_readers(output)
        readers, used = list(self.readers[name]), usages(op)
        reason = self._must_be_stored(op)
        if reason is None and not readers:
            return  # only a duplicate of it was needed
        grown = []
        for draft in readers:
            if reason := reason or self._cannot_enter(op, draft):
                break
            grown.append(draft.with_op(op, used))
            reason = self._too_large(grown[-1])
        if reason is None:
            for draft, larger in zip(readers, grown, strict=True):
                draft.become(larger)
                self._register(draft, op)
            return
        self.reasons.update(dict.fromkeys(op.outputs, reason))
        draft = Draft.rooted_at(op, used, self.flow)
        self.drafts[draft] = None
        self._register(draft, op)
        for reader in readers:
            if reader in self.drafts:
                self._try_merge(draft, reader)

    def _must_be_stored(self, op: Op) -> str | None:
        name = op.outputs[0]
        if len(op.outputs) > 1:
            return "its operation has several outputs"
        if self.flow.variables[name].role is not Role.INTERMEDIATE:
            return "it was asked for"
        if op.loads:
            return None
        if not self._is_shareable(name):
            return "its chunks are cut anew, moved to another device, or written over an input"
        if len(self.readers[name]) > 1 and not self._repeated_for(op):
            return "several steps read it, and computing it in each would cost more"
        return None

    def _cannot_enter(self, op: Op, draft: Draft) -> str | None:
        name = op.outputs[0]
        if op.loads:
            return None
        if op.devices != draft.ops[0].devices:
            return "it is read on another device"
        # A transposition is a view of one chunk, so making it again costs nothing.
        is_view = op.traits.copies and [read.form for read in op.reads] == [Form.CHUNK]
        is_free = is_view and draft.fan_in(name) > 1
        if not (draft.computes_once(name) or is_free or self._is_better_remade(op, draft)):
            return "its chunks are read more than once, and would be computed each time"
        if draft.fan_in(name) > 1 and not op.traits.cheap:
            if op.is_looping:
                return "one reduction after another in a task would leave too few tasks"
            if draft.num_tasks < self._least_tasks:
                return "fusing it would leave too few tasks for the cores"
        return None

    def _too_large(self, draft: Draft) -> str | None:
        if sum(not op.loads for op in draft.ops) > MAX_OPS:
            return f"a step holds at most {MAX_OPS} operations"
        needed = task_bytes(draft, self.order)
        if needed > self._host_bytes:
            return "the fused step would exceed allowed_mem"
        if self._device_bytes and needed > self._device_bytes and draft.ops[0].devices != ("cpu",):
            return "the fused step would exceed allowed_device_mem"
        return None

    def _is_shareable(self, name: str) -> bool:
        """Whether an array's readers could take its chunks straight from its operation."""
        op = self._producers[name]
        return (
            op.fuses_with_readers
            and len(op.outputs) == 1
            and op.grids[0] == self.flow.variables[name].grid
            and all(
                reader.fuses_with_inputs and name not in reader.side_inputs
                for reader in self._consumers[name]
            )
        )

    def _is_better_remade(self, op: Op, draft: Draft) -> bool:
        """Whether it is a few pointwise operations on inputs, such as unpacking before a window.

        Storing that would copy a whole input, to save less time than the copy takes.
        """
        if draft.reads_per_chunk(op.outputs[0]) > _MOST_REMADE:
            return False
        chain = self._repeated_for(op)
        made = [self._producers.get(name) for each in chain for name in each.inputs]
        return (
            bool(chain)
            and all(each.traits.pointwise for each in chain)
            and all(each is None or each.loads or each in chain for each in made)
        )

    def _repeated_for(self, op: Op) -> set[Op]:
        """The cheap operations that make its result, from no more stored bytes than that has.

        It is empty if there are no such operations, or too many.
        """
        repeated, read, pending = set[Op](), {}, [op.outputs[0]]
        while pending and len(repeated) <= _MAX_REPEATED:
            variable = self.flow.variables[pending.pop()]
            producer = self._producers.get(variable.name)
            if (
                producer
                and variable.role is Role.INTERMEDIATE
                and producer.traits.cheap
                and producer.traits.pure
            ):
                repeated.add(producer)
                pending += producer.inputs
            elif variable.role is not Role.VIRTUAL:
                read[variable.name] = variable.nbytes
        own_bytes = self.flow.variables[op.outputs[0]].nbytes
        return set() if pending or sum(read.values()) > 1.1 * own_bytes else repeated

    def _merge_readers(self, name: str) -> None:
        apart: list[Draft] = []
        for draft in list(self.readers[name]):
            needs = draft.needs.get(name, {}).keys()
            # Only the latest few, so that planning stays linear in the number of readers.
            alike = [other for other in apart[-8:] if needs & other.needs.get(name, {}).keys()]
            if not any(self._try_merge(other, draft) for other in alike):
                apart.append(draft)

    def _try_merge(self, draft: Draft, other: Draft) -> bool:
        if draft.tasks != other.tasks or draft.ops[0].devices != other.ops[0].devices:
            return False
        if not (self._can_feed(draft, other) and self._can_feed(other, draft)):
            return False
        merged = draft.merged(other)
        # A cheap operation that both repeat must be needed in one way, as every fused one is.
        shared = [op for op in set(draft.ops) & set(other.ops) if not op.loads]
        if not all(merged.computes_once(op.outputs[0]) for op in shared):
            return False
        if self._too_large(merged):
            return False
        draft.become(merged)
        del self.drafts[other]
        for op in other.ops:
            for name in self._inputs(op):
                self.readers[name] = [each for each in self.readers[name] if each is not other]
            self._register(draft, op)
        return True

    def _can_feed(self, first: Draft, second: Draft) -> bool:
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

    def _stored_by(self, draft: Draft) -> list[str]:
        return [name for op in draft.roots for name in op.outputs]

    def _register(self, draft: Draft, op: Op) -> None:
        for name in self._inputs(op):
            if draft not in self.readers[name]:
                self.readers[name].append(draft)

    def _inputs(self, op: Op) -> list[str]:
        return [*op.inputs, *op.side_inputs]
