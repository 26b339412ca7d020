"""Every function of the family, on random shapes, dtypes and chunks."""

import cubed
import numpy as np
import pytest

import torchcubed
from tests.support import LONG
from torchcubed.lazy import chunking, shapes
from torchcubed.lazy.dispatch.results import as_numpy

ROUNDS = 40 if LONG else 3
DTYPES = ["f4", "f8", "f2", "i1", "u2", "u8", "i8", "?", "c8", "M8[s]", "m8[D]", "U3", ">i2"]


class Draw:
    """Makes the same arguments twice: as NumPy's arrays, and with a Spec as lazy ones."""

    def __init__(self, seed, spec=None):
        self.rng, self.cuts = np.random.default_rng(seed), np.random.default_rng(seed + 1)
        self.spec, self.dtype = spec, np.dtype(self.pick(*DTYPES))

    def pick(self, *choices):
        return choices[self.int(len(choices))]

    def int(self, *bounds):
        return int(self.rng.integers(*bounds))

    def shape(self, least=0, most=3):
        return tuple(
            self.pick(0, 1, 1, *[2, 3, 4, 5, 6, 7] * 3) for _ in range(self.int(least, most + 1))
        )

    def axis(self, x):
        return self.int(-x.ndim, x.ndim)

    def lazy(self, values):
        if self.spec is None:
            return values
        chunks = tuple(int(self.cuts.integers(1 + (n > 3), max(n, 1) + 1)) for n in values.shape)
        x = cubed.from_array(values, chunks=chunks, spec=self.spec)
        # One that an operation makes cannot be given other chunks for nothing.
        return cubed.map_blocks(same, x, dtype=x.dtype) if self.cuts.random() < 0.5 else x

    def either(self, values):
        return self.lazy(values) if self.int(2) else values

    def values(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        values = self.rng.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)
        if dtype.kind in "fcmM":
            values[self.rng.random(shape) < 0.1] = np.array("NaT" if dtype.kind in "mM" else "nan")
        return np.asarray(values)

    def array(self, least=0, most=3):
        return self.lazy(self.values(self.shape(least, most)))

    def mask(self, shape):
        return np.asarray(self.rng.random(shape) < self.pick(0, 0.2, 0.6, 0.6, 1))

    def positions(self, length, shape):
        return np.asarray(self.rng.integers(-length, max(length, 1), shape))

    def slice(self, n):
        ends = [self.pick(None, self.int(-n - 1, n + 2)) for _ in range(2)]
        return slice(*ends, self.pick(None, None, 1, 2, 3, -1, -2, 9))

    def key(self, shape):
        kinds = self.pick("is", "isa", "sa", "a", "ism", "sm", "isam")
        common, wrap = self.shape(1, 2), self.pick(np.asarray, np.asarray, self.either)
        items, axis = [], 0
        while axis < len(shape):
            kind, n, used = self.pick(*kinds), shape[axis], 1
            if kind == "s" or not n:
                items.append(self.slice(n))
            elif kind == "i":
                items.append(self.int(-n, n))
            elif kind == "a":
                own = [self.pick(1, each, each) for each in common[self.pick(0, 0, 0, 1, 2) :]]
                items.append(wrap(self.positions(n, own)))
            else:
                used, kinds = self.int(1, len(shape) - axis + 1), "is"
                mask = self.mask(shape[axis : axis + used])
                common = (int(mask.sum()),)
                has_arrays = any(hasattr(each, "shape") for each in items)
                items += [slice(None)] * used if has_arrays else [self.either(mask)]
                if not has_arrays and self.int(2):
                    kinds = "a"
            axis += used
        for extra in (None, None, ...):
            if not self.int(4):
                items.insert(self.int(len(items) + 1), extra)
        return tuple(items)

    def parts(self, shape, axis=None):
        """Arrays that differ in dtype and, along `axis`, in length."""
        found = []
        for number in range(self.int(1, 4)):
            own = list(shape)
            if axis is not None:
                own[axis] = self.int(7)
            dtype = self.pick("i2", "f4", None) if self.dtype.kind in "biufc" else None
            found.append((self.either if number else self.lazy)(self.values(own, dtype)))
        return found

    def value_for(self, shape):
        own = [self.pick(1, n, n, n) for n in shape[self.pick(0, 0, 0, 1, 9) :]]
        return self.either(self.values(own))


