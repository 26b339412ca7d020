"""The methods of Dask's arrays, with Dask's arguments and defaults. Few of them need Dask."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import zarr

from torchcubed import lazy
from torchcubed.lazy.dask.recognising import is_dasks, is_dasks_task
from torchcubed.lazy.dispatch.results import lazies_in, replaced
from torchcubed.lazy.mapping.blocks import AsItIs
from torchcubed.lazy.operands import as_lazy, spec_of
from torchcubed.lazy.protocol import Lazy
from torchcubed.lazy.sparse_operands import SparseResult, is_sparse
from torchcubed.lazy.storing import assigning
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.lazy.storing.targets import ZARR_OPTIONS

# These name Dask's tasks or check their results. They are not for the user's function.
_DASKS_OWN = ("name", "token", "enforce_ndim")


def _for_the_function(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _DASKS_OWN}


def _mapped(name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `lazy`'s function of this name, or of Dask's if only that can make it."""
    has_dask = importlib.util.find_spec("dask") is not None
    if not (has_dask and _needs_dask(func, args, kwargs)):
        given = _with_plain_arguments(args) if name == "map_blocks" else args
        try:
            return getattr(lazy, name)(func, *given, **_for_the_function(kwargs))
        except SparseResult:
            if not has_dask:
                raise
    args, kwargs = replaced((args, kwargs), as_dask)
    return getattr(importlib.import_module("dask.array"), name)(func, *args, **kwargs)


def _with_plain_arguments(args: Any) -> list[Any]:
    """Dask passes on whatever is not its array, such as a list, a table or a grid with a shape.

    Numbers that broadcast with the chunks remain operands, which are counted and reach the device.
    """
    ndim = max((x.ndim for x in lazies_in(args)), default=-1)

    def is_operand(x: Any) -> bool:
        is_numbers = isinstance(x, np.ndarray) and x.dtype.kind in "biufc"
        if is_numbers or isinstance(x, torch.Tensor):
            return bool(x.ndim <= ndim)
        return is_dasks(x) or any(True for _ in lazies_in(x))

    return [x if ndim < 0 or is_operand(x) else AsItIs(x) for x in args]


