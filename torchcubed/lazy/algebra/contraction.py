"""The sum of a product of operands with named axes, which every product comes down to."""

import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.counting import chunk_total
from torchcubed.array_api.operands import promoted
from torchcubed.compat.internals import CoreArray
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.aggregations.values import widened
from torchcubed.lazy.algebra.sparse_products import sparse_product
from torchcubed.lazy.blockwise import blockwise, reduce
from torchcubed.lazy.build import Lazy, chunk_shape
from torchcubed.lazy.fitting import ROOMY_RESULT, Named, Names, fit, lengths_and_steps, lengths_of
from torchcubed.lazy.operands import as_lazy, as_operand, spec_of
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.sparse_operands import as_sparse, is_sparse
from torchcubed.plan.declared import CHEAP, COPY, PURE
from torchcubed.plan.reduction import Reduction

Places = tuple[int, ...]

# BLAS is near its full speed on matrices whose sides are at least this long.
_THICK = 256
# Of chunks, in one product of matrices.
_FEW_PRODUCTS, _MANY_PRODUCTS, _PRODUCTS_FOR_A_CHUNK = 32, 4096, 16


def as_factor(x: Any) -> Any:
    """`as_operand`, which also takes a sparse array."""
    return as_sparse(x) if is_sparse(x) else as_operand(x)


def contract(
    label: str, out: Names, *operands: Named, dtype: Any = None, split_every: Any = None
) -> Lazy:
    """Multiply the operands, and sum over the names that `out` lacks."""
    spec = spec_of(*(x for x, _ in operands))
    terms = [(as_factor(x), tuple(names)) for x, names in operands]
    dtypes = [x.dtype for x, _ in terms]
    if dtype is None:
        dtype = promoted(*dtypes) if bfloat16 in dtypes else np.result_type(*dtypes)
    if (dtype := np.dtype(dtype)).kind not in "biufcm" and dtype != bfloat16:
        raise TypeError(f"{label} takes numbers, not {dtype}")
    lengths = lengths_of(terms)
    terms = [
        (x, names)
        if len(set(names)) == len(names) or is_sparse(x)
        else diagonal_of(label, as_lazy(x, spec), names)
        for x, names in terms
    ]

    def kept_by(chosen: Sequence[int]) -> tuple[Hashable, ...]:
        needed = {*out, *(n for i, (_, ns) in enumerate(terms) if i not in chosen for n in ns)}
        names = dict.fromkeys(name for index in chosen for name in terms[index][1])
        return tuple(name for name in names if name in needed)

    def once(chosen: Sequence[int], names: Names) -> Lazy:
        parts = [terms[index] for index in chosen]
        if not any(isinstance(x, CoreArray) for x, _ in parts):
            parts[0] = as_lazy(parts[0][0], spec), parts[0][1]
        return _contract_once(label, tuple(names), parts, dtype, split_every)

    while sparse := [index for index, (x, _) in enumerate(terms) if is_sparse(x)]:
        pairs = [(d, s) for s in sparse for d in range(len(terms)) if d not in sparse]
        if not pairs:
            raise TypeError(f"{label} needs a dense operand: multiply sparse ones in their library")
        d, s = min(pairs, key=lambda chosen: math.prod(lengths[name] for name in kept_by(chosen)))
        dense = as_lazy(terms[d][0], spec), terms[d][1]
        terms[d] = sparse_product(label, dense, terms[s], kept_by((d, s)), lengths, dtype)
        del terms[s]
    while len(terms) > 2 and not _one_spans_all(terms):
        pair = min(
            itertools.combinations(range(len(terms)), 2),
            key=lambda chosen: math.prod(lengths[name] for name in kept_by(chosen)),
        )
        merged = once(pair, kept_by(pair)), kept_by(pair)
        terms = [term for index, term in enumerate(terms) if index not in pair] + [merged]
    return once(range(len(terms)), out)


