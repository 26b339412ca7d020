"""A user's function of each chunk."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.declared_dtypes import returning
from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.functions import is_cheap, is_pointwise, is_trusted
from torchcubed.compat.internals import CoreArray, empty_virtual_array, has_keyword
from torchcubed.lazy.build import Block, Lazy, cuts_of, grid_of, operation
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.mapping.chunk_functions import BlockInfo, inferred_dtype, with_block_info
from torchcubed.lazy.operands import as_lazy, as_operand, spec_of
from torchcubed.plan.declared import USERS, Traits
from torchcubed.plan.grid import Grid

# Keywords that are for Cubed, and not for the function.
_CUBEDS = ("extra_source_arrays", "fusable_with_predecessors", "fusable_with_successors")


@dataclass(frozen=True, eq=False)
class AsItIs:
    """An argument of `map_blocks` that is for the function, although it looks like an array."""

    value: Any


def traits_of(function: Any) -> Traits:
    """Nothing is assumed of a function unless it is NumPy's or Cubed's own."""
    if not is_trusted(function):
        return USERS
    return Traits(pure=True, cheap=is_cheap(function), pointwise=is_pointwise(function))


def split_options(function: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function with its own keywords bound, and the rest as options of `operation`."""
    own = dict(keywords)
    options = {name: own.pop(name) for name in _CUBEDS if name in own}
    options["extra_bytes"] = own.pop("extra_projected_mem", 0)
    for name in ("target_store", "target_path"):
        if (value := own.pop(name, None)) is not None:
            options[f"{name}s"] = [value]
    own.pop("num_input_blocks", None)
    own |= own.pop("extra_func_kwargs", None) or {}
    return (partial(function, **own) if own else function), options


