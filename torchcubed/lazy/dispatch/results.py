"""What a call on lazy arrays gives back, and what happens to one that has no lazy form."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.array_api.array import Array
from torchcubed.compat.frames import users_stacklevel
from torchcubed.compat.internals import CoreArray, cubed_compute, memory_repr
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.write_through import snapshot, view_of, write


def lazies_in(value: Any) -> Iterator[Lazy]:
    if isinstance(value, CoreArray):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            if isinstance(each, CoreArray | list | tuple | dict):
                yield from lazies_in(each)


def replaced(value: Any, convert: Callable[[Lazy], Any]) -> Any:
    """The same nest of lists, tuples and dicts, with each lazy array converted."""
    if isinstance(value, CoreArray):
        return convert(value)
    if next(lazies_in(value), None) is None:
        return value
    if isinstance(value, dict):
        return {key: replaced(each, convert) for key, each in value.items()}
    items = [replaced(each, convert) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def computed(value: Any, convert: Callable[[Any], Any] = lambda result: result) -> Any:
    """The same nest with its lazy arrays computed, all in one computation."""
    arrays = {x.name: x for x in lazies_in(value)}
    results = cubed_compute(*arrays.values()) if arrays else ()
    by_name = dict(zip(arrays, map(convert, results), strict=True))
    return replaced(value, lambda x: by_name[x.name])


def as_numpy(result: Any) -> np.ndarray:
    """A computed result as NumPy's array. Cubed gives records as a dict of their fields."""
    if not isinstance(result, dict):
        return np.asarray(on_host(result))
    fields = {name: as_numpy(each) for name, each in result.items()}
    shape = min((each.shape for each in fields.values()), key=len)
    records = np.empty(shape, [(n, v.dtype, v.shape[len(shape) :]) for n, v in fields.items()])
    for name, values in fields.items():
        records[name] = values
    return records


def warn_if_large(
    name: str, arguments: Any, instead: str = "map_blocks or a function of torchcubed.lazy"
) -> None:
    arrays = list({x.name: x for x in lazies_in(arguments)}.values())
    nbytes, allowed = sum(x.nbytes for x in arrays), spec_of(*arrays).allowed_mem
    if nbytes > allowed:
        warnings.warn(
            f"{name} has no lazy form for these arguments, so it loads {memory_repr(nbytes)} into "
            f"memory, which exceeds allowed_mem ({memory_repr(allowed)}). Select less, use "
            f"{instead}, or call compute() first if that is meant",
            stacklevel=users_stacklevel(),
        )


def call_on_values(
    name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], written: Any = ()
) -> Any:
    """Call NumPy on the computed arguments. Lazy arrays among `written` keep what it writes."""
    warn_if_large(name, (args, kwargs))
    targets = list(lazies_in([written, kwargs.get("out")]))
    args, kwargs, values = computed((args, kwargs, targets), as_numpy)
    result = function(*args, **kwargs)
    for target, changed in zip(targets, values, strict=True):
        write(target, as_lazy(changed, target.spec, chunk_shape(target)))
        result = target if result is changed else result
    return result


def detached(result: Any, arguments: Any) -> Any:
    """The result, in which no array shares writes with an argument or with another result."""
    taken = {id(x) for x in lazies_in(arguments)}

    def alone(x: Lazy) -> Lazy:
        is_shared = id(x) in taken or view_of(x) is not None
        taken.add(id(x))
        return snapshot(x) if is_shared else x

    return replaced(result, alone)


def delivered(
    result: Lazy | np.ndarray, out: Any, where: Any = True, casting: Any = "same_kind"
) -> Any:
    """Put the result where `out=` says, and return that."""
    if out is None:
        return result if where is True else lazy.where(where, result, np.zeros((), result.dtype))
    if not isinstance(out, CoreArray | Array | np.ndarray):
        raise TypeError(f"out= must be an array, not {type(out).__name__}")
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast from {result.dtype} to out= of {out.dtype} by {casting!r}")
    if np.broadcast_shapes(result.shape, np.shape(where), out.shape) != out.shape:
        raise ValueError(f"out= has the shape {out.shape}, and the result {result.shape}")
    result = lazy.astype(result, out.dtype)
    if where is not True or result.shape != out.shape:
        result = lazy.where(where, result, out)
    if isinstance(out, CoreArray):
        write(out, lazy.rechunk(as_lazy(result, out.spec), chunk_shape(out)))
    else:
        out[...] = np.asarray(result)
    return out
