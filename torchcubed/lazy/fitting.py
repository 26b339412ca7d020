"""Choosing the chunks of an operation, so that its task is within the memory bound.

An operation says what it needs as `Cost`s, and keeps its operands' chunks if those fit. If not,
they are cut into as few pieces as will do, because each piece costs a read of the whole chunk.
Outer axes go first, so a piece is contiguous. Room is left for the operations that make the
operands, since those run in the same task: see `lineage`.

The mean over time of chunks of (1, 37, 721, 1440) holds a state for 38 million lanes:

    fitted("mean", x, held=96, along=[0])    # under 2 GB, chunks of (1, 13, 721, 1440)
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat.internals import CoreArray, Spec, get_buffer_copies, memory_repr
from torchcubed.lazy.build import (
    Lazy,
    Shape,
    chunk_bytes,
    chunk_shape,
    cuts_of,
    memory_of_task,
    task_memory,
)
from torchcubed.lazy.chunking import MOST_FOR_DECODING, least_piece, recut
from torchcubed.lazy.cutting import cut, cut_to_transpose
from torchcubed.lazy.grids import keeping
from torchcubed.lazy.lineage import Load, lineage_of, share_of, together
from torchcubed.lazy.operands import (
    as_operand,
    default_chunk_bytes,
    default_chunks,
    shrunk,
    spec_of,
)
from torchcubed.lazy.recipes import has_recipe
from torchcubed.lazy.separable import is_generated, is_large, load_of
from torchcubed.plan.fusion import ROOM_TO_HOLD

Names = Sequence[Hashable]
Named = tuple[Any, Names]
Lengths = Mapping[Any, int]
Steps = dict[Hashable, int]  # a chunk length for each name
# Bytes for each element of a block that has these axes, or the bytes for given chunk lengths.
Cost = tuple[Names, float] | Callable[[Steps], float]

# An operation on two arrays holds each of their chunks and its result's twice.
CHUNKS_IN_A_TASK = 6
# Few chains of operations fit in a task that cannot hold this many chunks.
_FEWEST_IN_A_TASK = 8
# A bound that needs chunks smaller than this is a mistake, which is better refused than obeyed.
_FEWEST_ELEMENTS = 16
# The `largest` for results whose size has little to do with their operands', as in a product.
ROOMY_RESULT = 32 << 20
# Chunks that must span an axis are made this large, or larger if there would be over so many.
_ROOMY_CHUNK, _MANY_CHUNKS = 4 << 20, 4096
# The share of memory that a fused chain may plan on. The planner's own count is more exact.
_CHAIN_SHARE = 0.9
# A pointwise chain keeps its chunks even if it is then stored halfway, unless its array is so many
# times the memory.
_VAST = 64
# Once it has to cut, an operation that holds nothing leaves a third for those that follow it.
_SHARE_AFTER_A_CUT = 2 / 3
# A scan that runs against its reader keeps about so many carries.
_REVERSED_CARRIES = 20


def fit(
    label: str,
    operands: Sequence[Named],
    results: Sequence[tuple[Names, float]] = (),
    *,
    work: Sequence[Cost] = (),
    held: Sequence[Cost] = (),
    scratch: float = 0,
    fixed_bytes: int = 0,
    whole: Collection[Hashable] = (),
    along: Collection[Hashable] = (),
    direction: int = 1,
    new_axes: Lengths | None = None,
    chunks: Lengths | None = None,
    largest: int | None = None,
    squares: bool = False,
) -> Steps:
    """A chunk length for each name, to be passed to `blockwise.aligned` and the like as `chunks`.

    The chunks of the operands and of the results are counted here, with their buffers.

    Args:
        results: The names of each result's axes, and the bytes of one of its elements.
        work: What the function needs besides while it is called.
        held: What it keeps from one chunk to the next, such as a state or a carry.
        scratch: More `work`, for each element of every operand and result.
        fixed_bytes: More `work`, whatever the chunks.
        whole: The names whose axes must have one chunk.
        along: Those that it reduces or scans. They are cut last, as that leaves `held` as it is.
        direction: In which it goes along them.
        chunks: Lengths to start from, in place of the operands' own.
        largest: The bytes to which a result's chunk may outgrow the operands'. By default it
            leaves room for the next operation.
        squares: Whether to cut the longest axis first, as suits a product of matrices.
    """
    spec = spec_of(*(x for x, _ in operands))
    given = [(as_operand(x), names) for x, names in operands]
    lengths, steps = lengths_and_steps(given, chunks, spec)
    lengths |= dict(new_axes or {})
    steps |= {name: max(lengths[name], 1) for name in (*whole, *(new_axes or {}))}
    memory, copies = memory_of_task(spec), get_buffer_copies(spec)
    inputs = [
        ([name for name, n in zip(names, x.shape, strict=True) if n != 1], x.dtype.itemsize)
        for x, names in given
    ]
    own_bytes = [chunk_bytes(x) for x, _ in given if isinstance(x, CoreArray)]
    most = max([largest or memory // CHUNKS_IN_A_TASK, *own_bytes])
    # What an operation on whole axes reads is transposed, and so stored before it.
    chain = [(x, names) for x, names in given if isinstance(x, CoreArray) and is_large(x)]
    chain = [(x, names) for x, names in chain if not _is_transposed(x, names, whole)]

    carried = {name for x, names in chain for name in load_of(x).renamed(names).warm_ups}
    names = dict.fromkeys(name for each, _ in (*results, *inputs) for name in each)
    free = [name for name in names if name not in whole and name not in (new_axes or {})]
    lanes = [name for name in free if name not in along and name not in carried]
    costs = [*work, *held, *((each, scratch) for each, _ in (*inputs, *results))]

    def alone(steps: Steps) -> float:
        chunks = (1 + copies.read) * _total(inputs, steps)
        chunks += (1 + copies.write) * _total(results, steps)
        return chunks + _total(costs, steps) + fixed_bytes

    def fits(share: float, is_fused: bool, steps: Steps) -> bool:
        cuttable = [
            each for each in (*inputs, *results) if any(steps[n] > 1 for n in each[0] if n in free)
        ]
        if alone(steps) > share * memory or any(_total([each], steps) > most for each in cuttable):
            return False
        before = is_fused and _upstream_bytes(chain, steps, direction if held else 0, memory)
        return not before or before + alone(steps) <= _CHAIN_SHARE * memory

    roomy = _CHAIN_SHARE if held else _SHARE_AFTER_A_CUT
    fewest = 1 if whole or held else _FEWEST_ELEMENTS
    for share, is_fused in ((roomy, True), (roomy, False), (1, False)):
        if fits(1, is_fused, steps):
            return steps
        will_do = partial(fits, share, is_fused)
        found = steps if squares else _cut(steps, lanes, lengths, will_do)
        if squares or not is_fused:
            found = _halved(found, free, will_do)
        if will_do(found) and math.prod(found[name] for name in free) >= fewest:
            return found
    if whole and (needed := alone(found)) > memory:
        core = max(
            (tuple(lengths[n] for n in each if n in whole) for each, _ in (*inputs, *results)),
            key=math.prod,
        )
        raise ValueError(
            f"{label} needs a block of shape {core} at once. That takes "
            f"{memory_repr(int(needed))}, which exceeds allowed_mem ({memory_repr(memory)}). About "
            f"{int(math.prod(core) * memory // needed):,} elements would fit: select fewer, or "
            "allow more memory"
        )
    return found if whole or held else steps


def fitted(
    label: str,
    x: Lazy,
    work: float = 0,
    held: float = 0,
    *,
    along: Sequence[int] = (),
    direction: int = 1,
    reads: int = 1,
) -> Lazy:
    """`x` in chunks that leave room for so many more bytes: `work` for each of their elements, and
    `held` for each of their lanes, which are the positions on the axes other than `along`. The
    operation reads `x` at so many places at once.
    """
    axes = range(x.ndim)
    lanes = [axis for axis in axes if axis not in along]
    costs: dict[str, Any] = {"work": [(axes, work)], "held": [(lanes, held)] if held else []}
    steps = fit(label, [(x, axes)] * reads, along=along, direction=direction, **costs)
    chunks = [steps[axis] for axis in axes]
    if along and is_large(x) and share_of(chunks, chunk_shape(x)) < 1:
        # Narrow pieces are joined along the axis, or a result would be stored in as many.
        piece = math.prod(chunks) * x.dtype.itemsize
        times = math.ceil(least_piece(x) / piece)
        if times > 1 and times * piece * (2 + work / x.dtype.itemsize) <= task_memory(x) / 32:
            chunks[along[-1]] *= times
    return cut(x, chunks)


def with_whole_axes(
    label: str, x: Lazy, axes: Sequence[int], bytes_per_element: float | None = None
) -> Lazy:
    """`x` in chunks that span `axes`, for a function that needs so many bytes for each element.

    That counts operands and results, and is six times the dtype's size unless it is given.
    """
    names, itemsize = range(x.ndim), x.dtype.itemsize
    work = (bytes_per_element or CHUNKS_IN_A_TASK * itemsize) - 2 * itemsize
    largest = max(_ROOMY_CHUNK, x.nbytes // _MANY_CHUNKS)
    steps = fit(label, [(x, names)], work=[(names, max(work, 0))], whole=axes, largest=largest)
    chunks = tuple(steps[axis] for axis in names)
    return recut(cut_to_transpose(x, chunks), keeping(cuts_of(x), chunks))


def usable_chunks(chunks: Shape, dtype: Any, spec: Spec, keep: Sequence[int]) -> Shape:
    """Chunks for a new array, cut on the axes not to `keep` if few operations could hold them."""
    itemsize = max(np.dtype(dtype).itemsize, 1)
    if math.prod(chunks) * itemsize * _FEWEST_IN_A_TASK <= spec.allowed_mem - spec.reserved_mem:
        return chunks
    return shrunk(chunks, default_chunk_bytes(spec) // itemsize, keep)


def lengths_of(operands: Sequence[Named]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for x, names in operands:
        for name, length in zip(names, x.shape, strict=True):
            if lengths.setdefault(name, length) == 1:
                lengths[name] = length
            elif length not in (1, lengths[name]):
                shapes = " ".join(str(each.shape) for each, _ in operands)
                raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
    return lengths


def lengths_and_steps(
    given: Sequence[Named], chunks: Lengths | None, spec: Spec
) -> tuple[dict[Hashable, int], Steps]:
    """Each name's length, and the chunk length of the operand that has most to lose by another."""
    lengths, steps = lengths_of(given), dict(chunks or {})

    def rank(operand: Named) -> tuple[Any, ...]:
        x = operand[0]
        rereads = load_of(x).rereads if fixes_chunks(x) else 0
        return not isinstance(x, CoreArray), -rereads, -x.size, is_generated(x), has_recipe(x)

    for x, names in sorted(given, key=rank):
        own = chunk_shape(x) if isinstance(x, CoreArray) else default_chunks(x.shape, x.dtype, spec)
        for name, length, step in zip(names, x.shape, own, strict=True):
            if length == lengths[name]:
                steps.setdefault(name, step)
    return lengths, {name: max(1, min(steps[name], length)) for name, length in lengths.items()}