def map_blocks(
    func: Callable[..., Any],
    *args: Any,
    dtype: Any = None,
    chunks: Sequence[Any] | None = None,
    drop_axis: int | Sequence[int] | None = None,
    new_axis: int | Sequence[int] | None = None,
    spec: Any = None,
    **kwargs: Any,
) -> Lazy:
    """Call a function once for each set of corresponding chunks.

    >>> x = cubed.from_array(np.arange(5), chunks=2, spec=spec)
    >>> cubed.map_blocks(lambda block: block - block[0], x, dtype=x.dtype).compute().tolist()
    [0, 1, 0, 1, 0]

    Inputs that cut an axis differently are rechunked to agree. An input with one chunk along an
    axis goes whole to every call, and so does an axis that is dropped. An argument that is neither
    an array nor a list goes as it is. A function that names `block_id` or `block_info` gets Dask's.

    Args:
        dtype: Of the result. Without it or `meta`, the function is first called on an example.
        chunks: For each axis of the result, the length of every chunk or a tuple of all their
            lengths. The inputs' own chunk length stands for their chunks, with the short last one.
    """
    label = f"map_blocks({getattr(func, '__name__', type(func).__name__)})"
    takes_block_id = has_keyword(func, "block_id")
    takes_info = has_keyword(func, "block_info") and "block_info" not in kwargs
    if not has_keyword(func, "meta") and (meta := kwargs.pop("meta", None)) is not None:
        dtype = meta.dtype if dtype is None else dtype
    function, options = split_options(func, kwargs)
    traits = traits_of(function)
    if spec is None or any(isinstance(x, CoreArray) for x in args):
        spec = spec_of(*args)
    literals = {i: x for i, x in enumerate(args) if _is_literal(x)}
    if len(literals) == len(args) and chunks is None:  # they are the chunks of a 0-d result
        literals = {}
    inputs = {i: as_operand(x) for i, x in enumerate(args) if i not in literals}
    arrays = [x if isinstance(x, CoreArray) else as_lazy(x, spec, x.shape) for x in inputs.values()]
    if literals:
        function = partial(_with_literals, function, literals)
    if not arrays:
        if chunks is None or not all(map(np.iterable, chunks)):
            raise ValueError("with no arrays, map_blocks needs chunks= with every chunk's length")
        shape = tuple(map(sum, chunks))
        arrays = [empty_virtual_array(shape, dtype=any_dtype(dtype), chunks=chunks, spec=spec)]
        if literals or not _takes_a_chunk(function, takes_block_id, takes_info):
            function = partial(_without_chunk, function)

    # Axes are named from -1 down, as they broadcast, and new ones from 0 up.
    ndim = max(x.ndim for x in arrays)
    dropped = _listed(drop_axis)
    if any(not -ndim <= axis < ndim for axis in dropped):
        raise ValueError(f"drop_axis out of range (drop_axis={dropped}, but output is {ndim}d).")
    dropped = [axis % ndim - ndim for axis in dropped]
    out = [name for name in range(-ndim, 0) if name not in dropped]
    if new_axis is None and chunks is not None:
        new_axis = range(len(chunks) - len(out))
    for name, axis in enumerate(sorted(_listed(new_axis))):
        if axis > len(out):
            raise ValueError("New_axis values do not fill in all dimensions")
        out.insert(axis, name)
    if chunks is not None and len(chunks) != len(out):
        raise ValueError(f"Provided chunks have {len(chunks)} dims; expected {len(out)} dims")
    relies_on_boundaries = chunks is not None or takes_block_id or takes_info
    if not relies_on_boundaries:
        arrays = [_with_whole(label, x, dropped) for x in arrays]
    arrays, lengths = _agreeing(arrays, [name for name in out if name < 0], traits.pointwise)

    given = [None] * len(out) if chunks is None else chunks
    made = [_lengths(lengths.get(name), each) for name, each in zip(out, given, strict=True)]
    axes_of = [[out.index(n) if n in out else None for n in range(-x.ndim, 0)] for x in arrays]
    grids = list(map(_grid_as_read, arrays, axes_of))
    if dtype is None:
        small, firsts = [(1,) * x.ndim for x in arrays], [grid.largest for grid in grids]
        trial = partial(function, block_id=(0,) * len(out)) if takes_block_id else function
        dtype = inferred_dtype(trial, list(inputs.values()) or arrays, small, firsts)
    dtype = any_dtype(dtype)
    if traits.pure:  # a task checks only what a user's function returns to it
        function = partial(returning, label, [dtype], function)
    if takes_block_id and (first := list(range(-arrays[0].ndim, 0))) != out:
        places = zip(first, grid_of(arrays[0]).counts, strict=True)
        axes = tuple(out.index(name) if name in out and n > 1 else None for name, n in places)
        function = partial(_with_first_inputs_block_id, function, axes)
    shape = tuple(map(sum, made))
    if takes_info:
        places_of = zip(inputs, zip(grids, axes_of, strict=True), strict=False)
        lazies = {i: place for i, place in places_of if isinstance(args[i], CoreArray)}
        info = BlockInfo(lazies, Grid.of(made, shape), dtype)
        function, takes_block_id = partial(with_block_info, function, info, takes_block_id), True
    ragged = [
        axis
        for axis, (name, each) in enumerate(zip(out, given, strict=True))
        if isinstance(each, int | np.integer) and made[axis][-1] > 1
        if len(set(lengths.get(name, ()))) > 1 and len(set(made[axis])) == 1
    ]
    if ragged:
        checks = tuple((axis, lengths[out[axis]], made[axis][0], len(out)) for axis in ragged)
        function = partial(_with_checked_lengths, function, checks, takes_block_id)
    return operation(
        label,
        function,
        *map(Block, arrays, axes_of),
        shape=shape,
        chunks=tuple(made),
        by_edges=True,
        dtype=dtype,
        traits=traits._replace(pointwise=False) if out != list(range(-ndim, 0)) else traits,
        block_id=takes_block_id or bool(ragged),
        **options,
    )


def _listed(axes: Any) -> list[int]:
    return [] if axes is None else list(axes) if np.iterable(axes) else [axes]


def _is_literal(value: Any) -> bool:
    return np.isscalar(value) or not (isinstance(value, list) or hasattr(value, "shape"))


def _with_literals(function: Any, literals: dict[int, Any], /, *chunks: Any, **where: Any) -> Any:
    arguments = list(chunks)
    for position, value in literals.items():
        arguments.insert(position, value.value if isinstance(value, AsItIs) else value)
    return function(*arguments, **where)


