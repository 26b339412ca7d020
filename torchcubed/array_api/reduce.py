"""Reductions of nodes."""

import numpy as np
import torch

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.operands import Axis, DType, axes_of, cast, held_dtype, scalar
from torchcubed.array_api.views import Rearrange, constant_of
from torchcubed.kernels import record
from torchcubed.kernels.node import Node
from torchcubed.kernels.operations import reduction_operation
from torchcubed.kernels.operations.families import families

_IDENTITIES = {"add": 0, "multiply": 1}


def reduce(name: str, node: Node, axes: tuple[int, ...]) -> Node:
    """Reduce `axes` to length one by "add", "multiply", "maximum" or "minimum"."""
    if 0 in node.shape:
        if name not in _IDENTITIES and any(node.shape[axis] == 0 for axis in axes):
            raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
        return record.broadcast(scalar(_IDENTITIES.get(name, 0), node.dtype, node.device), shape)
    wide = cast(node, working_dtype(node.dtype)) if name in _IDENTITIES else node
    return cast(record.reduce(reduction_operation(name, wide.dtype), wide, axes), node.dtype)


def stored_range(node: Node) -> tuple[int, int]:
    """The least and the greatest of some integers as they are stored, for checking them."""
    if (known := constant_of(node)) is not None:
        return known.item(), known.item()
    lowest, highest = record.run_now("aminmax", torch.aminmax, [node], computes=False)
    return int(lowest), int(highest)


def reduced_axes(axis: Axis, node: Node) -> tuple[int, ...]:
    """Like `axes_of`. NumPy lets a reduction name the first or last axis of a scalar."""
    return () if not node.shape and axis in (0, -1) else axes_of(axis, len(node.shape))


def finished(node: Node, axes: tuple[int, ...], keepdims: bool) -> Array:
    """The result of a reduction over `axes`, which still have length one."""
    if not keepdims:
        node = Rearrange(tuple([a for a in range(len(node.shape)) if a not in axes])).read(node)
    return wrap(node)


def working_dtype(dtype: DType) -> DType:
    """The 16-bit floats accumulate in float32."""
    return np.dtype("float32") if "half" in families(dtype) else dtype


def total_dtype(source: DType, asked: object) -> DType:
    """The dtype of a sum or a product."""
    if asked is not None:
        return held_dtype(asked)
    return held_dtype({"b": "int64", "i": "int64", "u": "uint64"}.get(source.kind, source))
