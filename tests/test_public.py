"""Programs rely on these names and signatures: they may be added to, and never changed."""

import inspect

import cubed
import pytest

import torchcubed

OURS = {"Array", "Report", "array", "explain", "lazy", "persist", "precompile", "tensor_function"}
OURS |= {"ArrayDataset", "map_batches", "map_tiles"}
NAMESPACE = """
    __array_api_version__ __array_namespace_info__ abs acos acosh add all any arange argmax
    argmin argsort asarray asin asinh astype atan atan2 atanh bfloat16 bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor bool
    broadcast_arrays broadcast_shapes broadcast_to can_cast ceil clip complex128 complex64
    concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff divide e
    empty empty_like equal exp expand_dims expm1 eye fft finfo flip float16 float32 float64
    floor floor_divide from_dlpack full full_like greater greater_equal hypot iinfo imag inf
    int16 int32 int64 int8 isdtype isfinite isin isinf isnan less less_equal linalg linspace log
    log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul
    matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply nan nanmax nanmin
    nanprod nansum negative newaxis nextafter nonzero not_equal ones ones_like permute_dims pi
    positive pow prod real reciprocal remainder repeat reshape result_type roll round
    searchsorted sign signbit sin sinh sort sqrt square squeeze stack std subtract sum take
    take_along_axis tan tanh tensordot tile tril triu trunc uint16 uint32 uint64 uint8
    unique_all unique_counts unique_inverse unique_values unstack var vecdot where zeros
    zeros_like
"""
LAZY = """
    Array Callback Spec TaskEndEvent __array_api_version__ __array_namespace_info__ __version__
    abs absolute accumulate acos acosh add all allclose amax amin angle any append
    apply_along_axis apply_gufunc arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    argmax argmin argpartition argsort argtopk argwhere around array array_equal array_split
    asarray asin asinh astype atan atan2 atanh atleast_1d atleast_2d atleast_3d average bincount
    bitwise_and bitwise_count bitwise_invert bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor block bool broadcast_arrays broadcast_shapes broadcast_to
    can_cast cbrt ceil choose clip coarsen column_stack complex128 complex64 compress compute
    concat concatenate config conj conjugate convolve copy copysign corrcoef correlate cos cosh
    count_nonzero cov cross cumprod cumsum cumulative_prod cumulative_sum deg2rad degrees delete
    diag diagflat diagonal diff digitize divide divmod dot dsplit dstack e ediff1d einsum empty
    empty_like equal exp exp2 expand_dims expm1 extract eye fabs fft finfo finish_write
    fix flatnonzero flip
    fliplr flipud float16 float32 float64 float_power floor floor_divide fmax fmin fmod frexp
    from_array from_delayed
    from_dlpack from_zarr full full_like gcd get_item gradient greater greater_equal
    heaviside histogram histogram2d histogram_bin_edges histogramdd hsplit hstack hypot iinfo
    imag inf inner insert int16 int32 int64 int8 interp interpolate invert isclose iscomplex
    isdtype isfinite isin isinf isnan isnat isneginf isposinf isreal kron lcm ldexp
    least_squares left_shift less less_equal linalg linspace log log10 log1p log2 logaddexp
    logaddexp2 logical_and logical_not logical_or logical_xor map_blocks map_overlap matmul
    matrix_transpose max maximum mean measure_reserved_mem median meshgrid min minimum mod modf
    moveaxis multiply nan nan_to_num nanargmax nanargmin nancumprod nancumsum nanmax nanmean
    nanmedian nanmin nanpercentile nanprod nanquantile nanstd nansum nanvar ndim negative
    newaxis nextafter nonzero not_equal ones ones_like outer pad partition percentile
    permute_dims pi plan polyfit polyval positive pow power prod ptp push put_along_axis
    quantile rad2deg radians raise_if_computes random ravel real rechunk reciprocal remainder
    repeat reshape result_type right_shift rint roll rollaxis rolling rot90 round searchsorted
    select set_item shape sign signbit sin sinc sinh size sliding_window_view sort spacing split
    sqrt square squeeze stack std store subtract sum swapaxes take take_along_axis tan tanh
    tensordot tile to_zarr topk trace transpose trapezoid tril triu true_divide trunc uint16
    uint32 uint64 uint8 unique unique_all unique_counts unique_inverse unique_values unstack
    unwrap var vdot vecdot visualize vsplit vstack where zeros zeros_like
"""
LAZY_LINALG = """
    cholesky cond cross det diagonal eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm
    matrix_power matrix_rank matrix_transpose multi_dot norm outer pinv qr slogdet solve svd
    svdvals tensordot tensorinv tensorsolve trace vecdot vector_norm
"""
LAZY_FFT = """
    fft fft2 fftfreq fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn
    rfft rfft2 rfftfreq rfftn
"""


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_the_names():
    assert set(torchcubed.__all__) == OURS | set(NAMESPACE.split())
    assert all(hasattr(torchcubed, name) for name in torchcubed.__all__)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (torchcubed.lazy, LAZY),
        (torchcubed.lazy.linalg, LAZY_LINALG),
        (torchcubed.lazy.fft, LAZY_FFT),
    ],
    ids=["lazy", "linalg", "fft"],
)
def test_the_lazy_names(module, names):
    assert set(module.__all__) == set(names.split())
    assert all(hasattr(module, name) for name in module.__all__)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torchcubed.Report, "(live=False)"),
        (torchcubed.explain, "(*arrays)"),
        (torchcubed.precompile, "(*arrays)"),
        (torchcubed.tensor_function, "(f, batch_size=None)"),
        (torchcubed.map_batches, "(f, *arrays, batch_size=None, autocast=None, like=None)"),
        (
            torchcubed.map_tiles,
            "(f, *arrays, tile, halo=0, where=None, fill_value=0, multiple_of=1, "
            "pad_mode='reflect', blend=None, batch_size=None, autocast=None)",
        ),
        (
            torchcubed.ArrayDataset,
            "(*arrays, window=None, stride=1, crops=None, rows=None, batch_size=None, patch=None, "
            "shuffle=False, seed=0, drop_last=False)",
        ),
        (torchcubed.Array.to_device, "(self, device, /, *, stream=None)"),
    ],
)
def test_the_signatures(function, expected):
    assert parameters(function) == expected


def test_the_specs_options_and_their_defaults():
    spec = cubed.Spec(array_namespace=torchcubed)
    options = spec.device, spec.compile, spec.allowed_device_mem, spec.debug
    assert options == ("auto", "auto", None, False)
    assert parameters(cubed.ones(1, spec=spec).to_device) == "(device, /, *, stream=None)"


def test_the_reports_records():
    from torchcubed._task import Chunk, Compilation, Fallback, Transfer

    report = torchcubed.Report()
    assert report.chunks == report.transfers == report.fallbacks == report.compilations == []
    assert [record._fields for record in (Chunk, Transfer, Fallback, Compilation)] == [
        ("array", "coords", "device", "mode"),
        ("source", "target", "nbytes"),
        ("function", "reason", "count"),
        ("seconds", "cached"),
    ]
