"""The `allowed_mem` of a Spec that was given none."""

import copy
from collections.abc import Iterable

from torchcubed.compat.internals import Spec, memory_repr
from torchcubed.devices.limits import core_count, usable_memory
from torchcubed.plan.steps import Step

_ON_A_CLUSTER = 2_000_000_000
# With many cores and little memory, fewer tasks run at once so that each has at least this much.
_LEAST_FOR_DATA = 100_000_000


def is_default(spec: Spec) -> bool:
    return getattr(spec, "_has_default_memory", False)


def default_workers(spec: Spec) -> int:
    return max(1, min(core_count(), _for_all_workers() // (spec.reserved_mem + _LEAST_FOR_DATA)))


def assign(spec: Spec, workers: int | None) -> None:
    """Give a new Spec its share. `workers` share this machine, or it is None for a cluster."""
    share = _share(workers)
    if share <= spec.reserved_mem:
        raise ValueError(
            f"reserved_mem ({memory_repr(spec.reserved_mem)}) leaves nothing of the default "
            f"allowed_mem ({memory_repr(share)}), which includes it: give a larger allowed_mem"
        )
    spec._allowed_mem = share
    spec._has_default_memory = True  # type: ignore[attr-defined]


def refitted(spec: Spec, workers: int | None, steps: Iterable[Step]) -> Spec:
    """The Spec for one computation, as `compute` may name more workers, or a cluster.

    The plan's chunks are already chosen, so the share never falls below what its tasks need.
    """
    if not is_default(spec) or (share := _share(workers)) >= spec.allowed_mem:
        return spec
    needed = spec.reserved_mem + max((step.task_bytes for step in steps), default=0)
    smaller = copy.copy(spec)
    smaller._allowed_mem = min(spec.allowed_mem, max(share, needed))
    return smaller


def _share(workers: int | None) -> int:
    return _ON_A_CLUSTER if workers is None else _for_all_workers() // workers


def _for_all_workers() -> int:
    return usable_memory() // 2
