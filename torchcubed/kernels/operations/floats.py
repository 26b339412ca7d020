"""Real floating-point functions where torch's answer, or Inductor's, is not NumPy's."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcubed.kernels.operations.families import Function

# From here on, `x * x + 1` rounds to `x * x`.
_HUGE = 2.0**28
# Older compilers drop a cast to 16 bits that the next operation undoes, whatever they are told.
_DROPS_CASTS = torch.__version__ < "2.13"


def sign(x: Tensor) -> Tensor:
    """XLA's gives -0.0 for -0.0, where NumPy's gives 0.0."""
    signs = torch.sign(x) if x.is_cpu else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return torch.where(x != x, x, signs)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int64 if x.dtype == torch.float64 else torch.int32)


def signbit(x: Tensor) -> Tensor:
    """Triton's compares a float64 with zero, and so misses -0.0 and NaN."""
    return torch.signbit(x) if x.is_cpu else _bits(x) < 0


def negative(x: Tensor) -> Tensor:
    """Triton's subtracts from zero, and so leaves 0.0 as it is."""
    return -x if x.is_cpu else (_bits(x) ^ torch.iinfo(_bits(x).dtype).min).view(x.dtype)


def fmax(a: Tensor, b: Tensor) -> Tensor:
    """Inductor's C++ for this and the next two tests one element at a time."""
    return torch.where((a >= b) | (b != b), a, b)


def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | (b != b), a, b)


def isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded. On the CPU torch calls MKL, which is one unit off even for two."""
    if not x.is_cpu:
        return torch.sqrt(x)
    root = torch.empty_like(x)
    with np.errstate(invalid="ignore"):  # NumPy uses the processor's instruction, which is exact
        np.sqrt(x.detach().numpy(), out=root.numpy())
    return root


def fmod(a: Tensor, b: Tensor) -> Tensor:
    """torch's vectorised fmod gives NaN once the quotient overflows, so take it in stages."""
    scale = 2.0 ** (700 if a.dtype == torch.float64 else 100)
    large = b * scale
    return torch.fmod(torch.fmod(torch.fmod(a, large * scale), large), b)


def _wrong_side(rest: Tensor, b: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


def remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = fmod(a, b)
    return torch.copysign(torch.where(_wrong_side(rest, b), rest + b, rest), b)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """Not `floor(a / b)`, which is one too large whenever the division rounds up to an integer."""
    rest, ratio = fmod(a, b), a / b
    quotient = (a - rest) / b - _wrong_side(rest, b).to(a.dtype)
    whole = torch.floor(quotient)
    whole = torch.where(quotient - whole > 0.5, whole + 1, whole)
    return torch.where(b == 0, ratio, torch.copysign(whole, ratio))


def cbrt(x: Tensor) -> Tensor:
    root = torch.copysign(torch.abs(x) ** (1 / 3), x)
    # One third is not exact, so polish the root with a step of Newton's method.
    polished = root - (root - x / (root * root)) / 3
    return torch.where(torch.isfinite(polished), polished, root)


def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, torch.where(x != x, x, (x > 0).to(x.dtype)))


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0, -torch.abs(a - b))  # equal infinities have no difference
    return torch.maximum(a, b) + torch.log1p(torch.exp(gap))


def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0, -torch.abs(a - b))
    return torch.maximum(a, b) + torch.log1p(torch.exp2(gap)) / math.log(2)


def expm1(x: Tensor) -> Tensor:
    """Kahan's way, in which the rounding of `exp` cancels. Inductor subtracts one and no more."""
    grown = torch.exp(x)
    near_zero = torch.where(grown == 1, x, (grown - 1) * (x / torch.log(grown)))
    return torch.where(x.abs() < 1, near_zero, grown - 1)


def hyperbolic(function: Function, *, traced: bool) -> Function:
    """`sinh` or `cosh`. On the CPU, torch's overflow with `exp`, though they are half as large."""

    def mended(x: Tensor) -> Tensor:
        result = function(x)
        if not (x.is_cpu and (traced or _may_hold_infinity(result))):
            return result
        root = torch.exp(x.abs() / 2)
        return torch.where(isinf(result), torch.copysign(root / 2 * root, result), result)

    return mended


def _may_hold_infinity(x: Tensor) -> bool:
    return not math.isfinite(x.sum())  # one pass, and no temporary


def arctanh(x: Tensor) -> Tensor:
    size = x.abs()
    return torch.copysign(torch.log1p(2 * size / (1 - size)) / 2, x)


def arcsinh(x: Tensor) -> Tensor:
    size = x.abs()
    moderate = torch.log1p(size + size * size / (1 + torch.sqrt(1 + size * size)))
    return torch.copysign(torch.where(size > _HUGE, torch.log(size) + math.log(2), moderate), x)


def arccosh(x: Tensor) -> Tensor:
    moderate = torch.log1p(x - 1 + torch.sqrt(x - 1) * torch.sqrt(x + 1))
    return torch.where(x > _HUGE, torch.log(x) + math.log(2), moderate)


def next_half(a: Tensor, b: Tensor) -> Tensor:
    """`nextafter` for the 16-bit types, which Inductor would step in float32."""
    bits = a.view(torch.int16)
    stepped = torch.where((a < b) == (a > 0), bits + 1, bits - 1)
    stepped = torch.where(a == 0, (b.view(torch.int16) & -0x8000) | 1, stepped).view(a.dtype)
    return torch.where((a != a) | (b != b), math.nan, torch.where(a == b, b, stepped))


def in_float32(function: Function, half: torch.dtype, *, traced: bool) -> Function:
    """Compute on a 16-bit type as NumPy does: in float32, and then round."""

    def widened(*operands: Tensor) -> Tensor:
        result = function(*(x.float() for x in operands))
        return narrow(result, half, traced=traced) if result.is_floating_point() else result

    return widened


def narrow(x: Tensor, half: torch.dtype, *, traced: bool) -> Tensor:
    """Round float32 or float64 to a 16-bit type, once."""
    if x.dtype == torch.float64:
        x = _round_to_odd(x)
    return (_round_like(half, x) if traced and _DROPS_CASTS else x).to(half)


def _round_to_odd(x: Tensor) -> Tensor:
    """A float32 that rounds on to the same 16-bit value as `x` would directly."""
    near = x.float()
    bits = near.view(torch.int32) - (near.double().abs() > x.abs()).to(torch.int32)
    return (bits | (near.double() != x).to(torch.int32)).view(torch.float32)


def _round_like(half: torch.dtype, x: Tensor) -> Tensor:
    """Round to the precision of `half` without leaving float32."""
    info = torch.finfo(half)
    spare = 23 + round(math.log2(info.eps))
    bits = x.view(torch.int32)
    bits = (bits + ((bits >> spare) & 1) + ((1 << (spare - 1)) - 1)) & -(1 << spare)
    rounded = bits.view(torch.float32)
    if half == torch.float16:
        step = info.smallest_normal * info.eps
        rounded = torch.where(x.abs() < info.smallest_normal, torch.round(x / step) * step, rounded)
        rounded = torch.where(rounded.abs() > info.max, rounded * math.inf, rounded)
    return torch.where(x != x, x, rounded)
