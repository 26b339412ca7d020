"""`map_overlap`: a user's function on each chunk and its halo."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.array_api.operands import any_dtype
from torchcubed.compat.internals import has_keyword
from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_shape, operation
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.grids import uneven_edges
from torchcubed.lazy.mapping.chunk_functions import BlockInfo, inferred_dtype, with_block_info
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.windows.boundaries import Boundary, Fill, part
from torchcubed.lazy.windows.halos import haloed
from torchcubed.plan.declared import USERS
from torchcubed.plan.grid import Cut, Grid

# Dask's names for boundaries, and NumPy's. With "none" the halo is cut off again before the call.
_MODES = {"reflect": "symmetric", "nearest": "edge", "periodic": "wrap", "none": "edge"}


class Halo(NamedTuple):
    """Of the chunks along one axis, which has this `size` in chunks of length `step`."""

    size: int
    step: int
    before: int
    after: int
    ends_at_the_array: bool
    edges: tuple[int, ...] = ()  # of the chunks, if they are uneven and `step` is the longest

    @property
    def cut(self) -> Cut:
        return tuple(np.diff(self.edges).tolist()) or self.step

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.edges[1:]) or max(1, -(-self.size // self.step))

    def lengths(self, index: int) -> tuple[int, int, int]:
        """What the function gets before a chunk, of it, and after it."""
        regular = index * self.step, min((index + 1) * self.step, self.size)
        start, stop = self.edges[index : index + 2] or regular
        if self.ends_at_the_array:
            return min(self.before, start), stop - start, min(self.after, self.size - stop)
        return self.before, stop - start, self.after


def map_overlap(
    func: Callable[..., Any],
    *args: Any,
    dtype: Any = None,
    chunks: Any = None,
    depth: Any = None,
    boundary: Any = None,
    trim: bool | None = None,
    drop_axis: int | Sequence[int] | None = None,
    new_axis: int | Sequence[int] | None = None,
    extra_projected_mem: int = 0,
    **kwargs: Any,
) -> Lazy:
    """Call `func` once for each chunk, with a halo of its neighbours' elements.

    >>> x = cubed.asarray([1, 2, 3, 4], chunks=2, spec=spec)
    >>> before = lambda block: np.roll(block, 1)
    >>> y = cubed.map_overlap(before, x, depth=1, boundary="periodic", trim=True, dtype=x.dtype)
    >>> y.compute().tolist()
    [4, 1, 2, 3]

    Args:
        depth: A number, or a tuple or a dict with one for each axis, or with a pair for before and
            after. It may exceed the chunks. A list has an entry for each array.
        boundary: "reflect", "nearest", "periodic", "none" or a constant, given as `depth` is.
        trim: Whether to cut the halo off what `func` returns. By default it is not if `chunks` is
            given, and otherwise it is if `func` has left it on.
        chunks: Those of the result, where `func` changes their shape.
        kwargs: For `func`, which also gets `block_id` and `block_info` if it names them. As on
            Dask, `block_info` describes arrays in which each chunk has its halo.
    """
    if not args:
        raise TypeError("map_overlap needs at least one array after the function")
    spec = spec_of(*args)
    arrays = [as_lazy(x, spec) for x in args]
    widest = max(arrays, key=lambda x: x.ndim)
    ndim = widest.ndim
    dropped = normalize_axis_tuple(() if drop_axis is None else drop_axis, ndim)
    steps = (
        dict(enumerate(chunk_shape(with_whole_axes("map_overlap", widest, dropped))))
        if dropped
        else None
    )
    named, _, _ = unified([(x, range(ndim - x.ndim, ndim)) for x in arrays], steps)
    settings = zip(named, _each(depth, len(args)), _each(boundary, len(args)), strict=True)
    blocks, halos = zip(*(_with_halo(x, d, b) for (x, _), d, b in settings), strict=True)
    # The result follows, along each axis, the longest of the arrays.
    leading = [
        max(
            (each[a] for each in halos if len(each) >= -a),
            key=lambda h: (h.size, h.before + h.after),
        )
        for a in range(-ndim, 0)
    ]
    sources: list[int | None] = [axis for axis in range(ndim) if axis not in dropped]
    if new_axis is None:
        new_axis = range(len(chunks) - len(sources)) if chunks is not None else ()
    added = np.atleast_1d(new_axis).tolist()
    for axis in sorted(normalize_axis_tuple(added, len(sources) + len(added))):
        sources.insert(axis, None)
    if chunks is not None and len(chunks) != len(sources):
        raise ValueError(f"chunks has {len(chunks)} axes, but the result has {len(sources)}")
    trim = False if trim is None and chunks is not None else trim
    kept = [Halo(1, 1, 0, 0, False) if axis is None else leading[axis] for axis in sources]
    given = [None] * len(kept) if chunks is None else chunks
    axes = [_result_axis(*pair, trim is not False) for pair in zip(kept, given, strict=True)]

    meta = kwargs.pop("meta", None)
    for ignored in ("align_arrays", "allow_rechunk"):  # Dask's, for what is always done here
        kwargs.pop(ignored, None)
    function = partial(func, **kwargs) if kwargs else func
    takes_block_id = has_keyword(func, "block_id")
    if dtype is None and meta is None:
        small = [[min(h.size, 2) + h.before + h.after for h in each] for each in halos]
        firsts = [[sum(h.lengths(0)) for h in each] for each in halos]
        trial = partial(function, block_id=(0,) * len(kept)) if takes_block_id else function
        dtype = inferred_dtype(trial, blocks, small, firsts)
    dtype = any_dtype(meta.dtype if dtype is None else dtype)
    axes_of = [
        [sources.index(a) if a in sources else None for a in range(ndim - x.ndim, ndim)]
        for x in blocks
    ]
    if has_keyword(func, "block_info") and "block_info" not in kwargs:
        inputs = dict(enumerate(zip(map(_grid_with_halos, halos), axes_of, strict=True)))
        sizes, lengths = [size for size, _ in axes], [step for _, step in axes]
        made = Grid.of(lengths, sizes) if trim is False else _grid_with_halos(kept)
        function = partial(
            with_block_info, function, BlockInfo(inputs, made, dtype), takes_block_id
        )
        takes_block_id = True
    is_cut = any(h.ends_at_the_array and h.before + h.after for each in halos for h in each)
    if is_wrapped := is_cut or trim is not False:
        function = partial(_call, function, takes_block_id, halos, sources, kept, trim)
    return operation(
        getattr(func, "__name__", "map_overlap"),
        function,
        *map(Chunk, blocks, axes_of),
        shape=tuple(size for size, _ in axes),
        chunks=tuple(step for _, step in axes),
        dtype=dtype,
        traits=USERS,
        by_edges=True,
        block_id=takes_block_id or is_wrapped,
        extra_bytes=extra_projected_mem + (trim is not False) * max(x.chunkmem for x in blocks),
    )


def _each(setting: Any, count: int) -> list[Any]:
    if isinstance(setting, list) and len(setting) != count:
        raise ValueError(
            f"a list of depths or boundaries needs an entry for each of the {count} arrays: "
            "use a tuple for an entry for each axis"
        )
    return setting if isinstance(setting, list) else [setting] * count


def _by_axis(setting: Any, ndim: int, default: Any) -> list[Any]:
    if isinstance(setting, tuple):
        setting = dict(zip(range(ndim), setting, strict=False))
    if not isinstance(setting, dict):
        setting = dict.fromkeys(range(ndim), setting)
    given = {normalize_axis_index(axis, ndim): value for axis, value in setting.items()}
    return [default if given.get(axis) is None else given[axis] for axis in range(ndim)]


def _with_halo(x: Lazy, depth: Any, boundary: Any) -> tuple[Lazy, tuple[Halo, ...]]:
    halos, rules = [], dict[int, Boundary]()
    pairs = zip(_by_axis(depth, x.ndim, 0), _by_axis(boundary, x.ndim, "none"), strict=True)
    for axis, (deep, kind) in enumerate(pairs):
        before, after = map(operator.index, np.broadcast_to(deep, 2).tolist())
        if min(before, after) < 0:
            raise ValueError(f"a depth cannot be negative, as {deep} is")
        is_named = isinstance(kind, str) and kind in _MODES
        if isinstance(kind, str) and not is_named and x.dtype.kind not in "OSTUM":
            raise ValueError(f"boundary must be a constant or one of {list(_MODES)}, not {kind!r}")
        if not x.shape[axis]:
            before = after = 0
        # Dask casts a constant as `np.full` does, which only warns of NaN among integers.
        rules[axis] = _MODES[kind] if is_named else Fill(*np.full(2, kind, x.dtype))
        step = max(chunk_shape(x)[axis], 1)
        ends = is_named and kind == "none"
        halos.append(Halo(x.shape[axis], step, before, after, ends, uneven_edges(x, axis)))
    depths = {axis: (each.before, each.after) for axis, each in enumerate(halos)}
    return haloed("overlap", x, depths, rules), tuple(halos)


def _result_axis(halo: Halo, given: Any, trims: bool) -> tuple[int, Cut]:
    """The length and the chunks of an axis of the result."""
    depth = halo.before + halo.after
    if trims and (depth or given is None):
        first = halo.step if given is None else np.ravel(given)[0]
        owns = (halo.step, halo.lengths(0)[1])
        if first not in (*owns, *(own + depth for own in owns), sum(halo.lengths(0))):
            raise ValueError("with trim=True the function cannot resize an axis that has a halo")
        return halo.size, halo.cut
    if given is None:
        given = [sum(halo.lengths(index)) for index in range(halo.count)]
    elif not np.ndim(given):
        if given == halo.step:
            return halo.size, halo.cut
        given = [given] * halo.count
    if len(given) > halo.count or (len(given) > 1 and min(given) < 1):
        raise ValueError(
            f"the result needs at most {halo.count} chunks along an axis, and no empty one: pass "
            "trim=True, or such chunks="
        )
    return sum(given), tuple(given)


def _grid_with_halos(halos: Sequence[Halo]) -> Grid:
    chunks = [[sum(h.lengths(index)) for index in range(h.count)] for h in halos]
    return Grid.of(chunks, list(map(sum, chunks)))


def _call(
    function: Callable[..., Any],
    takes_block_id: bool,
    halos: Sequence[Sequence[Halo]],
    sources: Sequence[int | None],
    kept: Sequence[Halo],
    trim: bool | None,
    *blocks: Any,
    block_id: Shape,
) -> Any:
    ndim, indices, arguments = max(map(len, halos)), dict(zip(sources, block_id, strict=True)), []
    for block, own in zip(blocks, halos, strict=True):
        for axis, halo in enumerate(own):
            index = min(indices.get(axis + ndim - len(own), 0), halo.count - 1)
            lengths = halo.lengths(index)
            if sum(lengths) < block.shape[axis]:
                start = halo.before - lengths[0]
                block = part(block, axis, start, start + sum(lengths))
        arguments.append(block)
    result = function(*arguments, **({"block_id": block_id} if takes_block_id else {}))
    if trim is False:
        return result
    for axis, (halo, index) in enumerate(zip(kept, block_id, strict=True)):
        before, own_length, after = halo.lengths(index)
        found = result.shape[axis] if np.ndim(result) == len(kept) else None
        if found == before + own_length + after:
            result = part(result, axis, before, before + own_length)
        elif before + after and (trim or found != own_length):
            raise ValueError(
                f"the function returned a chunk of shape {np.shape(result)}, which has no halo of "
                f"{(before, after)} around {own_length} elements to trim along axis {axis}. If it "
                "changes the shape, pass trim=False and chunks="
            )
    return result
