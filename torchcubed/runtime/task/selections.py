"""Reading just the part of an array that indexing, `map_overlap` or `rechunk` selects.

Cubed reads every chunk that a selection touches, and copies from each. From uncompressed local
chunks the selected block can be read alone, which for a stencil is a third of the bytes or less.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cubed.primitive.blockwise import ChunkKey

from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.steps import Op, Role, Variable


def selected_block(
    op: Op, coords: Coords, source: Variable
) -> tuple[Variable, Callable[..., Any]] | None:
    """The block as an array of one chunk, and the operation's function for just that chunk."""
    assert op.selection is not None
    edges, inside = [], []
    for item, length in zip(op.selection(ChunkKey("out", coords)), source.shape, strict=True):
        if type(item) is int and item >= 0:
            edges.append((item, item + 1))
            inside.append(0)
        elif isinstance(item, slice) and (chosen := range(length)[item]) and chosen.step > 0:
            edges.append((chosen[0], chosen[-1] + 1))
            inside.append(slice(0, chosen[-1] + 1 - chosen[0], chosen.step))  # type: ignore[arg-type]
        else:
            return None
    block = replace(source, grid=Grid(tuple(edges)), role=Role.BLOCK)
    shape = block.grid.largest
    return block, partial(
        op.function, selection_function=lambda _: tuple(inside), in_shape=shape, in_chunksize=shape
    )
