"""torch's functions, methods and modules on an Array."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from torchcubed._task import current_task, note_mode, span
from torchcubed.array_api.array import Array, extend_array, node_of, overwrite, view, wrap
from torchcubed.array_api.operands import operand, result_node
from torchcubed.array_api.views import Strided
from torchcubed.devices.dtypes import NUMPY_DTYPES, from_torch, to_torch
from torchcubed.devices.torch_internals import (
    base_of,
    memory_of,
    set_module_pre_hook,
    tree_leaves,
    tree_map_only,
    write_count,
)
from torchcubed.kernels import record
from torchcubed.kernels.evaluate import evaluate, take_threads
from torchcubed.kernels.node import Node

# Where the name and the keywords of a function say whether it writes.
_CORE_MODULES = ("torch", "torch._tensor", "torch.functional", "torch.nn.functional")
# Words in the names of functions that write to an argument with no underscore to say so.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "rrelu", "fused", "__set", "numpy")
# ndarray has none of these. Other libraries probe arrays for some of Tensor's, so not all are here.
TENSOR_METHODS = (
    "abs bfloat16 bool clamp clone contiguous cpu cuda detach dim double exp expand float half int "
    "log long numel numpy permute pow relu sigmoid softmax sqrt tanh to unsqueeze"
)


def _only_reads(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "_")
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or ""
    is_torchs = module in _CORE_MODULES or module.startswith("torch._C")
    in_place = name.startswith("__i") if name.startswith("__") else name.endswith("_")
    asked = kwargs.get("out") is not None or kwargs.get("inplace")
    return is_torchs and not (in_place or asked or any(word in name for word in _QUIET_WRITERS))


def call_torch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` with tensors for arrays. Only one that cannot write sees shared memory."""
    reads = _only_reads(function, kwargs)
    if reads and current_task() and (recorded := recorded_form(function.__name__, args, kwargs)):
        return wrap(node_of(recorded(*args, **kwargs)), scalar=False)
    arrays: list[Array] = []
    others: list[torch.Tensor] = []
    tree_map_only(Array, arrays.append, (args, kwargs))
    tree_map_only(torch.Tensor, others.append, (args, kwargs))
    nodes: list[Node] = [node_of(x) for x in arrays] if reads else []
    evaluate(nodes)
    if reads:
        tensors = [to_torch(record.tensor_of(node), node.dtype) for node in nodes]
    else:
        tensors = [x.tensor for x in arrays]

    def called_with(values: list[torch.Tensor]) -> Any:
        given = iter(values)
        positional, keywords = tree_map_only(Array, lambda _: next(given), (args, kwargs))
        return function(*positional, **keywords)

    def as_result(tensor: torch.Tensor) -> Any:
        if any(tensor is other for other in others):
            return tensor
        if not reads and (
            written := [x for x, t in zip(arrays, tensors, strict=True) if t is tensor]
        ):
            return written[0]
        if tensor.dtype not in NUMPY_DTYPES or tensor.layout != torch.strided:
            return tensor.clone()
        if reads and not (others and base_of(tensor) is not tensor):
            return wrap(result_node(*from_torch(tensor), nodes), scalar=False)
        return wrap(operand(tensor), scalar=False)

    note_mode("eager")
    take_threads()
    counts = [] if reads else list(map(write_count, tensors))
    with span("compute"):
        result = called_with(tensors)
    for x, tensor, count in zip(arrays, tensors, counts, strict=False):
        # torch has no reversed views, for one, so it wrote to a copy.
        if write_count(tensor) != count and memory_of(tensor) != memory_of(x.tensor):
            overwrite(x, operand(tensor))
    if reads and len(arrays) == 1 and type(arrays[0]) is Array:
        views = _as_views(arrays[0], tensors[0], result, called_with)
        if views is not None:
            return views
    return tree_map_only(torch.Tensor, as_result, result)


