"""`interpolate` and adaptive pooling, whose windows depend on the size of the whole image.

Both are separable, so each axis is a layer that combines a few *taps* for each position.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchcubed import lazy
from torchcubed.lazy.build import Lazy, task_memory
from torchcubed.lazy.networks.fusing import held_or_lazy, layered
from torchcubed.lazy.networks.layers import Layer, Lookup, Use, Window
from torchcubed.lazy.torch_forms.functions import widened
from torchcubed.lazy.torch_forms.kernels import on_tiles, torch_dtype, zeros

# How many elements on either side of its position each mode reads. Lanczos's reads the most.
_RADII = {
    "nearest": 0,
    "nearest-exact": 0,
    "linear": 1,
    "bilinear": 1,
    "trilinear": 1,
    "bicubic": 2,
}
_LARGEST_RADIUS = 3
# An adaptive pool with longer windows than this reduces each of them as an array.
_MOST_TAPS = 64
# What finding the taps takes for each position on an axis, and what it may take under any bound.
_BYTES_TO_MEASURE, _ALWAYS_SPARE = 256, 16 << 20


def interpolate(
    input: Lazy,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Lazy:
    x, space = input, input.shape[2:]
    options: dict[str, Any] = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    batch = zeros((0, *x.shape[1:]), x)  # which costs nothing, and gives torch's shape and errors
    sizes = F.interpolate(
        batch, size, scale_factor, recompute_scale_factor=recompute_scale_factor, **options
    ).shape[2:]
    if mode == "area":
        return adaptive_pool(f"adaptive_avg_pool{len(space)}d", x, sizes)
    has_scales = scale_factor is not None and not recompute_scale_factor
    scales = np.broadcast_to(scale_factor if has_scales else np.divide(sizes, space), len(space))
    is_nearest = mode.startswith("nearest")
    # torch resamples bytes in fixed point. And the taps of an axis are found in memory.
    has_taps = (is_nearest or torch_dtype(x).is_floating_point) and _has_room(x, *space, *sizes)
    # A whole factor enlarges each tile as it does the image. But XLA's bilinear kernel is wrong
    # for some factors, such as 3.
    if not (align_corners or (scales % 1).any() or (has_taps and mode == "bilinear")):
        halo = _RADII.get(mode, _LARGEST_RADIUS)
        axes = {
            axis: Window(x.shape[axis], halo, halo, up=int(scale))
            for axis, scale in enumerate(scales, 2)
        }
        options["scale_factor"] = scales.astype(float).tolist()
        return on_tiles("interpolate", x, axes, scratch=(2, 2), **options)
    if not has_taps:
        return NotImplemented
    x = x if is_nearest else widened(x)
    for axis in reversed(range(2, x.ndim)):
        key, last = ("scale_factor", scales) if has_scales else ("size", sizes)
        resized = partial(_resized, x.ndim, key, last[axis - 2], options)
        ratio = x.shape[axis] / sizes[axis - 2] if antialias else 1
        radius = 1 + math.ceil(_RADII.get(mode, _LARGEST_RADIUS) * max(ratio, 1))
        dtype = np.float64 if x.dtype == np.float64 else np.float32
        taps, weights = _measured_taps(resized, x.shape[axis], radius, dtype)
        x = _tapped("interpolate", x, axis, taps, None if is_nearest else weights)
    return lazy.astype(x, input.dtype, copy=False)


def _has_room(x: Lazy, *lengths: int) -> bool:
    return bool(_BYTES_TO_MEASURE * max(lengths) <= max(task_memory(x), _ALWAYS_SPARE))


def _resized(ndim: int, key: str, last: Any, options: Any, row: np.ndarray) -> np.ndarray:
    image = torch.from_numpy(row).reshape(*[1] * (ndim - 1), -1)
    lengths: Any = {key: [*[type(last)(1)] * (ndim - 3), last]}
    return F.interpolate(image, **lengths, **options).numpy().ravel()


def _measured_taps(
    resized: Any, length: int, radius: int, dtype: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The positions and weights that torch uses along an axis, with a row for each tap.

    They are measured, so that they have torch's own rounding. Each position of the result sees just
    one tooth of a comb whose teeth are far enough apart, and a comb of NaN shows if it reads that.
    """
    period, positions = 2 * radius + 1, np.arange(length)
    firsts = np.rint(resized(positions.astype(np.float64))).astype(np.int64) - radius
    taps = firsts + (np.arange(period)[:, None] - firsts) % period

    def responses(tooth: float) -> np.ndarray:
        combs = (np.where(positions % period == each, tooth, 0) for each in range(period))
        return np.stack([resized(comb.astype(dtype)) for comb in combs])

    weights, is_read = responses(1), np.isnan(responses(np.nan))
    order = np.argsort(~is_read, axis=0, kind="stable")[: is_read.sum(axis=0).max()]
    taps, weights, is_read = (np.take_along_axis(x, order, 0) for x in (taps, weights, is_read))
    return np.where(is_read, taps, taps[0]), weights


