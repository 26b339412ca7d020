"""xarray's writes into an existing Zarr store: appends, regions, and replacing their own source.

xarray resizes arrays and writes coordinates before it hands over the lazy variables. So each write
is first rehearsed on a draft of the store, where a refusal changes nothing.
"""

import copy
import posixpath
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import cubed
import zarr
from cubed.storage.zarr import LazyZarrArray
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import StorePath

from torchcubed.chunks.draft_store import DraftStore
from torchcubed.chunks.layout import config_of
from torchcubed.compat.stores import may_share_storage, zarr_store
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.recognising import arrays_in, is_ours
from torchcubed.lazy.storing.persisting import set_aside
from torchcubed.lazy.storing.saving import reads_from

_CONSOLIDATED = ("zarr.json", ".zmetadata")
# What would take back the append that the current call of `to_zarr` has begun.
_undoing: ContextVar[list[Callable[[], None]] | None] = ContextVar("undoing", default=None)


@hook(
    "xarray.backends.writers:to_zarr",
    "dataset, store, mode, group, encoding, compute, consolidated, append_dim, region, "
    "safe_chunks, align_chunks, storage_options, zarr_format, write_empty_chunks, "
    "chunkmanager_store_kwargs",
)
def _to_zarr(
    original: Callable[..., Any],
    dataset: Any,
    store: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    arrays = list(filter(is_ours, arrays_in(dataset)))
    if arrays and store is not None and options.get("mode") == "w":
        place = zarr_store(store, options.get("storage_options"))
        group = LazyZarrArray(place, (), "u1", (), options.get("group"))
        if any(reads_from(x, group) for x in arrays):  # xarray begins by deleting the group
            dataset = dataset.copy(deep=False)
            for variable in dataset.variables.values():
                if variable.chunks is None and may_share_storage(variable, group):
                    variable.load()
            with set_aside([dataset], options.get("chunkmanager_store_kwargs") or {}) as (kept,):
                return original(kept, store, *args, **options)
    undoing: list[Callable[[], None]] = []
    token = _undoing.set(undoing)
    try:
        return original(dataset, store, *args, **options)
    except BaseException as error:
        for undo in undoing:
            try:
                undo()
            except OSError as failure:
                error.add_note(f"The append could not be taken back: {failure}")
        raise
    finally:
        _undoing.reset(token)


@hook(
    "xarray.backends.zarr:ZarrStore.store",
    "self, variables, attributes, check_encoding_set, writer, unlimited_dims",
)
def _store(
    original: Callable[..., None],
    backend: Any,
    variables: dict[Any, Any],
    attributes: dict[Any, Any],
    check_encoding_set: Any = frozenset(),
    writer: Any = None,
    unlimited_dims: Any = None,
) -> None:
    chunked = [each for each in variables.values() if each.chunks is not None]
    if chunked and all(is_ours(each.data) for each in chunked):
        # The store operation gives each stored chunk to one task, however the source is chunked.
        backend._safe_chunks = backend._align_chunks = False
        if backend._mode not in ("w", "w-"):
            draft, recorder = DraftStore(backend.zarr_group.store), _Recorder()
            copies = {name: each.copy(deep=False) for name, each in variables.items()}
            with warnings.catch_warnings(action="ignore"):  # the real write gives them
                original(_on(draft, backend), copies, attributes, check_encoding_set, recorder)
            recorder.validate(draft.store)
            if backend._append_dim is not None and (undoing := _undoing.get()) is not None:
                keys = {*draft.changes, *_CONSOLIDATED}
                get = partial(draft.store.get, prototype=default_buffer_prototype())
                undoing.append(
                    partial(_restore, draft.store, {key: sync(get(key)) for key in keys})
                )
    original(backend, variables, attributes, check_encoding_set, writer, unlimited_dims)


def _on(draft: DraftStore, backend: Any) -> Any:
    """A twin of xarray's backend that writes to the draft."""
    twin, group = copy.copy(backend), backend.zarr_group
    metadata = copy.deepcopy(group.metadata)  # zarr changes attributes in place
    twin.zarr_group = zarr.Group(zarr.AsyncGroup(metadata, StorePath(draft, group.path)))
    twin._consolidate_on_close = False
    twin._members = twin._fetch_members()
    return twin


class _Recorder:
    """Stands for xarray's `ArrayWriter`, and writes nothing."""

    def __init__(self) -> None:
        self._lazy: list[tuple[Any, Any, Any]] = []

    def add(self, source: Any, target: zarr.Array, region: Any = None) -> None:
        if is_ours(source):
            self._lazy.append((source, target, region))

    def validate(self, store: Store) -> None:
        """Plan the lazy writes, to arrays of `store` as they will be once they are resized."""
        arrays = []
        for source, drafted, region in self._lazy:
            place = StorePath(store, drafted.path)
            target = zarr.Array(zarr.AsyncArray(drafted.metadata, place, config_of(drafted)))
            arrays += cubed.store([source], [target], [region], compute=False)
        if arrays:
            cubed.plan(*arrays).validate()


def _restore(store: Store, metadata: dict[str, Any]) -> None:
    """Chunks that were written beyond an array's old end stay, and no reader sees them."""
    for key, value in metadata.items():
        directory, name = posixpath.split(key)
        if value is not None:
            sync(store.set(key, value))
        elif directory and name in ("zarr.json", ".zarray"):  # the append made this array
            sync(store.delete_dir(directory))
        elif sync(store.exists(key)):
            sync(store.delete(key))