def same(chunk):
    return chunk


def on(least, *arguments, most=3):
    """A case that is an array with at least so many axes, and arguments that depend on it."""

    def case(d):
        x = d.array(least, max(least, most))
        return x, *(argument(d, x) for argument in arguments)

    return case


def axis(d, x):
    return d.axis(x)


def axis_or_none(d, x):
    return d.pick(None, d.axis(x), d.axis(x))


def small(d, x):
    return d.int(-3, 4)


def other_shape(d, x):
    size, shape = x.size, []
    for _ in range(d.int(4)):
        shape.append(d.pick(*[n for n in range(1, size + 1) if size % n == 0] or [2]))
        size //= shape[-1]
    return tuple(d.rng.permutation([*shape, d.pick(size, -1)]).tolist())


def length_along(x, axis):
    return x.size if axis is None else x.shape[axis]


def along_an_axis(make, least=1):
    def case(d):
        x = d.array(least)
        along = axis_or_none(d, x)
        return x, *make(d, x, along, length_along(x, along)), along

    return case


def indices_along(d, x, along, n):
    shape = [0] if along is None else list(x.shape)
    shape[along or 0] = d.int(8) * bool(n)
    return (d.either(d.positions(n, shape)),)


def with_values_along(d, x, along, n):
    (indices,) = indices_along(d, x, along, n)
    return indices, d.value_for(indices.shape)


def insertion(d, x, along, n):
    count, shape = d.pick(0, 2, 3, 40), [0] if along is None else list(x.shape)
    shape[along or 0] = count
    if d.int(3):
        return d.rng.integers(-n, n + 1, count), d.value_for(shape)
    return d.int(-n, n + 1), d.values(())


def assignment(d):
    x = d.array(0, 4)
    key = d.key(x.shape)
    plain = tuple(np.asarray(each) if hasattr(each, "shape") else each for each in key)
    selected = np.empty(x.shape)[plain].shape
    return x, key, d.value_for(selected)


def concatenation(d):
    shape = d.shape(1)
    along = d.int(-len(shape), len(shape))
    return d.parts(shape, along), d.pick(None, along, along, along)


def cuts(d, x):
    return d.pick(1, sorted(d.rng.integers(0, 8, 2).tolist()))


def stacked(d):
    return (d.parts(d.shape()),)


def condition(d):
    x, along = along_an_axis(lambda *_: ())(d)
    return d.either(d.mask(max(0, length_along(x, along) - d.int(2)))), x, along


def choices(d):
    parts = d.parts(shape := d.shape())
    return d.either(d.rng.integers(0, len(parts), shape)), parts


def transposition(d, x):
    return d.rng.permutation(x.ndim).tolist()


