"""Where the least or the greatest value first occurs, counted in C order over the reduced axes."""

import math
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.lazy.reductions.request import Recipe, Request, cast, constant, is_nan
from torchcubed.plan.reduction import Reduction

Fields = dict[str, Any]


def position(greatest: bool, request: Request) -> Recipe:
    """The state has the best value, and how far it is from the end: of equals the farther wins."""
    fields = [("best", request.source), ("from_end", _index_dtype(request))]
    fields += [("only_nan", np.dtype(bool))] if request.drops_nan else []
    reduction = Reduction(
        partial(_start, greatest, request), partial(_merge, greatest), partial(_finish, request)
    )
    return Recipe(reduction, fields, takes_block_id=True)


def _index_dtype(request: Request) -> np.dtype[Any]:
    return np.dtype("int32" if request.size < 1 << 31 else "int64")


def distances_from_end(request: Request, shape: tuple[int, ...], block_id: tuple[int, ...]) -> Any:
    """For each element of a chunk, how many there are from it to the end of the reduced axes."""
    dtype, blocks = _index_dtype(request), block_id[len(block_id) - len(request.axes) :]
    distances = array_api.asarray(request.size, dtype=dtype)
    for index, (axis, step) in enumerate(zip(request.axes, request.steps, strict=True)):
        first, stride = blocks[index] * step, math.prod(request.lengths[index + 1 :])
        places = array_api.arange(first, first + shape[axis], dtype=dtype) * stride
        distances = distances - places.reshape(shape[axis], *[1] * (len(shape) - 1 - axis))
    return distances


def _best(greatest: bool, chunk: Any, axes: tuple[int, ...]) -> Any:
    if chunk.dtype.kind not in "SUT":
        return (np.max if greatest else np.min)(chunk, axes, keepdims=True)
    for axis in axes:  # NumPy finds the greatest string, but has no `max` of strings
        found = (np.argmax if greatest else np.argmin)(chunk, axis, keepdims=True)
        chunk = np.take_along_axis(chunk, found, axis)
    return chunk


def _start(greatest: bool, request: Request, chunk: Any, *, block_id: tuple[int, ...]) -> Fields:
    axes, state = request.axes, {}
    if request.drops_nan:
        gaps = is_nan(chunk)
        state["only_nan"] = np.all(gaps, axes)
        chunk = np.where(gaps, constant(-math.inf if greatest else math.inf, chunk), chunk)
    best = _best(greatest, chunk, axes)
    hits = chunk == best
    if not request.drops_nan and chunk.dtype.kind not in "biu":
        hits = hits | is_nan(chunk)
    distances = distances_from_end(request, chunk.shape, block_id)
    from_end = np.max(array_api.asarray(hits) * distances, axes)
    return state | {"best": np.squeeze(best, axes), "from_end": from_end}


def _merge(greatest: bool, a: Fields, b: Fields) -> Fields:
    old, new = a["best"], b["best"]
    old_nan, new_nan = is_nan(old), is_nan(new)
    is_better = np.where(old_nan | new_nan, ~old_nan, new > old if greatest else new < old)
    is_tied = (new == old) | (old_nan & new_nan)
    wins = is_better | (is_tied & (b["from_end"] > a["from_end"]))
    state = {name: np.where(wins, b[name], a[name]) for name in ("best", "from_end")}
    return state | ({"only_nan": a["only_nan"] & b["only_nan"]} if "only_nan" in a else {})


def _finish(request: Request, state: Fields) -> Any:
    if request.drops_nan and np.any(state["only_nan"]):
        raise ValueError("All-NaN slice encountered")
    return request.size - cast(state["from_end"], request.dtype)
