"""Inputs on which torch or Inductor gives an error or a wrong number."""

import numpy as np
import pytest
import torch

import torchcubed as xp
from tests.array_api.compare import assert_all_same, assert_same, evaluate_together, tier

EVERY_TIER = pytest.mark.parametrize("mode", ["at once", "eager", "compiled"])


def on_both(programs):
    return {label: (program(xp), program(np)) for label, program in programs.items()}


@EVERY_TIER
def test_promotion_and_integer_arithmetic(mode):
    def of(m, values, dtype):
        return m.asarray(values, dtype=dtype)

    programs = {
        "uint16 wraps": lambda m: of(m, [65535, 7], "uint16") + of(m, [1, 1], "uint16"),
        "sum as uint64": lambda m: m.sum(of(m, [255, 255], "uint8"), dtype=m.uint64),
        "int / int": lambda m: of(m, [1, 2], "int32") / of(m, [3, 3], "int32"),
        "int * float": lambda m: of(m, [1, 3], "int32") * 0.5,
        "sqrt of int": lambda m: m.sqrt(of(m, [4, 9], "int32")),
        "mean of int": lambda m: m.mean(of(m, [1, 2], "int32")),
        "0-d promotes": lambda m: of(m, [100], "int8") + of(m, 100, "int64"),
        "division by zero": lambda m: of(m, [5], "int64") // of(m, [0], "int64"),
        "no axes": lambda m: m.sum(of(m, [2, 3], "int8"), axis=()),
        "nanmax": lambda m: m.nanmax(of(m, [2, np.nan, 5], "float32")),
        "min of uint8": lambda m: m.min(m.arange(3, 21, dtype="uint8")),
        "max of int8": lambda m: m.max(m.arange(-20, -2, dtype="int8")),
        "past 32 bits": lambda m: m.arange(5) * 1_500_000_000,
        "int64 < uint64": lambda m: (
            of(m, [-1, 2**62 + 1, 5], "i8") < of(m, [2**63, 2**62, 6], "u8")
        ),
        "uint64 == int64": lambda m: of(m, [2**64 - 1, 3], "u8") == of(m, [-1, 3], "i8"),
        "uint64 >= int64": lambda m: of(m, [0, 2**63, 2], "u8") >= of(m, [-1, 9, 3], "i8"),
        "rounded up": lambda m: of(m, [1.0, 6.0], "float64") // 0.1,
    }
    with tier(mode) as task:
        assert_all_same(on_both(programs), task)


@EVERY_TIER
def test_half_precision_rounds_after_every_operation(mode):
    values = np.array([2048, 60000, 1e-7, 0.1, 256] * 8)
    with tier(mode) as task:
        cases = {}
        for dtype in (xp.float16, xp.bfloat16):
            a, one = values.astype(dtype), np.ones((), dtype)
            x = xp.asarray(a)
            cases[dtype, "small"] = x + one - x, a + one - a
            cases[dtype, "large"] = x * x / x, a * a / a
        assert_all_same(cases, task)


@EVERY_TIER
def test_integers_wrap_in_the_middle_of_a_graph(mode):
    """With one element, the kernel is plain C++, in which overflow is undefined."""
    with tier(mode) as task:
        cases = {}
        for dtype in ("int8", "int32", "int64"):
            a = np.array([np.iinfo(dtype).max], dtype)
            x = xp.asarray(a.tolist(), dtype=dtype)
            cases[dtype, "sum"] = x + 1 > x, a + 1 > a
            cases[dtype, "abs"] = abs(~x) < 0, abs(~a) < 0
            cases[dtype, "trap"] = ~x // -1, ~a // -1
        assert_all_same(cases, task)


def test_each_scalar_reaches_the_same_kernel():
    with tier("compiled") as task:
        for high in (1.5, 2.5, 3.5, 4.5):
            result = xp.clip(xp.asarray([10.0, 10.0]), max=high) * high
            assert float(result[0]) == high * high
    assert task.modes == {"compiled"}
    assert len(task.log.compilations) <= 1


