"""Faults in the parts of Cubed that `torchcubed.lazy` does not take the place of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cubed import utils
from cubed.core import groupby, ops
from cubed.runtime.utils import asyncio_run

from torchcubed.compat.loading import zarr_indexer
from torchcubed.hooks.replacing import replace_function, when_imported
from torchcubed.plan.options import options_of
from torchcubed.runtime import event_loops, execution


def install() -> None:
    replace_function(asyncio_run, event_loops.asyncio_run)
    replace_function(ops._create_zarr_indexer, zarr_indexer)
    replace_function(groupby.groupby_reduction, groupby_reduction)
    replace_function(utils.normalize_chunks, normalize_chunks)
    when_imported("cubed.runtime.executors.beam", _mend_beam)


def normalize_chunks(
    original: Callable[..., Any], chunks: Any, shape: Any = None, *args: Any, **options: Any
) -> Any:
    """The same answer for plain lengths, without Cubed's loop in Python over every chunk."""
    if type(chunks) is type(shape) is tuple and len(chunks) == len(shape):
        listed = tuple(map(_listed, chunks, shape))
        if all(listed):
            return listed
    return original(chunks, shape, *args, **options)


def _listed(cut: Any, length: Any) -> tuple[int, ...]:
    """The length of each chunk along an axis, or nothing for any other spelling."""
    if type(length) is int and type(cut) is int and cut > 0:
        whole, rest = divmod(length, cut)
        return (cut,) * whole + (rest,) * (rest > 0) if length > 0 else ()
    is_plain = type(cut) is tuple and set(map(type, cut)) == {int} and sum(cut) == length
    return cut if is_plain else ()


def _mend_beam(beam: Any) -> None:
    replace_function(beam.wait_until_finish_with_callbacks, wait_for_beam)


def wait_for_beam(original: Callable[..., None], job: Any, callbacks: Any) -> None:
    """Raise if a Beam job fails. Given callbacks, Cubed takes any end of a job for success."""
    original(job, callbacks)
    if execution.is_ours(callbacks):
        job.wait_until_finish()  # raises the runner's own error, if it has one
        if job.state in ("CANCELLED", "DRAINED", "FAILED", "UPDATED"):
            raise RuntimeError(f"The Beam job ended as {job.state}, so its results are incomplete")


def groupby_reduction(
    original: Callable[..., Any], x: Any, by: Any, func: Any, *args: Any, **options: Any
) -> Any:
    """Cubed squeezes a chunk's labels, so that a single one has no axis left."""
    if options_of(x.spec):
        func = partial(_with_flat_labels, func)
    return original(x, by, func, *args, **options)


def _with_flat_labels(func: Callable[..., Any], chunk: Any, labels: Any, **options: Any) -> Any:
    return func(chunk, np.reshape(labels, -1), **options)
