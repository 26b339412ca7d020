"""Quantiles by each of NumPy's methods: which ranks they need, and how those give the answer.

The methods are those of Hyndman and Fan, "Sample quantiles in statistical packages" (1996).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]

# The parameters alpha and beta of the plotting positions, which are alike but for the first.
_PLOTTING = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# For n values, the rank of the one that is the quantile q.
_PICKS: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}


class Quantiles(NamedTuple):
    """The quantiles that a call asks for.

    In its methods `numbers` is how many values of each lane count, along a last axis of length one.
    A lane where none do has NaN for its quantiles.
    """

    fractions: tuple[float, ...]
    method: str  # NumPy's, or "median"
    dtype: DType  # of the result
    skips_nan: bool

    @classmethod
    def median(cls, source: DType, skips_nan: bool) -> "Quantiles":
        dtype = np.dtype("float64") if source.kind in "biu" else source
        return cls((0.5,), "median", dtype, skips_nan)

    @classmethod
    def asked_of(cls, function: Any, source: DType, q: Any, method: str) -> "Quantiles":
        """What a call of NumPy's `quantile`, `percentile` or their NaN forms asks for."""
        # NumPy checks the arguments, and says what dtype they lead to: that depends on its version.
        dtype = function(np.ones((1, 2), source), q, axis=1, method=method).dtype
        fractions = np.ravel(q) / 100 if "percentile" in function.__name__ else np.ravel(q)
        if method == "linear" and fractions.dtype.kind != "f":
            method = "lower"  # the ends need no arithmetic, and so keep their dtype
        skips_nan = function.__name__.startswith("nan")
        return cls(tuple(map(float, fractions)), method, dtype, skips_nan)

    @property
    def rank_count(self) -> int:
        return len(self.fractions) * (1 if self.method in _PICKS else 2)

    def ranks(self, numbers: Any) -> Any:
        """The ranks whose values are needed, along the last axis."""
        places = self._places(numbers)
        if self.method not in _PICKS:
            places = np.concatenate([np.floor(places), np.floor(places) + 1], axis=-1)
        return np.maximum(np.minimum(places, numbers - 1), 0).astype("int64")

    def from_ranked(self, values: Any, numbers: Any) -> Any:
        """The quantiles, from the values that have those ranks."""
        can_be_nan = values.dtype.kind not in "biu"
        values = values.astype(self.dtype)
        if self.method not in _PICKS:
            count, places = len(self.fractions), self._places(numbers)
            weight = places - np.floor(places)
            values = self._between(values[..., :count], values[..., count:], weight)
        if not can_be_nan:
            return values
        nothing = "NaT" if self.dtype.kind in "mM" else np.nan
        return np.where(numbers > 0, values, np.asarray(nothing, self.dtype))

    def _places(self, numbers: Any) -> Any:
        n, q = numbers.astype("float64"), np.array(self.fractions, "float64")
        if self.method in _PICKS:
            return _PICKS[self.method](n, q)
        if self.method in _PLOTTING:
            alpha, beta = _PLOTTING[self.method]
            return n * q + (alpha + q * (1 - alpha - beta)) - 1
        return n * q - 1 if self.method == "averaged_inverted_cdf" else (n - 1) * q

    def _between(self, low: Any, high: Any, weight: Any) -> Any:
        if self.method == "median":
            is_plain = self.dtype in (np.float32, np.float64)
            middle = (low + high) / 2 if is_plain else np.mean(np.stack([low, high]), axis=0)
            return np.where(weight == 0, low, middle)
        if self.method == "midpoint":
            weight = np.ceil(weight) / 2
        elif self.method == "averaged_inverted_cdf":
            weight = 0.5 + np.ceil(weight) / 2
        is_near_low, rest, gap = weight < 0.5, 1 - weight, high - low
        if self.dtype.kind not in "mM":
            weight, rest = weight.astype(self.dtype), rest.astype(self.dtype)
        # From the nearer end, so that a weight of zero or one gives exactly that end.
        return np.where(is_near_low, low + gap * weight, high - gap * rest)
