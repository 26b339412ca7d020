"""What a dataset's samples are: the arrays that make them up, and the rows at which they start."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.pytorch.arguments import as_lazy_arrays, lazy_arrays
from torchcubed.lazy.pytorch.labels import is_labelled
from torchcubed.lazy.shapes.broadcasting import broadcast_to

_NAME = "ArrayDataset"
Starts = range | np.ndarray


class Structure:
    """Which arguments were dicts or Datasets, and their keys."""

    def __init__(self, given: Sequence[Any]) -> None:
        self._keys = [list(each) if isinstance(each, Mapping) else None for each in given]

    def filled(self, values: Sequence[Any]) -> Any:
        """A value for each array, arranged as the arrays were given."""
        if not any(self._keys):
            return tuple(values)
        left = iter(values)
        parts = [dict(zip(keys, left, strict=False)) if keys else next(left) for keys in self._keys]
        return parts[0] if len(parts) == 1 else tuple(parts)


def arrays_of(given: Sequence[Any], cut: int) -> list[Lazy]:
    """The arrays among the arguments, with rows first. Patches are of the last `cut` axes."""
    entries: list[tuple[Any, bool]] = []  # an array, and whether it is the same for all rows
    for each in given:
        if not isinstance(each, Mapping):
            entries.append((each, False))
        elif not each:
            raise ValueError(f"{_NAME} was given a {type(each).__name__} with no arrays in it")
        elif isinstance(each, getattr(sys.modules.get("xarray"), "Dataset", ())):
            entries += _variables_of(each)
        else:
            entries += [(x, False) for x in each.values()]
    with_rows = [x for x, lacks_rows in entries if not lacks_rows]
    # Rows are paired by position, and their labels may differ, as in `x[:-1], x[1:]`.
    arrays = lazy_arrays(_NAME, [type(x)(x.variable) if is_labelled(x) else x for x in with_rows])
    _check_order(with_rows)
    _check_space([x for x, _ in entries], cut)
    first, rows = arrays[0], min(chunk_shape(x)[0] for x in arrays)
    for number, (x, lacks_rows) in enumerate(entries):
        if lacks_rows:
            _, row = as_lazy_arrays(_NAME, [first, x])  # with the Spec of the others
            chunks = rows, *chunk_shape(row)
            arrays.insert(number, broadcast_to(row, (first.shape[0], *x.shape), chunks=chunks))
    return arrays


def _variables_of(dataset: Any) -> list[tuple[Any, bool]]:
    """The rows lie along the first dimension of the variable that has the most."""
    largest = max(dataset.values(), key=lambda x: x.ndim)
    if not largest.ndim:
        raise ValueError(f"{_NAME} was given a Dataset whose variables have no dimensions")
    dim = largest.dims[0]
    for name, x in dataset.items():
        if x.dtype.kind in "mM":
            raise TypeError(
                f"{_NAME} was given the variable {name!r} of {x.dtype}, which no tensor can hold: "
                f"convert it with astype, or leave it out with drop_vars({name!r})"
            )
        if dim in x.dims[1:]:
            raise ValueError(
                f"{_NAME} takes rows along the first dimension, which is {dim!r} in "
                f"{largest.name!r} and {x.dims[0]!r} in {name!r}: transpose the Dataset, so that "
                "the dimension of the rows comes first"
            )
    return [(x, dim not in x.dims) for x in dataset.values()]


def _check_order(arrays: Sequence[Any]) -> None:
    """The same labels in another order are a mistake, which pairing by position would hide."""
    indexes = [x.indexes[x.dims[0]] for x in arrays if is_labelled(x) and x.dims[0] in x.indexes]
    for each in indexes[1:]:
        if not each.equals(indexes[0]) and set(each) == set(indexes[0]):
            raise ValueError(
                f"{_NAME} pairs rows by position, and was given arrays with the same labels along "
                f"{each.name!r} in different orders: use xarray.align or sortby"
            )


def _check_space(arrays: Sequence[Any], cut: int) -> None:
    """On a square grid, the shapes would not show that one array is transposed."""
    spaces = {x.dims[-cut:] for x in arrays if cut and is_labelled(x)}
    if len(spaces) > len(set(map(frozenset, spaces))):
        raise ValueError(
            f"{_NAME} cuts patches by position, and was given arrays whose last dimensions are in "
            f"different orders, {sorted(spaces, key=str)}: transpose them to one order"
        )


def starts_of(count: int, rows: Any, window: int, stride: int) -> Starts:
    """The first row of each window, in the order of `rows`. No window has a row outside those."""
    chosen = _chosen_rows(count, rows)
    if window == 1:
        return chosen[::stride]
    if isinstance(chosen, range):
        starts: Starts = range(chosen.start, chosen.stop - window + 1, stride)
    else:
        distinct = np.unique(chosen)
        runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
        firsts = [run[: max(len(run) - window + 1, 0) : stride] for run in runs]
        starts = chosen[np.isin(chosen, np.concatenate(firsts))]
    if not len(starts):
        among = f"the arrays have only {count}" if rows is None else "`rows` has no such run"
        raise ValueError(f"window={window} needs that many consecutive rows, and {among}")
    return starts


def _chosen_rows(count: int, rows: Any) -> Starts:
    """A range has a step of one, and takes no memory however many rows there are."""
    if rows is None or isinstance(rows, slice):
        with suppress(TypeError):  # a slice of labels is refused below
            rows = range(count)[rows or slice(None)]
    if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= count:
        return rows
    chosen = np.asarray(rows)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise TypeError(
            f"rows must be positions, a slice of them or a mask, not {chosen.dtype} of shape "
            f"{chosen.shape}. To choose by labels, use sel on the arrays"
        )
    if chosen.dtype == bool:
        if len(chosen) != count:
            raise ValueError(f"rows is a mask of {len(chosen)}, and the arrays have {count} rows")
        return np.flatnonzero(chosen)
    if len(outside := chosen[(chosen < -count) | (chosen >= count)]):
        raise IndexError(f"rows has {outside[0]}, and the arrays have {count} rows")
    return chosen.astype(np.int64) % max(count, 1)
