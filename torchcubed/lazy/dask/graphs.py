"""The Dask graph of a lazy array, in which one task runs torchcubed and the others read its result.

Dask culls a graph from its last layer to its first. Each array's layer then notes which of its
chunks are wanted. All those layers depend on one that is empty until it is culled in turn, and that
answers every request with a single computation.
"""

import itertools
import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.array.core import Array, finalize
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from torchcubed import lazy
from torchcubed._task import note_fallback
from torchcubed.compat.internals import Spec, cubed_compute, storage_of
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy, cuts_of, evened
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.dispatch.masked_calls import mask_of, unmasked
from torchcubed.lazy.dispatch.results import as_numpy
from torchcubed.lazy.grids import blocks_at
from torchcubed.lazy.storing.persisting import persisted
from torchcubed.lazy.write_through import is_masked, snapshot
from torchcubed.plan.declared import PURE

__all__ = ["Array", "as_dask", "finalize", "graph_of", "rebuilt"]

_COMPUTATION = "torchcubed"
_MASK_OF = "mask of "
Culled = tuple[Layer, dict[Any, set[Any]]]


def graph_of(x: Lazy) -> HighLevelGraph:
    """It takes no time to make, however many chunks there are."""
    layers = {_COMPUTATION: _Computation({}), x.name: ChunksLayer(snapshot(x))}
    return HighLevelGraph(layers, {_COMPUTATION: set(), x.name: {_COMPUTATION}})


def as_dask(x: Any) -> Array:
    """A real Dask array with the values of `x`."""
    return Array(graph_of(x), x.name, x.chunks, meta=x._meta)


def rebuilt(name: str, chunks: Any, meta: Any, spec: Spec, graph: Any, rename: Any = None) -> Lazy:
    """The lazy array of the chunks that `dask.persist` has made."""
    persisted_by_dask = Array(graph, (rename or {}).get(name, name), chunks, meta=meta)
    return lazy.from_array(persisted_by_dask, spec=spec)


class _Request:
    """The chunks of an array that lie at these indices along each of its axes."""

    def __init__(self, x: Lazy, picks: Sequence[Sequence[int]]) -> None:
        self.x, self.picks = x, picks
        self.key = f"torchcubed-result-{tokenize(x, picks)}"
        self._places = []
        for lengths, picked in zip(x.chunks, picks, strict=True):
            edges = itertools.pairwise([0, *itertools.accumulate(lengths[i] for i in picked)])
            self._places.append(dict(zip(picked, itertools.starmap(slice, edges), strict=True)))

    def selections(self) -> dict[str, Lazy]:
        """The values by the request's key, and their mask if they have one."""
        masks = {_MASK_OF + self.key: mask_of(self.x)} if is_masked(self.x) else {}
        return {key: self._picked(x) for key, x in ({self.key: unmasked(self.x)} | masks).items()}

    def _picked(self, x: Lazy) -> Lazy:
        x = recut(x, cuts_of(self.x))
        for axis, picked in enumerate(self.picks):
            if len(picked) < x.numblocks[axis]:
                x = blocks_at(x, (*[slice(None)] * axis, list(picked)))
        return x

    def reader(self, key: tuple[Any, ...]) -> Task:
        region = tuple(places[i] for places, i in zip(self._places, key[1:], strict=True))
        return Task(key, _read, TaskRef(self.key), self.key, DataNode(None, region))


_requests: weakref.WeakValueDictionary[str, _Request] = weakref.WeakValueDictionary()


