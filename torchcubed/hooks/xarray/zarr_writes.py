"""xarray's writes of datasets and trees to Zarr, as transactions.

xarray deletes, makes and resizes arrays before it hands over their values. So it is given a draft
of the store, and what it does there is the change that torchcubed then makes.
"""

import inspect
import os
import posixpath
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cubed
import numpy as np
import zarr
from cubed.core.array import check_array_specs
from cubed.spec import Spec
from xarray.backends import ZarrStore
from zarr.core.sync import sync
from zarr.storage import FsspecStore, StorePath

from torchcubed.chunks.draft_store import DraftStore, placed
from torchcubed.hooks.declaring import hook
from torchcubed.hooks.xarray.dask_arrays import without_dask
from torchcubed.hooks.xarray.recognising import is_ours, spec_in
from torchcubed.hooks.xarray.writing import (
    Transaction,
    call_of,
    inputs_of_change,
    variables_of,
)
from torchcubed.lazy.build import chunk_shape, is_uneven
from torchcubed.lazy.storing.appending import Append, in_place
from torchcubed.lazy.storing.changes import Change, Part, destroy, without_values
from torchcubed.lazy.storing.compatibility import region_in
from torchcubed.lazy.storing.journal import BEGUN, Journal, journals_at, leftovers
from torchcubed.lazy.storing.keys import array_at, documents_in, text_at
from torchcubed.lazy.storing.saving import write_to
from torchcubed.lazy.storing.targets import place_of
from torchcubed.lazy.storing.transactions import refusal, take_back
from torchcubed.lazy.storing.writing import Write, written

Original = Callable[..., Any]


@hook("xarray.backends.writers:to_zarr", "dataset, store, mode, group, ...")
@hook("xarray.backends.writers:_datatree_to_zarr", "dt, store, mode, ...")
def _to_zarr(original: Original, /, *args: Any, **given: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **given)
    bound.apply_defaults()
    (_, data), (_, store), *rest = bound.arguments.items()
    spec, options = spec_in(data), dict(rest)
    data = without_dask(data, spec)
    lazy = [v.data for v in variables_of(data).values() if v.chunks is not None] if spec else []
    if not lazy or store is None or not all(isinstance(x, cubed.Array) for x in lazy):
        return original(*args, **given)
    check_array_specs(lazy)
    compute, computing = options.pop("compute"), options.pop("chunkmanager_store_kwargs")
    root = _root(store, options.pop("storage_options"), options["group"])
    transaction = partial(Transaction, spec, options=computing)
    call = call_of(data, {key: options[key] for key in ("mode", "append_dim", "region")})

    change, dim = Change(root, call), options["append_dim"]
    is_repeat = _is_repeat(change, options, spec)
    unfinished = [] if is_repeat or dim is None else _unfinished_appends(root, data)
    for journal in unfinished:
        if not journal.is_published():  # the arrays may differ in length
            raise refusal(journal)
    if not is_repeat:
        _draft(partial(original, data), change, options)
    paths = [path for path, v in variables_of(data).items() if dim in v.dims]
    if append := paths and Append(change, dim, min(paths), spec):
        change = append.placed(is_delayed=not compute)
    if unfinished and not (append and append.is_repeat):
        raise refusal(unfinished[0])
    remaining = (lambda: change) if compute else _put_off(change, transaction)
    writes = transaction([partial(append.computed, remaining) if append else remaining])
    if not compute:
        return writes
    writes.compute()
    return _opened(root)


def _root(store: Any, storage_options: Any, group: str | None) -> StorePath:
    if isinstance(store, str) and "://" in store and not store.startswith("file://"):
        store = FsspecStore.from_url(store, storage_options=storage_options)  # as xarray would
    elif isinstance(store, str | os.PathLike) and not str(store).startswith("file://"):
        store = os.path.abspath(os.path.expanduser(store))
    root = place_of(store, group)
    if root.store.read_only:
        raise ValueError(f"{root} is read-only: open it for writing")
    return root


def _is_repeat(change: Change, options: dict[str, Any], spec: Spec) -> bool:
    """Look for an interrupted call before xarray looks at the store, which it may have changed."""
    for journal in journals_at(change.root):
        record = journal.record
        calls = record.calls
        is_same = bool(calls) and change.call() in calls
        if is_same and record.state != BEGUN:
            return True
        if record.before and (is_same or _template_call(change) in calls):
            take_back(journal, spec)  # a delayed write, which is about to make its room again
        elif record.makes_root and not calls and _makes(options) and journal.is_published():
            options["mode"] = "w"  # the store is that of a call that was killed at its very end
    return False


def _unfinished_appends(root: StorePath, data: Any) -> list[Journal]:
    """Those to the same variables, if readers may see their room without all their values."""
    names = variables_of(data).keys()
    return [
        journal
        for journal in journals_at(root)
        if journal.appends and (journal.record.state != BEGUN or journal.record.before)
        if not names.isdisjoint(entry.path for entry in journal.record.entries)
    ]


def _template_call(change: Change) -> str:
    return f"{change.call()} without its values"


def _makes(options: dict[str, Any]) -> bool:
    is_new = options["mode"] is None and options["append_dim"] is options["region"] is None
    return is_new or options["mode"] in ("w", "w-")


