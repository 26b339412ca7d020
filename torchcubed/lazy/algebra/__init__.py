"""Products, linear algebra and Fourier transforms."""

from torchcubed.lazy.algebra import fft, linalg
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
    "matmul",
    "outer",
    "polyfit",
    "polyval",
    "tensordot",
    "vdot",
    "vecdot",
]