class ChunksLayer(Layer):
    """A task for each chunk. In case the graph is never culled, it has its own computation too."""

    has_legacy_tasks = True  # which makes Dask hand `cull` the keys of the whole graph

    def __init__(self, x: Lazy) -> None:
        super().__init__()
        self.x = x
        self._whole: _Request | None = None

    @property
    def whole(self) -> _Request:
        self._whole = self._whole or _Request(self.x, [list(range(n)) for n in self.x.numblocks])
        return self._whole

    def is_materialized(self) -> bool:
        return False

    def get_output_keys(self) -> set[Any]:
        return set(itertools.product([self.x.name], *map(range, self.x.numblocks)))

    def __len__(self) -> int:
        return 1 + self.x.npartitions

    def __iter__(self) -> Iterator[Any]:
        yield self.whole.key
        yield from itertools.product([self.x.name], *map(range, self.x.numblocks))

    def __getitem__(self, key: Any) -> Task:
        if self._is_chunk(key):
            return self.whole.reader(key)
        if key == self.whole.key:
            return Task(key, _Job([self.whole], goes_to_dask=True))
        raise KeyError(key)

    def _is_chunk(self, key: Any) -> bool:
        return type(key) is tuple and key[0] == self.x.name and len(key) == 1 + self.x.ndim

    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> Culled:
        if not (wanted := list(filter(self._is_chunk, keys))):
            return MaterializedLayer({}), {}
        picks = [sorted({int(key[1 + axis]) for key in wanted}) for axis in range(self.x.ndim)]
        request = _Request(self.x, picks)
        request = _requests.setdefault(request.key, request)
        culled = MaterializedLayer({key: request.reader(key) for key in wanted})
        culled.request = request  # type: ignore[attr-defined]  # for `_Computation.cull` to find
        return culled, {key: {request.key} for key in wanted}


class _Computation(MaterializedLayer):
    def cull(self, keys: set[Any], all_hlg_keys: Collection[Any]) -> Culled:
        asked = sorted(key for key in keys if isinstance(key, str) and key in _requests)
        if not asked:
            return self, {}
        requests = [_requests[key] for key in asked]
        names = {request.x.name for request in requests}
        goes_to_dask = any(type(key) is tuple and key[0] not in names for key in all_hlg_keys)
        job = f"torchcubed-{tokenize(asked, goes_to_dask)}"
        tasks = {key: Task(key, _same, TaskRef(job)) for key in asked}
        tasks[job] = Task(job, _Job(requests, goes_to_dask))
        return MaterializedLayer(tasks), {key: set(t.dependencies) for key, t in tasks.items()}


@dataclass(eq=False)
class _Job:
    """Computes what was requested, with one computation for each Spec."""

    requests: list[_Request]
    goes_to_dask: bool  # whether the graph has arrays that Dask itself computes

    def __call__(self) -> "_Results":
        results, waiting = _Results(), self.requests
        while waiting:
            spec = waiting[0].x.spec
            arrays = {
                k: x
                for each in waiting
                if each.x.spec == spec
                for k, x in each.selections().items()
            }
            waiting = [each for each in waiting if each.key not in arrays]
            if self.goes_to_dask:
                arrays = {key: _reported(x) for key, x in arrays.items()}
            results.update(zip(arrays, _computed(list(arrays.values()), spec), strict=True))
        return results

    def __dask_tokenize__(self) -> Any:
        return [each.key for each in self.requests], self.goes_to_dask


def _computed(arrays: list[Lazy], spec: Spec) -> list[Any]:
    """NumPy's arrays, or if those would exceed `allowed_mem`, Zarr's in the work directory."""
    is_plain = all(x.size and x.dtype.kind in "biufcmM" for x in arrays)
    if is_plain and sum(math.prod(x.shape) * x.itemsize for x in arrays) > spec.allowed_mem:
        return list(map(storage_of, persisted(list(map(evened, arrays)))))
    return list(map(as_numpy, cubed_compute(*arrays)))


def _reported(x: Lazy) -> Lazy:
    return pointwise("dask", _handed_over, x, dtype=x.dtype, traits=PURE)


def _handed_over(chunk: Any) -> Any:
    note_fallback("dask", "a Dask graph reads this result, and runs on Dask, outside allowed_mem")
    return chunk


_sent: list[Any] = []


class _Results(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        # Stored values go when this process lets go of them, and the receiver cannot say when.
        _sent.extend(each for each in self.values() if not isinstance(each, np.ndarray))
        return dict, (dict(self),)


def _same(results: Any) -> Any:
    return results


def _read(results: Mapping[str, Any], key: str, region: tuple[slice, ...]) -> Any:
    values = results[key]
    if (mask := results.get(_MASK_OF + key)) is not None:
        return np.ma.masked_array(values[region], mask[region])
    return values if values.dtype.kind == "O" and not region else values[region]
