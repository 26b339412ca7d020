"""Dask's `scheduler=` and `num_workers=`, as one of Cubed's executors and its options."""

import importlib
from typing import Any

from torchcubed.compat.internals import create_executor

_EXECUTORS = {
    **dict.fromkeys(("threads", "threading"), "threads"),
    **dict.fromkeys(("processes", "multiprocessing"), "processes"),
    **dict.fromkeys(("sync", "synchronous", "single-threaded"), "single-threaded"),
}
_CLUSTER = ("distributed", "dask.distributed")


def in_cubeds_words(options: dict[str, Any]) -> dict[str, Any]:
    """The options of `compute`, with Dask's translated."""
    options = dict(options)
    if (workers := options.pop("num_workers", None)) is not None:
        options["max_workers"] = workers
    if (scheduler := options.pop("scheduler", None)) is not None:
        if options.get("executor") is not None:
            raise ValueError("scheduler= and executor= both say where to compute: pass only one")
        options["executor"] = _executor(scheduler)
    return options


def _executor(scheduler: Any) -> Any:
    name = scheduler.lower() if isinstance(scheduler, str) else None
    if name in _EXECUTORS:
        return create_executor(_EXECUTORS[name])
    if name in _CLUSTER:
        scheduler = importlib.import_module("distributed").default_client()
    if address := getattr(getattr(scheduler, "scheduler", None), "address", None):
        return create_executor("dask", {"compute_kwargs": {"address": address}})
    raise ValueError(
        f"scheduler={scheduler!r} is neither a Dask Client nor one of {[*_EXECUTORS, *_CLUSTER]}. "
        "For any other way to run, pass one of Cubed's executors as executor="
    )
