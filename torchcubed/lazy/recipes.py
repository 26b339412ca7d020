"""Arrays that can be built again in other chunks, for less than a copy of them would cost."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torchcubed.compat.internals import CoreArray, storage_of
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.write_through import snapshot as snapshot

# Given chunk lengths, it builds the same values in them, or gives None if a copy is better.
Rebuild = Callable[[Shape], Lazy | None]
# Rebuilding an array may rebuild its source, and so on. A long chain would be built over and over.
_DEEPEST = 8


class _Recipe(NamedTuple):
    rebuild: Rebuild
    depth: int


# By the array's storage, because item assignment gives the array object other values.
_RECIPES: WeakKeyDictionary[Any, _Recipe] = WeakKeyDictionary()


def with_recipe(x: Lazy, rebuild: Rebuild, *sources: Lazy) -> Lazy:
    """Record how to rebuild `x`. `sources` are the snapshots that `rebuild` may rechunk."""
    depth = 1 + max(map(_depth, sources), default=0)
    if depth <= _DEEPEST:
        _RECIPES[storage_of(x)] = _Recipe(rebuild, depth)
    return x


def has_recipe(x: Any) -> bool:
    return isinstance(x, CoreArray) and _depth(x) > 0


def rebuilt(x: Lazy, chunks: Shape) -> Lazy | None:
    return _RECIPES[storage_of(x)].rebuild(chunks) if has_recipe(x) else None


def _depth(x: Lazy) -> int:
    # Zarr's arrays cannot be hashed, and have no recipe.
    storage = storage_of(x)
    recipe = _RECIPES.get(storage) if type(storage).__hash__ is object.__hash__ else None
    return recipe.depth if recipe else 0
