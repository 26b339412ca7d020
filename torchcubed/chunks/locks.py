"""Writers that each update a part of one stored chunk take turns, so that no part is lost."""

import contextlib
from collections.abc import Iterable, Iterator
from threading import Condition

from filelock import AcquireReturnProxy, SoftFileLock, Timeout

_PATIENCE_SECONDS = 120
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


def _lock_file(path: str) -> AcquireReturnProxy:
    """A lock that is a file's existence, as `flock` fails on Lustre and NFS, or holds on one node.

    One that a killed process left is taken over, if that process ran on this machine.
    """
    try:
        return SoftFileLock(path).acquire(_PATIENCE_SECONDS, poll_interval=0.005)
    except Timeout:
        raise TimeoutError(
            f"another writer has held {path} for {_PATIENCE_SECONDS} seconds. If its job was "
            "killed, delete that file"
        ) from None
