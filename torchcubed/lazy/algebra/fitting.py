"""Chunks for an operation whose results, or whose whole axes, can outgrow its operands' chunks."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from torchcubed.compat.internals import CoreArray, memory_repr
from torchcubed.lazy.blockwise import Lengths, Named, Names
from torchcubed.lazy.build import chunk_bytes, chunk_shape, task_memory
from torchcubed.lazy.operands import default_chunks, on_host

# A chunk is held as it was read or is to be written, and in up to two more forms on its way.
_COPIES = 3
# A chunk may grow to this size, or to that of the largest operand's.
_ROOMY = 32 << 20


def as_operand(x: Any) -> Any:
    """A lazy array or NumPy's. The latter gets its chunks from the lazy arrays that it meets."""
    return x if isinstance(x, CoreArray) else np.asarray(on_host(x))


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


def fitting_chunks(
    label: str,
    operands: Sequence[Named],
    results: Sequence[tuple[Names, float]],
    *,
    whole: Collection[Hashable] = (),
    new_axes: Lengths | None = None,
    scratch: float = 0,
    fixed_bytes: int = 0,
) -> dict[Hashable, int]:
    """A chunk length for each name: the operands' own, cut until a task is within the bound.

    Args:
        results: The names of each result's axes, and the bytes of one of its elements.
        whole: The names whose axes must have one chunk.
        scratch: The bytes that the function needs for each element of an operand or a result.
        fixed_bytes: What it needs besides.
    """
    lengths = lengths_of(operands) | dict(new_axes or {})
    lazies = [x for x, _ in operands if isinstance(x, CoreArray)]
    steps = {name: max(lengths[name], 1) for name in whole}
    for x, names in sorted(operands, key=lambda o: (not isinstance(o[0], CoreArray), -o[0].size)):
        is_lazy = isinstance(x, CoreArray)
        own = chunk_shape(x) if is_lazy else default_chunks(x.shape, x.dtype, lazies[0].spec)
        for name, length, step in zip(names, x.shape, own, strict=True):
            if length == lengths[name]:
                steps.setdefault(name, max(step, 1))
    terms = [
        ([name for name, n in zip(names, x.shape, strict=True) if n != 1], x.dtype.itemsize)
        for x, names in operands
    ] + list(results)

    def size(term: tuple[Names, float], copies: int = 1, extra: float = 0) -> float:
        return math.prod(steps[name] for name in term[0]) * (term[1] * copies + extra)

    room, largest = task_memory(lazies[0]) - fixed_bytes, max(_ROOMY, *map(chunk_bytes, lazies))
    while room > 0:  # otherwise no chunks would help, and the plan is refused
        is_over = sum(size(term, _COPIES, scratch) for term in terms) > room
        cuttable = [
            (size(term), free)
            for term in terms
            if (is_over or size(term) > largest)
            and (free := [name for name in term[0] if name not in whole and steps[name] > 1])
        ]
        if not cuttable:
            break
        free = max(cuttable, key=lambda each: each[0])[1]
        # Lanes stay contiguous if outer axes are cut. A matrix product does best with squares.
        name = free[0] if whole else max(free, key=steps.__getitem__)
        steps[name] = -(-steps[name] // 2)
    if (needed := sum(size(term, 2, scratch) for term in terms)) > room > 0 and whole:
        core = max((tuple(lengths[n] for n in t[0] if n in whole) for t in terms), key=math.prod)
        raise ValueError(
            f"{label} needs a block of shape {core} at once. That takes "
            f"{memory_repr(int(needed))}, which exceeds allowed_mem ({memory_repr(room)}). About "
            f"{int(math.prod(core) * room // needed):,} elements would fit: select fewer, or "
            "allow more memory"
        )
    return steps
