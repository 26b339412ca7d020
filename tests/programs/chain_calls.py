"""The calls that random chains are made of, as templates of source text.

A field such as `{dim}` is a method of `Fields`, and has one value throughout a template.
No call magnifies rounding errors much, and thresholds are numbers that no result should equal.
"""

import numpy as np

_SHARED = {
    "pointwise": [
        "{x} * 0.5 + {small}",
        "abs({x}) - 1",
        "np.tanh({x} / 8.0)",
        "np.maximum({x}, 0.3719)",
        "{x}.clip(-1, 2)",
        "{x}.astype('float64')",
        "({x} > 0.3719).astype('int32')",
    ],
    "diamond": ["{x} + {other}", "{x} - {other} * 0.25", "np.fmax({x}, {other})"],
}
NUMPY = {
    "pointwise": [*_SHARED["pointwise"], "np.nan_to_num({x})", "np.isnan({x}) * 2"],
    "diamond": [*_SHARED["diamond"], "np.where({other} > 0.3719, {x}, -1)"],
    "slice": ["{x}[{before}{slice}]", "{x}[{before}{index}]", "{x}[{before}{indices}]"],
    "shift": [
        "np.roll({x}, {offset}, axis={axis})",
        "np.flip({x}, axis={axis})",
        "np.pad({x}, {widths}, mode={pad_mode!r})",
    ],
    "diff": ["np.diff({x}, n={small}, axis={axis})", "{x}[{before}1:] - {x}[{before}:-1]"],
    "window": ["np.{nan}{fold}(sliding_window_view({x}, {window}, axis={axis}), axis=-1)"],
    "scan": ["np.{nan}cumsum({x}, axis={axis})", "np.fmax.accumulate({x}, axis={axis})"],
    "reduction": [
        "np.{nan}{fold}({x}, axis={axes}, keepdims={flag})",
        "np.{nan}median({x}, axis={axis})",
        "np.sort({x}, axis={axis})",
    ],
    "anomaly": ["{x} - np.{nan}{fold}({x}, axis={axes}, keepdims=True)"],
    "concat": [
        "np.concatenate([{x}, {other}], axis={axis})",
        "np.concatenate([{x}[{before}{slice}], {x}], axis={axis})",
        "np.stack([{x}, {other}], axis={axis})",
    ],
    "shape": [
        "np.transpose({x}, {order})",
        "np.reshape({x}, {merged})",
        "np.repeat({x}, {small}, axis={axis})",
    ],
    "rechunk": ["rechunk({x}, {chunks})"],
}
XARRAY = {
    "pointwise": [*_SHARED["pointwise"], "{x}.fillna(0)", "{x}.where({x} > -0.3719)"],
    "diamond": [*_SHARED["diamond"], "{x}.where({other} > 0.3719)", "{x}.fillna({other})"],
    "slice": [
        "{x}.isel({dim}=np.s_[{slice}])",
        "{x}.isel({dim}={index}, drop=True)",
        "{x}.isel({dim}={rising_indices})",
    ],
    "shift": ["{x}.shift({dim}={offset})", "{x}.roll({dim}={offset})"],
    "diff": ["{x}.diff({dim!r}, n={small})", "{x} - {x}.shift({dim}={small})"],
    "rolling": [
        "{x}.rolling({dim}={window}, center={flag}, min_periods={periods}).{statistic}()",
        "{x}.rolling({dim}={window}, center={flag}, min_periods=1).{statistic}()",
    ],
    "scan": ["{x}.cumsum({dim!r}, skipna={flag})", "{x}.cumulative({dim!r}).max()"],
    "fill": [
        "{x}.ffill({dim!r}, limit={limit})",
        "{x}.bfill({dim!r}, limit={limit})",
        "{x}.interpolate_na({dim!r}, limit={limit})",
    ],
    "group": [
        "{x}.groupby({label!r}).{statistic}()",
        "{x}.resample(time={period!r}).{statistic}()",
    ],
    "anomaly": [
        "({x}.groupby({label!r}) - {x}.groupby({label!r}).mean()).reset_coords(drop=True)",
        "{x} - {x}.resample(time={period!r}).mean().reindex(time={x}.time, method='ffill')",
        "{x} - {x}.{fold}({dim!r})",
    ],
    "coarsen": ["{x}.coarsen({dim}={window}, boundary={boundary!r}).{fold}()"],
    "reduction": [
        "{x}.{statistic}({dims})",
        "{x}.{fold}({dim!r}, skipna=False)",
        "{x}.quantile(0.3, {dim!r}).drop_vars('quantile')",
        "{x}.weighted(xr.DataArray(np.arange({length}) + 1.0, dims={dim!r})).mean({dim!r})",
    ],
    "concat": [
        "xr.concat([{x}.isel({dim}=slice({index})), {x}.isel({dim}=slice({index}, None)) * 2], "
        "{dim!r})",
        "xr.concat([{x}, {other}], 'member', join='outer')",
    ],
    "shape": ["{x}.transpose(*{dim_order})"],
    "rechunk": ["rechunk({x}, {chunks})"],
}