def _takes_a_chunk(function: Any, takes_block_id: bool, takes_info: bool) -> bool:
    """Whether a function mapped over no arrays wants an empty chunk, as in Cubed but not Dask."""
    names = ["block_id"] * takes_block_id + ["block_info"] * takes_info
    try:
        inspect.signature(function).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _without_chunk(function: Any, _chunk: Any, /, **where: Any) -> Any:
    return function(**where)


def _grid_as_read(x: Lazy, axes: Sequence[int | None]) -> Grid:
    """The chunks that the function gets: an axis that the result lacks is whole."""
    along = zip(x.chunks, x.shape, axes, strict=True)
    return Grid.of([(n,) if axis is None else cut for cut, n, axis in along], x.shape)


def _with_whole(label: str, x: Lazy, names: list[int]) -> Lazy:
    axes = [name + x.ndim for name in names if name >= -x.ndim]
    is_cut = any(grid_of(x).counts[axis] > 1 for axis in axes)
    return with_whole_axes(label, x, axes) if is_cut else x


def _agreeing(
    arrays: list[Lazy], names: list[int], is_elementwise: bool
) -> tuple[list[Lazy], dict[int, tuple[int, ...]]]:
    """Inputs whose chunks correspond, and for each name the chunks of the one that has the most."""
    wanted, lengths = [list(cuts_of(x)) for x in arrays], {}
    for name in names:
        having = [(x, steps) for x, steps in zip(arrays, wanted, strict=True) if name >= -x.ndim]
        cuts = [x.chunks[name] for x, _ in having]
        lengths[name] = most = max(cuts, key=lambda each: (len(each), each != (1,)))
        for cut, (_, steps) in zip(cuts, having, strict=True):
            if sum(cut) == sum(most) and (len(cut) > 1 or is_elementwise):
                steps[name] = most
            elif len(cut) not in (1, len(most)):
                raise ValueError(
                    f"map_blocks cannot pair {len(cut)} chunks of an axis of length {sum(cut)} "
                    f"with {len(most)} of one of length {sum(most)}"
                )
    return list(map(recut, arrays, wanted)), lengths


def _lengths(inputs: tuple[int, ...] | None, given: Any) -> tuple[int, ...]:
    """The lengths of the result's chunks along an axis. A new axis has no inputs."""
    if given is None:
        return inputs or (1,)
    if callable(given):
        made = tuple(map(given, inputs or (1,)))
    elif np.iterable(given):
        made = tuple(given)
    else:
        made = inputs if inputs and given == max(inputs) else (given,) * len(inputs or (1,))
    if inputs and len(made) != len(inputs):
        raise ValueError(f"chunks= gives {len(made)} blocks for an axis that has {len(inputs)}")
    if len(made) > 1 and min(made) < 1:
        raise ValueError(f"chunks= gives the lengths {made}, but a chunk cannot be empty")
    return made


def _with_first_inputs_block_id(
    function: Any,
    axes: tuple[int | None, ...],
    *chunks: Any,
    block_id: tuple[int, ...],
    **info: Any,
) -> Any:
    own = tuple(0 if axis is None else block_id[axis] for axis in axes)
    return function(*chunks, block_id=own, **info)


def _with_checked_lengths(
    function: Any, checks: Any, takes_block_id: bool, *chunks: Any, block_id: tuple[int, ...]
) -> Any:
    """A short result of a short chunk would otherwise be broadcast, if its length is one."""
    result = function(*chunks, **({"block_id": block_id} if takes_block_id else {}))
    shape = getattr(result, "shape", ())
    for axis, inputs, length, ndim in checks:
        is_wrong = len(shape) == ndim and shape[axis] != length
        if is_wrong and inputs[block_id[axis]] < max(inputs):
            raise ValueError(
                f"the function gave length {shape[axis]} along axis {axis} for the short chunk "
                f"{block_id[axis]}, not {length}. In chunks=, give that axis as a tuple with the "
                f"length of each of its {len(inputs)} chunks"
            )
    return result
