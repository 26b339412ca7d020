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


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_the_names():
    assert set(torchcubed.__all__) == OURS | set(NAMESPACE.split())
    assert all(hasattr(torchcubed, name) for name in torchcubed.__all__)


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
            "(f, x, *, tile, halo=0, multiple_of=1, pad_mode='reflect', blend=None, "
            "batch_size=None, autocast=None)",
        ),
        (
            torchcubed.ArrayDataset,
            "(*arrays, batch_size=None, patch=None, shuffle=False, seed=0, drop_last=False)",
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