def _draft(to_zarr: Original, change: Change, options: dict[str, Any]) -> None:
    """Let xarray write to a draft, and fill in the change."""
    root, mode = change.root, options["mode"]
    draft = DraftStore(root.store, leftovers(root))
    is_empty = sync(draft.is_empty(root.path))
    change.replaces = mode == "w" and not is_empty
    change.makes_root = change.replaces or is_empty
    is_region = mode == "r+" or (mode is None and options["region"] is not None)
    is_region &= mode is not None or options["append_dim"] is None
    # Other jobs may add arrays while this one computes, so the metadata is consolidated last.
    backend = to_zarr(draft, **options | ({} if is_region else {"consolidated": False}))
    if not is_region and options["consolidated"] in (None, True):
        is_supported = draft.supports_consolidated_metadata
        change.consolidates = backend.zarr_group.metadata.zarr_format if is_supported else None
    for key, text in documents_in(draft, root).items():
        if (old := None if change.makes_root else text_at(root / key)) != text:
            change.documents[key], change.before[key] = text, old
    # xarray's order of variables differs between processes, and another order is another kernel.
    for source, drafted, region in sorted(draft.put_off, key=lambda each: each[1].path):
        place = StorePath(root.store, drafted.path)
        target, path = placed(drafted, place), posixpath.relpath(place.path, root.path or ".")
        if change.replaces:  # some encodings give metadata that zarr writes and then can't read
            zarr.open_array(draft, path=place.path, mode="r+")
        old_shape = None
        if not change.makes_root:
            is_changed = any(posixpath.dirname(key) == path for key in change.documents)
            old_shape = getattr(array_at(place) if is_changed else target, "shape", None)
        if isinstance(source, cubed.Array):
            region = write_to(source, target, None, region or None).region
        else:
            region = region_in(target, region or None, source)
        change.parts.append(Part(source, target, region, path, old_shape))


def _put_off(change: Change, transaction: Callable[..., Transaction]) -> Callable[[], Change]:
    """Store the metadata now, as xarray promises, so that other jobs can fill in regions.

    Returns what gives the rest of the change. A store that its own data replace is left as it is.
    """
    lazy = [part for part in change.parts if part.is_lazy]
    writes = [written(p.source, Write(p.target, p.region, needs_transaction=False)) for p in lazy]
    if writes:
        cubed.plan(*writes).validate()
    is_update = destroy([change], inputs_of_change(change))
    for part in change.parts:
        if not part.is_lazy:
            part.source = np.array(part.source)  # the caller may change it before `compute`
    if not change.parts or (is_update and change.replaces):
        return lambda: change
    waiting = [p for p in change.parts if p.is_lazy or (is_update and not p.is_new)]
    template = without_values(change, waiting)
    template.call, template.is_shown = partial(_template_call, change), not change.replaces
    transaction([lambda: template]).compute()

    def rest() -> Change:
        new = [part for part in change.parts if part.is_new]
        shapes = [getattr(array_at(change.root / part.path), "shape", None) for part in new]
        if new and not change.replaces and shapes == [part.old_shape for part in new]:
            return change  # an earlier try has failed, and was taken back
        if shapes == [part.target.shape for part in new] and new:
            shown = without_values(change, [p for p in change.parts if p not in waiting])
            return replace(shown, documents={}, replaces=False, is_shown=True)
        parts = [in_place(change.root, part) for part in waiting]
        return Change(change.root, change.call, parts, is_shown=bool(new))

    return rest


def _opened(root: StorePath) -> ZarrStore:
    """What xarray's `to_zarr` returns: its backend for the store."""
    group = zarr.open_group(root.store, path=root.path, mode="r+", use_consolidated=False)
    is_masked = group.metadata.zarr_format == 2
    return ZarrStore(group, "r+", use_zarr_fill_value_as_mask=is_masked, cache_members=False)


@hook("xarray.backends.common:ArrayWriter.add", "self, source, target, region")
def _add(original: Original, writer: Any, source: Any, target: Any, region: Any = None) -> None:
    if isinstance(target, zarr.Array) and isinstance(target.store, DraftStore):
        target.store.put_off.append((source, target, region))
    else:
        original(writer, source, target, region)


@hook("xarray.backends.zarr:ZarrStore.store", "self, variables, ...")
def _store(original: Original, backend: Any, variables: Any, *args: Any, **options: Any) -> None:
    chunked = [each for each in variables.values() if each.chunks is not None]
    if chunked and all(is_ours(each.data) for each in chunked):
        # The store operation gives each stored chunk to one task, however the source is chunked.
        backend._safe_chunks = backend._align_chunks = False
        variables = {name: _with_regular_target(each) for name, each in variables.items()}
    original(backend, variables, *args, **options)


def _with_regular_target(variable: Any) -> Any:
    """xarray refuses uneven chunks unless the encoding gives Zarr's."""
    if variable.chunks is None or not is_uneven(variable.data) or variable.encoding.get("chunks"):
        return variable
    variable = variable.copy(deep=False)
    variable.encoding["chunks"] = chunk_shape(variable.data)
    return variable