def _as_views(x: Array, tensor: torch.Tensor, result: Any, call: Callable[..., Any]) -> Any:
    """Results that are views of the tensor of `x` as views of `x`, so that writes reach it."""
    if result is tensor:
        return view(x, (), x.shape)

    def are_views(found: Any, of: torch.Tensor, memory: Callable[[torch.Tensor], int]) -> bool:
        return all(
            isinstance(each, torch.Tensor)
            and (each.dtype, each.device, each.layout) == (of.dtype, of.device, of.layout)
            and not (each.is_conj() or each.is_neg())
            and memory(each) == memory(of)
            for each in tree_leaves(found)
        )

    if not (x.size and are_views(result, tensor, memory_of)):
        return None
    # The same call on a contiguous tensor with no data shows which elements each view has.
    whole = torch.empty(x.shape, dtype=tensor.dtype, device="meta")
    layouts = call([whole])
    if not are_views(layouts, whole, lambda each: id(base_of(each))):
        return None
    return tree_map_only(
        torch.Tensor, lambda each: view(x, (Strided.like(each),), tuple(each.shape)), layouts
    )


@extend_array
class _Protocol:
    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_torch(function, args, kwargs or {})


def _tensor_method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: call_torch(getattr(torch.Tensor, name), args, kwargs)


_IN_PLACE = [name for name in dir(torch.Tensor) if name[-1] == "_" != name[0]]
for _name in (*TENSOR_METHODS.split(), *_IN_PLACE):
    setattr(Array, _name, _tensor_method(_name))


class _ModuleHook:
    """torch's hook for all modules is process-wide, so it is there only while someone needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                set_module_pre_hook(_unwrapped)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    set_module_pre_hook(None)


def _unwrapped(module: torch.nn.Module, args: tuple[Any, ...]) -> Any:
    if not any(isinstance(x, Array) for x in args):
        return None
    note_mode("eager")
    return tuple(x.tensor if isinstance(x, Array) else x for x in args)


# Inside this context an nn.Module gets tensors: its `x.std()` and `x.size(0)` must be torch's.
modules_taking_tensors = _ModuleHook()


# The calls of torch that join a task's graph: on floats, they mean what NumPy's do.


Function = Callable[..., Any]

_SAME_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor isfinite isinf isnan "
    "log log10 log1p log2 negative reciprocal sin sinh sqrt square tan tanh trunc"
)
_SAME_BINARY = "add subtract multiply divide true_divide pow maximum minimum hypot atan2 fmax fmin"
_RENAMED = {"sub": "subtract", "mul": "multiply", "div": "divide", "eq": "equal", "ne": "not_equal"}
_RENAMED |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}


def _clamp(x: Array, min: Any = -math.inf, max: Any = math.inf) -> Array:
    return np.minimum(np.maximum(x, min), max)  # type: ignore[return-value]


def _reduction(function: Function) -> Function:
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdims=keepdim)


# By torch's name: our function, the most positional arguments that it takes, and its keywords.
_TABLE: dict[str, tuple[Function, int, set[str]]] = {
    **{name: (getattr(np, name), 1, set()) for name in _SAME_UNARY.split()},
    **{name: (getattr(np, name), 2, set()) for name in _SAME_BINARY.split()},
    **{name: (getattr(np, ours), 2, set()) for name, ours in _RENAMED.items()},
    **{
        name: (_reduction(getattr(np, name)), 3, {"dim", "keepdim"})
        for name in ("sum", "mean", "amax", "amin")
    },
    "neg": (np.negative, 1, set()),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1, set()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 1, set()),
    "relu": (lambda x, inplace=False: np.maximum(x, 0), 1, {"inplace"}),
    "clamp": (_clamp, 3, {"min", "max"}),
    "clip": (_clamp, 3, {"min", "max"}),
    "where": (np.where, 3, set()),
}


def recorded_form(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
    """Our function that records this call of torch's, or None if their results might differ."""
    function, most, keywords = _TABLE.get(name, (None, 0, set()))
    if not 0 < len(args) <= most or not kwargs.keys() <= keywords or type(args[0]) is not Array:
        return None
    operands = [*args, *kwargs.values()]
    if name == "where":
        operands = operands[1:] if len(args) == 3 and args[0].dtype == bool else []
    dtypes = {each.dtype for each in operands if type(each) is Array and each.size}
    is_plain = all(type(each) in (Array, int, float, bool) for each in operands)
    is_float = dtypes in ({np.dtype("float32")}, {np.dtype("float64")})
    return function if is_plain and is_float else None
