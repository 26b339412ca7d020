"""Letting NumPy make a call that torch cannot."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchcubed._task import note_fallback
from torchcubed.array_api.array import Array, as_numpy, device_of, node_of, overwrite
from torchcubed.array_api.operands import NeedsNumpy, on_numpy, operand
from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import tree_map_only
from torchcubed.kernels import record

# After one of these from torchcubed, NumPy has the last word: its own answer, or its own error.
REFUSALS = (TypeError, ValueError, OverflowError)
NOT_IMPLEMENTED = "torchcubed has no such function"
OTHER_LIBRARY = "an argument is an array of another library"


def reason_for(error: Exception) -> str:
    """Any error but `NeedsNumpy` may be a fault of torchcubed's, so the report quotes it."""
    if isinstance(error, NeedsNumpy):
        return str(error)
    return f"torchcubed raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def all_on_host(name: str, x: Array) -> np.ndarray:
    """The values of an array of any size. Taking them off a device is reported."""
    if device_of(x) != CPU:
        note_fallback(name, "it reads a chunk's values, which were copied to the CPU")
    return record.to_host(node_of(x))


def on_host(value: Any) -> Any:
    """A small argument that steers a function, such as bin edges, with NumPy's arrays for ours."""
    return tree_map_only(Array, lambda x: record.to_host(node_of(x)), value)


class _AsItIs:
    """Hides a result from `on_numpy`, which would copy it, in the native byte order."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value


def fall_back(
    name: str, reason: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Like `on_numpy`, for a function that may write to its arguments or return views of them."""
    loans: dict[int, tuple[Array, np.ndarray]] = {}

    def lend(x: Array) -> Any:
        if id(x) not in loans:
            loans[id(x)] = x, as_numpy(x)
        return loans[id(x)][1][()] if x._is_scalar else loans[id(x)][1]

    def keep_identity(result: Any) -> Any:
        if type(result) is Array:
            return result
        for x, lent in loans.values():
            if result is lent:
                return x
        if any(np.may_share_memory(result, lent) for _, lent, _ in copies):
            result.flags.writeable = False
        shared = any(np.may_share_memory(result, array) for array in given)
        return _AsItIs(result) if shared or not result.dtype.isnative else result

    def call(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(np.ndarray, keep_identity, function(*args, **kwargs))

    args, kwargs = tree_map_only(Array, lend, (args, kwargs))
    given: list[np.ndarray] = []
    tree_map_only(np.ndarray, given.append, (args, kwargs))
    # On an accelerator NumPy gets copies. What it writes is carried back, and as later writes
    # would be lost, those are refused.
    copies = [(x, lent, lent.tobytes()) for x, lent in loans.values() if device_of(x) != CPU]
    result = on_numpy(name, reason, call, args, kwargs)
    for x, lent, before in copies:
        lent.flags.writeable = False
        if lent.tobytes() != before:
            overwrite(x, operand(lent))
    return tree_map_only(_AsItIs, lambda hidden: hidden.value, result)
