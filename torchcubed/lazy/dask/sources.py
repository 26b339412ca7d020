"""A Dask array as the source of a lazy array.

Before a computation's first task, Dask computes the chunks that it will read, of all its Dask
sources at once. So the tasks that they share run once, and none runs after a target has changed.
"""

import itertools
import math
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import getitem
from typing import Any

import dask
import fsspec
import numpy as np
import zarr
from dask.array.core import Array, getter, getter_inline, getter_nofancy, slices_from_chunks
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from torchcubed import lazy
from torchcubed._task import current_task, note_fallback, note_origin, running
from torchcubed.chunks.netcdf.unpacking import with_nan
from torchcubed.compat.functions import innermost
from torchcubed.compat.internals import Spec, empty_virtual_array
from torchcubed.devices.dtypes import native
from torchcubed.lazy.build import Chunk, Lazy, Shape, fitted_grid, operation
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.dask.graphs import ChunksLayer
from torchcubed.lazy.dask.recognising import OPENERS
from torchcubed.lazy.lazy_array import MaskedLazyArray
from torchcubed.lazy.sparse_operands import FROM_SPARSE, densified, is_sparse
from torchcubed.lazy.write_through import snapshot
from torchcubed.plan.declared import CHEAP
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Op
from torchcubed.runtime import work_dirs

Key = tuple[Any, ...]
# Dask's results stay in memory if they take no more than this part of `allowed_mem`.
_SHARE_IN_MEMORY = 4


def from_dask(d: Array, spec: Spec) -> Lazy:
    """A lazy array with the values and the chunks of Dask's."""
    d = d.copy()  # an assignment to the original changes that object
    if math.isnan(d.size):
        d.compute_chunk_sizes()
    if not d.size:
        return lazy.empty(d.shape, d.dtype, spec=spec)
    if isinstance(layer := d.dask.layers.get(d.name), ChunksLayer):
        return snapshot(layer.x)
    grid = fitted_grid(d.chunks, d.shape)
    wrapped = _wrapped_array(d)
    if isinstance(wrapped, list):
        return recut(_in_memory(d, wrapped, grid.largest, spec), grid.cuts)
    if isinstance(wrapped, zarr.Array | np.ndarray):
        stored = getattr(wrapped, "chunks", grid.largest)
        return recut(lazy.from_array(wrapped, stored, spec=spec), grid.cuts)
    if type(wrapped) in OPENERS:
        return recut(OPENERS[type(wrapped)](wrapped, grid.largest, spec), grid.cuts)
    reader = _Reader(d)
    places = empty_virtual_array(grid.counts, dtype=bool, chunks=(1,) * d.ndim, spec=spec)
    result = operation(
        "from_dask",
        reader,
        Chunk(places, range(d.ndim)),
        shape=d.shape,
        chunks=grid.cuts,
        dtype=reader.dtype,
        traits=CHEAP,
        block_id=True,
        by_edges=True,
        extra_bytes=math.prod(grid.largest) * reader.dtype.itemsize,
    )
    if reader.is_masked:
        result.__class__ = MaskedLazyArray
    if is_sparse(d._meta) and getattr(d._meta, "fill_value", 0) == 0:
        setattr(result, FROM_SPARSE, wrapped)
    return result


def _wrapped_array(d: Array) -> Any:
    """The array that `d` only cuts into chunks, a list of chunks that are in memory, or None."""
    layers = d.dask.layers
    own, original = layers.get(d.name), f"original-{d.name}"
    if isinstance(own, Blockwise) and layers.keys() == {d.name, original}:
        array = layers[original][original]
        only_slices = own.task.func in (getter, getter_inline, getter_nofancy)
        return array if only_slices and (array.shape, array.dtype) == (d.shape, d.dtype) else None
    if isinstance(own, MaterializedLayer) and len(layers) == 1:
        chunks: list[Any] = [own.get(key) for key in flatten(d.__dask_keys__())]
        is_plain = all(type(c) is np.ndarray or isinstance(c, np.generic) for c in chunks)
        if is_plain and all(chunk.dtype == d.dtype for chunk in chunks):
            return list(map(np.asarray, chunks))
    return None


def _in_memory(d: Array, chunks: list[np.ndarray], lengths: Shape, spec: Spec) -> Lazy:
    """`dask.array.from_array` slices a copy of its own, which then need not be copied again."""
    regions = slices_from_chunks(d.chunks)
    whole = chunks[0] if len(chunks) == 1 else chunks[0].base
    if type(whole) is np.ndarray and whole.shape == d.shape:
        views = (whole[(*region, ...)].__array_interface__ for region in regions)
        if all(
            view == chunk.__array_interface__ for view, chunk in zip(views, chunks, strict=True)
        ):
            return lazy.asarray(whole, chunks=lengths, spec=spec, copy=False)
    joined = np.empty(d.shape, d.dtype)
    for region, chunk in zip(regions, chunks, strict=True):
        joined[region] = chunk
    return lazy.from_array(joined, lengths, spec=spec)


