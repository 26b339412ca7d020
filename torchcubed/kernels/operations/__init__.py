"""The one table of operations on storage tensors: pointwise functions, casts and reductions."""

from torchcubed.kernels.operations.casts import cast_operation
from torchcubed.kernels.operations.pointwise import POINTWISE_NAMES, pointwise_operation
from torchcubed.kernels.operations.reductions import (
    SUM_OF_FEW,
    SUM_OF_SINGLES,
    counting_operation,
    reduction_operation,
)

__all__ = [
    "POINTWISE_NAMES",
    "SUM_OF_FEW",
    "SUM_OF_SINGLES",
    "cast_operation",
    "counting_operation",
    "pointwise_operation",
    "reduction_operation",
]
