"""On torchcubed's Specs, each of Cubed's functions is its namesake in `torchcubed.lazy`.

Only the arguments decide, so Cubed's own calls go there too. Where `torchcubed.lazy` is built on
one of Cubed's functions, it calls the copy in `compat.internals`.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cubed
from cubed.array_api import linalg
from cubed.core import groupby, indexing, ops

from torchcubed import lazy
from torchcubed.compat.functions import cubed_name
from torchcubed.hooks.replacing import replace_function, replace_method
from torchcubed.lazy.build import evened, is_uneven
from torchcubed.lazy.dispatch.binding import Function, bound, lazy_function
from torchcubed.lazy.dispatch.results import lazies_in, replaced
from torchcubed.lazy.grids import blocks_at
from torchcubed.lazy.operands import configured_spec
from torchcubed.plan.options import options_of

# These have no namesake, and take every array's chunks to be regular.
_FOR_REGULAR_CHUNKS = (
    *(ops.arg_reduction, ops.blockwise, ops.map_direct, ops.map_selection, ops.merge_chunks),
    *(ops.partial_reduce, ops.reduction, ops.scan, ops.tree_reduce, ops.unify_chunks),
    *(groupby.groupby_blockwise, groupby.groupby_reduction),
)


def install() -> None:
    for function in _FOR_REGULAR_CHUNKS:
        replace_function(function, _on_regular_chunks)
    replace_method(indexing.BlockView, "__getitem__", _blocks)
    for theirs, ours in dict(namesakes()).items():
        makes_arrays = "spec" in inspect.signature(theirs).parameters
        replace_function(theirs, partial(_route, ours, theirs.__name__, makes_arrays))


def namesakes() -> Iterator[tuple[Function, Function]]:
    """Pairs of a function of Cubed and the function of `torchcubed.lazy` that replaces it."""
    yield indexing.index, lazy.shapes.get_item
    for module, chapter in ((linalg, "linalg"), (cubed.array_api, ""), (cubed, "")):
        for name, theirs in vars(module).items():
            ours = lazy_function(name, chapter)
            is_cubeds = inspect.isfunction(theirs) and theirs.__module__.startswith("cubed.")
            has_own_hook = theirs is cubed.to_zarr  # in `targets`
            if is_cubeds and ours is not None and ours is not theirs and not has_own_hook:
                yield theirs, ours


def _route(
    ours: Function,
    name: str,
    makes_arrays: bool,
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # The planner recognises Cubed's own chunk functions, such as its reader, as Cubed wraps them.
    maps_cubeds = name == "map_blocks" and args and cubed_name(args[0])
    is_served = not maps_cubeds and _is_ours(args, kwargs, makes_arrays)
    if (call := bound(ours, args, kwargs) if is_served else None) is None:
        return _on_regular_chunks(original, *args, **kwargs)
    if name == "repeat" and len(args) < 3:  # Cubed repeats along the first axis, and NumPy flattens
        call.kwargs.setdefault("axis", 0)
    return call()


def _on_regular_chunks(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_uneven, lazies_in((args, kwargs)))):
        args, kwargs = replaced((args, kwargs), evened)
    return original(*args, **kwargs)


def _blocks(original: Callable[..., Any], view: indexing.BlockView, key: Any) -> Any:
    return blocks_at(view.array, key) if options_of(view.array.spec) else original(view, key)


def _is_ours(args: Any, kwargs: dict[str, Any], makes_arrays: bool) -> bool:
    if makes_arrays and kwargs.get("spec") is not None:
        return options_of(kwargs["spec"]) is not None
    specs = [x.spec for x in lazies_in((args, kwargs))]
    return any(map(options_of, specs or ([configured_spec()] if makes_arrays else [])))
