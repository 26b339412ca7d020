"""Making lazy arrays of whatever a user passes as an operand."""

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torchcubed import array_api
from torchcubed._task import running
from torchcubed.array_api.array import Array
from torchcubed.compat.internals import (
    CoreArray,
    Spec,
    check_array_specs,
    config,
    cubed_asarray,
    cubed_from_array,
    spec_from_config,
)
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.build import Lazy, Shape, fitted_chunks
from torchcubed.lazy.dask.recognising import adopted, is_dasks
from torchcubed.lazy.source_copies import kept
from torchcubed.lazy.sparse_operands import is_sparse
from torchcubed.plan.options import options_of

# Cubed keeps an array up to this size inside the plan.
_LARGEST_INLINE = 10**6
# A task holds several chunks, and beyond this size the cores have too few to share.
_CHUNKS_IN_A_TASK, _LARGEST_CHUNK = 16, 32 << 20
# For a Python object or a string of any length, whose dtype counts only a pointer.
_LIKELY_OBJECT_BYTES = 512
# By the id of a configured Spec: that Spec, which keeps the id in use, and its twin.
_TWINS: dict[int, tuple[Spec, Spec]] = {}


def spec_of(*operands: Any) -> Spec:
    """The Spec that the lazy ones among the operands share, or else the configured one."""
    arrays = [x for x in operands if isinstance(x, CoreArray)]
    return check_array_specs(arrays) if arrays else unchosen_spec()


def configured_spec() -> Spec:
    return spec_from_config(config)


def unchosen_spec() -> Spec:
    """The Spec of what `torchcubed.lazy` makes with none: the configured one, for torchcubed."""
    spec: Any = configured_spec()
    if options_of(spec):
        return spec
    settings = {"spec": config.get("spec") | {"array_namespace": "torchcubed"}}
    spec = spec_from_config(SimpleNamespace(config=settings))
    if id(spec) not in _TWINS:
        twin = copy.copy(spec)
        twin._is_unchosen = True
        _TWINS[id(spec)] = spec, twin
    return _TWINS[id(spec)][1]


def is_unchosen(spec: Spec) -> bool:
    """Whether nobody asked for this Spec, so that its arrays take the one that they meet."""
    return hasattr(spec, "_is_unchosen") or spec is configured_spec()


def host_values(data: Any) -> Any:
    """A tensor or a `torchcubed.Array` as NumPy's array, which any worker can unpickle."""
    if not isinstance(data, torch.Tensor | Array):
        return data
    with running(None):
        return np.asarray(array_api.asarray(data))


def on_host(data: Any) -> Any:
    """The same for NumPy or Zarr to work on. They lack bfloat16, which float32 holds exactly."""
    host = host_values(data)
    return host.astype(np.float32) if host is not data and host.dtype == bfloat16 else host


def dense_values(x: Any) -> np.ndarray:
    if is_sparse(x):
        raise TypeError(
            "a sparse array can meet a lazy one only in dot, matmul, tensordot, inner or einsum. "
            "For anything else, make it dense first"
        )
    return np.asarray(host_values(x))


def as_lazy(x: Any, spec: Spec, chunks: Sequence[int] | None = None) -> Lazy:
    """A lazy array as it is, or one that holds a copy of the values of anything else."""
    if isinstance(x, CoreArray):
        return x
    if is_dasks(x):
        return adopted(x, spec)
    values = dense_values(x)
    if chunks is None:
        chunks = default_chunks(values.shape, values.dtype, spec)
    chunks = fitted_chunks(chunks, values.shape)
    if values.nbytes <= _LARGEST_INLINE:
        return cubed_asarray(kept(values, spec, in_memory=True), chunks=chunks, spec=spec)
    return cubed_from_array(kept(values, spec), chunks=chunks, spec=spec)


def as_operand(x: Any) -> Any:
    """A lazy array or NumPy's. The latter gets its chunks from the lazy arrays that it meets."""
    if is_dasks(x):
        return adopted(x, unchosen_spec())
    return x if isinstance(x, CoreArray) else dense_values(x)


def lazy_of(x: Any, *others: Any) -> Lazy:
    """`as_lazy`, with the Spec of whichever operands of the call are lazy."""
    return as_lazy(x, spec_of(x, *others))


def default_chunks(shape: Shape, dtype: Any, spec: Spec) -> Shape:
    return shrunk(shape, default_chunk_bytes(spec) // likely_itemsize(dtype))


def default_chunk_bytes(spec: Spec) -> int:
    return int(min((spec.allowed_mem - spec.reserved_mem) // _CHUNKS_IN_A_TASK, _LARGEST_CHUNK))


def likely_itemsize(dtype: Any) -> int:
    """The bytes to allow for an element when choosing how large a chunk may grow."""
    dtype = np.dtype(dtype)
    return max(dtype.itemsize, _LIKELY_OBJECT_BYTES if dtype.hasobject else 1)


def shrunk(chunks: Sequence[int], elements: int, keep: Sequence[int] = ()) -> Shape:
    """Chunk lengths cut to hold at most so many elements, outer axes first, except those to `keep`.

    Each cut length is about an equal share of the old one.
    """
    lengths = [max(1, int(length)) for length in chunks]
    for axis, length in enumerate(lengths):
        if axis not in keep:
            across = int(np.prod(lengths, dtype=object)) // length
            pieces = -(-length // max(1, elements // across))
            lengths[axis] = -(-length // pieces)
    return tuple(lengths)
