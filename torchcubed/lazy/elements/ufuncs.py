"""Every elementwise ufunc of NumPy as a lazy function, under its own names and the standard's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.operands import any_dtype
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.elements.applying import elementwise, mapped, prepare, result_dtypes
from torchcubed.plan.declared import Traits

# Another library's ufunc runs on a NumPy copy of each chunk, which is too slow to do twice.
_FOREIGN = Traits(pure=True, pointwise=True)


def is_numpys(ufunc: np.ufunc) -> bool:
    return vars(np).get(ufunc.__name__) is ufunc


def apply_ufunc(ufunc: np.ufunc, *operands: Any, dtype: Any = None, **options: Any) -> Lazy:
    """An elementwise ufunc of any library. With several outputs it gives a tuple."""
    if dtype is not None:
        options["dtype"] = any_dtype(dtype)
    if is_numpys(ufunc):
        return elementwise(ufunc.__name__, ufunc, *operands, **options)
    function, prepared = partial(ufunc, **options), prepare(operands)
    dtypes = result_dtypes(function, prepared)
    return mapped(ufunc.__name__, function, prepared, dtypes, _FOREIGN, temporaries=1)


def _lazy_form(name: str, ufunc: np.ufunc) -> Callable[..., Lazy]:
    def unary(x: Any, /, *, dtype: Any = None) -> Lazy:
        return apply_ufunc(ufunc, x, dtype=dtype)

    def binary(x1: Any, x2: Any, /, *, dtype: Any = None) -> Lazy:
        return apply_ufunc(ufunc, x1, x2, dtype=dtype)

    function = unary if ufunc.nin == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__module__ = "torchcubed.lazy"
    dtype = "datetime64[s]" if name == "isnat" else "int32"
    function.__doc__ = f"""`numpy.{name}` of lazy arrays, with NumPy's broadcasting and dtypes.

    >>> x = cubed.ones(4, dtype="{dtype}", chunks=2, spec=spec)
    >>> torchcubed.lazy.{name}({", ".join("x" * ufunc.nin)}){"[0]" * (ufunc.nout > 1)}.chunks
    ((2, 2),)
    """
    return function


FUNCTIONS = {
    name: _lazy_form(name, ufunc)
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and not name.startswith("_")
}
