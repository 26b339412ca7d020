"""Integer arithmetic with NumPy's answers. None of it can trap, whatever the values."""

import torch
from torch import Tensor

from torchcubed.kernels.operations.families import Function

# From this exponent on, the power of any base but 0, 1 and -1 overflows.
SMALL_EXPONENT = 64


def _width(x: Tensor) -> int:
    return 8 * x.dtype.itemsize


def flip_order(x: Tensor) -> Tensor:
    """Map unsigned bits to signed values in the same order, or back."""
    return x ^ torch.iinfo(x.dtype).min


def zero_extend(x: Tensor) -> Tensor:
    """The value of unsigned bits, as int64. Those of uint64 stay as they are."""
    return x if x.dtype == torch.int64 else x.to(torch.int64) & ((1 << _width(x)) - 1)


def unsigned_comparison(compare: Function) -> Function:
    return lambda a, b: compare(flip_order(a), flip_order(b))


def as_int32(x: Tensor, *, is_unsigned: bool) -> Tensor:
    """The value of an integer of one or two bytes."""
    return x.to(torch.int32) & ((1 << _width(x)) - 1) if is_unsigned else x.to(torch.int32)


def widened_comparison(compare: Function, *, is_unsigned: bool) -> Function:
    """Inductor's C++ makes a mask of small integers into one of floats a lane at a time."""
    return lambda *operands: compare(*(as_int32(x, is_unsigned=is_unsigned) for x in operands))


def unsigned_choice(pick: Function) -> Function:
    return lambda *operands: flip_order(pick(*map(flip_order, operands)))


def mixed_comparison(compare: Function, *, signed_first: bool) -> Function:
    """Compare int64 with uint64. If either has its top bit set, the signed one is less."""
    if compare(torch.tensor(not signed_first), torch.tensor(signed_first)):
        return lambda a, b: ((a | b) < 0) | compare(a, b)
    return lambda a, b: ((a | b) >= 0) & compare(a, b)


def absolute(x: Tensor) -> Tensor:
    """C++'s `abs` widens, so the lowest value would not stay negative as it does in NumPy."""
    return torch.where(x < 0, -x, x)


def _safe_divisor(b: Tensor) -> Tensor:
    """The divisor with 1 in place of 0, and of -1, as the lowest integer over -1 would trap."""
    return torch.where((b == 0) | (b == -1) if b.dtype.is_signed else b == 0, 1, b)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    divisor = _safe_divisor(b)
    if a.is_cpu or not a.dtype.is_signed:
        quotient = torch.div(a, divisor, rounding_mode="floor")
    else:  # in Triton that negates both operands, which the lowest value does not survive
        quotient = torch.div(a, divisor, rounding_mode="trunc")
        quotient = quotient - ((quotient * divisor != a) & ((a ^ divisor) < 0)).to(a.dtype)
    return quotient * torch.where(divisor == b, 1, b)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.remainder(a, _safe_divisor(b))


def fmod(a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, _safe_divisor(b))


def reciprocal(x: Tensor) -> Tensor:
    return torch.where((x == 1) | (x == -1) if x.dtype.is_signed else x == 1, x, 0)


def unsigned_reciprocal(x: Tensor) -> Tensor:
    return (x == 1).to(x.dtype)


def unsigned_floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.int64:
        return floor_divide(zero_extend(a), zero_extend(b)).to(a.dtype)
    # Half the dividend fits the signed type, and leaves the quotient at most one too small.
    quotient = torch.where(b < 0, 0, floor_divide(halve_unsigned(a), b) * 2)
    short = (flip_order(a - quotient * b) >= flip_order(b)) & (b != 0)
    return quotient + short.to(a.dtype)


def unsigned_remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a - unsigned_floor_divide(a, b) * b)


def halve_unsigned(x: Tensor) -> Tensor:
    return (x >> 1) & torch.iinfo(x.dtype).max


def _shifts_out(count: Tensor) -> Tensor:
    return (count < 0) | (count >= _width(count))


def left_shift(x: Tensor, count: Tensor) -> Tensor:
    return torch.where(_shifts_out(count), 0, x << (count & (_width(x) - 1)))


def right_shift(x: Tensor, count: Tensor) -> Tensor:
    if not x.dtype.is_signed:
        return torch.where(_shifts_out(count), 0, x >> (count & (_width(x) - 1)))
    return x >> torch.where(_shifts_out(count), _width(x) - 1, count)


def unsigned_right_shift(x: Tensor, count: Tensor) -> Tensor:
    return torch.where(count == 0, x, right_shift(halve_unsigned(x), count - 1))


def unsigned_power(base: Tensor, exponent: Tensor) -> Tensor:
    # Modulo 2**n, the powers of any base repeat with a period that divides 2**(n - 2).
    period = 1 << (_width(base) - 2)
    return torch.pow(base, torch.where(exponent < 0, (exponent & (period - 1)) | period, exponent))


def small_power(base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring, since Inductor has no integer power. The exponent is below `SMALL_EXPONENT`."""
    result = torch.where((exponent & 1) != 0, base, 1)
    for bit in range(1, (SMALL_EXPONENT - 1).bit_length()):
        base = base**2  # as `base * base`, Inductor's work would double with each bit
        result = result * torch.where((exponent & (1 << bit)) != 0, base, 1)
    return result
