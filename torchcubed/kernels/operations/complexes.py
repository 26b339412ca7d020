"""Complex functions that torch lacks, or gets wrong at infinities."""

import math

import torch
from torch import Tensor

from torchcubed.kernels.operations.families import Function


def by_parts(function: Function) -> Function:
    """Apply a real function to the real and the imaginary parts separately."""
    return lambda *zs: torch.complex(function(*map(torch.real, zs)), function(*map(torch.imag, zs)))


def less(a: Tensor, b: Tensor) -> Tensor:
    """NumPy orders by the real part, then by the imaginary part."""
    ordered = ~(a.imag.isnan() | b.imag.isnan())
    return ((a.real < b.real) & ordered) | ((a.real == b.real) & (a.imag < b.imag))


def less_equal(a: Tensor, b: Tensor) -> Tensor:
    return less(a, b) | (a == b)


def maximum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | less_equal(b, a), a, b)


def minimum(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a.isnan() | less_equal(a, b), a, b)


def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | less_equal(b, a), a, b)


def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | less_equal(a, b), a, b)


def sign(z: Tensor) -> Tensor:
    size = z.abs()
    real, imag = z.real / size, z.imag / size
    # With one infinite part, the direction is that part's axis.
    along_real, along_imag = z.real.isinf() & ~z.imag.isinf(), z.imag.isinf() & ~z.real.isinf()
    real = torch.where(along_real, z.real.sign(), torch.where(along_imag, 0, real))
    imag = torch.where(along_imag, z.imag.sign(), torch.where(along_real, 0, imag))
    return torch.where(size == 0, 0, torch.complex(real, imag))


def power(base: Tensor, exponent: Tensor) -> Tensor:
    result = torch.where((base == 0) & (exponent.real > 0), 0, torch.pow(base, exponent))
    return torch.where(exponent == 0, 1, result)


def arccos(z: Tensor) -> Tensor:
    """Through arccosh, since torch's own loses the side of the cut and the precision near 1."""
    turned = torch.acosh(z)
    return torch.complex(turned.imag.abs(), torch.copysign(turned.real, -z.imag))


def expm1(z: Tensor) -> Tensor:
    plain = torch.exp(z)
    result = torch.where(z.isfinite(), torch.expm1(z), torch.complex(plain.real - 1, plain.imag))
    real = torch.where(z == 0, 0, result.real)
    imag = torch.where((z.real == -math.inf) & ~z.imag.isfinite(), 0, result.imag)
    return torch.complex(real, torch.where(z.imag == 0, z.imag, imag))


def log1p(z: Tensor) -> Tensor:
    return torch.where(z.isfinite(), torch.log1p(z), torch.log(z))


def tanh(z: Tensor) -> Tensor:
    """At infinity the standard takes the zero's sign from the imaginary part, not from its sine."""
    result = torch.tanh(z)
    imag = torch.where(z.real.isinf(), torch.copysign(result.imag, z.imag), result.imag)
    return torch.complex(result.real, imag)


def extreme(reduce: Function, excluded: float) -> Function:
    """The largest or smallest value in NumPy's order, given `amax` or `amin`."""

    def reduction(z: Tensor, axes: tuple[int, ...]) -> Tensor:
        real = reduce(z.real, axes, keepdim=True)
        rivals = torch.where((z.real == real) | z.isnan(), z.imag, excluded)
        return torch.complex(real, reduce(rivals, axes, keepdim=True))

    return reduction
