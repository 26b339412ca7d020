"""The folders that processes make in a `work_dir`, and deleting those of processes that died.

A folder's name ends with its owner's machine and process id. So a job that stores nothing writes
no marker, and no lock is needed, which a shared file system may not honour between machines.
"""

import hashlib
import os
import platform
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

import psutil

from torchcubed.compat.internals import Spec


def work_dir_of(spec: Spec) -> str:
    """The Spec's work directory: a local path or a URL, with no slash at its end."""
    given = os.fspath(spec.work_dir or tempfile.gettempdir())
    if given.startswith("file://"):
        given = os.path.expanduser(unquote(given.removeprefix("file://").removeprefix("localhost")))
    return given.rstrip("/")


def owned(name: str) -> str:
    """The name for a folder that is of no use once this process has ended."""
    return f"{name}-on-{_machine()}-{os.getpid()}"


def sweep(work_dir: str) -> None:
    """Delete what killed processes of this machine left. Those of another may still be running."""
    if "://" in work_dir:
        return
    pattern = re.compile(rf"(?:cubed|persisted)-.*-on-{_machine()}-(\d{{1,9}})")
    with suppress(OSError):  # no job has stored anything there yet
        for name in os.listdir(work_dir or "/"):
            if (found := pattern.fullmatch(name)) and not psutil.pid_exists(int(found[1])):
                shutil.rmtree(f"{work_dir}/{name}", ignore_errors=True)


def _machine() -> str:
    """A name shared by the processes that can see each other's ids. Each container has its own."""
    facts = [platform.node()]
    with suppress(OSError):  # not Linux
        facts.append(os.readlink("/proc/self/ns/pid"))
    with suppress(OSError):  # Machines that were cloned from one image may share their name.
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256("".join(facts).encode()).hexdigest()[:12]
