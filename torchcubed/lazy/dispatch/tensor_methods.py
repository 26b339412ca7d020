"""The methods of `torch.Tensor` on a lazy array.

Where NumPy or Dask has a method of the same name, a call is theirs unless only torch could mean it:
`x.std(1)` divides by n as NumPy does, and `x.std(dim=1)` by n - 1. After a layer, both are torch's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchcubed.lazy.build import Lazy
from torchcubed.lazy.dispatch.torch_calls import INSTEAD, call_torch, has_lazy_form
from torchcubed.lazy.networks.ambiguity import follows_a_layer, note_ambiguous

Method = Callable[..., Any]

_TORCHS_KEYWORDS = {"descending", "keepdim", "largest", "sorted", "unbiased"}
_TORCHS_KEYWORDS |= {"dim", "dim0", "dim1", "dim2", "start_dim", "end_dim"}
_NEVER_SO = ("is_nested", "requires_grad")
_REDUCTIONS = "all any argmax argmin max mean min prod std sum var"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | np.integer)


def _is_torchs_reduction(x: Lazy, *args: Any) -> bool:
    """NumPy takes no flag, as in `x.var(False)`, and no list or array in place of the axes."""
    has_flag = any(isinstance(each, bool) for each in args[:2])
    return has_flag or any(isinstance(each, list) or getattr(each, "ndim", 0) for each in args[:1])


# For each shared name: whether NumPy would refuse these positional arguments, which torch takes.
SHARED: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(_REDUCTIONS.split(), _is_torchs_reduction),
    **dict.fromkeys(("cumprod", "cumsum", "diagonal", "squeeze"), lambda x, *args: False),
    **dict.fromkeys(("argsort", "sort"), _is_torchs_reduction),
    "flatten": lambda x, *args: any(map(_is_number, args)),
    "repeat": lambda x, *args: len(args) > 2,
    "topk": lambda x, *args: any(isinstance(each, bool) for each in args),
    "transpose": lambda x, *args: len(args) == 2 and x.ndim != 2,
    "view": lambda x, *args: bool(args) and all(map(_is_number, np.ravel(np.array(args[:1], "O")))),
}
# Whether both take these positional arguments, and give different results.
_AMBIGUOUS: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(("max", "min", "repeat", "topk"), lambda *args: bool(args)),
    **dict.fromkeys(("sort", "std", "var"), lambda *args: True),
    "transpose": lambda *args: len(args) == 2 and args[0] % 2 == 0,
}


def _call(name: str, x: Lazy, /, *args: Any, **kwargs: Any) -> Any:
    if name == "where":
        return call_torch(torch.where, (args[0], x, *args[1:]), kwargs)
    # torch's function promotes as torch does, where its method may stand for an operator.
    function: Any = getattr(torch, name, None)
    is_function = callable(function) and not isinstance(function, type)
    return call_torch(function if is_function else getattr(torch.Tensor, name), (x, *args), kwargs)


def is_tensors(name: str) -> bool:
    return not name.startswith("_") and hasattr(torch.Tensor, name)


def tensor_attribute(x: Lazy, name: str) -> Any:
    """What `x.name` is, for a name that tensors have and NumPy's arrays lack."""
    if name in _NEVER_SO:
        return False
    if callable(getattr(torch.Tensor, name)) and has_lazy_form(name.removesuffix("_")):
        return functools.partial(_call, name, x)
    raise AttributeError(
        f"a lazy array has no attribute {name!r}. To give a model real tensors, use {INSTEAD}"
    )


def shared_method(name: str, numpys: Method) -> Method:
    @functools.wraps(numpys)
    def method(self: Lazy, /, *args: Any, **kwargs: Any) -> Any:
        is_ambiguous = (
            name in _AMBIGUOUS and kwargs.keys() <= {"keepdims"} and _AMBIGUOUS[name](*args)
        )
        is_torchs = not _TORCHS_KEYWORDS.isdisjoint(kwargs) or SHARED[name](self, *args)
        if is_torchs or (is_ambiguous and follows_a_layer(self)):
            return _call(name, self, *args, **kwargs)
        result = numpys(self, *args, **kwargs)
        if is_ambiguous:
            note_ambiguous(name, result)
        return result

    return method
