"""A bound on the data that one task of a step holds, from the bound of each operation alone.

Take `np.exp(a + b)` in chunks of 10 MB, where add alone needs 30 MB and exp 20 MB:

    throughout  a, b and the result stay until the task ends              30 MB
    at add      its 30, less a and b, which are counted above             10 MB
    at exp      the sum, and its 20, less the sum and the result          10 MB

The bound is the first row and the largest of the others: 40 MB. Models' weights, and what a walk
holds, come on top. A reduction's loop is a scope of its own, counted in the same way.
"""

from collections import defaultdict

from torchcubed.plan.draft import Draft
from torchcubed.plan.needed_chunks import Scope
from torchcubed.plan.steps import Op, Role


def task_bytes(draft: Draft, order: dict[str, int]) -> int:
    ops = sorted(draft.ops, key=lambda op: order[op.name])
    throughout = sum(op.weight_bytes for op in ops) + sum(draft.walk.held_bytes.values())
    if len(ops) == 1:
        return ops[0].task_bytes + throughout

    held: dict[Scope, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for name, needs in draft.needs.items():
        for need, usage in needs.items():
            held[need.scope][name] += _chunk_bytes(draft, name) * usage.at_once
    running: dict[Scope, list[Op]] = defaultdict(list)
    for op in ops:
        for scope in {need.scope for need in draft.needs[op.outputs[0]]}:
            running[scope].append(op)
    computed = {name for op in ops if not op.loads for name in op.outputs}
    own = {scope: _peak(draft, running[scope], held[scope], computed) for scope in list(held)}
    # A task has one nest of scopes open at a time, so its peak is that of the costliest nest.
    return throughout + max(
        sum(own.get(scope[:depth], 0) for depth in range(len(scope) + 1)) for scope in own
    )


def rough_bytes(draft: Draft) -> int:
    """At least `task_bytes`, and far quicker to find. It settles the matter for small chunks."""
    held = sum(
        _chunk_bytes(draft, name) * usage.at_once
        for name, needs in draft.needs.items()
        for usage in needs.values()
    )
    depth = 1 + max(len(need.scope) for needs in draft.needs.values() for need in needs)
    throughout = sum(op.weight_bytes for op in draft.ops) + sum(draft.walk.held_bytes.values())
    return throughout + 5 * held + depth * max(op.task_bytes for op in draft.ops)


def _peak(draft: Draft, ops: list[Op], held: dict[str, int], computed: set[str]) -> int:
    """The most that one scope holds, apart from the scopes inside it."""
    # Recorded work keeps the chunks that were read alive until the scope ends.
    lasting = {name: nbytes for name, nbytes in held.items() if name not in computed}
    lasting |= {name: held[name] for op in draft.roots for name in op.outputs if name in held}
    # Reductions that share a pass each hold a state, that of one chunk, and the two merged. The
    # allocator has yet to reuse the state before those.
    lasting |= {op.outputs[0]: 4 * held[op.outputs[0]] for op in ops if op.is_looping}
    last_use = {name: index for index, op in enumerate(ops) for name in op.inputs}
    live: dict[str, int] = {}
    peak = 0
    for index, op in enumerate(ops):
        counted = {n for n in (*op.outputs, *op.inputs) if n in lasting or n in live}
        streamed = {read.name for read in op.reads if read.is_streamed} - counted
        if op.is_looping:
            counted |= set(op.inputs) - streamed
        elsewhere = sum(_chunk_bytes(draft, name) for name in counted)
        elsewhere += min((_chunk_bytes(draft, name) for name in streamed), default=0)
        if op.is_looping:  # its own bound counts two more of the states that are lasting here
            elsewhere += 2 * _chunk_bytes(draft, op.outputs[0])
        peak = max(peak, sum(live.values()) + op.task_bytes - elsewhere)
        live |= {name: held[name] for name in op.outputs if name not in lasting}
        live = {name: nbytes for name, nbytes in live.items() if last_use.get(name, 0) > index}
    return sum(lasting.values()) + peak


def _chunk_bytes(draft: Draft, name: str) -> int:
    variable = draft.flow.variables[name]
    return 0 if variable.role is Role.VIRTUAL else variable.chunk_bytes
