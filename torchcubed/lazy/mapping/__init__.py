"""Mapping a user's function over chunks, vectors or matrices."""

from torchcubed.lazy.mapping.blocks import map_blocks
from torchcubed.lazy.mapping.gufuncs import apply_along_axis, apply_gufunc

__all__ = ["apply_along_axis", "apply_gufunc", "map_blocks"]
