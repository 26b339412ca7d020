"""A store that collects what a library writes, so that it can be stored later or not at all."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import LocalStore, MemoryStore, StorePath

from torchcubed.chunks.layout import config_of

# The folder, within an array or a group, that holds the journals of its unfinished writes.
JOURNALS = ".torchcubed"


class DraftStore(Store):
    """Shows another store as it would be after the `changes`, and never writes to it.

    It is no `WrapperStore`, which would pass on any way of writing that zarr adds.
    """

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, store: Store, deleted: Iterable[str] = ()) -> None:
        super().__init__(read_only=False)
        self.store = store
        self.changes: dict[str, Buffer] = {}
        self.deleted = set(deleted)  # keys and folders of the other store
        self.put_off: list[Any] = []  # for the caller's writes of values, which need no draft
        self._changed = MemoryStore(self.changes)

    def __eq__(self, other: object) -> bool:
        return self is other

    @property
    def supports_consolidated_metadata(self) -> bool:
        return getattr(self.store, "supports_consolidated_metadata", True)

    def _shows(self, key: str) -> bool:
        return JOURNALS not in key.split("/") and not any(is_within(key, d) for d in self.deleted)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        holder = self.store if key not in self.changes and self._shows(key) else self._changed
        return await holder.get(key, prototype, byte_range)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.changes or (self._shows(key) and await self.store.exists(key))

    async def set(self, key: str, value: Buffer) -> None:
        self.changes[key] = value

    async def delete(self, key: str) -> None:
        self.deleted.add(key.strip("/"))
        for changed in [each for each in self.changes if is_within(each, key.strip("/"))]:
            del self.changes[changed]

    async def delete_dir(self, prefix: str) -> None:
        await self.delete(prefix)

    async def is_empty(self, prefix: str) -> bool:
        if isinstance(self.store, LocalStore):  # where a folder may be there with nothing in it
            return await super().is_empty(prefix)
        return not [name async for name in self.list_dir(prefix)]

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in [each for each in self.changes if each.startswith(prefix)]:
            yield key
        async for key in self.store.list_prefix(prefix):
            if key not in self.changes and self._shows(key):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        prefix = prefix.strip("/")
        names = {name async for name in self._changed.list_dir(prefix)}
        async for name in self.store.list_dir(prefix):
            if self._shows(f"{prefix}/{name}".strip("/")):
                names.add(name)
        for name in sorted(names):
            yield name


def is_within(path: str, folder: str) -> bool:
    return not folder or f"{path}/".startswith(f"{folder}/")


def placed(array: zarr.Array, place: StorePath, config: Any = None) -> zarr.Array:
    """An array with the same metadata and its chunks at `place`, where no metadata need be."""
    return zarr.Array(zarr.AsyncArray(array.metadata, place, config or config_of(array)))