@EVERY_TIER
def test_a_long_float32_sum_is_as_accurate_as_numpys(mode):
    values = np.full(20_000_000, 0.1, "float32")
    with tier(mode):
        assert abs(float(xp.sum(xp.asarray(values))) - 2_000_000) <= 0.25


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_types_outside_the_table(dtype):
    top = np.iinfo(dtype).max
    a = np.array([top, 7, top // 2 + 1, 0, 7], dtype)
    programs = {
        "take": lambda m: m.take(m.asarray(a), m.asarray([2, 0])),
        "flip": lambda m: m.flip(m.asarray(a)),
        "sort": lambda m: m.sort(m.asarray(a)),
        "argmax": lambda m: m.argmax(m.asarray(a)),
        "search": lambda m: m.searchsorted(np.sort(a), m.asarray(a)),
        "cumulative": lambda m: m.cumulative_sum(m.asarray(a)),
        "matmul": lambda m: m.asarray(a) @ m.asarray(a),
        "arange": lambda m: m.arange(int(top) - 4, int(top), dtype=dtype),
    }
    assert_all_same(on_both(programs), None)
    assert xp.asarray(a).tensor.dtype == getattr(torch, dtype)
    assert xp.asarray(a).tensor.tolist() == a.tolist()


@pytest.mark.parametrize("convert", [xp.asarray, xp.from_dlpack, xp.positive])
def test_negative_strides(convert):
    assert_same(convert(np.arange(7)[5::-2]), [5, 3, 1])
    assert_same(convert(np.arange(7))[5::-2], [5, 3, 1])


def test_negative_strides_from_another_library():
    class Foreign:
        values = np.arange(4)[::-1]
        __dlpack__, __dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    assert_same(xp.from_dlpack(Foreign()), [3, 2, 1, 0])


def test_complex_functions_at_infinity_follow_the_standard():
    z = xp.asarray([complex(np.inf, 2), complex(np.inf, -2)])
    assert_same(xp.imag(xp.tanh(z)), [0.0, -0.0])
    assert_same(xp.imag(z + 1), [2.0, -2.0])
    assert_same(xp.expm1(xp.asarray(complex(-np.inf, np.nan))), -1 + 0j)


def test_big_endian():
    assert_same(xp.asarray(np.array([1, 258], ">i2")), np.array([1, 258], "int16"))


@pytest.mark.parametrize("mode", ["at once", "eager"])
def test_a_read_only_source_is_never_written(mode):
    frozen = np.arange(3)
    frozen.flags.writeable = False
    for source in (frozen, np.broadcast_to(np.arange(3), (2, 3)), torch.arange(3).expand(2, 3)):
        before = np.asarray(source).copy()
        with tier(mode):
            x = xp.asarray(source)
            x[0] = 5
            x += 1
            evaluate_together([x])
        np.testing.assert_array_equal(source, before)


def test_tensors_that_numpy_refuses():
    assert_same(xp.asarray(torch.tensor([1.5]).bfloat16()), np.array([1.5], xp.bfloat16))
    assert_same(xp.asarray(torch.tensor([1j]).conj()), np.array([-1j], "complex64"))
    assert_same(xp.asarray(torch.ones(1, requires_grad=True)), np.ones(1, "float32"))


def test_dtypes_that_torch_lacks_are_computed_by_numpy_and_reported():
    days = np.array(["2020-01-02", "2020-01-01"], "datetime64[D]")
    with tier("eager") as task:
        assert xp.min(days) == days[1]
        assert xp.concat([days, days]).dtype == days.dtype
        assert xp.empty(2, dtype=[("n", xp.int64)]).dtype.names == ("n",)
        assert xp.astype(xp.asarray([12]), "U2").tolist() == ["12"]
        assert_same(xp.greater(days, days[1]), [True, False])
        assert xp.add(xp.ones(2), np.ma.array([1, 2], mask=[1, 0])).mask.tolist() == [True, False]
    assert task.mode == "numpy"
    reported = {function for function, _ in task.log.fallbacks}
    assert reported >= {"min", "concat", "empty", "astype", "greater", "add"}


def test_calls_beyond_the_standard_that_cubed_makes():
    a = np.arange(6, dtype="float32").reshape(2, 1, 3)
    programs = {
        "take": lambda m: m.take(m.asarray(a), 0, axis=2),
        "prod": lambda m: m.prod((2, 3), dtype=m.float64),
        "mean": lambda m: m.mean(m.asarray(a), axis=(0,), dtype=m.float64, keepdims=True),
        "full_like": lambda m: m.full_like(m.asarray(a), fill_value=7, shape=(2, 2)),
        "squeeze": lambda m: m.squeeze(m.asarray(a)),
        "diff": lambda m: m.diff(m.asarray([1, 4]), append=9),
        "nansum": lambda m: m.nansum(m.asarray([1, np.nan])),
    }
    with tier("eager") as task:
        assert_all_same(on_both(programs), task)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sqrt_is_correctly_rounded(dtype):
    values = np.random.default_rng(0).lognormal(0, 10, 100_003).astype(dtype)
    values[6:8] = np.nextafter(np.ones(2, dtype), np.array([0, 2], dtype))
    values[:6] = [2, 8, -0.0, np.inf, 0, np.finfo(dtype).max]
    assert np.asarray(xp.sqrt(xp.asarray(values))).tobytes() == np.sqrt(values).tobytes()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_taking_from_a_slice_of_many_rows(axis):
    values, at = np.arange(70 * 40 * 60.0).reshape(70, 40, 60), np.arange(-20, 20, 3) ** 3 % 37 - 5
    for part in (np.s_[:, 1:, :-1], np.s_[::2, :, ::-1]):
        found = xp.take(xp.asarray(values)[part], xp.asarray(at), axis=axis)
        np.testing.assert_array_equal(found, values[part].take(at, axis), strict=True)