class _Reader:
    """The chunk function of a Dask source."""

    def __init__(self, d: Array) -> None:
        self.array: Any = d
        self.name, self.is_masked = d.name, isinstance(d._meta, np.ma.MaskedArray)
        self.dtype = native(with_nan(d._meta).dtype if self.is_masked else d.dtype)
        # Dask's chunks may be empty, and ours may not.
        self._indices = [np.flatnonzero(lengths).tolist() for lengths in d.chunks]
        self.stages: list[_Stage] = []  # one for each computation that is running

    def key(self, coords: Coords) -> Key:
        return self.name, *(own[i] for own, i in zip(self._indices, coords, strict=True))

    def __call__(self, _place: Any, block_id: Coords) -> np.ndarray:
        note_fallback("dask", "a Dask array is a source, and runs on Dask, outside allowed_mem")
        note_origin("numpy")
        key = self.key(block_id)
        if stage := next((each for each in list(self.stages) if key in each.keys), None):
            chunk = stage.get(key)
        elif (task := current_task()) and task.graphs is not None:  # `explain` reads no data
            return np.ones(tuple(map(getitem, self.array.chunks, key[1:])), self.dtype)
        else:
            with running(None):
                chunk = self.array.blocks[key[1:]].compute(scheduler="synchronous")
        chunk = densified(chunk) if is_sparse(chunk) else chunk
        chunk = with_nan(chunk) if self.is_masked else np.asarray(chunk)
        is_text = chunk.dtype.kind in "SU" and self.dtype.kind in "SU"
        if not np.can_cast(chunk.dtype, self.dtype, "safe" if is_text else "same_kind"):
            raise TypeError(
                f"The Dask array {self.name} declares the dtype {self.dtype}, but has a chunk of "
                f"{chunk.dtype}: give the right dtype= or meta= where it is made"
            )
        return chunk.astype(self.dtype)  # a copy, since a task may write to its input

    def __getstate__(self) -> dict[str, Any]:
        """A worker reads files, and has no use for Dask's graph."""
        stages = [each for each in self.stages if each.folder]
        return vars(self) | {"stages": stages, "array": None if stages else self.array}


class _Stage:
    """Chunks that Dask has computed: in memory, or a file for each in the work directory."""

    def __init__(self, keys: Iterable[Key], spec: Spec, in_memory: bool) -> None:
        self.keys = {key: number for number, key in enumerate(keys)}
        self.held: dict[Key, Any] = {}
        self.folder, self.options = "", spec.storage_options or {}
        if not in_memory:
            name = work_dirs.owned(f"persisted-{uuid.uuid4().hex}")
            files, path = fsspec.url_to_fs(f"{work_dirs.work_dir_of(spec)}/{name}", **self.options)
            files.makedirs(path, exist_ok=True)
            self.folder = files.unstrip_protocol(path)
            weakref.finalize(self, _delete, files, path)

    def fill(self, arrays: Iterable[Array]) -> None:
        """Run Dask's tasks, on whichever scheduler Dask would choose."""
        name, arrays = f"torchcubed-source-{uuid.uuid4().hex}", list(arrays)
        keep: Callable[..., Any] = _write if self.folder else _as_it_is
        tasks = [
            Task((name, n), keep, TaskRef(key), f"{self.folder}/{n}", DataNode(None, self.options))
            for key, n in self.keys.items()
        ]
        layer = {task.key: task for task in tasks}
        layer[name] = Task(name, _listed, *(task.ref() for task in tasks))
        graph = HighLevelGraph.from_collections(name, layer, arrays)  # type: ignore[arg-type]
        with running(None):
            (chunks,) = dask.compute(_Chunks(name, graph))
        self.held = {} if self.folder else dict(zip(self.keys, chunks, strict=True))

    def get(self, key: Key) -> Any:
        if not self.folder:
            return self.held[key]
        files, path = fsspec.url_to_fs(f"{self.folder}/{self.keys[key]}", **self.options)
        with files.open(path, "rb") as file:
            return pickle.load(file)


class _Chunks(Delayed):
    """A graph that is optimised as an array's is."""

    __dask_optimize__ = staticmethod(lambda *args, **kw: Array.__dask_optimize__(*args, **kw))  # type: ignore[assignment]


def _listed(*chunks: Any) -> tuple[Any, ...]:
    return chunks


def _as_it_is(chunk: Any, *_: Any) -> Any:
    return chunk


def _write(chunk: Any, url: str, options: dict[str, Any]) -> None:
    files, path = fsspec.url_to_fs(url, **options)
    with files.open(path, "wb") as file:
        pickle.dump(chunk, file, pickle.HIGHEST_PROTOCOL)


def _delete(files: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        files.rm(path, recursive=True)


def repeats(op: Op) -> float:
    """About how often Dask's tasks would run, if each of the operation's chunks were made alone."""
    if not isinstance(reader := innermost(op.function), _Reader):
        return 1
    d = reader.array
    last = d.name, *(count - 1 for count in d.numblocks)
    return float(d.npartitions * len(d.dask.cull({last})) / len(d.dask))


@contextmanager
def staged(ops: Iterable[Op], spec: Spec, in_process: bool) -> Iterator[None]:
    """Have Dask compute the chunks that these operations read, and keep those meanwhile."""
    readers: dict[int, _Reader] = {}
    nbytes: dict[Key, int] = {}
    for op in ops:
        if isinstance(reader := innermost(op.function), _Reader):
            readers[id(reader)] = reader
            largest = math.prod(reader.array.chunksize) * reader.dtype.itemsize
            nbytes |= dict.fromkeys(map(reader.key, itertools.product(*op.tasks)), largest)
    if not readers:
        yield
        return
    fits = sum(nbytes.values()) <= spec.allowed_mem // _SHARE_IN_MEMORY
    stage = _Stage(nbytes, spec, in_memory=in_process and fits)
    stage.fill(reader.array for reader in readers.values())
    for reader in readers.values():
        reader.stages.append(stage)
    try:
        yield
    finally:
        for reader in readers.values():
            reader.stages.remove(stage)
