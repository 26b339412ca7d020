"""torch's functions on lazy arrays, with torch's meanings and dtypes.

An operator is the exception: with a tensor on either side it promotes as NumPy's does.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from torchcubed import array_api, lazy
from torchcubed.array_api.array import Array
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import CoreArray
from torchcubed.devices.torch_internals import tree_map_only
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.binding import Function, bound
from torchcubed.lazy.dispatch.results import computed, lazies_in, warn_if_large
from torchcubed.lazy.elements.applying import mapped
from torchcubed.lazy.operands import as_lazy, as_operand, spec_of
from torchcubed.lazy.torch_forms.functions import FUNCTIONS
from torchcubed.lazy.torch_forms.kernels import torch_dtype, zeros
from torchcubed.lazy.torch_forms.layers import LAYERS
from torchcubed.lazy.torch_forms.shapes import SHAPES
from torchcubed.lazy.write_through import write

_FORMS = FUNCTIONS | SHAPES
INSTEAD = "torchcubed.map_tiles for an image or torchcubed.map_batches for rows"
_ARRAYS = (CoreArray, Array, torch.Tensor, np.ndarray)
# `Tensor`'s operators, by the names under which they reach `__torch_function__`.
_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "truediv": "divide"},
    **{"floordiv": "floor_divide", "remainder": "remainder", "mod": "remainder", "pow": "pow"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul"},
}
# Elementwise, although some versions of torch do not tag them so.
_UNTAGGED = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh celu clip divide elu fix
    floor_divide gelu greater greater_equal hardshrink hardsigmoid hardswish hardtanh heaviside
    isclose isfinite isreal leaky_relu less less_equal log_sigmoid mish multiply negative not_equal
    real imag relu6 selu silu softplus softshrink softsign special_erf special_erfc special_erfinv
    special_expit special_expm1 special_gammaln special_digamma special_log1p special_logit
    special_ndtr special_sinc special_xlogy subtract tanhshrink complex polar masked_fill threshold
    _threshold
"""
# Tagged as elementwise, but random or with one result for a whole tensor.
_MISTAGGED = ("equal", "rrelu", "max", "min")


def call_torch(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name, given = getattr(function, "__name__", ""), dict(kwargs)
    is_method = getattr(torch.Tensor, name, None) is function
    module = getattr(function, "__module__", None) or ""
    is_underscored = name.endswith("_") and not name.endswith("__")
    writes = (is_underscored or given.pop("inplace", False)) and args
    is_written = bool(writes) and isinstance(args[0], CoreArray)
    out = given.pop("out", None)
    if (is_method or module.partition(".")[0] == "torch") and out is None:
        operator = name.removeprefix("__").removesuffix("__")
        is_operator = is_method and operator in _OPERATORS and len(args) == 2 and not given
        if is_operator:
            return getattr(lazy, _OPERATORS[operator])(*args)
        pure = _out_of_place(name) if is_underscored else function
        if pure and (is_written or not writes):
            result = _lazy_result(pure, args, given)
            if result is not NotImplemented:
                return _written(name, args[0], result) if is_written else result
    if is_written or isinstance(out, CoreArray):
        raise TypeError(f"torch's {name} cannot write to a lazy array: use its result instead")
    warn_if_large(f"torch's {name or type(function).__name__}", (args, kwargs), INSTEAD)
    values, keywords = computed((args, kwargs))
    result = function(*values, **keywords)
    if getattr(F, name, None) is not function:
        return result
    # The rest of a model needs torch's methods, such as `transpose(0, 1)`, which a result lacks.
    return tree_map_only(Array, partial(as_lazy, spec=spec_of(*lazies_in((args, kwargs)))), result)


def has_lazy_form(name: str) -> bool:
    return name in _FORMS or _is_pointwise(name)


def _out_of_place(name: str) -> Function | None:
    found = (getattr(owner, name[:-1], None) for owner in (torch, F, torch.Tensor))
    return next(filter(callable, found), None)


def _lazy_result(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")  # a scripted method has none
    is_binary = name in ("max", "min") and len(args) == 2 and isinstance(args[1], _ARRAYS)
    # `torch.embedding` and others have a layer's name, and another order of arguments.
    form = LAYERS.get(name) if getattr(F, name, None) is function else None
    if (form := form or _FORMS.get(name)) and not is_binary:
        call = bound(form, args, _in_torchs_words(kwargs))
        return call() if call else NotImplemented
    if is_binary or (_is_pointwise(name) and (name != "where" or len(args) + len(kwargs) == 3)):
        return _pointwise(name, function, args, kwargs)
    return NotImplemented


def _written(name: str, x: Lazy, result: Lazy) -> Lazy:
    if result.shape != x.shape or not torch.can_cast(torch_dtype(result), torch_dtype(x)):
        raise RuntimeError(
            f"torch's {name} cannot write {result.dtype} of shape {result.shape} to a lazy array "
            f"with {x.dtype} of shape {x.shape}: use the function that returns a new array"
        )
    if result is not x:
        write(x, result.astype(x.dtype, copy=False))
    return x


def _in_torchs_words(kwargs: dict[str, Any]) -> dict[str, Any]:
    words = {"axis": "dim", "keepdims": "keepdim"}
    return {words.get(name, name): value for name, value in kwargs.items()}


@cache
def _is_pointwise(name: str) -> bool:
    if name in _UNTAGGED.split():
        return True
    if not name or name.endswith("_") or name in _MISTAGGED or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())


def _pointwise(name: str, function: Function, args: Any, kwargs: dict[str, Any]) -> Lazy:
    given = dict(enumerate(args)) | kwargs
    arrays = {key: as_operand(x) for key, x in given.items() if isinstance(x, _ARRAYS)}
    others = tuple((key, x) for key, x in given.items() if key not in arrays)
    apply = partial(_with_arguments, function, tuple(arrays), others)
    # Tiny tensors, from which torch gives its dtypes and its errors.
    example = apply(*(zeros([1] * x.ndim, x).fill_(1) for x in arrays.values()))
    several = isinstance(example, tuple)
    dtype = [any_dtype(each.dtype) for each in example] if several else any_dtype(example.dtype)
    result = mapped(name, apply, list(arrays.values()), dtype, temporaries=1)
    return type(example)(result) if several else result


def _with_arguments(function: Function, keys: tuple[Any, ...], others: Any, *chunks: Any) -> Any:
    chunks = tuple(array_api.asarray(x) if isinstance(x, np.ndarray) else x for x in chunks)
    given = dict(others) | dict(zip(keys, chunks, strict=True))
    positional = [given.pop(index) for index in range(len(given)) if index in given]
    if isinstance(chunks[0], torch.Tensor):
        return function(*positional, **given)
    # Directly, because a method of Tensor refuses anything else as its first argument.
    return Array.__torch_function__(function, (Array,), positional, given)  # type: ignore[attr-defined]
