"""Value tests that hold on every device. A module that imports them supplies `device`."""

import re

import cubed
import numpy as np
import pytest

import torchcubed
from tests.devices.watch import is_a_lack, watching
from torchcubed._task import Task, running
from torchcubed.devices.names import resolve_device
from torchcubed.devices.registry import driver
from torchcubed.kernels.operations import POINTWISE_NAMES

__all__ = ["test_each_dtype_through_cubed", "test_each_ufunc", "test_programs_match_numpy"]

SHAPE, CHUNKS = (12, 10), (6, 5)
NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = [*NAMES.split(), "complex64", "complex128"]


def sample(dtype, seed, shape=SHAPE):
    """Integers cover their whole range."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = random.normal(size=shape)
    if dtype.kind == "c":
        values = values + 1j * random.normal(size=shape)
    return values > 0 if dtype.kind == "b" else values.astype(dtype)


def assert_matches(found, expected, label=""):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind in "fc":
        tolerance = np.finfo(expected.dtype).eps * (4 if expected.dtype == np.float16 else 200)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=label)


def on_blocks(function):
    def program(xp, a, b):
        if xp is not np:
            return xp.map_blocks(function, a, b, dtype=a.dtype)
        rows = zip(np.vsplit(a, 2), np.vsplit(b, 2), strict=True)
        return np.block([list(map(function, np.hsplit(x, 2), np.hsplit(y, 2))) for x, y in rows])

    return program


def edited(a, b):
    a = a.copy()
    a[a < 0] = 0
    a[1, ::2] += b[0, ::2]
    return a


def rolled(xp, a, b):
    def shifted(padded):
        return padded[2:, 1:-1] - padded[1:-1, :-2]

    if xp is np:
        return shifted(np.pad(a, 1))
    options = {"dtype": a.dtype, "chunks": a.chunks, "depth": 1, "boundary": 0, "trim": False}
    return xp.map_overlap(shifted, a, **options)


def made(xp, a, b):
    options = {} if xp is np else {"spec": a.spec, "chunks": 5}
    return a * xp.arange(10, **options) + xp.eye(12, 10, **options) + xp.ones(10, **options)


PROGRAMS = {
    "elementwise": lambda xp, a, b: xp.where(a > b, xp.exp(a) * 2, xp.sqrt(xp.abs(b)) + 1),
    "z-score": lambda xp, a, b: (a - xp.mean(a, axis=0)) / xp.std(a, axis=0),
    "reductions": lambda xp, a, b: xp.max(a, axis=1) + xp.prod(b, axis=1) + xp.sum(a * b),
    "nan-reductions": lambda xp, a, b: xp.nansum(xp.where(a > 0, a, a * np.nan), axis=0),
    "argmax": lambda xp, a, b: xp.argmax(a, axis=0),
    "cumulative-sum": lambda xp, a, b: xp.cumulative_sum(a, axis=0),
    "matmul": lambda xp, a, b: a @ b.T,
    "slices": lambda xp, a, b: a[1:11:3, 2:] - xp.flip(a, axis=0)[1:11:3, 2:],
    "take": lambda xp, a, b: a[[7, 0, 3], :],
    "join": lambda xp, a, b: xp.concat([xp.stack([a, b]), xp.stack([b, a])], axis=1),
    "reshape": lambda xp, a, b: xp.reshape(a + b, (2, 6, 10)),
    "rechunk": lambda xp, a, b: (a + b if xp is np else (a + b).rechunk((12, 2))) * 2,
    "overlap": rolled,
    "creation": made,
    "writes-in-place": on_blocks(edited),
    "sort": on_blocks(lambda a, b: np.sort(a, axis=0)),
    "numpy-alone": on_blocks(lambda a, b: np.sinc(np.asarray(a)) + b),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_numpy(name, device, make_spec):
    spec, data = make_spec(device=device), [sample("float32", seed) for seed in (0, 1)]
    result = PROGRAMS[name](cubed, *(cubed.from_array(x, CHUNKS, spec=spec) for x in data))
    with watching(device), torchcubed.Report() as report:
        found = result.compute()
    assert_matches(found, PROGRAMS[name](np, *data))
    others = [each for each in report.fallbacks if not is_a_lack(each.reason, device)]
    assert bool(others) == (name == "numpy-alone"), others


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "float16"])  # not Cubed's
def test_each_dtype_through_cubed(dtype, device, make_spec):
    def program(xp, a, b):
        results = [xp.where(a == b[0], a, b), xp.any(a, axis=0)]
        if dtype != "bool":
            results += [a * b + a, xp.sum(a, axis=0), a @ b.T]
        if np.dtype(dtype).kind in "iuf":
            results += [xp.max(a, axis=1), xp.min(a), xp.argmin(a, axis=0), a < b]
        return results

    spec, data = make_spec(device=device), [sample(dtype, seed) for seed in (2, 3)]
    arrays = [cubed.from_array(x, CHUNKS, spec=spec) for x in data]
    with watching(device):
        found = cubed.compute(*program(cubed, *arrays))
    for index, pair in enumerate(zip(found, program(np, *data), strict=True)):
        assert_matches(*pair, f"result {index}")


def awkward(dtype):
    """Values at which devices' own arithmetic tends to differ from NumPy's."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        edges = [0, 1, 2, 7, limits.max - 1, limits.max]
        return np.array(edges + ([-1, -3, limits.min] if limits.min else []), dtype)
    if dtype.kind == "f":
        return np.array([0, -0.0, 1, -1, 0.5, 2.5, -7.25, 1e-3, 30, np.inf, -np.inf, np.nan], dtype)
    return np.array([0, 1] if dtype.kind == "b" else [1, -2.5, 0.5j, 0.3 - 2j, -3 + 1j], dtype)


