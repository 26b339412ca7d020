"""The `size` of a lazy array, which is a number to NumPy and a method to torch."""

import math
from typing import Any

import numpy as np
import torch


class Size(int):
    """NumPy's `x.size`, which can also be called as torch's `x.size(0)` is."""

    shape_of_array: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Size":
        size = cls(math.prod(shape))
        size.shape_of_array = shape
        return size

    def __call__(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape_of_array) if dim is None else self.shape_of_array[dim]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy takes a subclass of int for int64, so float32 / size would be float64."""
        return getattr(ufunc, method)(*map(as_plain, args), **kwargs)

    def __reduce__(self) -> Any:
        return int, (int(self),)


def as_plain(value: Any) -> Any:
    return int(value) if isinstance(value, Size) else value
