"""What goes into a tensor function and what comes out."""

import subprocess
import sys
import textwrap

import cubed
import numpy as np
import pytest
import torch
import xarray
import zarr
from cubed.core.ops import general_blockwise, has_keyword
from cubed.primitive.blockwise import ChunkKey, FunctionArgs
from cubed.runtime.create import create_executor
from torch import nn

import torchcubed
from tests.models.networks import ROWS, assert_computes, directly, mapped, modes, network
from torchcubed import tensor_function
from torchcubed.models import tensors

ONE_THREAD = create_executor("single-threaded")


@pytest.fixture(params=["torchcubed", "plain"])
def spec(request, make_spec, tmp_path):
    plain = cubed.Spec(str(tmp_path / "plain"), allowed_mem="500MB")
    return make_spec() if request.param == "torchcubed" else plain


@pytest.mark.parametrize("batch_size", [None, 1, 4, 100])
def test_module(spec, batch_size):
    model = network()
    assert_computes(mapped(model, spec, batch_size=batch_size), directly(model))


def test_batches_are_real_tensors_with_a_ragged_last(make_spec):
    seen = []

    def record(x):
        seen.append((type(x), len(x), not torch.is_grad_enabled()))
        return x

    report = assert_computes(mapped(record, make_spec(), rows=22, batch_size=8), ROWS)
    assert seen == [(torch.Tensor, 8, True), (torch.Tensor, 8, True), (torch.Tensor, 6, True)]
    assert (modes(report), report.transfers, report.fallbacks) == ({"eager"}, [], [])


@pytest.mark.parametrize("batch_size", [None, 4])
def test_several_inputs_and_outputs(spec, batch_size):
    def both(a, b):
        return (a * b).sum(-1), (a > b).sum(-1)

    a, b = (cubed.from_array(each, chunks=(6, 8), spec=spec) for each in (ROWS, ROWS[::-1]))
    function = tensor_function(both, batch_size)

    def keys(key):
        inputs = (ChunkKey(each.name, (*key.coords, 0)) for each in (a, b))
        return FunctionArgs(*inputs, output_name=key.name)

    # Cubed's only way to an operation with two outputs.
    outputs = {"shapes": [(22,)] * 2, "chunkss": [a.chunks[:1]] * 2, "target_stores": [None] * 2}
    dot, count = general_blockwise(function, keys, a, b, dtypes=[np.float32, np.int64], **outputs)
    assert_computes(dot, (ROWS * ROWS[::-1]).sum(-1))
    assert_computes(count, np.greater(ROWS, ROWS[::-1]).sum(-1))


