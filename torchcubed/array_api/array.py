"""The array object."""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import numpy as np
import torch

# The functions of the namespace are built on Array, so they are looked up when they are called.
import torchcubed.array_api as api
from torchcubed._task import current_task, note_fallback, note_mode
from torchcubed.array_api.memory import Memory, copied, packed_copy
from torchcubed.array_api.small_calls import CALL_TALLY, CALLS_OF_A_WRITE
from torchcubed.array_api.views import (
    Broadcast,
    Edit,
    Shape,
    Step,
    chained,
    constant_of,
    edit_through,
    numpy_through,
    read_through,
)
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import to_torch
from torchcubed.devices.names import Device, resolve_device
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_PLAIN_OPERANDS = (int, float, complex, np.generic, np.ndarray, torch.Tensor, list, tuple)

# True while a user's chunk function runs. See `Array.__class__`.
PASSING_FOR_NUMPY: ContextVar[bool] = ContextVar("torchcubed_passing_for_numpy", default=False)

_Binary = Callable[["Array", Any], "Array"]
_Class = TypeVar("_Class", bound=type)


def _defers_to(other: Any) -> bool:
    """Whether `other` is an array that wraps ours, as those of xarray and Cubed do."""
    if type(other) is Array or isinstance(other, _PLAIN_OPERANDS):
        return False
    return hasattr(other, "__array_ufunc__") or hasattr(other, "__array_namespace__")


def _unary(name: str) -> Callable[["Array"], "Array"]:
    return lambda self: getattr(api, name)(self)


def _binary(name: str) -> _Binary:
    def method(self: "Array", other: Any) -> "Array":
        return NotImplemented if _defers_to(other) else getattr(api, name)(self, other)

    return method