CASES = {
    **dict.fromkeys(["shape", "ndim", "size", "squeeze", "argwhere", "flatnonzero"], on(0)),
    **dict.fromkeys(["atleast_1d", "atleast_2d", "atleast_3d"], on(0)),
    **dict.fromkeys(["nonzero", "flipud", "unstack"], on(1)),
    **dict.fromkeys(["fliplr", "matrix_transpose"], on(2)),
    **dict.fromkeys(["transpose", "permute_dims"], on(0, transposition)),
    **dict.fromkeys(["moveaxis", "swapaxes", "rollaxis"], on(1, axis, axis)),
    **dict.fromkeys(["concat", "concatenate"], concatenation),
    **dict.fromkeys(["hstack", "vstack", "dstack", "column_stack"], stacked),
    **dict.fromkeys(["hsplit", "vsplit", "dsplit"], on(3, cuts)),
    **dict.fromkeys(["diag", "diagflat"], on(1, small, most=2)),
    "append": on(0, lambda d, x: d.either(d.values(d.shape()))),
    "array_split": on(1, lambda d, x: d.int(1, 5), axis),
    "block": lambda d: ([[a, a] for a in d.parts(d.shape(2), -2)],),
    "broadcast_arrays": on(0, lambda d, x: d.value_for((3, *x.shape))),
    "broadcast_shapes": lambda d: ((2, 1), (d.int(4),)),
    "broadcast_to": on(
        0, lambda d, x: (*d.shape(0, 1), *(d.int(4) if n == 1 else n for n in x.shape))
    ),
    "choose": choices,
    "compress": condition,
    "delete": along_an_axis(
        lambda d, x, a, n: (d.pick(d.slice(n), d.mask(n), d.positions(n, d.pick(3, 99) * bool(n))),)
    ),
    "diagonal": on(2, small, lambda d, x: -1, lambda d, x: 0),
    "expand_dims": on(0, lambda d, x: d.pick(0, -1, (0, -1))),
    "extract": lambda d: on(0, lambda d, x: d.either(d.mask(x.shape)))(d)[::-1],
    "flip": on(1, axis_or_none),
    "get_item": on(0, lambda d, x: d.key(x.shape), most=4),
    "insert": along_an_axis(insertion),
    "put_along_axis": along_an_axis(with_values_along),
    "ravel": on(0, lambda d, x: d.pick(*"CF")),
    "rechunk": on(0, lambda d, x: tuple(d.pick(-1, None, "auto", 1, 2, 3) for _ in x.shape)),
    "repeat": along_an_axis(lambda d, x, a, n: (d.pick(d.int(4), d.rng.integers(0, 5, n)),)),
    "reshape": on(0, other_shape, lambda d, x: d.pick(*"CCF"), most=4),
    "roll": on(1, lambda d, x: d.int(-9, 9), axis_or_none),
    "rot90": on(2, small),
    "set_item": assignment,
    "split": on(1, cuts, axis),
    "stack": lambda d: (*stacked(d), d.pick(0, -1)),
    "take": along_an_axis(
        lambda d, x, a, n: (d.either(d.positions(n, d.shape(0, 2) if n else 0)),)
    ),
    "take_along_axis": along_an_axis(indices_along),
    "tile": on(0, lambda d, x: [d.int(4) for _ in range(d.int(3))]),
}
WEIGHTS = {"get_item": 16, "set_item": 12, "reshape": 8, "rechunk": 3, "concat": 3}


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


OURS_ALONE = {"get_item": lambda x, key: x[key], "set_item": assigned, "rechunk": lambda x, _: x}


def outcome(name, function, arguments):
    result = function(*arguments)
    return arguments[0] if name == "put_along_axis" else result


def test_every_function_has_a_case():
    assert sorted(CASES) == sorted(shapes.__all__)


@pytest.mark.parametrize("name", sorted(CASES))
def test_it_is_lazy_and_equals_numpys(name, lazy_spec, monkeypatch):
    spec = lazy_spec()
    for number in range(ROUNDS * WEIGHTS.get(name, 1)):
        seed = 2 * number + 10_000 * sum(name.encode())
        # With no room to grow chunks, tiny arrays take the paths that are there for huge ones.
        monkeypatch.setattr(chunking, "default_chunk_bytes", lambda _, n=number: n % 2 << 25)
        arguments, draw = CASES[name](Draw(seed)), Draw(seed, spec)
        detail = f"round {number}: {arguments}"
        expected = outcome(name, OURS_ALONE.get(name) or getattr(np, name), arguments)
        with torchcubed.Report() as report:
            result = outcome(name, getattr(shapes, name), CASES[name](draw))
            if name in ("shape", "ndim", "size", "broadcast_shapes"):
                assert result == expected
                continue
            if not isinstance(expected, list | tuple):
                result, expected = [result], [expected]
            assert all(isinstance(x, cubed.Array) for x in result), detail
            values = cubed.compute(*result) if result else ()
        for x, value, right in zip(result, values, map(np.asarray, expected), strict=True):
            # An element that NumPy gives as a scalar is only as long as its text.
            dtype = x.dtype if right.dtype.kind == "U" and not right.ndim else right.dtype
            right = right.astype(dtype.newbyteorder("="))
            assert (x.shape, x.dtype) == (right.shape, right.dtype), detail
            np.testing.assert_array_equal(as_numpy(value), right, detail)
        assert draw.dtype.kind in "mMU" or not report.fallbacks, detail
