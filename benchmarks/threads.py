"""One worker thread for each core, and no more threads inside each."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from benchmarks.machine import CORES


def in_threads(work: Callable[[Sequence[Any]], Any], items: Sequence[Any]) -> list[Any]:
    """Give each core one unbroken run of the items."""
    step = -(-len(items) // CORES)
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(work, [items[i : i + step] for i in range(0, len(items), step)]))


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def blas_on_one_thread() -> AbstractContextManager[Any]:
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, user_api="blas")
