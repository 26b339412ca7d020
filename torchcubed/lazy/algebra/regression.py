"""Fitting the same few basis functions to every lane of an array, skipping NaN in each."""

import math
import operator
import warnings
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed import array_api
from torchcubed.array_api.grouping import is_known_to_lack_nan, missing_columns
from torchcubed.array_api.running import is_plain
from torchcubed.lazy.blockwise import blockwise, reduce
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.fitting import fit
from torchcubed.lazy.operands import lazy_of, on_host
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.plan.reduction import Reduction

# The elements that are in double precision at one time.
_TILE = 1 << 19
# Up to this many projections are sums in one graph, which converts no tile in memory.
_FEW_FUNCTIONS = 4
# Solving holds the sums as they were read, the solution, and six more arrays of that size.
_STATE_COPIES = 10
_EPSILON = float(np.finfo(np.float64).eps)


def least_squares(
    lhs: Any, rhs: Any, rcond: float | None = None, skipna: bool = False
) -> tuple[Lazy, Lazy]:
    """The coefficients of the columns of `lhs` that best fit each lane along axis 0 of `rhs`.

    >>> y = cubed.from_array(np.array([1, np.nan, 5, 7]), chunks=3, spec=spec)
    >>> lhs = np.vander(np.arange(4), 2)
    >>> torchcubed.lazy.least_squares(lhs, y, skipna=True)[0].compute().round(6).tolist()
    [2.0, 1.0]

    They take one pass over `rhs`, whatever its chunks. Their sums of squared residuals, which are
    NaN where the fit is not overdetermined, take another. `lhs` is held in memory.
    """
    y, design = lazy_of(rhs), np.asarray(on_host(lhs), np.float64)
    if design.ndim != 2 or design.shape[:1] != y.shape[:1] or not design.size:
        raise np.linalg.LinAlgError(f"Incompatible dimensions: {design.shape} and {y.shape}")
    # In an orthonormal basis the normal equations lose no accuracy, unless gaps spoil the basis.
    basis, values, vh = np.linalg.svd(design, full_matrices=False)
    rcond = max(design.shape) * _EPSILON if rcond is None else rcond
    order, rank = design.shape[1], max(int((values > rcond * values[0]).sum()), 1)
    if rank < order:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    skipna = bool(skipna) and y.dtype.kind in "fc"
    dtype, lanes = np.promote_types(y.dtype, np.float64), list(range(1, y.ndim))
    new_axes = {"sums": rank + skipna * (rank * rank + 1), "solution": order + 1}
    operands = [(y, range(y.ndim)), (basis[:, :rank], [0, "basis"])]
    steps = fit(
        "least_squares",
        operands,
        held=[(["sums", *lanes], _STATE_COPIES * dtype.itemsize)],
        whole=["basis", *new_axes],
        along=[0],
        new_axes=new_axes,
        scratch=4 * dtype.itemsize if math.prod(chunk_shape(y)) < 4 * _TILE else dtype.itemsize,
    )
    width = math.prod(steps[axis] for axis in lanes)
    tiles = 3 * dtype.itemsize * min(max(_TILE, steps[0]), steps[0] * width)
    state = dtype.itemsize * new_axes["sums"] * width
    sums = reduce(
        "least_squares",
        Reduction(partial(_sums, dtype, skipna), operator.add, ignores_chunking=True),
        ["sums", *lanes],
        *operands,
        state_dtype=dtype,
        new_axes=new_axes,
        chunks=steps,
        extra_bytes=tiles + state + 8 * steps[0] * new_axes["sums"],
    )
    solution = blockwise(
        "least_squares",
        partial(_solved, values[:rank], vh[:rank], len(design)),
        ["solution", *lanes],
        (sums, ["sums", *lanes]),
        dtype=dtype,
        new_axes=new_axes,
        extra_bytes=6 * state,
    )
    residuals = reduce(
        "least_squares",
        Reduction(partial(_residuals, skipna), operator.add, ignores_chunking=True),
        lanes,
        operands[0],
        (design, [0, "order"]),
        (solution[:order], ["order", *lanes]),
        state_dtype=np.float64,
        chunks=steps | {"order": order},
        extra_bytes=tiles,
    )
    return solution[:order], residuals + lazy.real(solution[order])


