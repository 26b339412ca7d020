"""Catching the damage that zarr would take for a missing chunk, or hand to Blosc unchecked."""

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, RangeByteRequest, Store
from zarr.storage import WrapperStore

from torchcubed.chunks.compressors import blosc_decoded_size, check_size
from torchcubed.chunks.errors import lost_chunk


class CheckedStore(WrapperStore[Store]):
    """The store of one array's chunks. `blosc` says that Blosc is their outermost codec."""

    def __init__(self, store: Store, blosc: bool = False, is_complete: bool = False) -> None:
        super().__init__(store)
        self._is_complete = is_complete  # every chunk has been written
        self._blosc = blosc

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        value = await self._store.get(key, prototype, byte_range)
        if value is None:
            if self._is_complete:
                raise lost_chunk()
            return None
        if isinstance(byte_range, RangeByteRequest):
            check_size(len(value), byte_range.end - byte_range.start)
        elif not len(value):
            raise ValueError("it is empty")
        elif self._blosc and byte_range is None:
            blosc_decoded_size(value.as_numpy_array())
        return value
