"""The form of every row of the table, and the rows that one ufunc merges."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.running import accumulated
from torchcubed.lazy.aggregations.members import Members
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.values import DType, cast, only

State = dict[str, Any]
Merge = Callable[[State, State], State]


class Field(NamedTuple):
    name: str
    dtype: Any
    empty: Any = 0  # its value in the state of no elements


class Pooling(NamedTuple):
    """A quicker way than `Fold.merge` to merge several states, and the lift that goes with it."""

    lift: Callable[[Any], State]
    merge_all: Callable[[list[State]], State]


class Fold(NamedTuple):
    """A statistic as a state that merges.

    A mean has the fields (value, count), lifts `x` to `(x, 1)`, merges by adding, and finishes by
    dividing. Windows and scans lift and merge. Reductions and groups reduce a chunk, then merge.
    """

    # The state of each element alone.
    lift: Callable[..., State]
    # Pointwise and associative. The earlier state comes first.
    merge: Merge
    # With None the state is the result.
    finish: Callable[[State], Any] | None
    fields: tuple[tuple[Any, ...], ...]  # `Field`s, or just their names and dtypes
    # What merging the lifts of a chunk's members would give, in one pass over the chunk.
    reduce: Callable[[Members], State] | None = None
    # The ufunc whose `accumulate` and `reduce` do for every field what repeated merging does.
    ufunc: Any = None
    pooling: Pooling | None = None
    # Whether `lift` also takes each element's position.
    takes_positions: bool = False
    # A field that is NaN if any member is, unless that was skipped.
    shows_nan: str | None = None
    # The bytes that `reduce` needs for each element of a chunk of groups, beside a copy of it.
    scratch: int = 9
    # For a fold with no `ufunc`: the state of each prefix, from lifts that go by rows on the CPU,
    # their axis, and the carry.
    by_rows: Callable[[State, int, State | None], State] | None = None

    @property
    def dtype(self) -> DType:
        return np.dtype([each[:2] for each in self.fields])


def by_ufunc(ufunc: np.ufunc, identity: Any, statistic: Statistic) -> Fold:
    """Each value is cast to the statistic's `dtype`, as in NumPy, and merged in its `total`."""
    return Fold(
        partial(_lift, statistic, identity),
        partial(merged_by, ufunc),
        value_of,
        (Field("value", statistic.total, identity),),
        partial(_reduce, ufunc, statistic, identity),
        ufunc,
        shows_nan="value" if statistic.total.kind == "f" else None,
    )


def _terms(statistic: Statistic, identity: Any, x: Any) -> Any:
    """Every row spells its terms so, and reductions that share a pass then add them up once."""
    x = statistic.filled(x, identity)
    return x if np.can_cast(x.dtype, statistic.dtype) else cast(x, statistic.dtype)


def _lift(statistic: Statistic, identity: Any, x: Any) -> State:
    return {"value": cast(_terms(statistic, identity, x), statistic.total)}


def _reduce(ufunc: np.ufunc, statistic: Statistic, identity: Any, members: Members) -> State:
    terms = only(members.mask, _terms(statistic, identity, members.values), identity)
    return {"value": members.reduce(ufunc, terms, identity, statistic.total)}


def merged_by(ufunc: np.ufunc, a: State, b: State) -> State:
    return {name: ufunc(a[name], b[name]) for name in a}


def accumulated_fields(ufunc: np.ufunc, state: State, axis: int, carry: State | None) -> State:
    return {
        name: accumulated(ufunc, each, axis, carry[name] if carry else None)
        for name, each in state.items()
    }


def value_of(state: State) -> Any:
    return state["value"]


def product(statistic: Statistic) -> Fold:
    """A zero or an infinity among real factors stays one, as it does when they are taken in order.

    Later factors may overflow among themselves, so they also keep the product of their signs.
    """
    fold = by_ufunc(np.multiply, 1, statistic)
    if statistic.total.kind != "f":
        return fold
    statistic = statistic._replace(total=np.promote_types(statistic.total, "float64"))
    return Fold(
        partial(_lift_factor, statistic),
        _merge_factors,
        value_of,
        (Field("value", statistic.total, 1), Field("sign", np.dtype("float32"), 1)),
        partial(_reduce_factors, statistic),
        shows_nan="value",
        scratch=24,
        by_rows=partial(accumulated_fields, np.multiply),  # which takes the factors in order
    )


def _lift_factor(statistic: Statistic, x: Any) -> State:
    value = _lift(statistic, 1, x)["value"]
    sign: Any = np.where(np.isinf(value), value, np.sign(value))
    return {"value": value, "sign": sign.astype("float32")}


def _reduce_factors(statistic: Statistic, members: Members) -> State:
    value, sign = (
        members.reduce(np.multiply, only(members.mask, each, 1), 1, each.dtype)
        for each in _lift_factor(statistic, members.values).values()
    )
    # A chunk's factors are multiplied in any order, so its zero may meet an overflow too.
    return {"value": np.where((sign == 0) | np.isinf(sign), sign, value), "sign": sign}


def _merge_factors(a: State, b: State) -> State:
    is_stuck = (a["value"] == 0) | np.isinf(a["value"])
    value = a["value"] * np.where(is_stuck, b["sign"], b["value"])
    return {"value": value, "sign": a["sign"] * b["sign"]}


def counter(statistic: Statistic, name: str = "count") -> Fold:
    """The number of values that the statistic counts, in a field of this name."""
    return Fold(
        partial(_lift_count, statistic, name),
        partial(merged_by, np.add),
        partial(_field, name),
        (Field(name, statistic.tally),),
        partial(_reduce_count, statistic, name),
        np.add,
    )


def count_of_each(statistic: Statistic, x: Any) -> Any:
    present = statistic.present(x)
    return np.ones_like(x, statistic.tally) if present is None else cast(present, statistic.tally)


def _lift_count(statistic: Statistic, name: str, x: Any) -> State:
    return {name: count_of_each(statistic, x)}


def _reduce_count(statistic: Statistic, name: str, members: Members) -> State:
    return {name: members.count(statistic)}


def _field(name: str, state: State) -> Any:
    return state[name]


def beside(fold: Fold, tally: Fold) -> Fold:
    """`fold`, with the field of a `counter` in its state, unless it has that already."""
    name = tally.fields[0][0]
    if any(each[0] == name for each in fold.fields):
        return fold
    return fold._replace(
        lift=partial(_lift_both, fold.lift, tally.lift),
        merge=partial(_merge_both, fold.merge, name),
        fields=(*fold.fields, *tally.fields),
        reduce=partial(_lift_both, fold.reduce, tally.reduce),
        ufunc=np.add if fold.ufunc is np.add else None,
        pooling=None,
        by_rows=None,
    )


def _lift_both(own: Any, tally: Any, x: Any, *positions: Any) -> State:
    return own(x, *positions) | tally(x)


def _merge_both(merge: Merge, name: str, a: State, b: State) -> State:
    own = ({key: each[key] for key in each if key != name} for each in (a, b))
    return merge(*own) | {name: a[name] + b[name]}