def _needs_dask(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Only Dask has sparse, masked or unsized chunks, and fills in a `Delayed` argument."""
    meta, module = kwargs.get("meta"), getattr(func, "__module__", None) or ""
    is_for_masks = np.ma.isMaskedArray(meta) or module.split(".")[:2] == ["numpy", "ma"]
    chunks = kwargs.get("chunks")
    is_unsized = np.iterable(chunks) and any(n != n for along in chunks for n in np.ravel(along))
    has_tasks = any(map(is_dasks_task, (*args, *kwargs.values())))
    return is_for_masks or is_sparse(meta) or is_unsized or has_tasks


def map_blocks(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Lazy:
    """`dask.array.map_blocks`."""
    return _mapped("map_blocks", func, args, kwargs)


def map_overlap(
    func: Callable[..., Any],
    /,
    *args: Any,
    depth: Any = None,
    boundary: Any = None,
    trim: bool = True,
    **kwargs: Any,
) -> Lazy:
    """`dask.array.map_overlap`, which trims unless it is told not to."""
    options = {"depth": depth or 0, "boundary": boundary, "trim": trim}
    return _mapped("map_overlap", func, args, options | kwargs)


def store(
    sources: Any,
    targets: Any,
    lock: Any = True,
    regions: Any = None,
    compute: bool = True,
    return_stored: bool = False,
    **options: Any,
) -> Any:
    """`dask.array.store`. With `return_stored` it gives lazy arrays that read the targets."""
    _check_return_stored(return_stored, compute)
    is_one = not isinstance(sources, list | tuple)
    sources, targets = ([sources], [targets]) if is_one else (sources, targets)
    spec = spec_of(*sources)
    sources = [as_lazy(x, spec) for x in sources]
    regions = regions if isinstance(regions, list) else [regions] * len(sources)
    parts = [_part(*each) for each in zip(sources, targets, regions, strict=True)]
    done = assigning.store(sources, targets, regions=parts, lock=lock, compute=compute, **options)
    if not return_stored:
        return done
    stored = [lazy.from_array(t, spec=spec)[p] for t, p in zip(targets, parts, strict=True)]
    return stored[0] if is_one else tuple(stored)


def _part(x: Lazy, target: Any, region: Any) -> tuple[slice, ...]:
    """Where `x` goes in the target. As on Dask, it need not fill its region."""
    region = (region,) if isinstance(region, slice) else tuple(region or ())
    shape = getattr(target, "shape", None) or x.shape
    if not len(region) <= len(shape) == x.ndim or not all(
        isinstance(each, slice) for each in region
    ):
        raise ValueError("store needs a target with the source's axes, and a region of slices")
    region += (slice(None),) * (x.ndim - len(region))
    room = [range(n)[each] for n, each in zip(shape, region, strict=True)]
    if any(each.step != 1 or len(each) < n for each, n in zip(room, x.shape, strict=True)):
        raise ValueError(
            f"An array of shape {x.shape} does not fit the region {region} of a target of shape "
            f"{shape}: give slices that are long enough, and have no step"
        )
    return tuple(slice(each.start, each.start + n) for each, n in zip(room, x.shape, strict=True))


def to_zarr(
    arr: Lazy,
    url: Any,
    component: str | None = None,
    storage_options: dict[str, Any] | None = None,
    region: Any = None,
    compute: bool = True,
    return_stored: bool = False,
    mode: str = "a",
    **options: Any,
) -> Any:
    """`dask.array.to_zarr`, which also takes the options of `lazy.to_zarr`."""
    _check_return_stored(return_stored, compute)
    if unknown := options.keys() & {"compressor", "dtype", "regions", "shape"}:
        raise TypeError(f"to_zarr has no argument {min(unknown)}=: see torchcubed.lazy.to_zarr")
    if mode not in ("a", "w"):
        raise ValueError(f"mode={mode!r} is not 'a', or 'w' to replace an array that is there")
    path = options.pop("name", component)
    place: dict[str, Any] = {"storage_options": storage_options} if storage_options else {}
    options = {"overwrite": mode == "w"} | place | options
    # Now, so that a bad target is refused at once, and a later write to `arr` changes nothing.
    zarrs = {key: options.pop(key) for key in (*ZARR_OPTIONS, "overwrite") if key in options}
    writing: Any = lazy.to_zarr(arr, url, path, region, compute=False, **zarrs)
    delayed = assigning.Delayed(partial(writing.compute, _return_in_memory_array=False, **options))
    if not compute:
        return delayed
    delayed.compute()
    if not return_stored:
        return None
    stored = url if isinstance(url, zarr.Array) else zarr.open_array(url, path=path or "", **place)
    return lazy.from_array(stored, spec=arr.spec)[region or ...]


def _check_return_stored(return_stored: bool, compute: bool) -> None:
    if return_stored and not compute:
        raise ValueError("return_stored=True reads what was written, so it needs compute=True")


def as_dask(x: Any) -> Any:
    return importlib.import_module("torchcubed.lazy.dask.graphs").as_dask(x)


class _Points:
    """`x.vindex`. Unlike NumPy's indexing, it always puts the axes of the points first."""

    def __init__(self, x: Lazy) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Lazy:
        items = key if isinstance(key, tuple) else (key,)
        if any(item is None for item in items):
            raise IndexError(f"vindex cannot add an axis with None: {key!r}")
        if (gap := next((i for i, item in enumerate(items) if item is ...), None)) is not None:
            items = (
                *items[:gap],
                *[slice(None)] * (self._x.ndim - len(items) + 1),
                *items[gap + 1 :],
            )
        points = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
        slices = [item for item in items if isinstance(item, slice)]
        moved = lazy.moveaxis(self._x, points, range(len(points)))
        return lazy.copy(moved[(*(items[axis] for axis in points), *slices)])


class DaskMethods:
    """The methods that a lazy array shares with `dask.array.Array` and not with NumPy's."""

    def map_blocks(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Lazy:
        """Call `func` on each chunk, with the corresponding chunks of any arrays in `args`."""
        return map_blocks(func, self, *args, **kwargs)

    def map_overlap(
        self,
        func: Callable[..., Any],
        depth: Any,
        boundary: Any = None,
        trim: bool = True,
        **kwargs: Any,
    ) -> Lazy:
        """Call `func` on each chunk with a halo, and by default cut the halo off its result."""
        return map_overlap(func, self, depth=depth, boundary=boundary, trim=trim, **kwargs)

    def rechunk(
        self: Any,
        chunks: Any = "auto",
        threshold: Any = None,
        block_size_limit: Any = None,
        balance: bool = False,
        method: Any = None,
        **options: Any,
    ) -> Lazy:
        """The same values in other chunks. Dask's `threshold` and `method` are not needed."""
        if isinstance(chunks, tuple) and all(isinstance(each, tuple) for each in chunks):
            chunks = chunks[: self.ndim]  # Dask's `sliding_window_view` lists further axes
        return lazy.rechunk(
            self, chunks, block_size_limit=block_size_limit, balance=balance, **options
        )

    @property
    def vindex(self: Any) -> _Points:
        """Indexing by points, whose axes come first in the result."""
        return _Points(self)

    @property
    def partitions(self: Any) -> Any:
        return self.blocks

    def persist(self, **options: Any) -> Lazy:
        """`torchcubed.persist`, with the options of `compute`."""
        return persisted([self], **options)[0]

    def to_zarr(self: Any, url: Any, *args: Any, **options: Any) -> Any:
        """Write to Zarr, with the arguments of `dask.array.to_zarr`."""
        return to_zarr(self, url, *args, **options)

    def store(self, target: Any, **options: Any) -> Any:
        """Write to a Zarr array, or to anything else that takes assignments to slices."""
        return store(self, target, **options)

    def topk(self, k: int, axis: int = -1, split_every: Any = None) -> Lazy:
        return lazy.topk(self, k, axis=axis)

    def argtopk(self, k: int, axis: int = -1, split_every: Any = None) -> Lazy:
        return lazy.argtopk(self, k, axis=axis)

    def moment(
        self: Any,
        order: int,
        axis: Any = None,
        dtype: Any = None,
        keepdims: bool = False,
        ddof: int = 0,
        split_every: Any = None,
    ) -> Lazy:
        """The central moment of this order."""
        deviations = self - lazy.mean(self, axis=axis, dtype=dtype, keepdims=True)
        total = lazy.sum(deviations**order, axis=axis, keepdims=keepdims)
        return total / (self.size // max(total.size, 1) - ddof)

    def shuffle(self, indexer: list[list[int]], axis: int, chunks: str = "auto") -> Lazy:
        """The elements at these indices along an axis, with a chunk for each list of them."""
        taken = lazy.take(self, np.concatenate(indexer).astype(np.int64), axis=axis)
        return lazy.rechunk(taken, {axis: tuple(map(len, indexer))})

    def compute_chunk_sizes(self: Any) -> Lazy:
        """The array itself, whose chunks are always known."""
        return self

    def to_delayed(self, optimize_graph: bool = True) -> np.ndarray:
        """A Dask `Delayed` for each chunk. Those that are computed together share their work."""
        # Optimising now would tie every chunk to one computation of the whole array.
        return as_dask(self).to_delayed(optimize_graph=False)

    def to_dask_dataframe(self, *args: Any, **kwargs: Any) -> Any:
        """Dask's dataframe of the values. What is done with it runs on Dask."""
        return as_dask(self).to_dask_dataframe(*args, **kwargs)
