"""Scans and windows: the functions whose elements depend on their neighbours along an axis."""

from torchcubed.lazy.windows.coarsening import coarsen
from torchcubed.lazy.windows.differences import diff, ediff1d, gradient
from torchcubed.lazy.windows.fills import push
from torchcubed.lazy.windows.interpolation import interp, interpolate
from torchcubed.lazy.windows.moving import convolve, correlate, rolling, sliding_window_view
from torchcubed.lazy.windows.overlap import map_overlap
from torchcubed.lazy.windows.padding import pad
from torchcubed.lazy.windows.scans import (
    accumulate,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    nancumprod,
    nancumsum,
    unwrap,
)

__all__ = [
    "accumulate",
    "coarsen",
    "convolve",
    "correlate",
    "cumprod",
    "cumsum",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "ediff1d",
    "gradient",
    "interp",
    "interpolate",
    "map_overlap",
    "nancumprod",
    "nancumsum",
    "pad",
    "push",
    "rolling",
    "sliding_window_view",
    "unwrap",
]
