"""Choosing which operations run together, so that data crosses memory and storage seldom.

Operations are visited from the last to the first. Each enters the steps that read its result, or
else starts a step. Steps that read the same chunks are merged. For `y = x * 2; y - y.mean(0)`:

    subtract  starts a step, as its result was asked for
    mean      starts another, as every task of the first would repeat it
    multiply  enters both, as reading x twice costs less than storing y
"""

import math
from collections import defaultdict

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.draft import Draft
from torchcubed.plan.footprint import rough_bytes, task_bytes
from torchcubed.plan.read_counts import count_reads
from torchcubed.plan.reads import Form
from torchcubed.plan.steps import Op, Role

# Bounds the depth of a task's recursion, and the size of its graph. Operations that run at
# different times, as those of each file in a concatenation do, are counted apart.
MAX_OPS = 96
_TOO_MANY = f"a step runs at most {MAX_OPS} operations at once"
# How many cheap operations may be repeated in two steps rather than have their result stored.
_MAX_REPEATED = 8
# How often, on average, a step may make the same chunk from its inputs: a halo on each side.
_MOST_REMADE = 3
_ABOUT_ONCE = 1.25
# An array is large if it takes more than this share of a task's memory.
ROOM_TO_STAY = 1 / 5
# A large array is made again this often, in one step or in several, rather than stored.
_MOST_REMADE_IF_LARGE = 8
# Storing is cheap for a result that is much smaller than its sources, such as a mean. Below _SMALL
# of their size it is never made in two steps, and below _TINY it is never made twice at all.
_SMALL, TINY = 1 / 20, 1 / 64
# The share of a task's memory for the chunks that it keeps of one array, or for a scan's carries.
ROOM_TO_HOLD = 1 / 3


