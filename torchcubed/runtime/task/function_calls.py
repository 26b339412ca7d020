"""Calling a chunk function: turning a task's values into its arguments, and its results back."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from torchcubed import array_api
from torchcubed._task import current_task, note_fallback, note_mode, note_origin, running, span
from torchcubed.array_api.array import Array, is_numpy, node_of, wrap
from torchcubed.array_api.declared_dtypes import as_declared
from torchcubed.array_api.interop import users_code
from torchcubed.array_api.small_calls import Tally, WantsNumPy, tallied
from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.compat.internals import FunctionArgs
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import torch_holds
from torchcubed.kernels import record
from torchcubed.kernels.node import Node
from torchcubed.plan.steps import Op

# The errors with which code that takes only real NumPy arrays turns down ours.
_REFUSALS = (
    TypeError,
    AttributeError,
    AssertionError,
    BufferError,
    NotImplementedError,
    UserWarning,
    np.exceptions.AxisError,  # from compiled code that took a total for an array
)
_LIBRARIES_WITH_OWN_REFUSALS = ("cv2", "numba")
_needs_numpy: WeakKeyDictionary[Op, str] = WeakKeyDictionary()
_interrupted: WeakSet[Op] = WeakSet()  # they took our arrays, but are better off with NumPy's
_always_recorded: WeakSet[Op] = WeakSet()  # those of them that then fail on NumPy's arrays


class Stream(NamedTuple):
    """An argument that is an iterator. Its values are made as the function asks for them."""

    keys: list[Any]
    value_of: Callable[[Any], Any]


def call(op: Op, function: Callable[..., Any], inputs: list[Any]) -> Any:
    """Call a chunk function.

    A user's that refuses our arrays, or that a `Tally` interrupts, is called again with NumPy's.
    """
    if op.traits.pure:
        arguments = _converted(inputs, op, to_argument)
        inputs.clear()  # a model can take a chunk that nothing else holds without copying it
        # torch's work is timed where it is evaluated.
        on_numpy = any(map(is_numpy, arguments)) and not op.loads
        with span("compute") if on_numpy else nullcontext():
            return _finished(function(*arguments))
    refusal = None
    if op not in _needs_numpy or op in _always_recorded:
        try:
            with users_code(), span("compute"), tallied(_tally_for(op)):
                return _finished(function(*_converted(inputs, op, to_argument)))
        except WantsNumPy as reason:
            _needs_numpy[op] = str(reason)
            _interrupted.add(op)
        except Exception as error:
            library = type(error).__module__.partition(".")[0]
            if not isinstance(error, _REFUSALS) and library not in _LIBRARIES_WITH_OWN_REFUSALS:
                raise
            refusal = error
    arguments = _converted(inputs, op, _to_numpy)
    try:
        # Outside the task, so that Cubed's own code around the function makes NumPy arrays too.
        with span("compute"), running(None):
            results = _finished(function(*arguments))
    except Exception as error:
        # It may want torch's functions.
        if refusal is None and op in _interrupted and not isinstance(error, FloatingPointError):
            _always_recorded.add(op)
            return call(op, function, inputs)
        if refusal is None or _is_true_cause(error, refusal):
            _note_other_try(error, "on torchcubed's arrays", refusal)
            raise
        _note_other_try(refusal, "again on NumPy's arrays", error)
        raise refusal from refusal.__cause__
    if refusal is not None:
        _needs_numpy[op] = f"it takes only NumPy arrays ({summary(refusal)}), so it was given those"
    note_mode("numpy")
    note_fallback(op.label, _needs_numpy[op])
    return results


def _tally_for(op: Op) -> Tally | None:
    task = current_task()
    counts = task is not None and task.device == CPU and task.compile is not True
    return None if task is None or op in _always_recorded else Tally(counts=counts)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _is_true_cause(on_numpy: Exception, on_ours: Exception) -> bool:
    """Whether to raise the error of the second try, on NumPy's arrays, when both tries failed.

    That is usually the function's own fault. But if it repeats the first error, or objects to
    NumPy's arrays, as a function that wants tensors does, the first error says more.
    """
    objects = isinstance(on_numpy, _REFUSALS) and "numpy.ndarray" in str(on_numpy)
    return not objects and summary(on_numpy) != summary(on_ours)


def _note_other_try(error: Exception, how: str, other: Exception | None) -> None:
    if other is not None and summary(other) != summary(error):
        error.add_note(f"Called {how}, the function raised {summary(other)}")


def _finished(results: Any) -> Any:
    return tuple(results) if isinstance(results, GeneratorType) else results


def _converted(given: Any, op: Op, convert: Callable[[Any, Op], Any]) -> Any:
    if isinstance(given, list):
        return [_converted(each, op, convert) for each in given]
    if isinstance(given, FunctionArgs):
        parts = _converted(list(given.args), op, convert)
        return FunctionArgs(*parts, output_name=given.output_name)
    if not isinstance(given, Stream):
        return convert(given, op)
    task = current_task()

    def item(key: Any) -> Any:
        with running(task), tallied(None):  # making the value is not the function's own work
            return _converted(given.value_of(key), op, convert)

    return map(item, given.keys)


def _to_numpy(value: Any, op: Op) -> Any:
    return values.map_fields(
        lambda part: np.array(part) if isinstance(part, np.ndarray) else part, values.to_host(value)
    )


def to_argument(value: Any, op: Op) -> Any:
    """A value as a function's argument. No other reader sees what the function writes to it."""
    if isinstance(value, Node):
        return wrap(value, scalar=op.traits.pure)
    if isinstance(value, dict):
        return {field: to_argument(part, op) for field, part in value.items()}
    if isinstance(value, np.ndarray) and not (op.loads or op.traits.takes_text):
        note_mode("numpy")
        note_fallback(op.label, f"torch has no {_kind(value.dtype)} dtype, so it ran on NumPy")
        return value.copy()
    return value


