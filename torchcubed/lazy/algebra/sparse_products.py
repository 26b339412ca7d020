"""The product of a dense operand and a sparse one, which is never made dense.

The sparse one becomes a matrix in compressed rows, from the axes that the two share to the axes of
the result that it has. The three vectors of that matrix are operands like any other, so they are
counted against the memory bound and reach the device in the usual way.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import torchcubed.lazy as lazy
from torchcubed import array_api
from torchcubed.array_api.array import node_of, wrap
from torchcubed.array_api.operands import computed
from torchcubed.devices.quiet import ignoring_warnings
from torchcubed.lazy.algebra.cores import along_cores
from torchcubed.lazy.build import Shape
from torchcubed.lazy.fitting import Lengths, Names
from torchcubed.lazy.sparse_operands import Sparse

Term = tuple[Any, tuple[Hashable, ...]]
_BYTES_TO_SORT_AN_ENTRY = 96


def sparse_product(
    label: str, dense: Term, sparse: Term, needed: Names, lengths: Lengths, dtype: np.dtype[Any]
) -> Term:
    """Multiply a lazy array by what `as_sparse` gives, and sum over the axes not `needed`."""
    if dtype.kind not in "biufc":
        raise TypeError(f"{label} with a sparse operand takes numbers, not {dtype}")
    x, names = dense
    stretched = tuple(a for a, name in enumerate(names) if x.shape[a] != lengths[name])
    x = lazy.squeeze(x, stretched)
    names = tuple(name for axis, name in enumerate(names) if axis not in stretched)
    weights, labels = sparse
    if len(set(zip(labels, weights.shape, strict=True))) > len(set(labels)):
        raise ValueError(f"{label}: a repeated subscript has different lengths in {weights.shape}")
    own = {n: size for n, size in zip(labels, weights.shape, strict=True) if size == lengths[n]}
    shared = [name for name in names if name in own]
    lanes = [name for name in names if name not in own]
    made = [name for name in own if name in needed]
    shape = tuple(lengths[name] for name in made)
    is_known = isinstance(weights, Sparse)
    if not x.size or (is_known and not weights.values.size):
        zeros = lazy.zeros((*(lengths[name] for name in lanes), *shape), dtype, spec=x.spec)
        return zeros, (*lanes, *made)
    work = np.promote_types(dtype, "float32") if dtype.kind in "fc" else np.dtype("int64")
    matrix_of = partial(_matrix, labels, own, made, shared, dtype, work)
    function = partial(_multiplied, len(shared), shape, dtype)
    matrix: list[Any]
    if is_known:
        matrix = list(zip(matrix_of(weights), (["starts"], ["entries"], ["entries"]), strict=True))
    else:
        matrix = [(weights, _numbered("weights", labels))]
        function = partial(_without_zeros, matrix_of, function)
    (result,) = along_cores(
        label,
        function,
        [
            (lazy.transpose(x, list(map(names.index, lanes + shared))), _numbered("in", shared)),
            *matrix,
        ],
        [(_numbered("out", made), dtype)],
        sizes=dict(zip(_numbered("out", made), shape, strict=True)),
        scratch=2 * work.itemsize,
        extra_bytes=0 if is_known else _BYTES_TO_SORT_AN_ENTRY * weights.size,
    )
    return result, (*lanes, *made)


def _numbered(side: str, names: Names) -> list[Hashable]:
    return [(side, index) for index in range(len(names))]


def _matrix(
    names: Names,
    lengths: Lengths,
    made: Names,
    shared: Names,
    dtype: np.dtype[Any],
    work: np.dtype[Any],
    x: Sparse,
) -> Sequence[np.ndarray]:
    """The three vectors of the compressed rows. `lengths` lacks the axes that are broadcast."""
    coords: dict[Hashable, np.ndarray] = {}
    on_diagonal = np.ones(x.values.size, bool)
    for name, along in zip(names, x.coords, strict=True):
        if name in lengths:
            on_diagonal &= coords.setdefault(name, along) == along
    coords = {name: along[on_diagonal] for name, along in coords.items()}
    values = x.values[on_diagonal].astype(dtype).astype(work)
    rows, columns = (_flat(coords, each, lengths, values.size) for each in (made, shared))
    return _compressed(rows, columns, values, math.prod(lengths[name] for name in made))


def _without_zeros(matrix_of: Any, multiplied: Any, chunk: Any, weights: Any) -> Any:
    """The product with weights that came as a dense chunk, whose zeros must not spread NaN."""
    weights = np.asarray(weights)
    matrix = matrix_of(Sparse(weights.shape, np.nonzero(weights), weights[weights != 0]))
    return multiplied(chunk, *map(array_api.asarray, matrix))


def _flat(coords: dict[Hashable, np.ndarray], names: Names, lengths: Lengths, count: int) -> Any:
    flat = np.zeros(count, np.int64)
    for name in names:
        flat = flat * lengths[name] + coords[name].astype(np.int64)
    return flat


def _compressed(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, height: int
) -> Sequence[np.ndarray]:
    """Where each row starts, and the entries' columns and values. torch needs them distinct."""
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    firsts = np.flatnonzero(np.diff(rows, prepend=-1) | np.diff(columns, prepend=-1))
    starts = np.searchsorted(rows[firsts], np.arange(height + 1))
    return starts, columns[firsts], np.add.reduceat(values[order], firsts)


def _multiplied(depth: int, shape: Shape, dtype: np.dtype[Any], chunk: Any, *matrix: Any) -> Any:
    lanes, work = chunk.shape[: chunk.ndim - depth], matrix[-1].dtype
    rows = array_api.reshape(chunk.astype(dtype).astype(work), (math.prod(lanes), -1))
    product = computed("sparse.mm", _on_torch, list(map(node_of, (rows, *matrix))), work)
    return array_api.reshape(wrap(product), lanes + shape).astype(dtype)


def _on_torch(rows: torch.Tensor, *vectors: torch.Tensor) -> torch.Tensor:
    starts, columns, values = (each.contiguous() for each in vectors)
    size = len(starts) - 1, rows.shape[1]
    with ignoring_warnings():  # torch calls its compressed layouts a beta
        matrix = torch.sparse_csr_tensor(
            starts, columns, values, size, device=rows.device, check_invariants=False
        )
        if values.dtype == torch.int64:  # only this layout has a product of integers
            matrix = matrix.to_sparse_coo()
        return torch.mm(matrix, rows.T.contiguous()).T
