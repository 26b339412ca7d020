"""Taking turns at a device with the other worker processes of this machine."""

import getpass
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from torchcubed.devices.registry import driver

_SECONDS_BETWEEN_TRIES = 0.005


@contextmanager
def slot_on(device: torch.device, slots: int) -> Iterator[None]:
    """Hold one of so many locks on a device. The system frees that of a process that dies."""
    # A cluster may show each worker another GPU as its first.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    index = device.index or 0
    place = f"{device.type}:{(visible[index] if index < len(visible) else '') or index}"
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    folder = Path(tempfile.gettempdir(), f"torchcubed-devices-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    stem = hashlib.sha256(place.encode()).hexdigest()[:16]
    lock = _first_free([FileLock(folder / f"{stem}-{number}") for number in range(slots)])
    try:
        yield
    finally:
        try:
            driver(device.type).free_cached_memory()
        finally:
            lock.release()


def _first_free(locks: list[FileLock]) -> FileLock:
    while True:
        for lock in locks:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            return lock
        time.sleep(_SECONDS_BETWEEN_TRIES)
