"""The timed programs. Each is written once, and runs on NumPy, Dask and Cubed arrays alike.

>>> import cubed
>>> workload = WORKLOADS["haversine"].scaled(TINY)
>>> arrays = [cubed.from_array(x, workload.inputs[0].chunks) for x in workload.input_values()]
>>> (distance,) = workload.compute(cubed, *arrays)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

# A scale at which every workload still has several chunks, and takes no time.
TINY = 3e-4
EARTH_RADIUS_KM = 6371.0

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """An array of whole chunks: how many there are along each axis, and the shape of one."""

    grid: Shape
    chunks: Shape

    @property
    def shape(self) -> Shape:
        return tuple(count * size for count, size in zip(self.grid, self.chunks, strict=True))

    def scaled(self, scale: float) -> "Layout":
        """About `scale` times the data, by changing the number and the size of the chunks alike."""
        return Layout(_scaled(self.grid, math.sqrt(scale)), _scaled(self.chunks, math.sqrt(scale)))

    def random(self, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).random(self.shape, dtype=np.float32)


@dataclass(frozen=True)
class Workload:
    name: str
    # Takes an array namespace and the inputs, and returns a tuple of outputs.
    compute: Callable[..., tuple[Any, ...]]
    inputs: tuple[Layout, ...]
    opened_by_xarray: bool = False

    @property
    def nbytes(self) -> int:
        return sum(math.prod(layout.shape) for layout in self.inputs) * np.float32().nbytes

    def input_values(self) -> list[np.ndarray]:
        return [layout.random(seed) for seed, layout in enumerate(self.inputs)]

    def with_layout(self, layout: Layout) -> "Workload":
        return replace(self, inputs=(layout,) * len(self.inputs))

    def scaled(self, scale: float) -> "Workload":
        return self.with_layout(self.inputs[0].scaled(scale))


def _scaled(sizes: Shape, factor: float) -> Shape:
    per_axis = factor ** (1 / sum(size > 1 for size in sizes))
    return tuple(max(3, round(size * per_axis)) if size > 1 else 1 for size in sizes)


def quadratic_means(xp, u, v):
    return tuple(xp.mean(product, axis=0) for product in (u * u, v * v, u * v))


def haversine(xp, lat1, lon1, lat2, lon2):
    north = xp.sin((lat2 - lat1) / 2) ** 2
    east = xp.cos(lat1) * xp.cos(lat2) * xp.sin((lon2 - lon1) / 2) ** 2
    return (2 * EARTH_RADIUS_KM * xp.asin(xp.sqrt(north + east)),)


def z_score(xp, x):
    return ((x - xp.mean(x, axis=0)) / xp.std(x, axis=0),)


def scaled_sum(xp, s, t):
    return (2 * s + t,)


def correlation(xp, a, b):
    a, b = a - xp.mean(a, axis=0), b - xp.mean(b, axis=0)
    spread = xp.sqrt(xp.mean(a * a, axis=0) * xp.mean(b * b, axis=0))
    return (xp.mean(a * b, axis=0) / spread,)


def summary(xp, x):
    return tuple(reduce(x, axis=0) for reduce in (xp.mean, xp.std, xp.min, xp.max))


def differences(xp, x):
    return (x[1:, :, 1:] - x[:-1, :, :-1],)


def matmul(xp, a, b):
    return (a @ b,)


def climatology(xp, x):
    """The mean of each calendar month, from monthly fields."""
    if xp is np:
        return (np.stack([x[month::12].mean(axis=0) for month in range(min(12, len(x)))]),)
    import xarray as xr

    time = xr.date_range("1990-01-01", periods=x.shape[0], freq="MS")
    fields = xr.DataArray(x, dims=("time", "y", "x"), coords={"time": time})
    # On Cubed flox has to be told the method; on Dask it picks the best one.
    method = "map-reduce" if xp.__name__ == "cubed" else None
    return (fields.groupby("time.month").mean(method=method).data,)


def laplacian(padded):
    """The seven-point Laplacian of a block that has a halo of one cell."""
    return (
        padded[2:, 1:-1, 1:-1]
        + padded[:-2, 1:-1, 1:-1]
        + padded[1:-1, 2:, 1:-1]
        + padded[1:-1, :-2, 1:-1]
        + padded[1:-1, 1:-1, 2:]
        + padded[1:-1, 1:-1, :-2]
        - 6 * padded[1:-1, 1:-1, 1:-1]
    )


def stencil(xp, x):
    if xp is np:
        return (laplacian(np.pad(x, 1)),)
    options = {"dtype": x.dtype, "chunks": x.chunks, "depth": 1, "boundary": 0, "trim": False}
    return (xp.map_overlap(laplacian, x, **options),)


_FIELDS = Layout(grid=(20, 1, 1), chunks=(20, 500, 500))

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("quadratic-means", quadratic_means, (_FIELDS,) * 2),
        Workload("haversine", haversine, (_FIELDS,) * 4),
        Workload("z-score", z_score, (_FIELDS,)),
        Workload("correlation", correlation, (_FIELDS,) * 2),
        Workload("summary", summary, (_FIELDS,)),
        Workload("differences", differences, (_FIELDS,)),
        Workload("small-chunks", scaled_sum, (Layout(grid=(40, 40), chunks=(100, 100)),) * 2),
        Workload("matmul", matmul, (Layout(grid=(3, 3), chunks=(2000, 2000)),) * 2),
        Workload("climatology", climatology, (_FIELDS,), opened_by_xarray=True),
        Workload("stencil", stencil, (_FIELDS,)),
    )
}
