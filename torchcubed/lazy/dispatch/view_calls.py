"""The calls whose results NumPy gives as views, and how a write to each reaches its base."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from torchcubed import lazy
from torchcubed.chunks.packed_records import is_packed
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy, Shape, chunk_shape
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.dispatch.binding import Call, signature_of
from torchcubed.lazy.dispatch.results import as_numpy
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.assignment import set_item
from torchcubed.lazy.shapes.reshaping import reshape
from torchcubed.lazy.shapes.views import Selection, in_order, selection_of, viewed
from torchcubed.lazy.write_through import Placement, View, base_of, owner_of, view_of

# Given the call, an array among its arguments and one of its results: the view, or None for a copy.
Rule = Callable[[Call, Lazy, Lazy], View | None]


def shares_memory(a: Any, b: Any, test: Callable[..., Any] = np.shares_memory) -> bool:
    """Whether a write to one can show in the other, by NumPy's `test` of where they would lie."""
    if not (isinstance(a, CoreArray) and isinstance(b, CoreArray) and owner_of(a) is owner_of(b)):
        return False
    first, second = _placement(a), _placement(b)
    return not (first and second) or test(_memory(a.shape, first), _memory(b.shape, second))


def is_written_back(x: Lazy, key: Any, value: Any) -> bool:
    """Whether `x[key] = value` assigns a view to itself, as the end of `x[key] += 1` does."""
    if not (isinstance(value, CoreArray) and base_of(value) is x and _is_basic(key)):
        return False
    put = getattr(view_of(value), "put", None)
    is_selection = isinstance(put, partial) and put.func is _put_selection
    return is_selection and put.args == (selection_of(x, lazy.shapes.get_item(x, key)),)  # type: ignore[union-attr]


def with_plain_order(call: Call) -> Call:
    """A call of `ravel` or `reshape` with "C" or "F" for an order that depends on strides."""
    given = signature_of(call.function).bind(*call.args, **call.kwargs)
    x, order = given.args[0], str(given.arguments.get("order")).upper()
    placement = _placement(x) if isinstance(x, CoreArray) and order in ("A", "K") else None
    if placement and order == "A":
        given.arguments["order"] = "F" if _memory(x.shape, placement).flags.fnc else "C"
    elif placement:
        axes = sorted(range(x.ndim), key=lambda axis: -abs(placement.strides[axis]))
        given.arguments["a"] = lazy.transpose(x, axes)
    return Call(call.function, given.args, given.kwargs)


def _placement(x: Lazy) -> Placement | None:
    if (view := view_of(x)) is not None:
        return view.placement
    return Placement(0, tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)))


_BYTE = np.zeros(1, np.uint8)


def _memory(shape: Shape, placement: Placement) -> np.ndarray:
    """An array for NumPy to reason about strides with. It has no memory, and must never be read."""
    start = as_strided(_BYTE, (placement.offset + 1,), (1,))[placement.offset :]
    return as_strided(start, shape, placement.strides, writeable=False)


def _selected(call: Call, base: Lazy, result: Lazy) -> View | None:
    if (selection := selection_of(base, result)) is None:
        return None
    ranges, layout = selection
    if placement := _placement(base):
        offset, strides = placement
        placement = Placement(
            offset + sum(r.start * stride for r, stride in zip(ranges, strides, strict=True)),
            tuple(0 if axis is None else strides[axis] * ranges[axis].step for axis in layout),
        )
    get = partial(viewed, "index", ranges=ranges, layout=layout)
    return View(get, partial(_put_selection, selection), placement)


def _put_selection(selection: Selection, base: Lazy, values: Lazy) -> Lazy:
    key = tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in selection.ranges)
    return set_item(base, key, in_order(values, selection.layout, range(base.ndim)))


def _is_basic(key: Any) -> bool:
    return all(
        each is None
        or each is ...
        or (isinstance(each, slice | int | np.integer) and not isinstance(each, bool))
        for each in (key if isinstance(key, tuple) else (key,))
    )


def _indexed(call: Call, base: Lazy, result: Lazy) -> View | None:
    key = call.args[1]
    if isinstance(key, str):
        placement = None if base.dtype[key].shape else _placement(base)
        return View(_again(call, base), partial(_put_field, key), placement)
    if not _is_basic(key):
        return None
    # An element is one of NumPy's scalars, which is a copy, unless the key has an ellipsis.
    is_array = result.ndim or ... in (key if isinstance(key, tuple) else (key,))
    return _selected(call, base, result) if is_array else None


def _put_field(name: str, base: Lazy, values: Lazy) -> Lazy:
    values = rechunked(values, (*chunk_shape(base), *base.dtype[name].shape))
    if is_packed(base.dtype):
        axes = range(base.ndim)
        operands = (base, axes), (values, range(values.ndim))
        put = partial(_with_packed_field, name)
        return blockwise("setitem", put, axes, *operands, dtype=base.dtype)
    return pointwise(
        "setitem",
        partial(_with_field, base.dtype.names or (), name),
        base,
        values,
        dtype=base.dtype,
    )


