"""The sparse arrays of `sparse`, SciPy and torch in one form, without importing the first two."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# An attribute of the lazy array that is made of a Dask array with sparse chunks. Its value is the
# sparse array that Dask only cuts up, or None if Dask computes the chunks.
FROM_SPARSE = "_from_sparse"


class SparseResult(TypeError):
    """A user's function returned a sparse array, which a chunk cannot be."""


@dataclass(frozen=True, eq=False)
class Sparse:
    """Entries in any order. Those at one position add up."""

    shape: tuple[int, ...]
    coords: tuple[np.ndarray, ...]  # for each axis, the index of each entry
    values: np.ndarray

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype


def is_sparse_class(kind: type) -> bool:
    """Whether it is one of the `sparse` package, whose arrays take part in NumPy's protocols."""
    return issubclass(kind, getattr(sys.modules.get("sparse"), "SparseArray", ()))


def is_sparse(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return x.layout is not torch.strided
    is_scipys = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    is_ours = isinstance(x, Sparse) or FROM_SPARSE in getattr(x, "__dict__", ())
    return is_ours or is_sparse_class(type(x)) or bool(is_scipys and is_scipys(x))


def densified(x: Any) -> np.ndarray:
    """The values of an array of `sparse` or SciPy."""
    return np.asarray(x.todense())


def as_sparse(x: Any) -> Any:
    """A `Sparse`, or else a lazy array in which a zero stands for no entry."""
    if isinstance(x, Sparse) or (wrapped := getattr(x, FROM_SPARSE, x)) is None:
        return x
    x = wrapped
    if isinstance(x, torch.Tensor):
        x = x.detach().cpu().to_sparse_coo()
        if x.dense_dim():
            raise TypeError("a sparse tensor must be sparse along every axis: use to_sparse()")
        x = x.coalesce()
        return Sparse(tuple(x.shape), tuple(x.indices().numpy()), x.values().numpy())
    if getattr(x, "fill_value", 0) != 0:
        raise ValueError(
            f"a sparse operand's fill_value must be 0, not {x.fill_value}: if that is NaN, call "
            "fillna(0) or numpy.nan_to_num first"
        )
    x = x.asformat("coo")
    coords = x.coords if hasattr(x, "coords") else (x.row, x.col)
    return Sparse(tuple(x.shape), tuple(coords), x.data)
