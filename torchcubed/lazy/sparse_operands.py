"""The sparse arrays of `sparse`, SciPy and torch in one form, without importing the first two."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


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
    return isinstance(x, Sparse) or is_sparse_class(type(x)) or bool(is_scipys and is_scipys(x))


def as_sparse(x: Any) -> Sparse:
    if isinstance(x, Sparse):
        return x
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
