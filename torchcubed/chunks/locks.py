"""Writers that each update a part of one stored chunk take turns, so that no part is lost."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from threading import Condition

from torchcubed.chunks.files import create

_busy: set[str] = set()
_changed = Condition()


@contextlib.contextmanager
def exclusive(chunks: Iterable[str], *, are_files: bool) -> Iterator[None]:
    """Keeps other threads away from `chunks`, and other processes too if they are local files."""
    wanted = set(chunks)
    with _changed:
        _changed.wait_for(lambda: _busy.isdisjoint(wanted))
        _busy.update(wanted)
    try:
        with contextlib.ExitStack() as held:
            for path in sorted(wanted) if are_files else ():
                held.enter_context(_lock_file(f"{path}.lock"))
            yield
    finally:
        with _changed:
            _busy.difference_update(wanted)
            _changed.notify_all()


@contextlib.contextmanager
def _lock_file(path: str) -> Iterator[None]:
    """The file is removed afterwards. One that a killed process left is no longer locked."""
    import fcntl  # not on Windows, where no store is taken for local files

    while True:
        descriptor = create(path, os.O_RDWR)
        try:
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not _is_still_at(descriptor, path):
                continue  # the last holder removed it while this one waited
            try:
                yield
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            return
        finally:
            os.close(descriptor)


def _is_still_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False
