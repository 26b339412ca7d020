"""Reading, writing and deleting the keys and folders of a store, below Zarr's arrays."""

import os
from contextlib import suppress
from typing import Any

import zarr
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath

from torchcubed.chunks.draft_store import JOURNALS, DraftStore, is_within
from torchcubed.chunks.unfinished import (
    holds_journals,
    names_in,
    needs_metadata_first,
)
from torchcubed.compat.store_locations import FILES, places_of

NODES = ("zarr.json", ".zarray", ".zgroup")  # the keys that make a folder an array or a group


def directory_at(place: StorePath) -> str | None:
    places = places_of(place.store, place.path, likeliest=True)
    if places and places[0].realm == FILES and holds_journals(place.store):
        return os.path.join(*places[0].parts)
    return None


def is_plain_directory(place: StorePath) -> bool:
    return type(place.store) is LocalStore


def children_of(place: StorePath) -> list[str]:
    return [name for name in names_in(place) if name != JOURNALS]


def has_node(place: StorePath) -> bool:
    keys = NODES[:1] if needs_metadata_first(place.store) else NODES  # Icechunk has only format 3
    return any(text_at(place / key) is not None for key in keys)


def array_at(place: StorePath) -> zarr.Array | None:
    node = zarr.open(place.store, path=place.path, mode="r+") if has_node(place) else None
    return node if isinstance(node, zarr.Array) else None


def text_at(key: StorePath) -> str | None:
    value = sync(key.get(default_buffer_prototype()))
    return None if value is None else value.to_bytes().decode()


def buffer_of(text: str) -> Any:
    return default_buffer_prototype().buffer.from_bytes(text.encode())


def documents_in(draft: DraftStore, root: StorePath) -> dict[str, str]:
    """The metadata that was set at or below `root`, by key from there."""
    return {
        key.removeprefix(root.path).lstrip("/"): value.to_bytes().decode()
        for key, value in draft.changes.items()
        if is_within(key, root.path)
    }


def put(key: StorePath, text: str) -> None:
    try:
        sync(key.set(buffer_of(text)))
    except (FileNotFoundError, FileExistsError):  # another write has just removed the empty folder
        sync(key.set(buffer_of(text)))


def delete(place: StorePath) -> None:
    """Delete a key, or a folder with all that is in it."""
    is_key = holds_journals(place.store) and sync(place.exists())
    sync(place.delete() if is_key else place.delete_dir())


def prune(place: StorePath) -> None:
    """zarr warns of a folder in a group that is not an array, even an empty one."""
    if directory := directory_at(place):
        with suppress(OSError):
            os.rmdir(directory)
