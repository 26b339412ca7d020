"""Histograms in any number of dimensions, and `bincount`."""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.counting import (
    PIECE,
    counts_by_sorting,
    totals_by_place,
    totals_in_even_bins,
)
from torchcubed.array_api.running import is_plain
from torchcubed.lazy import shapes
from torchcubed.lazy.aggregations.values import DType, cast, widened
from torchcubed.lazy.blockwise import blockwise, pointwise, reduce
from torchcubed.lazy.build import Lazy, chunk_shape, task_memory
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.operands import as_lazy, lazy_of
from torchcubed.lazy.reductions import functions
from torchcubed.lazy.reductions.axes import (
    chunk_size,
    computed_now,
    fan_in,
)
from torchcubed.lazy.reductions.bins import edges_of, in_one_dimension, in_several_dimensions
from torchcubed.lazy.reductions.lanes import runs_on_cpu
from torchcubed.plan.reduction import Reduction

# For each element: its bin along one axis and along all, and its value and weight made wider.
_BINNING_BYTES = 48
# `bincount` keeps a chunk of its totals, with their copies, to about half of a task's memory.
_BYTES_PER_TOTAL = 128
# NumPy looks for every edge in each sorted piece of the values, so the edges must be far fewer.
_MOST_EDGES_SOUGHT = 4096


def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Lazy, Lazy]:
    """The count or the weight in each bin, and the bins' edges.

    >>> counts, edges = torchcubed.lazy.histogram(cubed.asarray([0, 1, 4], spec=spec), bins=2)
    >>> counts.compute().tolist(), edges.compute().tolist()
    ([2, 1], [0.0, 2.0, 4.0])
    """
    x = _as_numbers(lazy_of(a, bins, weights))
    edges = histogram_bin_edges(x, bins, range, weights)
    dtype = np.dtype("int64") if weights is None else lazy_of(weights, x).dtype
    is_even = not np.ndim(bins) and edges.dtype in ("float32", "float64")
    return _binned("histogram", [x], [edges], weights, density, dtype, is_even), edges


def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Lazy:
    """The edges that `histogram` would use.

    >>> x = cubed.asarray([0, 1, 4], spec=spec)
    >>> torchcubed.lazy.histogram_bin_edges(x, bins=2).compute().tolist()
    [0.0, 2.0, 4.0]
    """
    if isinstance(bins, str) and weights is not None:
        raise TypeError("the number of bins cannot be estimated for weighted data: give a number")
    return edges_of(in_one_dimension, _as_numbers(lazy_of(a, bins, weights)), bins, range)


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Lazy, list[Lazy]]:
    """The histogram of points, given as rows or as an array for each coordinate, and its edges.

    >>> points = cubed.asarray([[0, 0], [1, 1], [1, 1]], spec=spec)
    >>> torchcubed.lazy.histogramdd(points, bins=2)[0].compute().tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    if isinstance(sample, list | tuple) and len(sample) and np.ndim(sample[0]):
        columns = [lazy_of(each, *sample, weights) for each in sample]
    elif (points := lazy_of(sample, weights)).ndim == 2:
        columns = [shapes.get_item(points, (..., i)) for i in builtins.range(points.shape[1])]
    else:
        columns = [points]
    if len({x.shape for x in columns}) > 1:
        raise ValueError("the coordinates of the sample must have the same length")
    dtype = np.result_type(*(x.dtype for x in columns))
    columns = [pointwise("histogram", partial(cast, dtype=dtype), x, dtype=dtype) for x in columns]
    bins = bins if _is_sequence(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    if not len(bins) == len(limits) == len(columns):
        raise ValueError("bins and range must have one entry for each dimension of the sample")
    edges = list(map(partial(edges_of, in_several_dimensions), columns, bins, limits))
    return _binned("histogramdd", columns, edges, weights, density, np.dtype("float64")), edges


def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Lazy, Lazy, Lazy]:
    """The joint histogram of two arrays, and the edges for each.

    >>> x = cubed.asarray([0, 1, 1], spec=spec)
    >>> torchcubed.lazy.histogram2d(x, x, bins=2)[0].compute().tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    if _is_sequence(bins) and len(bins) not in (1, 2):
        bins = [bins, bins]
    counts, (x_edges, y_edges) = histogramdd([x, y], bins, range, density, weights)
    return counts, x_edges, y_edges


