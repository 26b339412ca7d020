"""Watching what a computation does to a store."""

from collections import Counter

from zarr.storage import WrapperStore


def contents(root):
    """Every directory and file below `root`, with its bytes."""
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


class Watched(WrapperStore):
    """Counts the writes of each chunk, and fails those of the keys in `failing`."""

    def __init__(self, store):
        super().__init__(store)
        self.writes, self.failing = Counter(), set()

    async def set(self, key, value):
        if key in self.failing:
            raise OSError(f"{key} can't be written")
        if not key.endswith("zarr.json") and ".torchcubed/" not in key:
            self.writes[key] += 1
        await super().set(key, value)
