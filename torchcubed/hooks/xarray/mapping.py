"""`xarray.map_blocks`, which xarray writes as a Dask graph."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from torchcubed._task import note_fallback, note_mode, running
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.dask_arrays import without_dask
from torchcubed.hooks.xarray.recognising import holds_ours, spec_in
from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Chunk, Lazy, chunk_bytes, chunk_shape, fitted_grid, operation
from torchcubed.lazy.operands import as_lazy
from torchcubed.plan.declared import USERS

Labelled = xr.DataArray | xr.Dataset
Sizes = dict[Hashable, int]
Chunks = dict[Hashable, tuple[int, ...]]  # the length of each, along each dimension
_DATA = "__values_of_a_data_array__"


@hook("xarray.core.parallel:map_blocks", "func, obj, args, kwargs, template")
def map_blocks(
    original: Callable[..., Any],
    func: Callable[..., Any],
    obj: Any,
    args: Any = (),
    kwargs: Any = None,
    template: Any = None,
) -> Any:
    is_valid = isinstance(args, Sequence) and isinstance(kwargs, Mapping | None)
    is_valid &= isinstance(obj, Labelled) and isinstance(template, Labelled | None)
    if not (is_valid and holds_ours(obj, args)):
        return original(func, obj, args, kwargs, template)
    spec = spec_in(obj, args)
    obj, args = without_dask(obj, spec), without_dask(list(args), spec)
    arguments, options = [obj, *args], dict(kwargs or {})
    if holds_ours(list(options.values())):
        raise TypeError("map_blocks cannot take lazy arrays in kwargs: pass them in args")
    labelled = [each for each in arguments if isinstance(each, Labelled)]
    xr.align(*labelled, join="exact", copy=False)
    operands, sizes, chunks = _operands(labelled)
    if template is None:
        template = _inferred(func, arguments, options)
        out_sizes = {dim: sizes.get(dim, length) for dim, length in template.sizes.items()}
        out_chunks = {dim: chunks.get(dim, (length,)) for dim, length in out_sizes.items()}
        indexes = _index_coordinates(template, labelled)
    else:
        out_sizes, indexes = dict(template.sizes), _index_coordinates(template, [])
        out_chunks = _chunks_of(template, chunks)

    # Results must have the same number of chunks, so each gets every dimension, if only as one
    # element for each chunk.
    wanted = _unindexed(template)
    dims = list(dict.fromkeys([*(dim for each in wanted.values() for dim in each.dims), *sizes]))
    counts = {dim: len(chunks.get(dim, (1,))) for dim in dims}
    call = _Call(
        func,
        [_Outline.of(each) if isinstance(each, Labelled) else each for each in arguments],
        options,
        dims,
        _edges(chunks),
        {name: each.dims for name, each in wanted.items()},
        (_edges(out_chunks), indexes),
    )
    layouts = call.wanted.values()
    results = operation(
        call.label,
        call,
        *(Chunk(x, [dims.index(dim) for dim in names]) for x, names in operands),
        shape=[tuple((out_sizes if d in own else counts)[d] for d in dims) for own in layouts],
        chunks=[tuple(out_chunks[d] if d in own else 1 for d in dims) for own in layouts],
        dtype=[each.dtype for each in wanted.values()],
        traits=USERS,
        block_id=True,
        by_edges=True,
        extra_bytes=2 * sum(chunk_bytes(x) for x, _ in operands),
    )
    variables = {}
    for (name, like), x in zip(wanted.items(), results, strict=True):
        spare = {dim: 0 for dim in dims if dim not in like.dims}
        data = xr.Variable(dims, x).isel(spare).transpose(*like.dims).data
        variables[name] = xr.Variable(like.dims, data, like.attrs, like.encoding)
    return _Outline.of(template).filled(variables, indexes)


@dataclass(frozen=True)
class _Outline:
    """A DataArray or a Dataset, without the values of any variable that is not an index."""

    indexes: xr.Dataset
    variables: dict[Hashable, tuple[Any, dict[Any, Any]]]  # the dimensions and attributes of each
    coordinates: frozenset[Hashable]
    name: Hashable
    attrs: dict[Any, Any]

    @classmethod
    def of(cls, obj: Labelled) -> "_Outline":
        variables = {name: (each.dims, each.attrs) for name, each in _unindexed(obj).items()}
        name = obj.name if isinstance(obj, xr.DataArray) else None
        return cls(_index_coordinates(obj, []), variables, frozenset(obj.coords), name, obj.attrs)

    def filled(self, variables: dict[Hashable, xr.Variable], indexes: xr.Dataset) -> Labelled:
        whole = indexes.assign(variables).set_coords(self.coordinates & variables.keys())
        if _DATA not in variables:
            return whole.assign_attrs(self.attrs)
        array = whole[_DATA]
        array.name = self.name
        return array

    def block(self, arrays: list[np.ndarray], where: dict[Hashable, slice]) -> Labelled:
        """One block of the xarray object, whose arrays are popped from the front of `arrays`."""
        variables = {
            name: xr.Variable(dims, arrays.pop(0), attrs)
            for name, (dims, attrs) in self.variables.items()
        }
        return self.filled(variables, self.indexes.isel(where, missing_dims="ignore"))


@dataclass(frozen=True, eq=False)
class _Call:
    function: Callable[..., Any]
    arguments: list[Any]
    options: dict[str, Any]
    dims: list[Hashable]
    edges: Chunks
    wanted: dict[Hashable, Any]  # the dimensions of each result
    template: tuple[Chunks, xr.Dataset]  # the edges of its chunks, and its indexes

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "map_blocks")

    def __call__(self, *chunks: Any, block_id: tuple[int, ...]) -> Any:
        arrays = [np.array(chunk) for chunk in chunks]
        note_mode("numpy")
        note_fallback(self.label, "xarray.map_blocks gives a function NumPy's arrays")
        where = self._slices(self.edges, block_id)
        with running(None):
            given = [
                x.block(arrays, where) if isinstance(x, _Outline) else x for x in self.arguments
            ]
            result = self.function(*given, **self.options)
            variables = self._checked(result, block_id)
            arrays = [each.set_dims(self.dims).values for each in variables]
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def _slices(self, edges: Chunks, block_id: tuple[int, ...]) -> dict[Hashable, slice]:
        places = dict(zip(self.dims, block_id, strict=True))
        return {
            d: slice(each[places.get(d, 0)], each[places.get(d, 0) + 1])
            for d, each in edges.items()
        }

    def _checked(self, result: Any, block_id: tuple[int, ...]) -> list[xr.Variable]:
        if not isinstance(result, Labelled):
            raise ValueError(f"{self.label} returned {type(result).__name__}, not xarray's object")
        edges, indexes = self.template
        where, variables = self._slices(edges, block_id), _unindexed(result)
        expected = {
            name: {dim: where[dim].stop - where[dim].start for dim in dims}
            for name, dims in self.wanted.items()
        }
        found = {name: dict(each.sizes) for name, each in variables.items()}
        if found != expected:
            raise ValueError(
                f"{self.label} returned {found} where the template has {expected}: give map_blocks "
                "a template with the sizes and chunks of the result".replace(_DATA, "values")
            )
        for name, index in indexes.isel(where, missing_dims="ignore").xindexes.items():
            if name in result.xindexes and not index.equals(result.xindexes[name]):
                raise ValueError(f"{self.label} changed the template's index {name!r}")
        return [variables[name] for name in self.wanted]


def _unindexed(obj: Labelled) -> dict[Hashable, xr.Variable]:
    data: dict[Hashable, xr.Variable]
    if isinstance(obj, xr.DataArray):
        data = {_DATA: obj.variable}
    else:
        data = {name: each.variable for name, each in obj.data_vars.items()}
    return data | {k: v for k, v in obj.coords.variables.items() if k not in obj.xindexes}


def _index_coordinates(obj: Labelled, preferred: Sequence[Labelled]) -> xr.Dataset:
    """The indexes of `obj`. Where one of `preferred` has an index of that name, it is used."""
    indexes = xr.Dataset()
    for each in (*preferred, obj):
        others = [k for k in each.coords if k not in obj.xindexes or k in indexes.coords]
        indexes = indexes.assign_coords(each.coords.to_dataset().drop_vars(others).coords)
    return indexes


def _operands(labelled: list[Labelled]) -> tuple[list[tuple[Lazy, Any]], Sizes, Chunks]:
    """Every variable in common chunks, which are those of the first lazy one if all are regular."""
    variables = [each for obj in labelled for each in _unindexed(obj).values()]
    sizes = {dim: length for obj in labelled for dim, length in obj.sizes.items()}
    steps = {dim: max(length, 1) for dim, length in sizes.items()}
    for each in filter(holds_ours, reversed(variables)):
        steps |= zip(each.dims, chunk_shape(each.data), strict=True)
    spec = spec_in(variables)
    pairs = [(as_lazy(v.data, spec, [steps[dim] for dim in v.dims]), v.dims) for v in variables]
    operands, _, cuts = unified(pairs, steps)
    grid = fitted_grid([cuts.get(dim, steps[dim]) for dim in sizes], list(sizes.values()))
    return operands, sizes, {dim: grid.lengths_along(axis) for axis, dim in enumerate(sizes)}


def _edges(chunks: Chunks) -> Chunks:
    return {dim: tuple(itertools.accumulate(each, initial=0)) for dim, each in chunks.items()}


def _inferred(function: Callable[..., Any], arguments: list[Any], options: Any) -> Labelled:
    """What the function makes of arguments with no elements."""

    def emptied(obj: Labelled) -> Labelled:
        arrays = [np.zeros((0,) * each.ndim, each.dtype) for each in _unindexed(obj).values()]
        return _Outline.of(obj).block(arrays, dict.fromkeys(obj.dims, slice(0)))

    given = [emptied(each) if isinstance(each, Labelled) else each for each in arguments]
    try:
        template = function(*given, **options)
    except Exception as error:
        raise ValueError(
            "map_blocks cannot infer what the function returns, because it fails on empty "
            "arguments: give a template"
        ) from error
    if not isinstance(template, Labelled):
        raise TypeError(f"The function must return a DataArray or a Dataset, not {type(template)}")
    return template


def _chunks_of(template: Labelled, inputs: Chunks) -> Chunks:
    chunks = {dim: (length,) for dim, length in template.sizes.items()} | dict(template.chunksizes)
    for dim, along in chunks.items():
        count = len(inputs.get(dim, (1,)))
        if len(along) != count:
            raise ValueError(
                f"map_blocks makes one chunk from each chunk, but along {dim!r} its input has "
                f"{count} and the template has {len(along)}"
            )
    return chunks
