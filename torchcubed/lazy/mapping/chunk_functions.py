"""What the callers of a user's chunk function share: trying it out, and telling it where it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchcubed import array_api
from torchcubed._task import running
from torchcubed.array_api.interop import users_code
from torchcubed.devices.precision import default_modes
from torchcubed.lazy.operands import on_host
from torchcubed.lazy.sparse_operands import SparseResult, is_sparse
from torchcubed.plan.grid import Coords, Grid

# Elements in an example, on which a function shows what it returns.
LARGEST_EXAMPLE = 1 << 22


def example_of(x: Any, shape: Sequence[int]) -> np.ndarray:
    """Values that most functions accept: positive, and as a matrix not singular."""
    if math.prod(shape) > LARGEST_EXAMPLE:
        return np.broadcast_to(np.ones((), x.dtype), shape)
    if x.dtype.kind in "fc":
        return np.asarray(np.random.default_rng(0).uniform(0.5, 1, shape), x.dtype)
    return np.ones(shape, x.dtype)


def tried(func: Callable[..., Any], examples: Sequence[Any], remedy: str) -> list[Any]:
    """What a function returns. Like a task, this offers torchcubed's arrays and then NumPy's."""
    for convert in (array_api.asarray, np.asarray):
        try:
            with running(None), default_modes(), users_code(), np.errstate(all="ignore"):
                found = func(*(convert(x.copy() if x.flags.writeable else x) for x in examples))
        except Exception as error:
            failure = error
            continue
        return list(map(_as_numpy, found if isinstance(found, tuple) else [found]))
    raise ValueError(
        f"the function failed on an example ({failure!r}), so what it returns is unknown: "
        f"give {remedy}"
    ) from failure


def _as_numpy(result: Any) -> np.ndarray:
    if is_sparse(result):
        raise SparseResult(
            "the function returns a sparse array, which a chunk cannot be: make it dense, or use "
            "the array's method map_blocks, which leaves such a function to Dask"
        )
    if isinstance(result, dict):  # the fields of a structured chunk
        return np.empty((), [(name, _as_numpy(part).dtype) for name, part in result.items()])
    return np.asarray(on_host(result.detach() if isinstance(result, torch.Tensor) else result))


def inferred_dtype(
    function: Callable[..., Any],
    arrays: Sequence[Any],
    small: Sequence[Sequence[int]],
    first: Sequence[Sequence[int]],
) -> np.dtype[Any]:
    """The dtype that a function returns for `small` shapes, or else for those of its `first` call.

    An array in memory is its own example. As on Dask, the function gets no `block_info`.
    """

    def dtype_for(shapes: Sequence[Sequence[int]]) -> np.dtype[Any]:
        pairs = zip(arrays, shapes, strict=True)
        examples = [x if isinstance(x, np.ndarray) else example_of(x, shape) for x, shape in pairs]
        return tried(function, examples, "dtype=")[0].dtype

    try:
        return dtype_for(small)
    except ValueError:
        if sum(map(math.prod, first)) > LARGEST_EXAMPLE:
            raise
    return dtype_for(first)


class BlockInfo(NamedTuple):
    """Makes Dask's `block_info` for a chunk of the result."""

    # By an argument's position: its chunks, and the result's axis that each of its axes follows.
    inputs: Mapping[int, tuple[Grid, Sequence[int | None]]]
    result: Grid
    dtype: np.dtype[Any]

    def at(self, block_id: Coords) -> dict[int | None, dict[str, Any]]:
        info: dict[int | None, dict[str, Any]] = {}
        for position, (grid, axes) in self.inputs.items():
            pairs = zip(axes, grid.counts, strict=True)
            coords = tuple(0 if axis is None or n == 1 else block_id[axis] for axis, n in pairs)
            info[position] = _place(grid, coords)
        own = {"chunk-shape": self.result.shape(block_id), "dtype": self.dtype}
        return info | {None: _place(self.result, block_id) | own}


def _place(grid: Grid, coords: Coords) -> dict[str, Any]:
    return {
        "shape": tuple(int(edges[-1]) for edges in grid.edges),
        "num-chunks": tuple(grid.counts),
        "array-location": [(int(each.start), int(each.stop)) for each in grid.region(coords)],
        "chunk-location": tuple(coords),
    }


def with_block_info(
    function: Callable[..., Any],
    info: BlockInfo,
    takes_block_id: bool,
    *chunks: Any,
    block_id: Coords,
) -> Any:
    where = {"block_id": block_id} if takes_block_id else {}
    return function(*chunks, block_info=info.at(block_id), **where)