def test_keywords_scalars_and_block_id(spec):
    def shift(x, scale, *, offsets, label, block_id=None):
        assert (type(offsets), label) == (torch.Tensor, "text")
        return x * scale + offsets.add_(1) + block_id[0]

    offsets = np.arange(8, dtype="f4")
    x = cubed.from_array(ROWS, chunks=(6, 8), spec=spec)
    function = tensor_function(shift, batch_size=4)
    y = cubed.map_blocks(function, x, np.float32(3), dtype="f4", offsets=offsets, label="text")
    assert_computes(y, ROWS * 3 + np.arange(1, 9) + np.arange(22)[:, None] // 6)
    assert offsets[0] == 0


def test_only_a_function_that_names_block_id_is_given_it():
    class Tile(nn.Module):
        def forward(self, x, block_id=None):
            return x

    assert has_keyword(tensor_function(Tile()), "block_id")
    assert not has_keyword(tensor_function(network()), "block_id")
    assert not has_keyword(tensor_function(torch.sin), "block_id")


@pytest.mark.parametrize("lazily", [True, False])
def test_xarray(spec, lazily):
    model = network()
    data = cubed.from_array(ROWS, chunks=(6, 8), spec=spec) if lazily else ROWS
    result = xarray.apply_ufunc(
        tensor_function(model, batch_size=4),
        xarray.DataArray(data, dims=("sample", "feature")),
        input_core_dims=[["feature"]],
        output_core_dims=[["feature"]],
        dask="parallelized",
        output_dtypes=["f4"],
    )
    np.testing.assert_allclose(result.to_numpy(), directly(model), atol=1e-5)


@pytest.mark.parametrize(
    ("convert", "kind"),
    [
        (np.asarray, np.ndarray),
        (torch.tensor, torch.Tensor),
        (torchcubed.asarray, torchcubed.Array),
    ],
)
def test_direct_call_returns_what_it_is_given_and_leaves_that_alone(convert, kind):
    given = convert(ROWS.copy())
    result = tensor_function(torch.relu_)(given)
    assert type(result) is kind
    np.testing.assert_array_equal(np.asarray(result), ROWS.clip(0))
    np.testing.assert_array_equal(np.asarray(given), ROWS)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint64", ">i2", "complex64", "bfloat16"])
def test_dtypes_arrive_and_return_as_themselves(dtype, batch_size):
    values = np.abs(ROWS * 9).astype(dtype)[::-1]
    seen = set()
    result = tensor_function(lambda x: seen.add(x.dtype) or x, batch_size)(values)
    assert seen == {getattr(torch, values.dtype.name)}
    assert result.dtype.name == values.dtype.name
    assert (result == values).all()


def test_bfloat16_output_is_stored_as_the_plan_says(spec):
    expected = torch.from_numpy(ROWS).bfloat16().float().numpy()
    assert_computes(mapped(lambda x: x.bfloat16(), spec, batch_size=4), expected)


def test_empty_chunks(make_spec):
    assert tensor_function(network(), batch_size=4)(ROWS[:0]).shape == (0, 8)


@pytest.mark.parametrize("batch_size", [None, 100])
@pytest.mark.parametrize("source", ["numpy", "zarr", "computed", "constant", "result"])
def test_writing_to_an_input_harms_no_other_reader(make_spec, tmp_path, source, batch_size):
    spec, shape, chunks = make_spec(), (512, 512), (256, 512)
    given = np.ones(shape, "f4")
    if source == "result":  # in memory that torchcubed itself allocated
        given, chunks = cubed.from_array(given, chunks=shape, spec=spec).compute(), shape
    if source == "zarr":
        zarr.create_array(tmp_path / "in", data=given, chunks=chunks)
        x = cubed.from_zarr(tmp_path / "in", spec=spec)
    elif source == "constant":
        x = cubed.ones(shape, dtype="f4", chunks=chunks, spec=spec)
    else:
        x = cubed.from_array(given, chunks=chunks, spec=spec)
        x = cubed.abs(x) if source == "computed" else x
    damage = tensor_function(lambda a: a.add_(10), batch_size)
    twice = tensor_function(lambda a, b: a.add_(10) + b, batch_size)

    def once(function, *arrays):
        return cubed.map_blocks(function, *arrays, dtype="f4")

    assert_computes(once(damage, x), 11)
    assert_computes(once(damage, x) + x, 12)
    assert_computes(x * 2 + once(damage, x) + cubed.mean(x, axis=0), 14)
    assert_computes(once(twice, x, x), 12)
    assert_computes(once(lambda a: damage(a) + a, x), 12)
    assert (np.asarray(given) == 1).all()


@pytest.mark.parametrize("batch_size", [None, 100])
def test_only_a_chunk_in_a_reused_buffer_is_copied(make_spec, tmp_path, mocker, batch_size):
    zarr.create_array(tmp_path / "in", data=np.ones((512, 512), "f4"), chunks=(256, 512))
    x = cubed.from_zarr(tmp_path / "in", spec=make_spec())
    copies = mocker.spy(tensors, "private_copy")
    negate = tensor_function(torch.neg, batch_size)
    once = cubed.map_blocks(negate, x, dtype="f4")
    assert_computes(once, -1)
    assert sum(call.args[0].numel() for call in copies.call_args_list) == x.size
    copies.reset_mock()
    small = cubed.from_array(np.ones((4, 4), "f4"), chunks=(2, 4), spec=x.spec)
    assert_computes(cubed.map_blocks(negate, small + small, dtype="f4"), -2)
    assert copies.call_count == 0


@pytest.mark.parametrize("batch_size", [None, 2])
def test_outputs_outlive_a_reused_buffer(make_spec, batch_size):
    scratch = torch.empty(batch_size or 11, 8)

    def double(x):
        return torch.mul(x, 2, out=scratch if len(x) == len(scratch) else scratch[: len(x)])

    y = mapped(double, make_spec(), rows=11, batch_size=batch_size)
    assert_computes(y - cubed.mean(y, axis=0), 2 * (ROWS - ROWS.mean(0)), executor=ONE_THREAD)


def test_an_output_that_is_a_weight_is_a_copy():
    layer = nn.Linear(8, 8)
    before = layer.weight.detach().clone()
    tensor_function(lambda x: layer.weight)(ROWS)[:] = 0
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_tiles_with_a_halo_equal_the_whole(spec, batch_size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
    images = np.random.default_rng(0).random((2, 2, 23, 30), "float32")
    x = cubed.from_array(images, chunks=(2, 2, 10, 8), spec=spec)
    function = tensor_function(model, batch_size)
    depth = {0: 0, 1: 0, 2: 2, 3: 2}
    y = cubed.map_overlap(function, x, dtype="f4", chunks=x.chunks, depth=depth, boundary=0)
    assert_computes(y, directly(model, np.pad(images, [(0, 0), (0, 0), (2, 2), (2, 2)])))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((3,), TypeError, "takes a function or an nn.Module"),
        ((nn.ReLU,), TypeError, "nn.Module instance"),
        ((torch.sin, 0), ValueError, "at least 1"),
        ((torch.sin, 2.0), TypeError, "must be an integer"),
        ((torch.sin, True), TypeError, "must be an integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tensor_function(*arguments)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (lambda x: x.sum(0), [ROWS], ValueError, "one row for each row"),
        (lambda x: x @ x.T, [ROWS], ValueError, "all rows alike"),
        (torch.add, [ROWS, ROWS[0]], ValueError, r"lengths \[8, 22\]"),
        (lambda x: {"logits": x}, [ROWS], TypeError, "returned dict"),
        (lambda x: None, [ROWS], TypeError, "returned NoneType"),
        (torch.sin, [np.array(["a"])], TypeError, "no tensor can hold"),
        (nn.LazyLinear(3), [ROWS], ValueError, "call it once"),
    ],
)
def test_bad_calls(function, arguments, error, message):
    with pytest.raises(error, match=message):
        tensor_function(function, batch_size=4)(*arguments)


def test_a_triton_kernel_in_the_interpreter(tmp_path):
    pytest.importorskip("triton", reason="Triton is for Linux alone")
    script = """
        import os
        os.environ["TRITON_INTERPRET"] = "1"
        import cubed, numpy as np, torch, torchcubed, triton, triton.language as tl

        @triton.jit
        def scale(x, n, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(x + at, 3 * tl.load(x + at, mask=at < n), mask=at < n)

        @torchcubed.tensor_function
        def triple(x):
            scale[(triton.cdiv(x.numel(), 16),)](x, x.numel(), BLOCK=16)
            return x

        # The interpreter keeps its state in globals.
        spec = cubed.Spec(allowed_mem="200MB", array_namespace=torchcubed, device="cpu",
                          executor_name="single-threaded")
        values = np.arange(130, dtype="f4").reshape(10, 13)
        x = cubed.from_array(values, chunks=(4, 5), spec=spec).T
        y = cubed.map_blocks(triple, x, dtype="f4") + x
        np.testing.assert_array_equal(np.asarray(y.compute()), 4 * values.T)
    """
    (path := tmp_path / "kernel.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, path], check=True, timeout=300)
