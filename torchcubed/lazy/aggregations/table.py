"""Each statistic's name, and how to make its `Fold`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.aggregations import moments, positions
from torchcubed.lazy.aggregations.folds import Fold, State, beside, by_ufunc, counter, product
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.values import cast, loser

_BOOL = np.dtype(bool)


def _extreme(ufunc: np.ufunc, skipping: np.ufunc, statistic: Statistic) -> Fold:
    source = statistic.source
    statistic = statistic._replace(dtype=source, total=source)
    if statistic.skips and not statistic.min_count and source.kind not in "biu":
        # No count will say that all the values were NaN, so the NaN itself must be kept.
        return by_ufunc(skipping, _identity(ufunc, statistic), statistic._replace(skips=False))
    return by_ufunc(ufunc, _identity(ufunc, statistic), statistic)


def _identity(ufunc: np.ufunc, statistic: Statistic) -> Any:
    return loser(ufunc, statistic.source) if statistic.initial is None else statistic.initial


def _of_truths(ufunc: np.ufunc, identity: int, statistic: Statistic) -> Fold:
    total = statistic.dtype if ufunc is np.add else _BOOL
    return by_ufunc(ufunc, identity, statistic._replace(dtype=_BOOL, total=total))


TABLE: dict[str, Callable[[Statistic], Fold]] = {
    "sum": partial(by_ufunc, np.add, 0),
    "prod": product,
    "max": partial(_extreme, np.maximum, np.fmax),
    "min": partial(_extreme, np.minimum, np.fmin),
    "any": partial(_of_truths, np.logical_or, False),
    "all": partial(_of_truths, np.logical_and, True),
    "count_nonzero": partial(_of_truths, np.add, 0),
    "count": counter,
    "mean": moments.mean,
    "var": partial(moments.spread, takes_root=False),
    "std": partial(moments.spread, takes_root=True),
    "argmax": partial(positions.position, np.maximum),
    "argmin": partial(positions.position, np.minimum),
    "argmax_last": partial(positions.position, np.maximum, last=True),
    "argmin_last": partial(positions.position, np.minimum, last=True),
    "first": partial(positions.end, last=False),
    "last": partial(positions.end, last=True),
}


def fold_of(statistic: Statistic) -> Fold:
    """The statistic's row, with a count beside it if the statistic has a `min_count`."""
    fold = TABLE[statistic.name](statistic)
    # The mean or the variance of no values is NaN already.
    is_nan_anyway = statistic.name in ("mean", "var", "std") and statistic.drops_nan
    if statistic.min_count <= int(is_nan_anyway and statistic.scarce != statistic.scarce):
        return fold
    finish = partial(_unless_scarce, statistic, fold.finish)  # type: ignore[arg-type]
    return beside(fold, counter(statistic))._replace(finish=finish)


def _unless_scarce(statistic: Statistic, finish: Callable[[State], Any], state: State) -> Any:
    result, scarce = cast(finish(state), statistic.dtype), statistic.dtype.type(statistic.scarce)
    return np.where(state["count"] >= statistic.min_count, result, scarce)
