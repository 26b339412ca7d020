"""The table of the chunks that one computation keeps in memory, and where each one is."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch

from torchcubed.chunks import values
from torchcubed.chunks.values import Value
from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver

Coords = tuple[int, ...]
# The Python objects around a chunk, which outweigh a small one.
_OVERHEAD_BYTES = 1500


@dataclass
class _Entry:
    value: Value
    device: torch.device
    nbytes: int


class ResidentTable:
    """Intermediate chunks, which must not be lost, and copies of inputs, which may be dropped.

    A chunk stays on its device while that has room, then on the host, and beyond that `spill`
    stores it. Nothing is evicted to make room for a newer intermediate: steps read their inputs in
    order, so that would only spill every chunk instead of some.
    """

    def __init__(
        self, budgets: dict[torch.device, int], spill: Callable[[str, Coords, Value], None]
    ) -> None:
        self._budgets = budgets
        self._spill = spill
        self._used: Counter[torch.device] = Counter()
        self._chunks: dict[str, dict[Coords, _Entry | None]] = {}  # None once spilled
        # Least recently used first. A chunk may have a copy on each device.
        self._copies: dict[str, dict[tuple[Coords, torch.device], _Entry]] = {}
        self._freed: set[str] = set()
        self._closed = False
        self._lock = threading.RLock()

    def keep(self, name: str, block: Value, parts: dict[Coords, tuple[slice, ...] | None]) -> None:
        """Keep the chunks that are the given regions of `block`, or the whole of it."""
        home, nbytes = values.device_of(block), values.held_bytes(block)
        device = None
        for place, size in ((home, nbytes), (CPU, driver(home.type).staged_bytes(nbytes))):
            share = size // len(parts) + _OVERHEAD_BYTES
            if self.reserve(place, share * len(parts)):
                device = place
                break
        try:
            block = values.on_device(block, device or CPU) if device != home else block
            chunks = {
                coords: block if region is None else values.part_of(block, region)
                for coords, region in parts.items()
            }
            values.settle(chunks, device or CPU)
            for coords, value in chunks.items():
                if device is None:
                    self._spill(name, coords, value)
                self._enter(name, coords, None if device is None else _Entry(value, device, share))
        finally:
            if device is not None:
                self.release(device, share * len(parts))

    def get(self, name: str, coords: Coords) -> Value | None:
        """An intermediate chunk, or None if it was spilled."""
        try:
            entry = self._chunks[name][coords]
        except KeyError:
            raise LookupError(f"chunk {coords} of {name} was freed or never computed") from None
        return None if entry is None else entry.value

    def keep_copy(self, name: str, coords: Coords, value: Value, *, recycle: bool) -> None:
        """Keep an input's chunk if there is room. `recycle` lets it replace that input's oldest."""
        entry = _Entry(value, values.device_of(value), values.held_bytes(value) + _OVERHEAD_BYTES)
        with self._lock:
            if self._closed or name in self._freed:
                return
            copies = self._copies.setdefault(name, {})
            if (coords, entry.device) in copies:
                return
            while recycle and not self._fits(entry.device, entry.nbytes):
                oldest = next((key for key in copies if key[1] == entry.device), None)
                if oldest is None:
                    return
                self._forget(copies.pop(oldest))
            if self._fits(entry.device, entry.nbytes):
                self._used[entry.device] += entry.nbytes
                copies[coords, entry.device] = entry

    def get_copy(self, name: str, coords: Coords, device: torch.device) -> Value | None:
        """The copy on `device`, or else any other."""
        with self._lock:
            copies = self._copies.get(name, {})
            for place in (device, *self._budgets):
                if entry := copies.pop((coords, place), None):
                    copies[coords, place] = entry
                    return entry.value
        return None

    def locate(self, name: str, coords: Coords) -> dict[torch.device, int]:
        """The devices that hold a chunk, with its size on each."""
        copies = self._copies.get(name, {})
        entries = [copies.get((coords, device)) for device in self._budgets]
        entries.append(self._chunks.get(name, {}).get(coords))
        return {entry.device: entry.nbytes for entry in entries if entry}

    def budget(self, device: torch.device) -> int:
        return self._budgets.get(device, 0)

    def room(self, device: torch.device) -> int:
        return self.budget(device) - self._used[device]

    def reserve(self, device: torch.device, nbytes: int) -> bool:
        """Take bytes from a device's budget, dropping copies of inputs if that makes room."""
        with self._lock:
            if not self._fits(device, nbytes):
                self._drop_copies(device, until_fits=nbytes)
            if fits := self._fits(device, nbytes):
                self._used[device] += nbytes
            return fits

    def release(self, device: torch.device, nbytes: int) -> None:
        with self._lock:
            self._used[device] -= nbytes

    def evict(self, device: torch.device) -> None:
        """Move everything off a device that has run out of memory, and keep nothing more there."""
        with self._lock:
            self._budgets[device] = 0
            self._drop_copies(device, until_fits=1)
            stranded = [
                (name, coords, entry.value)
                for name, chunks in self._chunks.items()
                for coords, entry in chunks.items()
                if entry and entry.device == device
            ]
        while stranded:
            name, coords, value = stranded.pop()
            self.keep(name, value, {coords: None})

    def free(self, name: str) -> None:
        with self._lock:
            self._freed.add(name)
            for table in (self._chunks, self._copies):
                for entry in table.pop(name, {}).values():
                    self._forget(entry)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for name in [*self._chunks, *self._copies]:
                self.free(name)

    def _enter(self, name: str, coords: Coords, entry: _Entry | None) -> None:
        with self._lock:
            if self._closed or name in self._freed:
                return
            chunks = self._chunks.setdefault(name, {})
            self._forget(chunks.get(coords))  # from an earlier try of the same task
            chunks[coords] = entry
            if entry:
                self._used[entry.device] += entry.nbytes

    def _fits(self, device: torch.device, nbytes: int) -> bool:
        return self._used[device] + nbytes <= self.budget(device)

    def _drop_copies(self, device: torch.device, until_fits: int) -> None:
        for copies in self._copies.values():
            for key in [key for key in copies if key[1] == device]:
                if self._fits(device, until_fits):
                    return
                self._forget(copies.pop(key))

    def _forget(self, entry: _Entry | None) -> None:
        if entry:
            self._used[entry.device] -= entry.nbytes
