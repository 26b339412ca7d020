"""Complex functions that torch lacks, or gets wrong at infinities."""

import torch
from torch import Tensor

from torchcubed.kernels.operations.families import Function


def by_parts(function: Function) -> Function:
    """Apply a real function to the real and the imaginary parts separately."""
    return lambda *operands: torch.view_as_complex(function(*map(torch.view_as_real, operands)))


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


def extreme(reduce: Function, excluded: float) -> Function:
    """The largest or smallest value in NumPy's order, given `amax` or `amin`."""

    def reduction(z: Tensor, axes: tuple[int, ...]) -> Tensor:
        real = reduce(z.real, axes, keepdim=True)
        rivals = torch.where((z.real == real) | z.isnan(), z.imag, excluded)
        return torch.complex(real, reduce(rivals, axes, keepdim=True))

    return reduction