def _with_packed_field(name: str, records: np.ndarray, values: Any) -> np.ndarray:
    records = records.copy()
    records[name] = as_numpy(values)
    return records


def _with_field(names: tuple[str, ...], name: str, records: Any, values: Any) -> Any:
    return {each: values if each == name else records[each] for each in names}


def _unstacked(call: Call, base: Lazy, result: Lazy) -> View | None:
    return _selected(call, base, result) if result.ndim else None


def _reshaped(call: Call, base: Lazy, result: Lazy) -> View | None:
    given = signature_of(call.function).bind(*call.args, **call.kwargs).arguments
    order: Any = "F" if given.get("order") in ("F", "f") else "C"
    if given.get("copy") or (placement := _placement(base)) is None:
        return None
    is_ravel = call.function.__name__ == "ravel"
    if is_ravel and not _memory(base.shape, placement).flags[order]:
        return None
    try:
        strides = (
            _memory(base.shape, placement).reshape(result.shape, order=order, copy=False).strides
        )
    except ValueError:
        if given.get("copy") is False:
            raise
        return None
    get = partial(reshape, shape=result.shape, order=order)
    return View(get, partial(_put_reshaped, order), placement._replace(strides=strides))


def _put_reshaped(order: str, base: Lazy, values: Lazy) -> Lazy:
    return rechunked(reshape(values, base.shape, order), chunk_shape(base))


def _part(call: Call, base: Lazy, result: Lazy) -> View | None:
    name = call.function.__name__
    if base.dtype.kind != "c":
        return _selected(call, base, result) if name == "real" else None
    return View(_again(call, base), partial(_put_part, name), _placement(base))


def _put_part(name: str, base: Lazy, values: Lazy) -> Lazy:
    values = rechunked(values, chunk_shape(base))
    return pointwise("setitem", partial(_with_part, name), base, values, dtype=base.dtype)


def _with_part(name: str, chunk: ChunkArray, values: Any) -> Any:
    chunk = chunk.copy()
    getattr(chunk, name)[...] = values
    return chunk


def _reinterpreted(call: Call, base: Lazy, result: Lazy) -> View | None:
    def put(base: Lazy, values: Lazy) -> Lazy:
        return rechunked(call.function(values, base.dtype), chunk_shape(base))

    return View(_again(call, base), put, _placement(base))


def _unsummed(call: Call, base: Lazy, result: Lazy) -> View | None:
    """An `einsum` of one array that sums nothing, as in `np.einsum("ii->i", x)[:] = 0`."""
    if len(call.args) - isinstance(call.args[-1], list) > 2 or not result.ndim:
        return None
    sample = np.zeros((1,) * base.ndim)
    operands: list[Any] = [sample if each is base else each for each in call.args]
    is_view = np.einsum(*operands).base is sample
    get = _again(call, base)

    def put(base: Lazy, values: Lazy) -> Lazy:
        positions = get(reshape(lazy.arange(base.size, spec=base.spec), base.shape))
        return _put_reshaped("C", base, set_item(reshape(base, -1), positions, values))

    return View(get, put, None) if is_view and result.dtype == base.dtype else None


def _read_only(call: Call, base: Lazy, result: Lazy) -> View | None:
    return View(_again(call, base), None, None)


def _diagonal(call: Call, base: Lazy, result: Lazy) -> View | None:
    return _read_only(call, base, result) if base.ndim == 2 else None


def _broadcast(call: Call, base: Lazy, result: Lazy) -> View | None:
    stretched = View(partial(lazy.shapes.broadcast_to, shape=result.shape), None, None)
    return _selected(call, base, result) if base.shape == result.shape else stretched


def _again(call: Call, base: Lazy) -> Callable[[Lazy], Lazy]:
    """The same call on other values of the base."""
    return lambda x: call.function(
        *(x if each is base else each for each in call.args),
        **{name: x if each is base else each for name, each in call.kwargs.items()},
    )


_SELECTIONS = """
    array_split atleast_1d atleast_2d atleast_3d dsplit expand_dims flip fliplr flipud hsplit
    matrix_transpose moveaxis rollaxis rot90 split squeeze swapaxes transpose vsplit
"""
# The rule of each function that can give a view. The result of any other is a copy.
RULES: dict[str, Rule] = {
    **dict.fromkeys(_SELECTIONS.split(), _selected),
    **dict.fromkeys(("broadcast_to", "diagonal", "sliding_window_view"), _read_only),
    **dict.fromkeys(("imag", "real"), _part),
    **dict.fromkeys(("ravel", "reshape"), _reshaped),
    "broadcast_arrays": _broadcast,
    "diag": _diagonal,
    "einsum": _unsummed,
    "get_item": _indexed,
    "reinterpreted": _reinterpreted,
    "unstack": _unstacked,
}
