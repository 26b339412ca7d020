"""The boundary of the namespace: from what callers pass to nodes, and from tensors to arrays."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_tuple

from torchcubed._task import current_task, note_fallback, note_mode, span
from torchcubed.array_api.array import (
    Array,
    as_numpy,
    is_numpy,
    is_plain_numpy,
    node_of,
    view,
    wrap,
)
from torchcubed.array_api.memory import copied
from torchcubed.array_api.size import as_plain
from torchcubed.array_api.views import Shape
from torchcubed.devices.dtypes import NUMPY_DTYPES, TORCH_DTYPES, from_torch, native
from torchcubed.devices.names import resolve_device
from torchcubed.devices.torch_internals import memory_of
from torchcubed.kernels import record
from torchcubed.kernels.node import Kind, Node
from torchcubed.kernels.operations import cast_operation

DType = np.dtype[Any]
Axis = int | Sequence[int] | None
# Python's own numbers take the precision of the array that they meet.
WEAK_TYPES = (int, float, complex)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Equal dtypes can differ in their scalar type, as long and long long do.
_CANONICAL = {dtype: dtype for dtype in TORCH_DTYPES}


class NeedsNumpy(TypeError):
    """torch cannot hold an argument. `numpy_fallback` answers by calling NumPy."""


def any_dtype(dtype: Any) -> DType:
    """The NumPy dtype that a dtype of NumPy or torch, a type or a name stands for."""
    if isinstance(dtype, torch.dtype):
        if dtype not in NUMPY_DTYPES:
            raise TypeError(f"{dtype} has no NumPy equivalent: choose another dtype")
        return NUMPY_DTYPES[dtype]
    return np.dtype(dtype)


def held_dtype(dtype: Any) -> DType:
    """Like `any_dtype`, for the dtypes that torch can hold."""
    dtype = any_dtype(dtype)
    held = _CANONICAL.get(native(dtype))
    if held is None:
        raise NeedsNumpy(f"torch has no {dtype if dtype.names is None else 'structured'} dtype")
    return held


def target_device(device: Any) -> torch.device:
    return record.default_device() if device is None else resolve_device(device)


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "_is_torchcubed_lazy")


def host_values(value: Any, dtype: DType | None = None) -> np.ndarray:
    """`np.asarray`, for what torch can hold without losing anything."""
    if is_numpy(value) and not is_plain_numpy(type(value)):
        raise NeedsNumpy(f"torch has no {type(value).__name__}")
    if is_lazy(value) and value.ndim and current_task() is None:
        raise TypeError(
            "this function of torchcubed works on arrays in memory, and would load the whole lazy "
            "array. Call its namesake in torchcubed.lazy, or compute() the array first"
        )
    values = np.asarray(value, dtype)
    held_dtype(values.dtype)
    return values


def operand(value: Any, device: torch.device | None = None) -> Node:
    """The value now of a node, any array, a scalar or a list. Host data goes to `device`."""
    if type(value) is Array:
        return node_of(value)
    if type(value) is Node:
        return value
    if isinstance(value, torch.Tensor):
        return copied(record.leaf(*from_torch(value)))
    if isinstance(value, list | tuple) and _holds_arrays(value):
        return _stacked([operand(item, device) for item in value])
    return record.from_host(host_values(value), device, copy=True)


def operand_as(value: Any, dtype: DType, device: torch.device | None = None) -> Node:
    """Like `operand`, as `dtype`. Arrays are cast, but Python's numbers must fit."""
    if type(value) in WEAK_TYPES or (isinstance(value, list | tuple) and not _holds_arrays(value)):
        return record.from_host(host_values(value, dtype), device, copy=False)
    return cast(operand(value, device), dtype)


def as_array(value: Any) -> Array:
    if type(value) is Array:
        return value
    if isinstance(value, Array) and current_task() is None:  # a result, which views may write to
        return view(value, (), value.shape)
    return wrap(operand(value), scalar=False)


def _holds_arrays(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, Array | torch.Tensor)
        or (isinstance(item, list | tuple) and _holds_arrays(item))
        for item in items
    )


def _stacked(nodes: list[Node]) -> Node:
    if len({node.shape for node in nodes}) > 1:
        raise ValueError("setting an array element with a sequence: the shapes are inhomogeneous")
    dtype = promoted(*(node.dtype for node in nodes))
    axes = (None, *range(len(nodes[0].shape)))
    return record.concat([record.rearrange(cast(node, dtype), axes) for node in nodes], 0)


def scalar(value: Any, dtype: DType, device: torch.device | None = None) -> Node:
    """A Python number as a constant. An integer that does not fit is an OverflowError."""
    return record.constant(np.array(value, dtype).flat[0], device)


def cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    if node.kind is Kind.BROADCAST:
        return record.broadcast(cast(node.inputs[0], dtype), node.shape)
    if node.dtype.kind == "c" and dtype.kind not in "bc":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=4)
    if node.constant is None:
        return record.pointwise(cast_operation(node.dtype, dtype), (node,), dtype)
    value = node.constant if dtype.kind in "bc" else node.constant.real
    with np.errstate(all="ignore"):
        return record.constant(np.array(value).astype(dtype).flat[0], node.device)


def with_bfloat16(
    resolve: Callable[..., Sequence[DType]], kinds: Sequence[Any]
) -> tuple[DType, ...]:
    """Apply one of NumPy's rules for dtypes, with bfloat16 promoting as float16 does."""
    names = [kind.name if isinstance(kind, np.dtype) else "" for kind in kinds]
    if "bfloat16" not in names:
        return tuple(map(held_dtype, resolve(*kinds)))
    stand_in = np.dtype("float32" if "float16" in names else "float16")
    found = resolve(
        *(stand_in if n == "bfloat16" else k for n, k in zip(names, kinds, strict=True))
    )
    return tuple(held_dtype("bfloat16" if each == np.float16 else each) for each in found)


@lru_cache(maxsize=4096, typed=True)  # typed, because `float` equals the float64 dtype
def promoted(*kinds: Any) -> DType:
    """The common dtype of dtypes and of the `WEAK_TYPES`."""
    examples = [kind() if type(kind) is type else kind for kind in kinds]
    return with_bfloat16(lambda *each: [np.result_type(*each)], examples)[0]


def nodes_or_numbers(values: Sequence[Any]) -> tuple[list[Any], torch.device | None]:
    """Each value as a node, except Python's numbers, and the device for those."""
    items = [node_of(x) if type(x) is Array else as_plain(x) for x in values]
    device = next((x.device for x in items if type(x) is Node), None)
    return [x if type(x) in WEAK_TYPES else operand(x, device) for x in items], device


def kinds_of(items: list[Any]) -> list[Any]:
    """The dtype of each node and the type of each number."""
    return [x.dtype if type(x) is Node else type(x) for x in items]


def common(*values: Any) -> list[Node]:
    """The values as nodes of the dtype to which they promote."""
    items, device = nodes_or_numbers(values)
    dtype = promoted(*kinds_of(items))
    return [cast(x, dtype) if type(x) is Node else scalar(x, dtype, device) for x in items]


def axes_of(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Sorted and non-negative. None stands for every axis."""
    if axis is None:
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def check_broadcast(shape: Shape, target: Shape) -> None:
    lengths = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(n not in (1, wanted) for n, wanted in lengths):
        raise ValueError(f"could not broadcast input array from shape {shape} into shape {target}")


def computed(
    name: str,
    function: Callable[..., torch.Tensor],
    nodes: Sequence[Node],
    dtype: DType,
    *,
    computes: bool = True,
) -> Node:
    """The result of a function from storage tensors to one that holds `dtype`."""
    return result_node(record.run_now(name, function, nodes, computes=computes), dtype, nodes)


def result_node(tensor: torch.Tensor, dtype: DType, sources: Sequence[Node]) -> Node:
    """Wrap what a torch function returned, which may be a view of one of its `sources`."""
    tensor = tensor.resolve_conj().resolve_neg()
    viewed = (s for s in sources if s.tensor is not None and _may_alias(s.tensor, tensor))
    return record.leaf(tensor, dtype, view_of=next(viewed, None))


def _may_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.device == b.device and memory_of(a) == memory_of(b)


def on_numpy(
    name: str, reason: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call a NumPy function in place of one of ours, and report it."""
    note_mode("numpy")
    note_fallback(name, reason)
    with span("compute"):
        results = function(*_mapped(_to_numpy, args), **_mapped(_to_numpy, kwargs))
    return _mapped(_from_numpy, results)


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _mapped(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(convert, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return convert(value)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return any_dtype(value)
    if isinstance(value, torch.Tensor):
        value = as_array(value)
    return as_numpy(value) if isinstance(value, Array) else value


def _from_numpy(value: Any) -> Any:
    plain = type(value) is np.ndarray or issubclass(type(value), np.generic)
    return wrap(operand(value)) if plain and native(value.dtype) in _CANONICAL else value


def numpy_fallback(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let NumPy's function of the same name take the calls that torch has no dtype for."""

    @wraps(function)
    def either(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except NeedsNumpy as error:
            reason = str(error)
        import array_api_compat.numpy  # which loads all of NumPy's subpackages

        chapter = function.__module__.rpartition(".")[2]
        module = getattr(array_api_compat.numpy, chapter) if chapter in ("fft", "linalg") else None
        theirs = getattr(module or array_api_compat.numpy, function.__name__)
        kwargs.pop("device", None)
        return on_numpy(function.__name__, reason, theirs, args, kwargs)

    return either
