"""The event loop of Cubed's executors for clusters, made to stop on Ctrl-C and to fail quietly."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_POLL_SECONDS = 0.1
_is_ours: ContextVar[bool] = ContextVar("torchcubed_event_loop", default=False)


def is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def interruptible() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def asyncio_run(original: Callable[..., Any], coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Replaces Cubed's `asyncio_run`, which in Jupyter waits for the whole job after Ctrl-C."""
    if not _is_ours.get():
        return original(coroutine)
    started: list[asyncio.Task[Any]] = []

    async def main() -> Any:
        _is_ours.set(False)  # a callback may compute with a plain Spec
        asyncio.get_running_loop().set_exception_handler(_unless_unretrieved)
        started.append(task := asyncio.ensure_future(coroutine))
        return await task

    if not is_loop_running():
        return asyncio.run(main())
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(asyncio.run, main())
        try:
            while not future.done():
                wait([future], _POLL_SECONDS)
        except BaseException:
            while not (started or future.done()):
                wait([future], _POLL_SECONDS)
            for task in started:
                with suppress(RuntimeError):  # the loop has just closed
                    task.get_loop().call_soon_threadsafe(task.cancel)
            raise
        return future.result()


def _unless_unretrieved(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Log the loop's errors, except those of tasks that failed after the first, which is raised."""
    if not context["message"].endswith("Future exception was never retrieved"):
        loop.default_exception_handler(context)
