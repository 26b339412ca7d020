"""A store on which a write can be tried out."""

from collections.abc import AsyncIterator, Iterable

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import MemoryStore


class DraftStore(Store):
    """Reads another store, and keeps what is set in `changes`. It deletes and lists no change.

    It is no `WrapperStore`, which would pass on any way of writing that zarr adds.
    """

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, store: Store) -> None:
        super().__init__(read_only=False)
        self.store = store
        self.changes: dict[str, Buffer] = {}
        self._changed = MemoryStore(self.changes)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        holder = self._changed if key in self.changes else self.store
        return await holder.get(key, prototype, byte_range)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self.changes or await self.store.exists(key)

    async def set(self, key: str, value: Buffer) -> None:
        self.changes[key] = value

    async def delete(self, key: str) -> None:
        pass

    def list(self) -> AsyncIterator[str]:
        return self.store.list()

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self.store.list_prefix(prefix)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self.store.list_dir(prefix)