def fixes_chunks(x: Any) -> bool:
    """Whether `x` has been cut to fit or is carried, so that other operands take its chunks."""
    lineage = lineage_of(x)
    return lineage is not None and lineage.load.fixes_chunks and not is_generated(x)


def _total(costs: Sequence[Cost], steps: Steps) -> float:
    return sum(
        each(steps) if callable(each) else each[1] * math.prod(steps[name] for name in each[0])
        for each in costs
    )


def _is_transposed(x: Lazy, names: Names, whole: Collection[Hashable]) -> bool:
    triples = zip(names, x.shape, chunk_shape(x), strict=True)
    return any(name in whole and step < length for name, length, step in triples)


def _upstream_bytes(chain: Sequence[Named], steps: Steps, direction: int, memory: int) -> float:
    """What the operations that make the operands would hold in the same task."""
    loads: list[Load] = []
    for index, (x, names) in enumerate(chain):
        is_repeated = direction and any(x is other for other, _ in chain[:index])
        load = load_of(x).scaled(share_of([steps[name] for name in names], chunk_shape(x)))
        loads.append(load.again() if is_repeated else load)
    load = together(loads)
    decoding = sum(each.chunk_bytes for each in load.sources.values()) + load.largest_source
    is_vast = any(x.nbytes > _VAST * memory for x, _ in chain)
    is_plain = load.rereads <= 1 and not load.held and not ((direction or is_vast) and load.peak)
    if is_plain or decoding > MOST_FOR_DECODING * memory:
        return 0
    nbytes = decoding + load.peak + sum(each.nbytes for each in load.held.values())
    if {1, -1} <= {direction, *(each.direction for each in load.held.values())}:
        carry = max((each.nbytes for each in load.held.values() if each.is_reversible), default=0)
        if _REVERSED_CARRIES * carry > ROOM_TO_HOLD * memory:
            return math.inf
        nbytes += min(ROOM_TO_HOLD * memory, 4 * _REVERSED_CARRIES * carry)
    return nbytes


def _cut(steps: Steps, order: Names, lengths: Lengths, fits: Callable[[Steps], bool]) -> Steps:
    """Each axis in turn is cut into the fewest equal pieces that fit, or into single elements."""
    steps = dict(steps)
    for name in order:
        if fits(steps):
            break
        own = steps[name]
        longest = bisect_left(range(1, own), True, key=lambda n: not fits(steps | {name: n}))
        count = math.ceil(own / max(longest, 1))
        if own < lengths[name]:  # a piece that lay across two chunks would have both decoded
            count = next((n for n in range(count, 3 * count // 2 + 1) if own % n == 0), count)
        steps[name] = math.ceil(own / count)
    return steps


def _halved(steps: Steps, order: Names, fits: Callable[[Steps], bool]) -> Steps:
    """The longest axis is halved each time, which keeps halos and products small."""
    steps = dict(steps)
    while not fits(steps) and (cuttable := [name for name in order if steps[name] > 1]):
        name = max(cuttable, key=steps.__getitem__)
        steps[name] = math.ceil(steps[name] / 2)
    return steps
