"""The values at given ranks of lanes that are larger than memory, in a fixed number of passes.

Each chunk is sorted once, as integer keys. The key at a rank is the greatest that has no more than
that many keys below it, and each pass settles its next few bits: it counts the keys below every
choice of them, by bisection in each chunk.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.counting import counts_below
from torchcubed.array_api.order_keys import key_dtype, key_range, order_keys, values_of_keys
from torchcubed.array_api.ranks import Quantiles
from torchcubed.lazy.aggregations.values import DType, is_nan
from torchcubed.lazy.blockwise import blockwise, pointwise, reduce
from torchcubed.lazy.build import Lazy, chunk_shape, task_memory
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.reductions.along import reduce_by
from torchcubed.lazy.reductions.axes import chunk_size, other_axes
from torchcubed.lazy.reductions.lanes import sort_bytes
from torchcubed.plan.reduction import Reduction

_FEWEST_BITS, _MOST_BITS = 4, 16
# A bound, its count, the running count, and the copies that reading and writing those make.
_BYTES_PER_BOUND = 64
# Bisecting for one bound costs about as much as reading this many keys.
_KEYS_PER_BISECTION = 16


def can_select(dtype: DType) -> bool:
    return dtype.kind in "biufmM" and dtype.itemsize <= 8


def values_at_ranks(
    label: str, x: Lazy, axes: tuple[int, ...], wanted: Quantiles
) -> tuple[Lazy, Lazy]:
    """The values that `wanted` needs, along a new last axis, and how many count in each lane."""
    kept, keyed = other_axes(axes, x.ndim), key_dtype(x.dtype)
    scratch = sort_bytes(x) + 2 * keyed.itemsize
    least_state = 2 * wanted.rank_count * _BYTES_PER_BOUND << _FEWEST_BITS
    x = fitted(label, fitted(label, x, 2 * keyed.itemsize + scratch), held=least_state, along=axes)
    keys = blockwise(
        label,
        partial(_sorted_keys, axes),
        [*kept, *axes],
        (x, range(x.ndim)),
        dtype=keyed,
        extra_bytes=scratch * chunk_size(x),
    )
    gaps = reduce_by("sum", pointwise(label, is_nan, x, dtype=bool), axes, False, None)
    length = math.prod(x.shape[axis] for axis in axes)
    numbers = pointwise(label, partial(_numbers, wanted.skips_nan, length), gaps, dtype="int64")
    names, per_rank = [*kept, "rank"], {"rank": wanted.rank_count}
    lowest, bits = key_range(x.dtype)
    found = blockwise(
        label,
        partial(_lowest_keys, keyed.type(lowest)),
        names,
        (numbers, kept),
        dtype=keyed,
        new_axes=per_rank,
    )
    width = -(-bits // -(-bits // _affordable_bits(keys, len(kept), wanted.rank_count)))
    for top in range(bits, 0, -width):
        shift = max(top - width, 0)
        choices = (1 << (top - shift)) - 1
        below = reduce(
            label,
            Reduction(partial(_count_below, shift, choices), np.add),
            [*names, "choice"],
            (keys, [*kept, *axes]),
            (found, names),
            state_dtype="int64",
            new_axes={"choice": choices},
            extra_bytes=3 * 8 * choices * chunk_size(found),
        )
        operands = (found, names), (below, [*names, "choice"]), (numbers, kept)
        found = blockwise(label, partial(_settle, wanted, shift), names, *operands, dtype=keyed)
    return pointwise(label, partial(values_of_keys, dtype=x.dtype), found, dtype=x.dtype), numbers


def _affordable_bits(keys: Lazy, kept: int, ranks: int) -> int:
    lanes = math.prod(chunk_shape(keys)[:kept])
    by_time = chunk_size(keys) // _KEYS_PER_BISECTION
    bounds = min(by_time, task_memory(keys) // (2 * _BYTES_PER_BOUND)) // (lanes * ranks)
    return min(max(bounds.bit_length() - 1, _FEWEST_BITS), _MOST_BITS)


def _sorted_keys(axes: tuple[int, ...], chunk: Any) -> Any:
    moved = array_api.moveaxis(array_api.asarray(order_keys(chunk)), axes, range(-len(axes), 0))
    lanes = moved.reshape((*moved.shape[: moved.ndim - len(axes)], -1))
    return np.sort(lanes).reshape(moved.shape)


def _numbers(skips_nan: bool, length: int, gaps: Any) -> Any:
    return length - gaps if skips_nan else length * (gaps == 0)


def _lowest_keys(lowest: Any, numbers: Any) -> Any:
    return array_api.full((*numbers.shape, 1), lowest, dtype=lowest.dtype)


def _count_below(shift: int, choices: int, keys: Any, found: Any) -> Any:
    lanes = found.shape[:-1]
    # In the first pass the steps wrap around, and adding the lowest key brings them back.
    bounds = found[..., None] + (array_api.arange(1, choices + 1, dtype=found.dtype) << shift)
    counts = counts_below(keys.reshape((*lanes, -1)), bounds.reshape((*lanes, -1)))
    return counts.reshape(bounds.shape)


def _settle(wanted: Quantiles, shift: int, found: Any, below: Any, numbers: Any) -> Any:
    ranks = wanted.ranks(numbers[..., None])
    return found + (np.sum(below <= ranks[..., None], -1).astype(found.dtype) << shift)