def _tiles(rows: int, *arrays: Any) -> Any:
    """The same few lanes of each array after another, as matrices."""
    width = math.prod(arrays[0].shape[1:])
    flat, step = [np.reshape(x, (len(x), width)) for x in arrays], max(_TILE // rows, 1)
    for start in range(0, max(width, 1), step):
        yield [x[:, start : start + step] for x in flat]


def _sums(dtype: np.dtype[Any], skipna: bool, chunk: ChunkArray, basis: Any) -> Any:
    """Each lane's projections, and over its values the products of the basis and their count."""
    lanes = np.reshape(chunk, (len(chunk), math.prod(chunk.shape[1:])))
    sums = _sums_of_numbers(dtype, lanes, basis) if skipna else _projections(dtype, lanes, basis)
    return np.reshape(sums, (len(sums), *chunk.shape[1:]))


def _projections(dtype: np.dtype[Any], lanes: Any, basis: Any) -> Any:
    if basis.shape[1] <= _FEW_FUNCTIONS and is_plain(lanes):
        wide = lanes.astype(dtype, copy=False)
        return np.stack([np.sum(wide * each[:, None], axis=0) for each in basis.T])
    tiles = _tiles(len(lanes), lanes)
    return np.concatenate([basis.T @ tile.astype(dtype) for (tile,) in tiles], axis=1)


def _sums_of_numbers(dtype: np.dtype[Any], lanes: Any, basis: Any) -> Any:
    pairs = np.reshape(basis[:, :, None] * basis[:, None, :], (len(basis), -1))
    products, parts = np.concatenate([pairs, np.ones_like(basis[:, :1])], axis=1).T, []
    # Most lanes have all of their values or none, and then need no weights.
    if (gaps := missing_columns(lanes)) is not None:
        sums: Any = np.where(gaps, 0, _projections(dtype, lanes, basis))
        if is_known_to_lack_nan(sums):
            return np.concatenate([sums, np.sum(products, axis=1, keepdims=True) * ~gaps])
        del sums
    for (tile,) in _tiles(len(lanes), lanes):
        is_present = tile == tile
        sums = basis.T @ np.where(is_present, tile, 0).astype(dtype)
        parts.append(np.concatenate([sums, products @ is_present.astype(np.float64)]))
    return np.concatenate(parts, axis=1)


def _solved(values: np.ndarray, vh: np.ndarray, length: int, sums: Any) -> Any:
    """Each lane's coefficients, and then zero if it has residuals or NaN if it has none."""
    (rank, order), lanes = vh.shape, sums.shape[1:]
    sums = np.reshape(sums, (len(sums), math.prod(lanes)))
    result: Any = array_api.zeros_like(sums, shape=(order + 1, sums.shape[1]))
    result[:order] = array_api.matmul(vh.T / values, sums[:rank])
    if rank < order or length <= order:
        result[order] = math.nan
    if len(sums) > rank:
        counts = sums[-1].real
        (gappy,) = np.nonzero((counts > 0) & (counts < length))
        if len(gappy):
            result[:, gappy] = _solved_with_gaps(values, vh, sums[:, gappy].T).T
        result = np.where(counts > 0, result, math.nan)
    return np.reshape(result, (order + 1, *lanes))


def _solved_with_gaps(values: np.ndarray, vh: np.ndarray, sums: Any) -> Any:
    rank, order = vh.shape
    counts = sums[:, -1:].real
    scales, vectors = np.linalg.eigh(np.reshape(sums[:, rank:-1].real, (-1, rank, rank)))
    is_real = (scales > 4 * rank * _EPSILON * scales[:, -1:]) & (np.arange(rank, 0, -1) <= counts)
    along = np.where(is_real, (vectors.mT @ sums[:, :rank, None])[..., 0] / scales, 0)
    solution = (vectors @ along[..., None])[..., 0] @ (vh / values[:, None])
    is_determined = np.all(is_real, axis=1)
    (loose,) = np.nonzero(~is_determined)
    if len(loose):  # the least coefficients that fit what few values there are
        equations = (vectors[loose].mT * is_real[loose][..., None]) @ (values[:, None] * vh)
        solution[loose] = (np.linalg.pinv(equations) @ along[loose][..., None])[..., 0]
    has_residuals = is_determined[:, None] & (counts > order) & (rank == order)
    return np.concatenate([solution, np.where(has_residuals, 0.0, math.nan)], axis=1)


def _residuals(skipna: bool, chunk: ChunkArray, design: Any, coefficients: Any) -> Any:
    parts = []
    for tile, own in _tiles(len(chunk), chunk, coefficients):
        squares = abs(tile - design @ own) ** 2
        parts.append(np.sum(np.where(tile == tile, squares, 0) if skipna else squares, axis=0))
    return np.reshape(np.concatenate(parts), chunk.shape[1:])