def ufunc_cases(dtype):
    """Each ufunc that takes `dtype`, with operands that make every pair of awkward values."""
    values = awkward(dtype)
    pairs = [np.repeat(values, len(values)), np.tile(values, len(values))]
    for name in sorted(POINTWISE_NAMES):
        ufunc = getattr(np, name, None)
        if isinstance(ufunc, np.ufunc) and any(
            np.dtype(loop[0]) == dtype and loop[0] == loop[ufunc.nin - 1] for loop in ufunc.types
        ):
            operands = pairs[: ufunc.nin]
            if name == "power" and values.dtype.kind == "i":
                operands[1] = np.maximum(operands[1], 0)
            if name == "reciprocal" and values.dtype.kind in "iu":  # NumPy leaves 1 / 0 to C
                operands[0] = np.where(operands[0] == 0, 1, operands[0])
            yield ufunc, operands


def assert_ufunc_matches(found, ufunc, operands):
    """Zeros have NumPy's signs too, except where NumPy itself may give either."""
    found, expected = np.asarray(found), ufunc(*operands)
    assert_matches(found, expected, ufunc.__name__)
    if expected.dtype.kind == "f" and not re.search("max|min|nextafter", ufunc.__name__):
        signs = [np.signbit(each[expected == 0]) for each in (found, expected)]
        np.testing.assert_array_equal(*signs, f"the signs of the zeros of {ufunc.__name__}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_ufunc(dtype, device):
    target, wrong = resolve_device(device), {}
    with running(Task(target)), driver(target.type).task_scope(target), np.errstate(all="ignore"):
        for ufunc, operands in ufunc_cases(dtype):
            found = ufunc(*(torchcubed.asarray(x, device=target) for x in operands))
            try:
                assert_ufunc_matches(found, ufunc, operands)
            except AssertionError as error:
                wrong[ufunc.__name__] = str(error)
    assert not wrong, "\n".join(f"{name}: {message}" for name, message in wrong.items())