def diagonal_of(label: str, x: Lazy, names: Names) -> tuple[Lazy, tuple[Hashable, ...]]:
    """The elements whose indices agree along axes of one name. Only their chunks are read."""
    distinct = tuple(dict.fromkeys(names))
    if len(set(zip(names, x.shape, strict=True))) > len(distinct):
        raise ValueError(f"{label}: a repeated subscript has different lengths in shape {x.shape}")
    steps = dict(sorted(zip(names, chunk_shape(x), strict=True), key=lambda each: -each[1]))
    function = partial(_diagonal, tuple(map(distinct.index, names)))
    made = blockwise(
        label, function, distinct, (x, names), dtype=x.dtype, chunks=steps, traits=COPY
    )
    return made, distinct


def _diagonal(places: Places, chunk: ChunkArray) -> Any:
    names = list(places)
    while repeated := [name for name in names if names.count(name) > 1]:
        first = names.index(repeated[0])
        chunk = np.diagonal(chunk, 0, first, names.index(repeated[0], first + 1))
        names.remove(repeated[0])
        names.remove(repeated[0])
        names.append(repeated[0])
    return np.transpose(chunk, np.argsort(names).tolist()).copy()


def _long_names(term: Named) -> set[Hashable]:
    return {name for name, length in zip(term[1], term[0].shape, strict=True) if length != 1}


def _one_spans_all(terms: Sequence[Named]) -> bool:
    names = list(map(_long_names, terms))
    return set().union(*names) in names


def _contract_once(
    label: str, out: Names, terms: list[Any], dtype: np.dtype[Any], split_every: Any
) -> Lazy:
    lengths = lengths_of(terms)
    # The loop goes through the largest operand as it lies in memory.
    order = list(dict.fromkeys(n for _, ns in sorted(terms, key=lambda t: -t[0].size) for n in ns))
    places, kept = (
        tuple(tuple(map(order.index, names)) for _, names in terms),
        tuple(map(order.index, out)),
    )
    summed = [name for name in order if name not in out]
    is_matrix_product = not _one_spans_all(terms) and any(lengths[name] != 1 for name in summed)
    if is_matrix_product:
        work = _precise(dtype)
        function = partial(_matrix_product, places, kept, work)
    else:
        work = widened(dtype) if summed else dtype
        function = partial(_multiply_and_sum, places, kept, dtype, work)
    # Operands are cast and put in order for BLAS. Outside the CPU's tiles a product exists whole.
    scratch = work.itemsize
    counts_in_floats = is_matrix_product and work.kind == "b"
    if counts_in_floats:  # `matrix_product` multiplies booleans as float32
        scratch += np.dtype("float32").itemsize
    chunks = fit(
        label,
        terms,
        [(out, work.itemsize)],
        scratch=scratch,
        chunks=_thickened(terms, out, work.itemsize) if is_matrix_product else None,
        largest=ROOMY_RESULT,
        squares=True,
    )
    sizes = [math.prod(chunks[name] for name in _long_names(term)) for term in terms]
    if counts_in_floats:
        sizes.append(math.prod(chunks[name] for name in out))
    options: dict[str, Any] = {
        "chunks": chunks,
        "extra_bytes": scratch * (sum(sizes) if is_matrix_product else max(sizes)),
        "traits": PURE if summed else CHEAP,
        "selectable": () if is_matrix_product else range(len(out)),
    }
    if all(lengths[name] <= chunks[name] for name in summed):
        return blockwise(label, function, out, *terms, dtype=dtype, **options)
    reduction = Reduction(
        function,
        operator.add,
        None if work == dtype else partial(_cast, dtype),
        ignores_chunking=not is_matrix_product,
    )
    options |= {"state_dtype": work, "split_every": split_every}
    return reduce(label, reduction, out, *terms, dtype=dtype, **options)