def adaptive_pool(name: str, input: Lazy, output_size: Any, return_indices: bool = False) -> Lazy:
    if return_indices:
        return NotImplemented
    dims, is_mean = int(name[-2]), "avg" in name
    getattr(F, name)(zeros([1] * input.ndim, input), 1)  # torch checks the dtype and the axes
    sizes = [*output_size] if isinstance(output_size, Sequence) else [output_size] * dims
    wanted = {
        axis: size
        for axis, size in zip(range(input.ndim - dims, input.ndim), sizes, strict=True)
        if size not in (None, input.shape[axis])
    }
    x = widened(input) if is_mean else input
    reduced = partial(lazy.mean if is_mean else lazy.max, keepdims=True)
    if whole := tuple(axis for axis, size in wanted.items() if size == 1):
        x = reduced(x, axis=whole)
    for axis, size in wanted.items():
        if size == 1:
            continue
        edges = np.arange(size + 1) * x.shape[axis]
        starts, stops = edges[:-1] // size, -(-edges[1:] // size)
        if (longest := (stops - starts).max()) > _MOST_TAPS:
            keys = [
                (*[slice(None)] * axis, slice(a, b)) for a, b in zip(starts, stops, strict=True)
            ]
            x = lazy.concat([reduced(x[key], axis=axis) for key in keys], axis=axis)
        else:
            taps = starts + np.arange(longest)[:, None]
            weights = ((taps < stops) / (stops - starts)).astype(x.dtype) if is_mean else None
            x = _tapped(name, x, axis, np.minimum(taps, stops - 1), weights)
    return lazy.astype(x, input.dtype, copy=False).copy()


def _tapped(name: str, x: Lazy, axis: int, taps: np.ndarray, weights: np.ndarray | None) -> Lazy:
    """The weighted sum of the taps along an axis, or with no weights the largest of them."""
    starts = np.minimum.accumulate(taps.min(axis=0)[::-1])[::-1]
    lookup = Lookup(starts, np.maximum.accumulate(taps.max(axis=0)) + 1)
    tables = [each for each in (taps, weights) if each is not None]
    layer = Layer(
        name,
        (*x.shape[:axis], len(starts), *x.shape[axis + 1 :]),
        x.dtype,
        partial(_combined, axis),
        [
            [Use(each, lookup if each == axis else None) for each in range(x.ndim)],
            *[[Use(), Use(axis)]] * len(tables),
        ],
        takes_tensors=True,
        takes_starts=True,
        scratch=(x.dtype.itemsize, 4 * x.dtype.itemsize),
        cost=len(taps),
    )
    return layered(layer, x, *(held_or_lazy(each, x) for each in tables))


def _combined(
    axis: int, x: torch.Tensor, taps: torch.Tensor, weights: Any = None, *, starts: Sequence[int]
) -> torch.Tensor:
    x, shape = x.contiguous(), (-1, *[1] * (x.ndim - axis - 1))
    terms = (x.index_select(axis, each) for each in taps - starts[axis])
    if weights is None:
        return reduce(torch.maximum, terms)
    return reduce(torch.add, (t * w.reshape(shape) for t, w in zip(terms, weights, strict=True)))
