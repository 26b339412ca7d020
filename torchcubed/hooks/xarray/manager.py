"""cubed-xarray's chunk manager, extended for the arrays of one torchcubed Spec.

It is not registered with xarray, because cubed-xarray's own claims every Cubed array. The hooks
hand it out instead. It knows the Spec, so the helper arrays that xarray makes have it too.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cubed
import numpy as np
from cubed.spec import Spec
from cubed_xarray.cubedmanager import CubedManager
from xarray.namedarray.pycompat import is_chunked_array

from torchcubed import lazy
from torchcubed.array_api.result import Result
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray import reading, sizing, writing
from torchcubed.hooks.xarray.quantities import QuantityManager, is_quantity, magnitude_of
from torchcubed.hooks.xarray.recognising import is_ours, spec_in
from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Lazy, chunk_shape, cuts_of
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.dask.recognising import adopted, is_dasks
from torchcubed.lazy.grids import as_asked
from torchcubed.lazy.mapping.gufuncs import with_room_for_nan
from torchcubed.lazy.reductions import custom
from torchcubed.lazy.storing.persisting import persisted


class Manager(CubedManager):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    @property
    def array_api(self) -> Any:
        return _Namespace(self.spec)

    def is_chunked_array(self, data: Any) -> bool:
        return _combines(data)

    def get_auto_chunk_size(self) -> int:
        return sizing.automatic_bytes(self.spec)

    def normalize_chunks(
        self,
        chunks: Any,
        shape: Any = None,
        limit: int | None = None,
        dtype: Any = None,
        previous_chunks: Any = None,
    ) -> Any:
        return sizing.for_opening(chunks, shape, dtype, self.spec, previous_chunks, limit)

    def from_array(self, data: Any, chunks: Any, **dasks_options: Any) -> Lazy:
        lengths = sizing.chunk_lengths(chunks, data.shape, data.dtype, self.spec)
        return reading.lazily(data, as_asked(chunks, lengths), self.spec)

    def rechunk(self, data: Lazy, chunks: Any, **options: Any) -> Lazy:
        data = adopted(data, self.spec)
        lengths = sizing.chunk_lengths(chunks, data.shape, data.dtype, self.spec, chunk_shape(data))
        cuts = as_asked(chunks, lengths, cuts_of(data))
        return copy.copy(recut(data, cuts, **options))  # an assignment changes only one

    def unify_chunks(self, *args: Any, **_: Any) -> tuple[dict[Any, Any], list[Lazy]]:
        pairs = list(zip(adopted(args[::2], self.spec), args[1::2], strict=True))
        lazies, lengths, _cuts = unified([pair for pair in pairs if pair[1] is not None])
        chunks = {
            name: along
            for x, names in lazies
            for name, along in zip(names, x.chunks, strict=True)
            if sum(along) == lengths[name]
        }
        return chunks, [x if names is None else lazies.pop(0)[0] for x, names in pairs]

    def shuffle(self, x: Lazy, indexer: Sequence[Sequence[int]], axis: int, chunks: Any) -> Lazy:
        shuffled = lazy.take(x, np.concatenate(indexer).astype(np.int64), axis=axis)
        lengths = sizing.keeping_groups_whole(list(map(len, indexer)), chunk_shape(x)[axis])
        return self.rechunk(shuffled, {axis: lengths})

    def compute(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        """NumPy's arrays, on which pandas and xarray's plots rely."""
        data = adopted(data, self.spec)
        results = list(cubed.compute(*filter(self.is_chunked_array, data), **options))
        return tuple(np.asarray(results.pop(0)) if self.is_chunked_array(x) else x for x in data)

    def persist(self, *data: Any, **options: Any) -> tuple[Any, ...]:
        return persisted(adopted(data, self.spec), **options)

    def store(self, sources: Any, targets: Any, **options: Any) -> Any:
        return writing.store(adopted(sources, self.spec), targets, **options)

    def map_blocks(self, func: Callable[..., Any], *args: Any, **options: Any) -> Lazy:
        args = adopted(args, self.spec)
        if len(args) == 1 and (decode := reading.decoder(func)):
            return decode(args[0], options["dtype"])
        others = {index: x for index, x in enumerate(args) if not self.is_chunked_array(x)}
        bound = _Bound(func, others) if others else func
        return lazy.map_blocks(bound, *filter(self.is_chunked_array, args), **options)

    def apply_gufunc(self, func: Callable[..., Any], signature: str, *args: Any, **kw: Any) -> Any:
        if kw.get("output_dtypes") is not None and not kw.get("vectorize"):
            kw["output_dtypes"] = with_room_for_nan(func, signature, args, kw["output_dtypes"])
        return lazy.apply_gufunc(func, signature, *args, **kw)

    reduction = staticmethod(custom.reduction)
    scan = staticmethod(custom.scan)


class _Namespace:
    """`torchcubed.lazy`, in which the functions that make arrays have a Spec already."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def __getattr__(self, name: str) -> Any:
        makes_arrays = name in ("arange", "asarray", "empty", "full", "ones", "zeros")
        found = getattr(lazy, name)
        return partial(found, spec=self._spec) if makes_arrays else found


