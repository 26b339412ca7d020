"""What can be known about the chunk functions that Cubed builds, without calling them."""

import copy
import inspect
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
from cubed.core import ops
from cubed.primitive.blockwise import ChunkKey
from cubed.utils import normalize_chunks

# Cubed's pointwise functions that are not ufuncs.
_POINTWISE = {"_astype", "_clip", "clip", "imag", "real", "round", "where"}
_POINTWISE |= {"_store_array.<locals>.<lambda>"}
_CHEAP = _POINTWISE | {"_expand_dims", "expand_dims", "squeeze", "transpose"}


@dataclass(frozen=True)
class Move:
    """The function of `to_device`. Its task runs on the new device, so its input is there."""

    devices: tuple[str, ...]

    def __call__(self, chunk: Any) -> Any:
        return chunk


def unchanged(chunk: Any) -> Any:
    return chunk


def innermost(function: Any) -> Any:
    """The function inside Cubed's partials and its wrapper that adds `block_id`."""
    while True:
        if isinstance(function, partial):
            function = function.func
        elif _is_cubeds(function) and "func" in function.__code__.co_freevars:
            cell = function.__closure__[function.__code__.co_freevars.index("func")]
            function = cell.cell_contents
        else:
            return function


def cubed_name(function: Any) -> str | None:
    inner = innermost(function)
    return inner.__name__ if _is_cubeds(inner) else None


def is_cheap(function: Any) -> bool:
    inner = innermost(function)
    if isinstance(inner, Move) or inner is unchanged:
        return True
    return _is_library(inner) and (isinstance(inner, np.ufunc) or inner.__qualname__ in _CHEAP)


def is_pointwise(function: Any) -> bool:
    while isinstance(function, partial):
        given = [*function.args, *function.keywords.values()]
        if not all(isinstance(x, int | float | complex | type | np.dtype | None) for x in given):
            return False
        function = function.func
    if isinstance(function, np.ufunc):
        return _is_library(function) and function.signature is None and function.nout == 1
    return function is unchanged or (_is_library(function) and function.__qualname__ in _POINTWISE)


def is_trusted(function: Any) -> bool:
    """Whether it is Cubed's or NumPy's own, and so are the functions that it is given."""
    if isinstance(function, partial):
        given = [*function.args, *function.keywords.values()]
        functions = [each for each in given if callable(each) and not isinstance(each, type)]
        return all(map(is_trusted, [function.func, *functions]))
    inner = innermost(function)
    return _is_library(inner) if inner is function else is_trusted(inner)


def blockwise_axes(key_function: Any, ndim: int) -> list[tuple[str, list[int | None]]] | None:
    """For Cubed's `blockwise`: each operand, and the output axis that each of its axes follows."""
    if cubed_name(key_function) != "blockwise_fn_flattened":
        return None
    # The key function copies coordinates, or gives 0 to broadcast, so (1, 2, ...) reveals its map.
    keys = key_function(ChunkKey("out", tuple(range(1, ndim + 1)))).args
    if not all(isinstance(key.name, str) for key in keys):
        return None
    return [(key.name, [at - 1 if at else None for at in key.coords]) for key in keys]


def partial_reduction(function: Any, key_function: Any) -> tuple[Any, Any, dict[int, int]] | None:
    """For a round of Cubed's `reduction`: its start, its merge, and its run along each axis."""
    if not isinstance(function, partial) or cubed_name(function) != "_partial_reduce":
        return None
    given = function.keywords
    initial, combine, axes = given["initial_func"], given["reduce_func"], given["axis"]
    split_every = inspect.getclosurevars(key_function).nonlocals["split_every"]
    return partial(_start, initial, combine, axes), partial(_merge, combine, axes), split_every


def _start(initial: Any, combine: Any, axes: tuple[int, ...], chunk: Any) -> Any:
    return combine(initial(chunk) if initial else chunk, axis=axes, keepdims=True)


def _merge(combine: Any, axes: tuple[int, ...], first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        both: Any = {key: np.concat([first[key], second[key]], axis=axes[0]) for key in first}
    else:
        both = np.concat([first, second], axis=axes[0])
    return combine(both, axis=axes, keepdims=True)


def rechunk_stages(x: Any, chunks: tuple[int, ...], min_mem: int | None) -> list[tuple[Any, Any]]:
    """For each stage of Cubed's rechunk, the block that a task copies and the chunks it stores."""
    x = copy.copy(x)  # Cubed plans only from regular chunks, and the longest stand for uneven ones
    x._chunks = normalize_chunks(x.chunksize, x.shape)
    return list(ops._rechunk_plan(x, chunks, min_mem=min_mem))


def loaded_array(function: Any) -> Any:
    """The array-like object that a `from_array` operation reads."""
    return function.keywords["input_array"]


def _is_cubeds(function: Any) -> bool:
    module = function.__module__ or "" if isinstance(function, FunctionType) else ""
    return module.startswith("cubed.")


def _is_library(function: Any) -> bool:
    name = getattr(function, "__name__", None)
    is_numpys = isinstance(name, str) and vars(np).get(name) is function
    return is_numpys or _is_cubeds(function)
