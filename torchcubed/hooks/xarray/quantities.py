"""pint's quantities around lazy arrays. pint converts the units, and calls NumPy on our arrays."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from xarray.namedarray.daskmanager import DaskManager

from torchcubed import lazy
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import is_ours


def is_quantity(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("pint"), "Quantity", ()))


def magnitude_of(x: Any) -> Any:
    return x.magnitude if is_quantity(x) else x


def wraps_ours(x: Any) -> bool:
    return is_quantity(x) and is_ours(x.magnitude)


@hook("xarray.core.duck_array_ops:sum_where", "data, axis, dtype, where")
def sum_where(
    original: Callable[..., Any], data: Any, axis: Any = None, dtype: Any = None, where: Any = None
) -> Any:
    """xarray would fill in an array of zeros with no units, which pint computes to check it."""
    if wraps_ours(data) and where is not None:
        filled = lazy.where(where, data.dtype.type(0), data.magnitude)
        data, where = in_units_of(data, filled), None
    return original(data, axis, dtype, where)


class QuantityManager(DaskManager):
    """Has our manager compute the magnitudes. For the rest, quantities are Dask's."""

    def __init__(self, ours: Any) -> None:
        super().__init__()
        self._ours = ours

    def is_chunked_array(self, data: Any) -> bool:
        return bool(self._ours.is_chunked_array(magnitude_of(data)))

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _with_units(self._ours.compute, data, options)

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return _with_units(self._ours.persist, data, options)


def _with_units(method: Callable[..., Any], data: Sequence[Any], options: Any) -> tuple[Any, ...]:
    return tuple(map(in_units_of, data, method(*map(magnitude_of, data), **options)))


def in_units_of(x: Any, magnitude: Any) -> Any:
    return type(x)(magnitude, x.units) if is_quantity(x) else magnitude
