"""Which lazy arrays are views of which, so that a write to one shows in the others.

A lazy array object is a name for values in a plan, and a write makes it name other values. Plans
never change, so expressions that were made earlier keep theirs. A write to a view is carried up to
the array that owns the values. The other views then forget theirs, and take them again when used.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchcubed.lazy.protocol import Lazy

# The attribute that ties an array to its base and its views. A copy of the array leaves it out.
TIES = "_ties"


class Placement(NamedTuple):
    """Where NumPy would find a view's elements among those of their owner, laid out in C order."""

    offset: int
    strides: tuple[int, ...]


class View(NamedTuple):
    get: Callable[[Lazy], Lazy]  # the view's values from the base's
    # The base's values from its old ones and the view's new ones. None where NumPy's is read-only.
    put: Callable[[Lazy, Lazy], Lazy] | None
    placement: Placement | None


@dataclass(slots=True)
class _Ties:
    base: Lazy | None = None
    view: View | None = None
    # Only the views that hold values now, so that a loop of writes passes over each view once.
    current: weakref.WeakValueDictionary[int, Lazy] = field(
        default_factory=weakref.WeakValueDictionary
    )


def state_of(x: Lazy) -> dict[str, Any]:
    """The attributes that give an array its values."""
    refresh(x)
    return {name: value for name, value in vars(x).items() if name != TIES}


def snapshot(x: Lazy) -> Lazy:
    """The same lazy values in a new object, which shares no later write with `x`."""
    state = state_of(x)
    vars(twin := object.__new__(type(x))).update(state)
    return twin


def view_of(x: Lazy) -> View | None:
    return vars(x)[TIES].view if TIES in vars(x) else None


def base_of(x: Lazy) -> Lazy | None:
    return vars(x)[TIES].base if TIES in vars(x) else None


def owner_of(x: Lazy) -> Lazy:
    while (base := base_of(x)) is not None:
        x = base
    return x


def is_masked(x: Any) -> bool:
    return getattr(type(x), "skips_missing", False)


def tied(x: Lazy, base: Lazy, view: View) -> Lazy:
    """Make a new array a view of `base`, whose values it has been made from."""
    x.__dict__[TIES] = _Ties(base, view)
    base.__dict__.setdefault(TIES, _Ties()).current[id(x)] = x
    return x


def is_stale(x: Lazy) -> bool:
    return len(vars(x)) == 1 and TIES in vars(x)


def refresh(x: Lazy) -> None:
    """Give a view its base's values again, if a write has made it forget them."""
    stale = []
    while is_stale(x):
        stale.append(x)
        x = vars(x)[TIES].base
    for each in reversed(stale):
        ties = vars(each)[TIES]
        _adopt(each, ties.view.get(ties.base))


def write(x: Lazy, values: Lazy) -> None:
    """`x[...] = values`, for lazy values of the same shape and dtype."""
    changes = [(x, snapshot(values))]
    while (view := view_of(x)) is not None and view.put is not None:
        x = vars(x)[TIES].base
        refresh(x)
        changes.append((x, view.put(x, changes[-1][1])))
    if view is not None:  # NumPy would refuse the write, and Dask would make it to this array alone
        vars(base_of(x))[TIES].current.pop(id(x), None)
        vars(x)[TIES].base = vars(x)[TIES].view = None
    forgotten = _forget_views(x)
    for array, new in reversed(changes):
        _adopt(array, new)
    if is_masked(values):
        for array in (x, *forgotten):
            array.__class__ = type(values)


def _forget_views(owner: Lazy) -> list[Lazy]:
    forgotten = []
    waiting = [vars(owner)[TIES]] if TIES in vars(owner) else []
    while waiting:
        current = waiting.pop().current
        for view in list(current.values()):
            waiting.append(vars(view)[TIES])
            view.__dict__ = {TIES: waiting[-1]}
            forgotten.append(view)
        current.clear()
    return forgotten


def _adopt(x: Lazy, values: Lazy) -> None:
    ties = vars(x).get(TIES)
    x.__dict__ = state_of(values) | ({} if ties is None else {TIES: ties})
    if ties is not None and ties.base is not None:
        vars(ties.base)[TIES].current[id(x)] = x