def _arithmetic(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """An operator, its reflection and its form in place."""
    forward = _binary(name)

    def reflected(self: "Array", other: Any) -> "Array":
        return NotImplemented if _defers_to(other) else getattr(api, name)(other, self)

    def in_place(self: "Array", other: Any) -> "Array":
        result = forward(self, other)
        if self._is_scalar or result is NotImplemented:
            return result
        return api.indexing.store_result(self, result, name)

    return forward, reflected, in_place


def _or_repeating(multiply: _Binary) -> _Binary:
    """`[0] * mask.sum()` repeats the list, as it does with one of NumPy's integers."""

    def method(self: "Array", other: Any) -> "Array":
        if self._is_scalar and self._dtype.kind in "iu" and isinstance(other, list | tuple | str):
            return NotImplemented
        return multiply(self, other)

    return method


def _equality(name: str, unlike: bool) -> Callable[["Array", Any], Any]:
    compare = _binary(name)

    def method(self: "Array", other: Any) -> Any:
        if isinstance(other, str | bytes):
            return api.full(self.shape, unlike, device=self.device)
        return compare(self, other)

    return method


class Array:
    """A torch tensor with NumPy's dtypes and behaviour.

    >>> x = torchcubed.asarray([1, 2, 3], dtype="uint16")
    >>> (x / 2).tensor
    tensor([0.5000, 1.0000, 1.5000], dtype=torch.float64)

    Inside a task, operations are recorded and run when a value is needed.
    """

    # It has no `__slots__`, or `Result` could not derive from both it and NumPy's array.
    __hash__ = None  # type: ignore[assignment]

    _memory: Memory
    _steps: tuple[Step, ...]
    _shape: Shape
    _dtype: np.dtype[Any]
    # Where NumPy would give a scalar, `x += 1` makes a new array and may change the dtype.
    _is_scalar: bool
    # For a view: the node that was last viewed, and the view of it.
    _viewed: tuple[Node, Node] | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("an Array is not made directly: use torchcubed.asarray")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` asks for when the real type does not match.

        Libraries treat whatever is not NumPy's array or scalar as something else, without a word.
        C code looks at the real type, so it refuses an Array and never misreads one.
        """
        if type(self) is not Array or not PASSING_FOR_NUMPY.get():
            return type(self)
        return self._dtype.type if self._is_scalar else np.ndarray

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def device(self) -> Device:
        return Device(self._memory.device)

    @property
    def T(self) -> "Array":
        return api.permute_dims(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> "Array":
        return api.matrix_transpose(self)

    @property
    def tensor(self) -> torch.Tensor:
        """The values as a tensor. It shares the array's memory, unless torch has no such view."""
        if any(isinstance(step, Broadcast) for step in self._steps):
            return to_torch(packed_copy(record.tensor_of(node_of(self))), self._dtype)
        whole = record.leaf(self._memory.give_tensor(), self._memory.dtype)
        return to_torch(record.tensor_of(read_through(self._steps, whole)), self._dtype)

    def to_device(self, device: Any, /, *, stream: Any = None) -> "Array":
        if stream is not None:
            raise ValueError("to_device takes no stream: torchcubed orders its own copies")
        target = resolve_device(device)
        if target == self._memory.device:
            return self
        return wrap(record.to_device(node_of(self), target), scalar=False)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"api_version={api_version!r} is not one of {API_VERSIONS}")
        return sys.modules["torchcubed"]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        note_mode("numpy")
        note_fallback("numpy.asarray", "a chunk was converted to a NumPy array")
        if copy is False and self._memory.device != CPU:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array with no copy")
        if copy:
            return np.array(record.to_host(node_of(self)), dtype)
        return np.asarray(as_numpy(self), dtype, copy=copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[Any, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return self.tensor.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[Any, int]:
        return torch.empty(0, device=self._memory.device).__dlpack_device__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (np.array(record.to_host(node_of(self))), str(self.device))

    def __copy__(self) -> "Array":
        return wrap(node_of(self), scalar=self._is_scalar)

    def __deepcopy__(self, memo: Any) -> "Array":
        return self.__copy__()

    def __repr__(self) -> str:
        values = np.array2string(record.to_host(node_of(self)), separator=", ", prefix="Array(")
        shape = "" if self.size else f", shape={self._shape}"
        device = "" if self._memory.device == CPU else f", device='{self.device}'"
        return f"Array({values}{shape}, dtype={self._dtype}{device})"

    def __str__(self) -> str:
        return str(record.to_host(node_of(self)))

    def __format__(self, spec: str) -> str:
        return format(record.to_host(node_of(self)), spec)

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"The truth value of an array with {self.size} elements is ambiguous. "
                "Use any() or all()"
            )
        return bool(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __float__(self) -> float:
        return float(self._item())

    def __complex__(self) -> complex:
        return complex(self._item())

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._item())

    def _item(self) -> Any:
        if self.size != 1:
            raise TypeError("only arrays with one element can be converted to Python scalars")
        node = node_of(self)
        known = constant_of(node)
        return (record.to_host(node) if known is None else known).item()

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of unsized object")
        return self._shape[0]

    def __iter__(self) -> Iterator["Array"]:
        if not self._shape:
            raise TypeError("iteration over a 0-d array")
        return (self[index] for index in range(self._shape[0]))

    def __contains__(self, value: Any) -> bool:
        return bool(api.any(self == value))

    def __getitem__(self, key: Any, /) -> "Array":
        return api.indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        api.indexing.set_item(self, key, value)

    __abs__ = _unary("abs")
    __invert__ = _unary("bitwise_invert")
    __neg__ = _unary("negative")
    __pos__ = _unary("positive")
    __eq__ = _equality("equal", False)  # type: ignore[assignment]
    __ne__ = _equality("not_equal", True)  # type: ignore[assignment]
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __mul__, __rmul__ = _or_repeating(__mul__), _or_repeating(__rmul__)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")

    if TYPE_CHECKING:  # what `extend_array` adds

        def __getattr__(self, name: str) -> Any: ...


def extend_array(methods: _Class) -> _Class:
    """A class decorator that gives Array every method and property of the class."""
    for name, value in vars(methods).items():
        if name not in ("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__"):
            setattr(Array, name, value)
    return methods


def _new(
    memory: Memory, steps: tuple[Step, ...], shape: Shape, dtype: np.dtype[Any], scalar: bool
) -> Array:
    if tally := CALL_TALLY.get():
        tally.add(shape)
    x = object.__new__(Array)
    x._memory, x._steps, x._viewed = memory, steps, None
    x._shape, x._dtype, x._is_scalar = shape, dtype, scalar
    return x


def wrap(node: Node, *, scalar: bool = True) -> Array:
    """A new array with this value. Writing to it never changes the node or its memory.

    `scalar` says whether, with no dimensions, it stands for a NumPy scalar or a 0-d array.
    """
    return _new(Memory(node), (), node.shape, node.dtype, scalar and not node.shape)


def adopt(tensor: torch.Tensor, dtype: np.dtype[Any], *, exposed: bool = False) -> Array:
    """An array that writes to this storage tensor. `exposed` says that others still can."""
    memory = Memory.of_buffer(tensor, dtype, exposed=exposed)
    return _new(memory, (), memory.shape, dtype, False)


def view(x: Array, steps: tuple[Step, ...], shape: Shape, dtype: Any = None) -> Array:
    """An array that shares the contents of `x`."""
    return _new(
        x._memory, chained(x._steps, steps), shape, x._dtype if dtype is None else dtype, False
    )


def node_of(x: Array) -> Node:
    """The current value, which no later write can change."""
    memory = x._memory
    whole = memory.node
    if whole is None:
        node = read_through(x._steps, memory.read())
        return copied(node) if memory.exposed else node
    if not x._steps:
        return whole
    if x._viewed is None or x._viewed[0] is not whole:
        x._viewed = whole, read_through(x._steps, whole)
    return x._viewed[1]


def is_plain_numpy(kind: type) -> bool:
    """Whether this class is NumPy's array, or a subclass that gives its values no other meaning."""
    return kind in (np.ndarray, np.memmap) or (
        issubclass(kind, np.ndarray) and issubclass(kind, Array)
    )


def is_numpy(value: Any) -> TypeGuard[np.ndarray]:
    """Whether it really is NumPy's array. In a user's function, an Array passes for one."""
    return issubclass(type(value), np.ndarray)


def device_of(x: Array) -> torch.device:
    return x._memory.device if type(x) is Array else CPU


def as_numpy(x: Array) -> np.ndarray:
    """A NumPy array to write to. On the CPU, and in a task, it shares the memory of `x`."""
    if type(x) is not Array:
        return np.asarray(x)
    if x._memory.device != CPU:
        if current_task() is None:
            return np.array(record.to_host(node_of(x)))
        # A chunk function may write to it and then return the chunk, as it could with NumPy.
        x._memory.move_to(CPU)
    return numpy_through(x._steps, x._memory.lend_array())


def overwrite(x: Array, node: Node) -> None:
    """Give all of `x` the value of a node that has its dtype and broadcasts to its shape."""
    node = record.to_device(node, x._memory.device)
    if not x._steps:
        x._memory.replace(record.broadcast(node, x._shape))
        return
    if tally := CALL_TALLY.get():
        tally.add(x._shape, CALLS_OF_A_WRITE)
    tensor = record.tensor_of(node)
    edit(x, lambda target: target.copy_(tensor))


def edit(x: Array, change: Edit) -> None:
    """Let `change` write to the storage tensor of `x`. Evaluate what it will write beforehand."""
    edit_through(x._steps, x._memory.writable(), change)


def shares_contents(x: Array, other: Any) -> bool:
    return isinstance(other, Array) and other._memory is x._memory


def reshapes_as_view(x: Array, shape: Shape) -> bool:
    """Whether NumPy could reshape `x` without a copy."""
    if not x._steps:
        return True
    layout = numpy_through(x._steps, np.empty(x._memory.shape, x._memory.dtype))
    try:
        layout.reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def _unpickle(values: np.ndarray, device: str) -> Array:
    try:
        target = resolve_device(device)
    except ValueError:  # a result may travel from a worker to a client that has no such device
        target = CPU
    return wrap(record.from_host(values, target, copy=False), scalar=False)
