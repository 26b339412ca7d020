"""Products, linear algebra, Fourier transforms and generalised ufuncs."""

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

__all__ = [
    "apply_along_axis",
    "apply_gufunc",
    "cross",
    "dot",
    "einsum",
    "inner",
    "kron",
    "map_blocks",
    "matmul",
    "outer",
    "tensordot",
    "vdot",
    "vecdot",
]
