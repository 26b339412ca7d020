"""What a row of the table is asked for."""

from typing import Any, NamedTuple

import numpy as np

from torchcubed.lazy.aggregations.values import DType, constant, is_inexact, is_nan

EXACT_IN_SINGLE = 1 << 24


class Statistic(NamedTuple):
    name: str  # a key of `table.TABLE`, or for whole groups of `groups.holistic.FUNCTIONS`
    source: DType
    dtype: DType  # of the result
    skips: bool = False  # whether it leaves out missing values
    missing: int | None = None  # the integer that stands for NaT
    ddof: float = 0
    q: Any = None
    initial: Any = None  # what the least or the greatest of no values is
    # A result is `scarce` if fewer than `min_count` values are present, and `empty` if it has none.
    min_count: int = 0
    scarce: Any = None
    empty: Any = None
    # The operation that uses the row chooses the rest.
    total: DType = np.dtype("float64")  # in which sums and products are kept
    size: int = 0  # the most values that go into one result
    is_full: bool = False  # whether every result has that many, so that a mean need not count
    period: int | None = None  # after which positions start again, to count along the last axis

    @property
    def drops_nan(self) -> bool:
        """As in NumPy, NaT is skipped only by the least and the greatest."""
        return self.skips and self._may_be_nan

    @property
    def _may_be_nan(self) -> bool:
        return is_inexact(self.source) or self.source.kind == "O"

    @property
    def counts_present(self) -> bool:
        """Whether a count leaves out some values, which `present` then marks."""
        may_be_missing = self._may_be_nan or self.missing is not None
        return may_be_missing and (self.skips or self.min_count > 0 or self.name == "count")

    @property
    def tally(self) -> DType:
        """The dtype of counts. The CPU adds floats sooner than booleans or integers."""
        if self.total.kind in "mO":  # a float would round the quotient of durations or fractions
            return np.dtype("int64")
        return np.dtype("float32" if self.size <= EXACT_IN_SINGLE else "float64")

    @property
    def index_dtype(self) -> DType:
        """The dtype of positions."""
        return np.dtype("int32" if self.size < 1 << 31 else "int64")

    def present(self, x: Any) -> Any:
        """Which values are counted, or None if all are."""
        if not self.counts_present:
            return None
        return x == x if self.missing is None else x != self.missing

    def kept(self, x: Any) -> Any:
        """Which values are not skipped, or None if none is."""
        return self.present(x) if self.skips else None

    def filled(self, x: Any, identity: Any) -> Any:
        """`x`, with `identity` in place of each value that is skipped."""
        if not (self.skips and self.counts_present):
            return x
        is_missing = is_nan(x) if self.missing is None else x == self.missing
        return np.where(is_missing, constant(identity, x), x)