class _Bound:
    """A chunk function, with the arguments that are not arrays in their places."""

    def __init__(self, function: Callable[..., Any], others: dict[int, Any]) -> None:
        self._function, self._others = function, others
        self.__name__ = getattr(function, "__name__", "map_blocks")

    def __call__(self, *chunks: Any, **options: Any) -> Any:
        arguments = list(chunks)
        for index, value in self._others.items():
            arguments.insert(index, value)
        return self._function(*arguments, **options)


def _combines(x: Any) -> bool:
    return isinstance(x, cubed.Array) or is_dasks(x)


@hook("xarray.namedarray.parallelcompat:get_chunked_array_type", "*args")
def manager_of(original: Callable[..., Any], *args: Any) -> Any:
    chunked = list(filter(is_chunked_array, args))
    bare = list(map(magnitude_of, chunked))
    if any(map(is_ours, bare)) and all(map(_combines, bare)):
        ours = Manager(spec_in(bare))
        return QuantityManager(ours) if any(map(is_quantity, chunked)) else ours
    return original(*args)


@hook("xarray.compat.array_api_compat:get_array_namespace", "*values")
def namespace_of(original: Callable[..., Any], *values: Any) -> Any:
    """An array that was made with no Spec goes along with one that has torchcubed's."""
    values = tuple(np.asarray(x) if isinstance(x, Result) else x for x in values)
    if not any(map(is_ours, values)):
        return original(*values)
    manager_of(_refuse_mixture, *values)
    if any(map(is_quantity, values)):
        return np  # whose functions pint takes over
    return original(*(x for x in values if is_ours(x) or not _combines(x)))


def _refuse_mixture(*values: Any) -> None:
    other = next(x for x in values if is_chunked_array(x) and not _combines(x))
    raise TypeError(
        f"torchcubed's arrays cannot be combined with those of {type(other).__module__}: open or "
        "chunk both with from_array_kwargs={'spec': spec}"
    )


def _delegate(
    name: str, original: Callable[..., Any], manager: Any, /, *args: Any, **kw: Any
) -> Any:
    """Pass a call on cubed-xarray's own manager to ours, if the arguments have our Spec."""
    spec = spec_in(args)
    if spec is None or isinstance(manager, Manager):
        return original(manager, *args, **kw)
    return getattr(Manager(spec), name)(*args, **kw)


for _name in (
    *("apply_gufunc", "compute", "map_blocks", "persist", "rechunk", "reduction", "scan"),
    *("shuffle", "store", "unify_chunks"),
):
    hook(f"cubed_xarray.cubedmanager:CubedManager.{_name}", "self, ...")(partial(_delegate, _name))