def bincount(x: Any, weights: Any = None, minlength: int = 0, split_every: Any = None) -> Lazy:
    """How often each natural number occurs. The greatest is computed now, for the result's length.

    >>> torchcubed.lazy.bincount(cubed.asarray([0, 2, 2], spec=spec)).compute().tolist()
    [1, 0, 2]
    """
    x, size = lazy_of(x, weights), operator.index(minlength)
    weighting = _weights_for(x, weights)
    if x.ndim != 1:
        raise ValueError(f"bincount needs a 1-D array, not shape {x.shape}: use ravel")
    stand_ins = [np.ones(min(x.size, 1), each.dtype) for each in (x, *weighting)]
    dtype = np.bincount(*stand_ins, minlength=min(size, 0)).dtype  # type: ignore[misc]
    if x.size:
        least, greatest = map(int, computed_now(functions.min(x), functions.max(x)))
        if least < 0:
            raise ValueError(f"bincount's argument must have no negative elements, but has {least}")
        size = max(size, greatest + 1)
    x = fitted("bincount", x, 2 * _cost([x, *weighting], _BINNING_BYTES))
    step = max(1, min(size, task_memory(x) // _BYTES_PER_TOTAL))
    # It holds no data, and gives the totals their chunks.
    frame = as_lazy(np.broadcast_to(False, size), x.spec, [step])
    return reduce(
        "bincount",
        Reduction(partial(_count_numbers, step, dtype), np.add),
        ["bin"],
        (frame, ["bin"]),
        *((each, ["sample"]) for each in (x, *weighting)),
        state_dtype=dtype,
        chunks={"sample": chunk_size(x)},
        block_id=True,
        split_every=fan_in(split_every),
        extra_bytes=_BINNING_BYTES * chunk_size(x),
    )


def _is_sequence(bins: Any) -> bool:
    return isinstance(bins, Sequence) or bool(getattr(bins, "shape", ()))


def _as_numbers(x: Lazy) -> Lazy:
    if x.dtype != bool:
        return x
    return pointwise("histogram", partial(cast, dtype=np.dtype("uint8")), x, dtype="uint8")


def _weights_for(x: Lazy, weights: Any) -> list[Lazy]:
    if weights is not None and np.shape(weights) != x.shape:
        raise ValueError(f"weights should have the shape {x.shape}, not {np.shape(weights)}")
    return [] if weights is None else [lazy_of(weights, x)]


def _cost(samples: list[Lazy], scratch: int) -> int:
    return scratch + sum(2 * x.dtype.itemsize for x in samples)


def _binned(
    label: str,
    columns: list[Lazy],
    edges: list[Lazy],
    weights: Any,
    density: Any,
    dtype: DType,
    is_even: bool = False,
) -> Lazy:
    samples = [*columns, *_weights_for(columns[0], weights)]
    # Even bins are found a piece at a time on the CPU, after a copy that is contiguous and wide.
    piece_bytes = PIECE * _BINNING_BYTES
    is_piecewise = is_even and runs_on_cpu(columns[0]) and 4 * piece_bytes < task_memory(columns[0])
    scratch = 8 * len(samples) if is_piecewise else _BINNING_BYTES
    samples[0] = first = fitted("histogram", samples[0], 2 * _cost(samples, scratch))
    scratch = scratch * chunk_size(first) + is_piecewise * piece_bytes
    bins = {("bin", index): each.size - 1 for index, each in enumerate(edges)}
    outlines = [(each, [("edge", index)]) for index, each in enumerate(edges)]
    wide = np.dtype("int64") if weights is None or dtype.kind in "biu" else widened(dtype)
    start = partial(_count_evenly, wide) if is_even else partial(_count_points, len(edges), wide)
    if weights is None and len(edges) == 1 and edges[0].size <= _MOST_EDGES_SOUGHT:
        start = partial(_count_sorted, start)
    finish = None if wide == dtype else partial(cast, dtype=dtype)
    counts = reduce(
        label,
        Reduction(start, np.add, finish, ignores_chunking=True),
        list(bins),
        *outlines,
        *((each, range(first.ndim)) for each in samples),
        state_dtype=wide,
        dtype=dtype,
        new_axes=bins,
        chunks=dict(enumerate(chunk_shape(first))),
        extra_bytes=scratch + 8 * math.prod(n + 2 for n in bins.values()),
    )
    if not density:
        return counts
    dtype = np.result_type(dtype, "float64")
    return blockwise(label, _density, list(bins), (counts, list(bins)), *outlines, dtype=dtype)


def _count_sorted(otherwise: Callable[..., Any], edges: Any, chunk: Any) -> Any:
    return (counts_by_sorting if is_plain(edges) and is_plain(chunk) else otherwise)(edges, chunk)


def _count_evenly(dtype: DType, edges: Any, chunk: Any, *weights: Any) -> Any:
    return totals_in_even_bins(edges, chunk, cast(weights[0], dtype) if weights else None)


def _count_points(ndim: int, dtype: DType, *operands: Any) -> Any:
    edges, columns, weights = operands[:ndim], operands[ndim : 2 * ndim], operands[2 * ndim :]
    # Along each axis, the first and the last place take the values that are outside the bins.
    shape = [len(each) + 1 for each in edges]
    places: Any = 0
    for each, values, length in zip(edges, columns, shape, strict=True):
        place = np.searchsorted(each, values, "right") - (values == each[-1])
        places = places * length + array_api.asarray(place)
    totals = totals_by_place(places, cast(weights[0], dtype) if weights else None, math.prod(shape))
    return totals.reshape(shape)[(slice(1, -1),) * ndim]


def _density(counts: Any, *edges: Any) -> Any:
    density = counts
    for axis, each in enumerate(edges):
        widths = np.diff(each).astype("float64")
        density = density / widths.reshape(-1, *[1] * (len(edges) - 1 - axis))
    return density / np.sum(counts)


def _count_numbers(
    step: int, dtype: DType, frame: Any, chunk: Any, *weights: Any, block_id: tuple[int, ...]
) -> Any:
    places = np.clip(chunk.astype("int64") - (block_id[0] * step - 1), 0, len(frame) + 1)
    terms = cast(weights[0], dtype) if weights else None
    return totals_by_place(places, terms, len(frame) + 2)[1:-1]
