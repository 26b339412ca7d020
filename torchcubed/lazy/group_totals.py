"""A plan for flox's sums, means and counts by group, when the labels are known while planning.

flox's own plan makes a partial result for every group from every chunk, which is often larger than
the chunk, and merges those in pairs. Here a task adds a run of chunks to one total in place.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from cubed.array_api.manipulation_functions import moveaxis
from cubed.core.ops import general_blockwise, reduction
from cubed.primitive.blockwise import ChunkKey, FunctionArgs

from torchcubed import array_api
from torchcubed.array_api.array import Array, node_of
from torchcubed.array_api.interop.groups import GroupTotal
from torchcubed.devices.cpu import core_count
from torchcubed.devices.dtypes import torch_holds
from torchcubed.kernels.evaluate import evaluate

# Bounds the work that a failed task loses, and the rounding error of a running total.
_MOST_CHUNKS_IN_A_TASK = 64
_MERGED_AT_ONCE = 16


def grouped_totals(
    array: Any, by: Any, agg: Any, expected_groups: Any, reindex: Any, axis: Any, **_: Any
) -> Any:
    """What flox's `cubed_groupby_agg` gives first, or None if this plan does not serve."""
    funcs, dtypes = agg.chunk, [np.dtype(each) for each in agg.dtype["intermediate"]]
    adds = all(func in ("sum", "nansum", "nanlen") for func in funcs)
    adds = adds and set(agg.combine) == {"sum"} and not any(agg.fill_value["intermediate"])
    known = type(by) is np.ndarray and by.shape == array.shape[-1:] and len(by) < 1 << 31
    numeric = all(map(torch_holds, (array.dtype, *dtypes))) and array.size
    if not (adds and known and numeric and len(expected_groups) and axis == (array.ndim - 1,)):
        return None
    fields = [
        (f"f{index}", np.dtype("int32") if func == "nanlen" else dtype)
        for index, (func, dtype) in enumerate(zip(funcs, dtypes, strict=True))
    ]
    size = len(expected_groups)
    total_bytes = size * math.prod(array.chunksize[:-1]) * np.dtype(fields).itemsize
    if 3 * (array.chunkmem + total_bytes) > array.spec.allowed_mem - array.spec.reserved_mem:
        return None

    blocks = array.numblocks[-1]
    runs_wanted = math.ceil(2 * core_count() * blocks / array.npartitions)
    run = min(math.ceil(blocks / runs_wanted), _MOST_CHUNKS_IN_A_TASK)
    runs = math.ceil(blocks / run)
    partials = general_blockwise(
        _add_up,
        partial(_keys, array.name, run, blocks),
        array,
        shapes=[(runs, size, *array.shape[:-1])],
        dtypes=[fields],
        chunkss=[((1,) * runs, (size,), *array.chunks[:-1])],
        extra_projected_mem=array.chunkmem + total_bytes,
        num_input_blocks=(run,),
        labels=by,
        step=array.chunksize[-1],
        run=run,
        size=size,
        totals=[(name, func, dtype) for (name, dtype), func in zip(fields, funcs, strict=True)],
    )
    result = reduction(
        partials,
        None,
        _merge,
        partial(_finish, agg, expected_groups, reindex),
        axis=0,
        intermediate_dtype=fields,
        dtype=agg.dtype["final"],
        split_every=_MERGED_AT_ONCE,
    )
    return moveaxis(result, 0, -1)


def _keys(name: str, run: int, blocks: int, out_key: ChunkKey) -> FunctionArgs:
    index, _, *others = out_key.coords
    along = range(index * run, min((index + 1) * run, blocks))
    return FunctionArgs(
        iter([ChunkKey(name, (*others, i)) for i in along]), output_name=out_key.name
    )


def _add_up(
    chunks: Iterator[Any],
    labels: np.ndarray,
    step: int,
    run: int,
    size: int,
    totals: list[tuple[str, str, np.dtype[Any]]],
    block_id: Any = None,
) -> dict[str, Array]:
    running: dict[str, GroupTotal] = {}
    for index, chunk in enumerate(chunks, block_id[0] * run):
        rows, own = array_api.moveaxis(chunk, -1, 0), labels[index * step : (index + 1) * step]
        shape = (size, *rows.shape[1:])
        running = running or {name: GroupTotal(func, shape, dtype) for name, func, dtype in totals}
        if not (grouped := (own >= 0) & (own < size)).all():
            rows, own = rows[np.flatnonzero(grouped)], own[grouped]
        if len(own):
            evaluate([node_of(rows)])  # or it would be computed again after the test for NaN
            has_gaps = rows.dtype.kind not in "biu" and bool(np.isnan(np.max(rows)))
            for total in running.values():
                total.add(own, rows, has_gaps=has_gaps)
        del chunk, rows  # before the next is read
    return {name: total.result()[None] for name, total in running.items()}


def _merge(partials: dict[str, Any], axis: Any, keepdims: bool) -> dict[str, Any]:
    return {name: np.sum(x, axis, x.dtype, keepdims=keepdims) for name, x in partials.items()}


def _finish(agg: Any, groups: Any, reindex: Any, totals: dict[str, Any]) -> Any:
    from flox.core import _finalize_results

    results: Any = {"groups": groups, "intermediates": list(totals.values())}
    return _finalize_results(results, agg, (0,), groups, reindex)[agg.name]
