"""Operations that treat each lane alone, and so can be built again on any part of the lanes."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.compat.internals import VirtualArray, storage_of
from torchcubed.lazy.build import (
    Along,
    Block,
    Chunk,
    Lazy,
    Shape,
    Spans,
    chunk_bytes,
    chunk_ranges,
    chunk_shape,
    operation,
    task_memory,
)
from torchcubed.lazy.lineage import (
    Held,
    Lineage,
    Load,
    Stored,
    lineage_of,
    record,
    share_of,
    together,
)
from torchcubed.lazy.write_through import snapshot
from torchcubed.plan.fusion import ROOM_TO_STAY, TINY
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan

# A generated array with smaller chunks than this is rechunked at little cost.
_LARGE_CHUNK = 16 << 20


class _Call(NamedTuple):
    label: str
    function: Any
    operands: tuple[Chunk, ...]
    lanes: frozenset[int]
    fixed_bytes: int
    options: dict[str, Any]


def separable(
    label: str,
    function: Any,
    *operands: Chunk,
    lanes: Collection[int],
    fixed_bytes: int = 0,
    rereads: float = 1,
    **options: Any,
) -> Lazy:
    """`build.operation`, for a pure function that would work on chunks of any length along `lanes`.

    Args:
        lanes: Axes of the result. Each operand shares the axis, lacks it, or is a `Block` whose
            consecutive `Spans` are as long as the result's chunks. The function must not use its
            `block_id` along them.
        fixed_bytes: Like `extra_bytes`, for what does not shrink with the lanes.
        rereads: How often it reads each chunk of its operand, if it is a cut.
    """
    call = _Call(label, function, operands, frozenset(lanes), fixed_bytes, options)
    return _built(call, None, rereads)


def is_large(x: Lazy) -> bool:
    """Whether the planner would make `x` again in each task that reads it, rather than store it."""
    return bool(x.nbytes > ROOM_TO_STAY * task_memory(x))


def load_of(x: Lazy) -> Load:
    if lineage := lineage_of(x):
        return lineage.load
    is_stored = not isinstance(storage_of(x), VirtualArray)
    return Load({x.name: Stored(chunk_bytes(x), x.nbytes, storage_of(x))} if is_stored else {})


def is_generated(x: Any) -> bool:
    """Whether it is made from far smaller arrays, as a fitted trend is, so that any cut is free."""
    if (lineage := lineage_of(x)) is None:
        return False
    return bool(sum(each.nbytes for each in lineage.load.sources.values()) <= TINY * x.nbytes)


def _built(call: _Call, origin: str | None, rereads: float) -> Lazy:
    extra_bytes = call.options.get("extra_bytes", 0) + call.fixed_bytes
    options: dict[str, Any] = {"selectable": call.lanes, "fixed_bytes": call.fixed_bytes}
    options |= call.options
    x = operation(call.label, call.function, *call.operands, **options)
    if not call.lanes or isinstance(x, tuple | list) or not (is_large(x) or _spreads(call, x)):
        return x
    # A result that is tiny beside its operand is stored, which is where a cut should stop.
    if any(x.size <= TINY * each.array.size for each in call.operands):
        return x
    origin = origin or x.name
    operands = tuple(each._replace(array=snapshot(each.array)) for each in call.operands)
    load = _load(call, x, origin, extra_bytes)
    load = load._replace(rereads=max(load.rereads, rereads))
    rebuild = partial(
        _rebuilt, call._replace(operands=operands), origin, chunk_shape(x), load.rereads
    )
    depths = [lineage.depth for each in operands if (lineage := lineage_of(each.array))]
    record(x, Lineage(origin, call.lanes, rebuild, load, 1 + max(depths, default=0)))
    return x


def _spreads(call: _Call, x: Lazy) -> bool:
    """Whether `x` is generated in chunks so large that a reader would rather have them cut."""
    return chunk_bytes(x) > _LARGE_CHUNK and all(
        each.array.nbytes <= TINY * x.nbytes or is_generated(each.array) for each in call.operands
    )


def _rebuilt(
    call: _Call, origin: str, old: Shape, rereads: float, new: Shape, recut: Callable[..., Lazy]
) -> Lazy:
    changed = {axis: n for axis, n in enumerate(new) if n != old[axis]}
    operands = []  # filled by a loop, as a comprehension would deepen the stack
    for each in call.operands:
        operands.append(_narrowed(each, changed, call, recut))
    share, options, function = share_of(new, old), dict(call.options), call.function
    options["chunks"] = tuple(changed.get(a, n) for a, n in enumerate(options["chunks"]))
    options["extra_bytes"] = math.ceil(share * options.get("extra_bytes", 0))
    if options.get("operand_bytes"):
        before, after = (sum(chunk_bytes(x) for x, _ in each) for each in (call.operands, operands))
        options["operand_bytes"] = -(-options["operand_bytes"] * after // before)
    if isinstance(function, Scan):
        function = replace(function, carry_bytes=math.ceil(share * function.carry_bytes))
    call = call._replace(function=function, operands=tuple(operands), options=options)
    return _built(call, origin, rereads / share)


def _narrowed(
    operand: Chunk, changed: dict[int, int], call: _Call, recut: Callable[..., Lazy]
) -> Chunk:
    """The operand for a result whose chunks have the `changed` lengths."""
    x, axes = operand.array, list(operand.axes)
    shared, spanned = list(chunk_shape(x)), list(chunk_shape(x))
    # An operation that takes a piece of a chunk already can as well take a smaller one.
    is_cut = any(isinstance(each, Spans) and each.axis in call.lanes for each in axes)
    for axis, along in enumerate(operand.axes):
        if (follows := _followed(along)) not in changed or x.shape[axis] == 1:
            continue
        spanned[axis] = min(spanned[axis], changed[follows])
        if is_cut:
            first = along.starts[0] if isinstance(along, Spans) else 0
            starts, stops = chunk_ranges(call.options["shape"][follows], changed[follows])
            axes[axis] = Spans(follows, first + starts, first + stops)
        else:
            shared[axis] = changed[follows]
    # A block takes its elements from stored chunks as they are, but computed ones are cut too.
    x = recut(x, spanned, exactly=False)
    own = zip(axes, shared, chunk_shape(x), strict=True)
    x = recut(x, [now if isinstance(along, Spans) else wanted for along, wanted, now in own])
    return operand._replace(array=x, axes=axes)


def _followed(along: Along) -> Any:
    """The axis of the result that an axis of an operand follows, if any."""
    follows = along.axis if isinstance(along, tuple) else along
    return None if follows is None or follows < 0 else follows


def _load(call: _Call, x: Lazy, origin: str, extra_bytes: int) -> Load:
    loads = [load_of(a).renamed(list(map(_followed, axes))) for a, axes in call.operands]
    if isinstance(call.function, Scan):  # a long window reads its operand at two places
        names = [each.array.name for each in call.operands]
        loads = [each.again() if names[i] in names[:i] else each for i, each in enumerate(loads)]
    load, working = together(loads), extra_bytes + chunk_bytes(x)
    held, warm_ups, function = dict(load.held), dict(load.warm_ups), call.function
    for operand in call.operands:
        if not isinstance(operand, Block):
            continue
        block, straddles = list(chunk_shape(operand.array)), False
        for axis, along in enumerate(operand.axes):
            if isinstance(along, Spans):
                starts, stops = np.asarray(along.starts), np.asarray(along.stops)
                step, block[axis] = block[axis], int((stops - starts).max())
                straddles |= bool((starts // step < (stops - 1) // step).any())
                halo = np.minimum(stops[:-1], stops[1:]) - np.maximum(starts[:-1], starts[1:])
                if (rows := halo.max(initial=0)) > 0:
                    warm_ups[along.axis] = load.warm_ups.get(along.axis, 0) + int(rows)
        # A block of several chunks is held while they are made, and so are those of its halo.
        if (nbytes := math.prod(block) * operand.array.dtype.itemsize) > chunk_bytes(operand.array):
            held[origin] = Held(nbytes * (1 + (warm_ups != load.warm_ups)))
        elif straddles:  # it holds a second chunk, and keeps that for the next block
            held[origin] = Held(2 * chunk_bytes(operand.array))
    if isinstance(function, Scan):
        held[origin] = Held(function.carry_bytes, function.direction, function.reach is None)
        rows = (
            math.inf if function.reach is None else function.reach * chunk_shape(x)[function.axis]
        )
        warm_ups[function.axis] = warm_ups.get(function.axis, 0) + rows
    elif isinstance(function, Reduction):
        held[origin], working = Held(working + 4 * chunk_bytes(x), 1), 0
    return load._replace(held=held, peak=max(load.peak, working), warm_ups=warm_ups)