def _thickened(terms: Sequence[Named], out: Names, itemsize: int) -> dict[Hashable, int]:
    """Chunk lengths in which thin chunks, such as single rows, are joined for BLAS.

    The result keeps the operands' chunks, unless that pairs each of many with each of many others.
    """
    lengths, steps = lengths_and_steps(terms, None, spec_of(*(x for x, _ in terms)))
    counts = {name: -(-lengths[name] // steps[name]) for name in lengths}
    products = math.prod(counts.values())
    own = sum(math.prod(counts[name] for name in names) for _, names in terms)
    is_quadratic = products > max(_MANY_PRODUCTS, _PRODUCTS_FOR_A_CHUNK * own)
    thin = [name for name in lengths if (is_quadratic or name not in out) and counts[name] > 1]
    blocks = [out, *map(_long_names, terms)]
    while thin and products > _FEW_PRODUCTS:
        name = min(thin, key=steps.__getitem__)
        longer = steps | {name: min(2 * steps[name], lengths[name])}
        largest = max(math.prod(longer[n] for n in each) for each in blocks if name in each)
        if steps[name] >= min(_THICK, lengths[name]) or largest * itemsize > ROOMY_RESULT:
            thin.remove(name)
        else:
            steps, products = longer, products // 2
    return steps


def _precise(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("float32") if dtype in (np.float16, bfloat16) else dtype


def _cast(dtype: np.dtype[Any], chunk: ChunkArray) -> Any:
    # A duration is only ever scaled, so its factor stays a number.
    keeps = chunk.dtype == dtype or (dtype.kind == "m" and chunk.dtype.kind != "m")
    return chunk if keeps else chunk.astype(dtype)


def _arranged(chunk: ChunkArray, names: Sequence[int], order: Sequence[int]) -> Any:
    """The chunk with its axes in `order`, and one of length one for each name that it lacks."""
    axes = [names.index(name) for name in order if name in names]
    if axes != sorted(axes):
        chunk = np.transpose(chunk, axes)
    missing = tuple(axis for axis, name in enumerate(order) if name not in names)
    return np.expand_dims(chunk, missing) if missing else chunk


def _summed(chunk: ChunkArray, axes: Places, dtype: np.dtype[Any]) -> Any:
    if not axes:
        return chunk
    if (chunk.dtype, dtype) == (np.float32, np.float64):  # the result is a single, like its terms
        return np.squeeze(chunk_total(chunk, axes, dtype, as_single=True), axes)
    total = np.sum(chunk, axis=axes, dtype=None if dtype.kind == "m" else dtype, keepdims=True)
    return np.squeeze(total, axes)


def _multiply_and_sum(
    places: Sequence[Places], kept: Places, dtype: np.dtype[Any], work: np.dtype[Any], *chunks: Any
) -> Any:
    order = sorted(set().union(*places))
    precise = _precise(dtype)
    factors = [_cast(precise, _arranged(x, n, order)) for x, n in zip(chunks, places, strict=True)]
    factors.sort(key=lambda x: x.size)
    product = factors[0]
    for factor in factors[1:]:
        product = product * factor
    total = _summed(product, tuple(name for name in order if name not in kept), work)
    return _arranged(total, sorted(kept), kept)


def _matrix_product(
    places: Sequence[Places], kept: Places, dtype: np.dtype[Any], *chunks: Any
) -> Any:
    long = [
        {name: n for name, n in zip(names, x.shape, strict=True) if n != 1}
        for x, names in zip(chunks, places, strict=True)
    ]
    lengths = long[0] | long[1]
    batch = [name for name in kept if name in long[0] and name in long[1]]
    inner = [name for name in long[0] if name in long[1] and name not in kept]
    rows, columns = ([name for name in kept if name in own and name not in batch] for own in long)

    def matrices(chunk: ChunkArray, names: Places, *groups: list[int]) -> Any:
        order = [name for group in groups for name in group]
        lone = tuple(axis for axis, name in enumerate(names) if name not in order)
        chunk = _summed(_cast(dtype, chunk), lone, dtype)
        chunk = _arranged(chunk, [name for name in names if name in order], order)
        shape = [math.prod(lengths[name] for name in group) for group in groups]
        return np.reshape(chunk, shape if batch else shape[1:])

    left = matrices(chunks[0], places[0], batch, rows, inner)
    right = matrices(chunks[1], places[1], batch, inner, columns)
    names = batch + rows + columns
    return _arranged(np.reshape(left @ right, [lengths[name] for name in names]), names, kept)
