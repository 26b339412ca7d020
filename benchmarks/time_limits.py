"""Commands that run side by side, and are ended with their children when their time is up."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def run_within(seconds: float, commands: Sequence[Sequence[str]], log: Path) -> list[int | None]:
    """The exit status of each command, or None if it was ended. Their output goes to `log`."""
    deadline, processes = time.monotonic() + seconds, []
    try:
        with log.open("w") as output:
            for command in commands:
                options = {"stdout": output, "stderr": output, "start_new_session": True}
                processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        return [process.poll() for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
