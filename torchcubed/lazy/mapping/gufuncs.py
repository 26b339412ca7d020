"""A user's function of whole vectors or matrices."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import torchcubed.lazy as lazy
from torchcubed.array_api.declared_dtypes import returning
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.algebra.cores import along_cores
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.mapping.blocks import split_options, traits_of
from torchcubed.lazy.mapping.chunk_functions import example_of, tried
from torchcubed.lazy.operands import as_operand, lazy_of
from torchcubed.lazy.sparse_operands import SparseResult
from torchcubed.plan.declared import USERS

_CORE = r"\((?:\w+(?:,\w+)*,?)?\)"
_SIGNATURE = re.compile(rf"({_CORE}(?:,{_CORE})*)->({_CORE}(?:,{_CORE})*)")


def apply_gufunc(
    func: Callable[..., Any],
    signature: str,
    *args: Any,
    axes: Sequence[Any] | None = None,
    axis: int | None = None,
    keepdims: bool = False,
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
    vectorize: bool | None = None,
    allow_rechunk: bool = False,
    meta: Any = None,
    **kwargs: Any,
) -> Any:
    """Apply a function to chunks that hold all of the core dimensions in its signature.

    >>> x = cubed.from_array(np.arange(6).reshape(2, 3), chunks=2, spec=spec)
    >>> low, high = cubed.apply_gufunc(lambda v: (v.min(-1), v.max(-1)), "(i)->(),()", x)
    >>> high.compute().tolist()
    [2, 5]

    The inputs are rechunked as needed. Several outputs come from one call, as a tuple. A dtype or
    a size that is not given is found by calling the function once on a small example. Declare what
    it allocates beside its results as `extra_projected_mem`.
    """
    ins, outs = _parsed(signature)
    if len(ins) != len(args):
        raise ValueError(f"{signature!r} takes {len(ins)} arguments, but {len(args)} were given")
    label = f"apply_gufunc({getattr(func, '__name__', type(func).__name__)})"
    func, options = split_options(func, kwargs)
    arrays = list(map(as_operand, args))
    if not any(isinstance(x, CoreArray) for x in arrays):
        arrays[0] = lazy_of(arrays[0])
    in_axes, out_axes = _core_axes(ins, outs, axes, axis, keepdims)
    sizes = {name: int(name) for core in ins + outs for name in core if name.isdigit()}
    for index, (x, core, at) in enumerate(zip(arrays, ins, in_axes, strict=True)):
        if x.ndim < len(core):
            raise ValueError(f"an argument of shape {x.shape} lacks the core dimensions {core}")
        arrays[index] = x = _moved(x, at, range(-len(core), 0))
        for name, length in zip(core, x.shape[x.ndim - len(core) :], strict=True):
            if length != sizes.setdefault(name, length) and 1 not in (length, sizes[name]):
                raise ValueError(f"Dimension {name!r} has the lengths {sizes[name]} and {length}")
            sizes[name] = sizes[name] if length == 1 else length
    for name, length in (output_sizes or {}).items():
        # A result's dimension needs a name of its own if an input has it with another length.
        own = name if sizes.get(name, length) == length else f"{name}_of_result"
        outs = [tuple(own if each == name else each for each in core) for core in outs]
        sizes[own] = length

    if output_dtypes is None and meta is not None:
        output_dtypes = [each.dtype for each in (meta if isinstance(meta, tuple) else [meta])]
    dtypes = output_dtypes
    if dtypes is not None and not isinstance(dtypes, tuple | list):
        dtypes = [dtypes] * len(outs)
    if dtypes is not None and len(dtypes) != len(outs):
        raise ValueError(f"{signature!r} has {len(outs)} outputs, but output_dtypes is {dtypes}")
    spelled = "->".join(",".join(f"({','.join(core)})" for core in side) for side in (ins, outs))
    vectorized = partial(np.vectorize, signature=spelled if any(ins + outs) else None)
    knows_sizes = all(name in sizes for core in outs for name in core)
    if dtypes is None or not knows_sizes:
        whole = vectorized(func, dtypes) if vectorize else func
        found = _tried(whole, _examples(arrays, ins), may_shorten=knows_sizes)
        if len(found) != len(outs):
            raise ValueError(f"the function returned {len(found)} results, not {len(outs)}")
        dtypes = dtypes or [each.dtype for each in found]
        for core, each in zip(outs, found, strict=True):
            sizes = dict(zip(core[::-1], each.shape[::-1], strict=False)) | sizes
    dtypes, traits = list(map(np.dtype, dtypes)), USERS if vectorize else traits_of(func)
    if vectorize or traits.pure:  # a task checks only what a user's function returns to it
        func = partial(returning, label, dtypes, func)
    results = along_cores(
        label,
        vectorized(func, dtypes) if vectorize else func,
        list(zip(arrays, ins, strict=True)),
        list(zip(outs, dtypes, strict=True)),
        sizes=sizes,
        traits=traits,
        **options,
    )
    placed = []
    for x, at in zip(results, out_axes, strict=True):
        if keepdims and at:
            x = lazy.expand_dims(x, axis=tuple(range(-len(at), 0)))
        placed.append(_moved(x, range(-len(at), 0), at))
    return tuple(placed) if len(placed) > 1 else placed[0]


def with_room_for_nan(func: Any, signature: str, arrays: Sequence[Any], dtypes: Any) -> Any:
    """The declared dtypes, with floats in place of the integers that NaN would make floats.

    In memory and on Dask, xarray keeps what a function returns whatever was declared. Libraries
    rely on that, and declare ranks or indices as integers although they are NaN for missing data.
    """
    declared = list(map(np.dtype, dtypes if isinstance(dtypes, tuple | list) else [dtypes]))
    floats = [isinstance(x, CoreArray) and x.dtype.kind == "f" for x in arrays]
    if not (any(floats) and any(each.kind in "iu" for each in declared)):
        return dtypes
    with suppress(ValueError, SparseResult):
        examples = _examples(list(map(as_operand, arrays)), _parsed(signature)[0])
        for index in np.flatnonzero(floats):
            examples[index] = np.full_like(examples[index], np.nan)
        found = [each.dtype for each in tried(func, examples, "output_dtypes")]
        pairs = zip(declared, found, strict=True)
        return [own if own.kind == "f" and said.kind in "iu" else said for said, own in pairs]
    return dtypes


def _examples(arrays: list[Any], cores: list[Any]) -> list[np.ndarray]:
    """One core of each array. An array in memory, such as the edges of bins, gives its own."""
    loops = [x.ndim - len(core) for x, core in zip(arrays, cores, strict=True)]
    return [
        _firsts(x, loop)
        if isinstance(x, np.ndarray) and x.size
        else example_of(x, (*[1] * loop, *x.shape[loop:]))
        for x, loop in zip(arrays, loops, strict=True)
    ]


def _firsts(x: Any, count: int) -> Any:
    """The first position along so many leading axes."""
    return x[(*[slice(1)] * count, ...)]


def _tried(func: Any, examples: list[np.ndarray], may_shorten: bool) -> list[Any]:
    """The results for the examples, or failing that, as on Dask, for one element of each."""
    remedy = "output_dtypes and output_sizes"
    try:
        return tried(func, examples, remedy)
    except ValueError:
        if may_shorten:
            with suppress(ValueError):
                return tried(func, [_firsts(x, x.ndim) for x in examples], remedy)
        raise


def _parsed(signature: str) -> list[list[tuple[str, ...]]]:
    if not isinstance(signature, str):
        raise TypeError(f"signature must be a string such as '(i)->()', not {signature!r}")
    if not (match := _SIGNATURE.fullmatch(re.sub(r"\s", "", signature))):
        raise ValueError(f"Not a valid gufunc signature: {signature!r}. An example is '(i)->()'")
    return [
        [tuple(re.findall(r"\w+", core)) for core in re.findall(_CORE, side)]
        for side in match.groups()
    ]


def _core_axes(
    ins: list[Any], outs: list[Any], axes: Sequence[Any] | None, axis: int | None, keepdims: bool
) -> tuple[list[Any], list[Any]]:
    """Where the core dimensions of each input and of each output are."""
    if axes is not None and axis is not None:
        raise ValueError("give either axis or axes, not both")
    if axis is not None and len({core for core in ins + outs if core}) + max(map(len, ins)) != 2:
        raise ValueError("axis is for a signature with one core dimension, shared by all: use axes")
    counts = {len(core) for core in ins if core}
    if keepdims and (any(outs) or len(counts) > 1):
        raise ValueError("keepdims needs inputs with equally many core dimensions, and no output's")
    lengths = [*map(len, ins), *(max(counts, default=0) if keepdims else len(c) for c in outs)]
    places = [range(-n, 0) if axis is None else (axis,) * n for n in lengths]
    if axes is not None:
        places = [tuple(at) if np.iterable(at) else (at,) for at in axes]
        if len(places) == len(ins) and not any(outs):
            places += [max(places, key=len) if keepdims else ()] * len(outs)
        if list(map(len, places)) != lengths:
            raise ValueError(f"axes={axes} must name {lengths} axes for the inputs and outputs")
    return places[: len(ins)], places[len(ins) :]


def _moved(x: Any, source: Sequence[int], destination: Sequence[int]) -> Any:
    source, destination = (normalize_axis_tuple(each, x.ndim) for each in (source, destination))
    if source == destination:
        return x
    return (np if isinstance(x, np.ndarray) else lazy).moveaxis(x, source, destination)


def apply_along_axis(
    func1d: Callable[..., Any],
    axis: int,
    arr: Any,
    *args: Any,
    dtype: Any = None,
    shape: Sequence[int] | None = None,
    **kwargs: Any,
) -> Lazy:
    """Call a function on each NumPy vector along an axis. Its result takes that axis's place.

    >>> x = cubed.from_array(np.arange(6).reshape(2, 3), chunks=2, spec=spec)
    >>> torchcubed.lazy.apply_along_axis(np.ptp, 1, x).compute().tolist()
    [2, 2]

    Without the `dtype` and `shape` of that result, it is first called on an example.
    """
    x = lazy_of(arr, *args)
    axis = normalize_axis_index(axis, x.ndim)
    # Lazy arguments are whole in every task.
    others = {index: each for index, each in enumerate(args) if isinstance(each, CoreArray)}
    plain = tuple(None if index in others else each for index, each in enumerate(args))
    label = f"apply_along_axis({getattr(func1d, '__name__', type(func1d).__name__)})"
    if dtype is None or shape is None:
        examples = [example_of(each, each.shape) for each in others.values()]
        examples.insert(0, example_of(x, (x.shape[axis],)))
        trial = partial(_each_vector, func1d, plain, tuple(others), kwargs)
        (found,) = tried(trial, examples, "dtype and shape")
        dtype = found.dtype if dtype is None else dtype
        shape = found.shape if shape is None else shape
    # NumPy would cast every vector's result to the dtype of the chunk's first.
    checked = partial(returning, label, [np.dtype(dtype)], func1d)
    sizes = {("result", index): length for index, length in enumerate(shape)}
    (result,) = along_cores(
        label,
        partial(_each_vector, checked, plain, tuple(others), kwargs),
        [
            (_moved(x, [axis], [-1]), ["along"]),
            *((each, [(i, n) for n in range(each.ndim)]) for i, each in others.items()),
        ],
        [(list(sizes), dtype)],
        sizes=sizes,
        scratch=x.dtype.itemsize,
        traits=traits_of(func1d),
    )
    return _moved(result, range(-len(shape), 0), range(axis, axis + len(shape)))


def _each_vector(
    func1d: Any, args: tuple[Any, ...], places: tuple[int, ...], kwargs: Any, *chunks: Any
) -> Any:
    block, *others = map(np.asarray, chunks)
    given = dict(enumerate(args)) | dict(zip(places, others, strict=True))
    return np.apply_along_axis(func1d, -1, block, *given.values(), **kwargs)
