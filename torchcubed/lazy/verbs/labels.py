"""DataArrays in and out, with the coordinates that still apply. It imports no xarray."""

import sys
from collections.abc import Sequence
from typing import Any

from torchcubed.lazy.build import Lazy, Shape
from torchcubed.models.results import Path

# For each axis of a result, the axis of the input that it stands for, or None for a new one.
Origins = Sequence[int | None]


def is_labelled(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("xarray"), "DataArray", ()))


def check_aligned(name: str, arrays: Sequence[Any]) -> None:
    """Rows are paired by position, so they must have the same labels."""
    found = [x for x in arrays if is_labelled(x)]
    dims = list(dict.fromkeys(x.dims[0] for x in found))
    if len(dims) > 1:
        raise ValueError(f"{name} needs the same first dimension in each array, not {dims}")
    indexes = [x.indexes[dims[0]] for x in found if dims[0] in x.indexes]
    if not all(indexes[0].equals(each) for each in indexes[1:]):
        raise ValueError(
            f"{name} was given arrays with different labels along {dims[0]!r}: use xarray.align"
        )


def origins_by_length(given: Shape, made: Shape) -> Origins:
    """The first axis stays, and so do those whose place and length do."""
    if len(given) == len(made):
        return [axis if n == given[axis] else None for axis, n in enumerate(made)]
    shared, origins = min(len(given), len(made)) - 1, list[int | None]([0] + [None] * len(made[1:]))
    # One equal length may be chance, as for ten classes of an image that is ten pixels wide.
    if shared > 1 and given[-shared:] == made[-shared:]:
        origins[-shared:] = range(len(given) - shared, len(given))
    return origins


def labelled(y: Lazy, arrays: Sequence[Any], origins: Origins, path: Path, new_dim: str) -> Any:
    """A DataArray if one of `arrays` is. `origins` are axes of the first such."""
    found = [x for x in arrays if is_labelled(x)]
    if not found:
        return y
    first, dims = found[0], []
    for axis, origin in enumerate(origins):
        dim = new_dim.format(axis) if origin is None else first.dims[origin]
        while origin is None and (dim in first.dims or dim in first.coords):
            dim += "_"
        dims.append(dim)
    result = type(first)(y, dims=dims)
    result.name = path[-1] if path and isinstance(path[-1], str) else None
    for x in reversed(found):
        kept = set(dims) if x is first else {dims[0]}
        gone = [name for name, each in x.coords.items() if not kept.issuperset(each.dims)]
        result = result.assign_coords(x.drop_vars(gone).coords)
    return result