class Fusion:
    def __init__(
        self, flow: Dataflow, least_tasks: int, host_bytes: int, device_bytes: int | None
    ) -> None:
        self.flow = flow
        self.order = {op.name: index for index, op in enumerate(flow.ops)}
        self.drafts: dict[Draft, None] = {}
        self.reasons: dict[str, str] = {}  # why each array is stored
        self.readers: dict[str, list[Draft]] = defaultdict(list)
        self.least_tasks = least_tasks
        self._host_bytes, self._device_bytes = host_bytes, device_bytes
        self._producers = {name: op for op in flow.ops for name in op.outputs}
        self._consumers: dict[str, list[Op]] = defaultdict(list)
        # How large each computed array is beside the stored arrays from which it is made.
        self._shares: dict[str, float] = {}
        self._depths: dict[Op, int] = {}  # the longest chain from each to an output of its step
        self._in_large_whole: set[str] = set()  # the parts of a large concatenation
        sources: dict[str, dict[str, int]] = {}
        for op in flow.ops:
            for name in self._inputs(op):
                self._consumers[name].append(op)
            self._find_sources(op, sources)

        for op in reversed(flow.ops):
            self._place(op)
        for name, variable in flow.variables.items():
            if name not in self._producers and variable.role is not Role.VIRTUAL:
                self._merge_readers(name)
        for draft in self.drafts:
            self._keep_inputs(draft)

    def _find_sources(self, op: Op, sources: dict[str, dict[str, int]]) -> None:
        variables, name = self.flow.variables, op.outputs[0]
        behind: dict[str, int] = {}
        for each in op.inputs:
            if variables[each].role is not Role.VIRTUAL:
                behind |= sources.get(each) or {each: variables[each].source_bytes}
        self._shares[name] = variables[name].nbytes / max(sum(behind.values()), 1)
        if op.traits.pure and self._shares[name] > _SMALL and op.fuses_with_readers:
            sources[name] = behind

    def _is_large(self, op: Op, share: float) -> bool:
        """Whether the result is costly to store: large, and over `share` of its sources' size."""
        name = op.outputs[0]
        nbytes = self.flow.variables[name].chunk_bytes * math.prod(map(len, op.tasks))
        is_large = nbytes > ROOM_TO_STAY * self._host_bytes
        is_large = is_large or name in self._in_large_whole
        return op.traits.pure and not op.traits.costly and is_large and self._shares[name] > share

    def _place(self, op: Op) -> None:
        name = op.outputs[0]
        for output in op.outputs:
            self._merge_readers(output)
        readers, used = list(self.readers[name]), count_reads(op)
        reason = self._must_be_stored(op)
        if reason is None and not readers:
            return  # only a duplicate of it was needed
        is_joining = len(op.reads) > 1 and all(read.form is Form.STREAM for read in op.reads)
        is_joining = is_joining and op.traits.copies
        if (is_joining or name in self._in_large_whole) and self._is_large(op, 0):
            self._in_large_whole.update(op.inputs)
        depth = 1 + max((self._depths.get(each, 0) for each in self._consumers[name]), default=0)
        if depth > MAX_OPS and not op.loads:
            reason = reason or _TOO_MANY
        prepared = []
        for draft in readers:
            ready = reason or self._prepared_for(op, draft)
            if isinstance(ready, str):
                reason = ready
                break
            prepared.append(ready)
            # What a task holds throughout counts in every scope, so all must be checked again.
            part = draft.around(name) if ready is draft and not op.weight_bytes else ready
            reason = self._too_large(part.with_op(op, used))
        self._depths[op] = depth if reason is None else 1
        if reason is None:
            for draft, ready in zip(readers, prepared, strict=True):
                draft.become(ready)
                draft.add(op, used)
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
        if op.loops and not op.fuses_with_readers:
            return "it holds the states of runs, which several tasks make"
        if not self._is_shareable(name):
            return "its chunks are cut anew, moved to another device, or written over an input"
        readers = len(self.readers[name])
        is_remade = readers <= _MOST_REMADE_IF_LARGE and self._is_large(op, _SMALL)
        if readers > 1 and not (is_remade or self._repeated_for(op)):
            return "several steps read it, and computing it in each would cost more"
        return None

    def _prepared_for(self, op: Op, draft: Draft) -> Draft | str:
        """The draft, with the chunks and carries that `op` needs held, or why `op` can't fuse."""
        name = op.outputs[0]
        if op.loads:
            return draft
        if op.devices != draft.ops[0].devices:
            return "it is read on another device"
        is_large = self._is_large(op, TINY)
        may_repeat = op.traits.pure and self._shares[name] > TINY and (is_large or not op.loops)
        # Chunks that were kept of each part of a whole would add up, where one is in use at a time.
        if may_repeat and not (draft.computes_once(name) or name in self._in_large_whole):
            draft = draft.keeping(name, self._room(draft)) or draft
        if op.scan:
            if (carrying := draft.scanning(op, self._room(draft))) is None:
                return "a scan makes its chunks in order, and they are not read in order"
            draft = carrying
            if not is_large and self._walkers(draft) < self.least_tasks // 2:
                return "fusing it would leave too few tasks for the cores"
        # A transposition is a view of one chunk, so making it again costs nothing.
        is_view = op.traits.copies and [read.form for read in op.reads] == [Form.CHUNK]
        makes = draft.reads_per_chunk(name)
        if not (
            (draft.computes_once(name) and not op.scan)
            or (is_view and draft.fan_in(name) > 1)
            or (may_repeat and makes <= (_MOST_REMADE_IF_LARGE if is_large else _ABOUT_ONCE))
            or self._is_better_remade(op, draft)
        ) or (op.is_looping and len(draft.needs[name]) > 1):
            return "its chunks are read more than once, and would be computed each time"
        if draft.fan_in(name) > 1 and not op.traits.cheap:
            if op.is_looping and not is_large:
                return "one reduction after another in a task would leave too few tasks"
            if draft.num_tasks < self.least_tasks and not op.scan:
                return "fusing it would leave too few tasks for the cores"
        return draft

    def _walkers(self, draft: Draft) -> int:
        """How many tasks the draft would have as a step."""
        walk = draft.walk_in_runs(self.least_tasks)
        return math.ceil(draft.num_tasks / walk.length)

    def _room(self, draft: Draft) -> int:
        allowed = self._host_bytes
        if self._device_bytes and draft.ops[0].devices != ("cpu",):
            allowed = min(allowed, self._device_bytes)
        return int(ROOM_TO_HOLD * allowed)

    def _keep_inputs(self, draft: Draft) -> None:
        """Decode each chunk of an input once, where a halo or a cut would read it several times."""
        computed = {name for op in draft.ops if not op.loads for name in op.outputs}
        inputs = [self.flow.variables[name] for name in draft.needs if name not in computed]
        stored = [each for each in inputs if each.role is not Role.VIRTUAL]
        largest = max((each.nbytes for each in stored), default=0)
        for variable in sorted(stored, key=lambda each: -each.nbytes):
            is_in_memory = (
                variable.role is Role.INTERMEDIATE and variable.nbytes <= self._host_bytes
            )
            if variable.is_sliceable or is_in_memory or variable.name in self._in_large_whole:
                continue
            larger = draft.keeping(variable.name, self._room(draft))
            # A small input, such as a climatology, is not worth a change in the step's tasks.
            if larger and (larger.walk.axis == draft.walk.axis or 4 * variable.nbytes >= largest):
                draft.become(draft if self._too_large(larger) else larger)

    def _too_large(self, draft: Draft) -> str | None:
        if draft.most_ops_at_once > MAX_OPS:
            return _TOO_MANY
        if rough_bytes(draft) <= min(self._host_bytes, self._device_bytes or self._host_bytes):
            return None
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
        """Whether `op` is cheap pointwise work on inputs, such as unpacking before a window.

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
        """The cheap operations that a reader could repeat in place of reading the result of `op`.

        The set is empty if they are too many, or would read more bytes than that result has.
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
                read[variable.name] = variable.source_bytes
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
        if (merged := draft.merged(other)) is None:
            return False
        # An operation that both repeat must be needed in one way, or merging would not save it.
        shared = [op for op in set(draft.ops) & set(other.ops) if not op.loads]
        if not all(len(merged.needs[op.outputs[0]]) == 1 for op in shared):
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
