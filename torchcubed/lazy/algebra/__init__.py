"""Products, linear algebra, Fourier transforms and generalised ufuncs."""

from torchcubed.lazy.algebra import fft, linalg
from torchcubed.lazy.algebra.blocks import map_blocks
from torchcubed.lazy.algebra.gufuncs import apply_along_axis, apply_gufunc
from torchcubed.lazy.algebra.products import (
    cross,
    dot,
    einsum,
    inner,
    kron,
    matmul,
    outer,
    tensordot,
    vdot,
    vecdot,
)
from torchcubed.lazy.algebra.regression import least_squares
from torchcubed.lazy.algebra.statistics import corrcoef, cov, polyfit, polyval

__all__ = [
    "apply_along_axis",
    "apply_gufunc",
    "corrcoef",
    "cov",
    "cross",
    "dot",
    "einsum",
    "fft",
    "inner",
    "kron",
    "least_squares",
    "linalg",
    "map_blocks",
    "matmul",
    "outer",
    "polyfit",
    "polyval",
    "tensordot",
    "vdot",
    "vecdot",
]
