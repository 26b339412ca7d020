"""Cubed's `store`, `to_zarr` and `store_icechunk` write through torchcubed's store operation."""

from collections.abc import Callable
from typing import Any

import zarr
from cubed.core import ops
from cubed.core.array import CoreArray
from cubed.core.plan import FinalizedPlan, Plan

from torchcubed.chunks.layout import stored_chunks
from torchcubed.compat.writes import noted_writes
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.lazy.storing import saving
from torchcubed.lazy.storing.fitting import region_in
from torchcubed.lazy.storing.preparing import execute_writes
from torchcubed.lazy.storing.writing import written
from torchcubed.plan.options import options_of
from torchcubed.runtime.executors import is_in_process


def install() -> None:
    """After the hooks that plan and route, so that these see each call first."""
    replace_function(ops._store_array, _store_array)
    replace_function(ops.to_zarr, _to_zarr)
    replace_method(Plan, "_finalize", _finalize)
    replace_method(FinalizedPlan, "execute", _execute)


def _store_array(
    original: Callable[..., CoreArray],
    source: CoreArray,
    target: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    blockwise_kwargs: dict[str, Any] | None = None,
) -> CoreArray:
    if target is None or options_of(source.spec) is None:
        return original(source, target, path, region, blockwise_kwargs)
    return written(source, saving.write_to(source, target, path, region), **blockwise_kwargs or {})


def _to_zarr(
    original: Callable[..., Any],
    x: CoreArray,
    store: Any,
    path: str | None = None,
    region: tuple[slice, ...] | None = None,
    compute: bool = True,
    **options: Any,
) -> Any:
    if store is None or options_of(x.spec) is None:
        return original(x, store, path, region, compute, **options)
    if region is not None and isinstance(store, zarr.Array) and stored_chunks(store):
        _check_aligned(x, store, region)
    return saving.to_zarr(x, store, path, region, compute, **options)


def _check_aligned(x: CoreArray, target: zarr.Array, region: tuple[slice, ...]) -> None:
    """Cubed promises this refusal, which tells parallel jobs that their regions would collide."""
    for part, chunk, n in zip(
        region_in(target, region, x), target.chunks, target.shape, strict=True
    ):
        if part.start % chunk or (part.stop % chunk and part.stop != n):
            raise ValueError(
                f"Region {region} does not align with target chunks {target.chunks}. "
                "torchcubed.lazy.to_zarr and cubed.store write any region"
            )


def _finalize(original: Callable[..., FinalizedPlan], plan: Plan, *args: Any, **kwargs: Any) -> Any:
    finalized = original(plan, *args, **kwargs)
    if noted_writes(plan.dag):
        finalized._torchcubed_writes = plan, args, kwargs  # type: ignore[attr-defined]
    return finalized


def _execute(
    original: Callable[..., None],
    plan: FinalizedPlan,
    executor: Any = None,
    callbacks: Any = None,
    resume: bool | None = None,
    spec: Any = None,
    **options: Any,
) -> None:
    if not hasattr(plan, "_torchcubed_writes"):
        return original(plan, executor, callbacks, resume, spec, **options)
    built, args, kwargs = plan._torchcubed_writes

    def execute(part: Plan | None, resumes: bool) -> None:
        finalized = plan if part is None else part._finalize(*args, **kwargs)
        original(finalized, executor, callbacks, resumes, spec, **options)

    def again(part: Plan) -> None:
        part._finalize(*args, **kwargs).execute(executor, callbacks, resume, spec, **options)

    execute_writes(built, execute, again, in_process=is_in_process(executor), resume=bool(resume))
