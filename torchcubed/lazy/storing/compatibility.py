"""Whether an array fits where it is to be stored: its shape in the region, and its dtype."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.build import Chunk, Lazy, operation
from torchcubed.lazy.storing.targets import REPLACE, name_of
from torchcubed.plan.grid import Region


def is_whole(region: Any) -> bool:
    parts = region if isinstance(region, tuple | list) else (region,)
    return region is None or all(part == slice(None) for part in parts)


def region_in(target: Any, region: Any, x: Lazy) -> Region:
    """The region with a start and a stop on each axis of the target. `x` must fill it exactly."""
    if is_whole(region):
        if x.shape != target.shape:
            raise ValueError(
                f"{name_of(target)} holds an array of shape {target.shape}, not {x.shape}. "
                f"{REPLACE}. To write a part of it, give a region"
            )
        region = ()
    parts = list(region) if isinstance(region, tuple | list) else [region]
    if len(parts) > len(target.shape) or not all(isinstance(part, slice) for part in parts):
        raise ValueError(f"Region {region} must be slices, for axes of shape {target.shape}")
    parts += [slice(None)] * (len(target.shape) - len(parts))
    spans = [range(length)[part] for part, length in zip(parts, target.shape, strict=True)]
    if any(span.step != 1 for span in spans):
        raise ValueError(f"Region {region} has a step: a region is one block of the target")
    if x.shape != (shape := tuple(map(len, spans))):
        raise ValueError(
            f"Source array shape {x.shape} does not match region shape {shape} "
            f"in {name_of(target)}, whose shape is {target.shape}"
        )
    return tuple(slice(span.start, span.start + len(span)) for span in spans)


def check_dtype(x: Lazy, target: Any, *, may_narrow: bool) -> None:
    """Raise unless the target's dtype holds `x`. `may_narrow` allows a smaller one of its kind."""
    given, stored = np.dtype(x.dtype), np.dtype(target.dtype)
    if not _holds(stored, given) and not (may_narrow and _is_narrowing(stored, given)):
        raise ValueError(
            f"{name_of(target)} holds {stored}, which would truncate values of {given}. "
            f"{REPLACE}. If the loss is intended, convert the values with astype first"
        )


def range_check(x: Lazy, target: Any) -> Lazy | None:
    """For integers that narrow: an array whose computing fails if any would wrap around."""
    given, stored = np.dtype(x.dtype), np.dtype(target.dtype)
    if not (given.kind in "iu" and stored.kind in "iu") or _holds(stored, given):
        return None
    has, allows = np.iinfo(given), np.iinfo(stored)
    within = (x >= max(has.min, allows.min)) & (x <= min(has.max, allows.max))
    fits = x.__array_namespace__().all(within)
    message = (
        f"{name_of(target)} holds {stored}, and some of the values lie outside {allows.min} to "
        f"{allows.max}. Store them in a wider dtype, or clip them first"
    )
    check = partial(_require, message=message)
    return operation("store", check, Chunk(fits, ()), shape=(), chunks=(), dtype=bool)


def _require(holds: Any, message: str) -> Any:
    if not holds:
        raise ValueError(message)
    return holds


def _holds(stored: np.dtype[Any], given: np.dtype[Any]) -> bool:
    if given.names and stored.names:
        fields = (_holds(stored[name], given[name]) for name in given.names)
        return given.names == stored.names and all(fields)
    if stored.kind in "OT":  # of any length
        return given.kind in "OSTU"
    return bool(np.can_cast(given, stored, "safe"))


def _is_narrowing(stored: np.dtype[Any], given: np.dtype[Any]) -> bool:
    return stored.kind in {"i": "iufc", "u": "iufc", "f": "fc", "c": "c"}.get(given.kind, "")