def to_value(result: Any, op: Op, dtype: np.dtype[Any] | None) -> Any:
    """What a function returned, with the dtype that it would have if it had been stored."""
    if isinstance(result, dict):
        fields: Any = getattr(dtype, "fields", None) or {}
        return {
            field: to_value(part, op, fields[field][0] if field in fields else None)
            for field, part in result.items()
        }
    if isinstance(result, torch.Tensor):
        note_mode("eager")
        result = array_api.asarray(result, copy=True)
    if isinstance(result, Array):
        if dtype is None or result.dtype == dtype:
            return node_of(result)
        if torch_holds(dtype):
            return node_of(_cast(result, dtype, op))
    elif result is None or isinstance(result, tuple):
        return result  # not an array, but a fused reader may understand it
    elif not op.loads:
        note_origin("numpy")
    array = result if np.ma.isMaskedArray(result) else np.asarray(result)
    if dtype is not None and (dtype.fields is None or array.dtype.fields is not None):
        array = _cast(array, dtype, op)
    # A user's function may go on to change the array that it returned.
    return values.from_host(np.asarray(array), record.default_device(), copy=not op.traits.pure)


def _cast(array: Any, dtype: np.dtype[Any], op: Op) -> Any:
    if op.traits.pure or op.loads:
        return array.astype(dtype, copy=False)
    return as_declared(array, dtype, op.label)


def fitted(value: Any, shape: tuple[int, ...], op: Op) -> Value:
    """A value that is to be stored, broadcast to its chunk's shape as Zarr would."""

    def fit(part: Any) -> Any:
        if not isinstance(part, Node | np.ndarray):
            raise TypeError(f"{op.label} returned {type(part).__name__}, not an array")
        if part.shape == shape:
            return part
        extra = max(len(part.shape) - len(shape), 0)
        fits = zip(reversed(part.shape), reversed(shape), strict=False)
        if any(n != 1 for n in part.shape[:extra]) or any(n not in (1, m) for n, m in fits):
            raise ValueError(
                f"{op.label} returned a chunk of shape {part.shape} where the plan has {shape}. "
                "If the function changes the shape, say so with chunks=, drop_axis= or new_axis="
            )
        if isinstance(part, np.ndarray):
            return np.broadcast_to(part.reshape(part.shape[extra:]), shape)
        return record.broadcast(record.rearrange(part, tuple(range(extra, len(part.shape)))), shape)

    return values.map_fields(fit, value)


def returning_arrays(op: Op, dtype: np.dtype[Any]) -> Callable[..., Any]:
    """The operation's function for Cubed to fuse, which passes results on without a task's help."""
    return partial(_call_and_convert, op, dtype)


def _call_and_convert(op: Op, dtype: np.dtype[Any], *arguments: Any) -> Any:
    result = op.function(*arguments)
    return to_argument(to_value(result, op, dtype), op) if current_task() else result


def _kind(dtype: np.dtype[Any]) -> str:
    return "record" if dtype.fields else dtype.type.__name__.rstrip("_")