def odd_chunks(rng, shape):
    return tuple(min(n, rng.choice([1, 2, 3, 5, 7, 11, n // 2 + 1, n, n])) for n in shape)


class Fields(dict):
    """Random arguments that suit the newest of `arrays`, which maps names to values in memory."""

    def __init__(self, rng, arrays):
        self._rng, self._names = rng, list(arrays)
        self._array = arrays[self._names[-1]]
        self._ndim = self._array.ndim
        longest = int(np.argmax(self._array.shape))
        self._axis = rng.choice([longest, rng.randrange(self._ndim)])
        self._length = self._array.shape[self._axis]

    def __missing__(self, field):
        return self.setdefault(field, getattr(self, field)())

    def x(self):
        return self._names[-1]

    def other(self):
        return self._rng.choice(self._names[:-1])

    def axis(self):
        return self._rng.choice([self._axis, self._axis - self._ndim])

    def axes(self):
        return tuple(sorted({self._axis, self._rng.randrange(self._ndim)}))

    def order(self):
        return self._rng.sample(range(self._ndim), self._ndim)

    def dim(self):
        return self._array.dims[self._axis]

    def dims(self):
        return [self._array.dims[axis] for axis in self.axes()]

    def dim_order(self):
        return [self._array.dims[axis] for axis in self.order()]

    def length(self):
        return self._length

    def before(self):
        return ":, " * self._axis

    def slice(self):
        start = self._rng.randint(0, self._length // 3)
        stop = self._length - self._rng.randint(0, self._length // 3)
        step = self._rng.choice([1, 1, 1, 2, 3, -1])
        return f"{start}:{stop}:{step}" if step > 0 else f"{stop - 1}::-1"

    def index(self):
        return self._rng.randrange(-self._length, self._length)

    def indices(self):
        return [self.index() for _ in range(self._rng.randint(1, 12))]

    def rising_indices(self):
        return sorted({index % self._length for index in self.indices()})

    def offset(self):
        return self._rng.choice([-1, 1]) * self.window()

    def window(self):
        return self._rng.randint(1, self._rng.choice([min(5, self._length), self._length]))

    def periods(self):
        return self._rng.choice([None, self._rng.randint(1, self["window"])])

    def widths(self):
        return [(self._rng.randint(0, 3), self._rng.randint(0, 3)) for _ in range(self._ndim)]

    def merged(self):
        shape = self._array.shape
        return (*shape[: self._axis], -1, *shape[self._axis + 2 :])

    def chunks(self):
        return odd_chunks(self._rng, self._array.shape)

    def small(self):
        return self._rng.randint(1, 3)

    def limit(self):
        return self._rng.choice([None, None, 1, 2, 6])

    def flag(self):
        return self._rng.random() < 0.5

    def nan(self):
        return self._rng.choice(["nan", "nan", ""])

    def fold(self):
        return self._rng.choice(["sum", "mean", "mean", "min", "max", "std", "var"])

    def statistic(self):
        return self._rng.choice([self.fold()] * 5 + ["count", "median"])

    def pad_mode(self):
        return self._rng.choice(["constant", "edge", "reflect", "wrap"])

    def boundary(self):
        return self._rng.choice(["trim", "pad"])

    def label(self):
        parts = ["month", "season", "year", "dayofweek", "quarter"]
        # xarray with flox fails, even in memory, on a label that has the name of a dimension.
        return "time." + self._rng.choice([x for x in parts if x not in self._array.dims])

    def period(self):
        return self._rng.choice(["MS", "QS-DEC", "YS", "7D", "30D"])
