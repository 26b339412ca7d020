"""Nested lists, tuples and dicts, for a torch whose own functions for them have moved."""

from collections.abc import Callable
from typing import Any


def tree_map_only(kinds: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: tree_map_only(kinds, function, each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        parts = [tree_map_only(kinds, function, each) for each in tree]
        return getattr(type(tree), "_make", type(tree))(parts)
    return function(tree) if isinstance(tree, kinds) else tree


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | list | tuple):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree
    return [leaf for part in parts for leaf in tree_leaves(part)]
