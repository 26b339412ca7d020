"""A computed result is NumPy's array for other libraries, and torchcubed's for its own users."""

import copy
import hashlib
import io
import json
import pickle

import cubed
import ml_dtypes
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scipy.ndimage
import scipy.sparse
import scipy.stats
import torch
import xarray as xr
import zarr

import torchcubed
from tests.devices import simulated

GIVEN = {
    "mask": np.array([True, False, False, True, True, False]),
    "labels": np.array([0, 1, 0, 2, 1, 0]),
    "image": np.arange(24, dtype="uint8").reshape(4, 6),
    "x": np.linspace(-1, 2, 24).reshape(6, 4),
    "total": np.array(2.5),
}
FRAME = pd.DataFrame({"a": [0, 10, 20, 30, 40, 50]})


def saved(x):
    np.save(file := io.BytesIO(), x)
    return file.getvalue()


CONSUMERS = [
    "FRAME.a.iloc[mask]",
    "FRAME[mask]",
    "FRAME.loc[labels > 0]",
    "FRAME.iloc[labels]",
    "FRAME.groupby(labels).sum()",
    "FRAME.assign(b=labels).groupby('b').a.mean()",
    "pd.DataFrame(x).describe()",
    "pd.Series(labels).value_counts()",
    "pd.Series(x[:, 0], index=labels).to_json(orient='split')",
    "pd.cut(x[:, 0], 3).codes",
    "PIL.Image.fromarray(image).rotate(90).tobytes()",
    "scipy.ndimage.gaussian_filter(x, 1)",
    "scipy.sparse.csr_array(x) @ x.T",
    "scipy.stats.zscore(x)",
    "[each.tolist() for each in torch.utils.data.DataLoader(image, batch_size=3)]",
    "[each.tolist() for each in torch.utils.data.DataLoader(labels, batch_size=4)]",
    "torch.from_numpy(x).sum().item(), torch.tensor(labels).tolist()",
    "torch.arange(6)[mask].tolist()",
    "bytes(memoryview(image)), hashlib.sha256(x).hexdigest(), saved(x)",
    "json.dumps([x[0, 0], x.mean(), float(total), labels.tolist()])",
    "f'{total:.2f} {x.max():.1f} {labels[3]} {labels}'",
    "sorted({*labels}), {1: 'one'}[labels[1]], 'abc'[labels[3]], bool(mask.any())",
    "np.ma.masked_less(x, 0).mean(axis=0).filled(9)",
    "np.array([x[0, 0], x[1, 1]]).dtype.name, (image[0, 1] + np.uint8(1)).dtype.name",
    "labels.astype('M8[D]') + labels.astype('m8[D]')",
    "labels.astype(str), labels.astype(object).sum(), image.view('u2')",
    "np.unique(labels, return_counts=True), np.linalg.svd(x).S, np.nanmax(x)",
    "xr.DataArray(x).rolling(dim_0=2).mean().where(xr.DataArray(mask)).values",
    "zarr.array(x)[:]",
]


@pytest.fixture
def computed(make_spec):
    def compute(values, **options):
        values = np.asarray(values)
        x = cubed.from_array(values, chunks=(2,) * values.ndim, spec=make_spec(**options))
        return x.compute()

    return compute


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    spec = cubed.Spec(str(tmp_path_factory.mktemp("work")), array_namespace=torchcubed)
    return {name: cubed.asarray(values, spec=spec).compute() for name, values in GIVEN.items()}


@pytest.mark.parametrize("call", CONSUMERS)
def test_other_libraries_take_it_as_they_take_numpys(results, call):
    libraries = {"hashlib": hashlib, "json": json, "PIL": PIL, "scipy": scipy, "zarr": zarr}
    names = globals() | libraries | {"xr": xr}
    got, expected = eval(call, names | results), eval(call, names | GIVEN)
    if isinstance(expected, pd.Series | pd.DataFrame):
        assert got.equals(expected)
    else:
        np.testing.assert_equal(got, expected)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint64", "bfloat16", "float32", "complex64"])
def test_it_shares_its_memory_with_its_tensor(computed, dtype):
    result = computed(np.ones(4, dtype))
    assert isinstance(result, torchcubed.Array) and isinstance(result, np.ndarray)
    assert result.dtype == dtype and result.tensor.dtype == getattr(torch, dtype)
    assert result.device == torch.device("cpu") and result.device.type == "cpu"
    result.tensor[0] = 0
    result[2:].tensor[1] = 0
    torch.from_dlpack(result)[1] = 0
    assert result.astype(bool).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "derive",
    [
        "r + 1",
        "r.T[::-1]",
        "r[0, 1]",
        "r.sum()",
        "r.mean(axis=0)",
        "r.reshape(-1).astype('int16')",
        "np.exp(r)",
        "np.concatenate([r, r])",
        "np.where(r > 1, r, 0)",
        "copy.deepcopy(r)",
        "pickle.loads(pickle.dumps(r))",
    ],
)
def test_what_is_derived_from_it_has_a_tensor(results, derive):
    names = {"np": np, "copy": copy, "pickle": pickle}
    got, expected = (eval(derive, names | {"r": each["x"]}) for each in (results, GIVEN))
    np.testing.assert_array_equal(got.tensor.numpy(), expected, strict=True)


def test_torch_and_the_namespace_take_it(computed):
    result, expected = computed(GIVEN["x"]), torch.tensor(GIVEN["x"])
    assert result.__array_namespace__() is torchcubed
    assert np.shares_memory(torchcubed.asarray(result), result)
    pairs = [
        (torch.sigmoid(result), expected.sigmoid()),
        (result.sum(dim=0), expected.sum(0)),
        (result.float().softmax(1), expected.float().softmax(1)),
        (result.max().sqrt(), expected.max().sqrt()),
        (result * expected, expected * expected),
        (torchcubed.flip(result, axis=0) - result, expected.flip(0) - expected),
        (result.astype(torch.bfloat16), expected.bfloat16()),
    ]
    for ours, torchs in pairs:
        torch.testing.assert_close(ours.tensor, torchs)
    result.add_(1)
    torchcubed.reshape(result, (-1,))[0] = 7
    assert result[0].tolist() == [7, *(expected[0, 1:] + 1).tolist()]


def test_a_lazy_array_stays_lazy_beside_it(make_spec, results):
    x, result = cubed.from_array(GIVEN["x"], chunks=(2, 2), spec=make_spec()), results["x"]
    with torchcubed.Report() as report:
        twice = [x + result, result + x, np.add(result, x), torch.add(x, result)]
        twice += [np.where(result > 0, x, result) * 2, x * (result.max() / x.dtype.type(1))]
        picked = x[results["mask"]], x[results["labels"]], result @ x.T
    assert not report.chunks and all(isinstance(y, cubed.Array) for y in (*twice, *picked))
    np.testing.assert_array_equal(cubed.compute(*twice), [GIVEN["x"] * 2] * len(twice))
    np.testing.assert_array_equal(picked[0], GIVEN["x"][GIVEN["mask"]])


def test_bfloat16_keeps_its_values(computed):
    result = computed(np.array([1.5, 3, -2], ml_dtypes.bfloat16))
    for same in (result, pickle.loads(pickle.dumps(result)), (result + result) - result):
        assert same.tensor.dtype == torch.bfloat16 and same.tensor.tolist() == [1.5, 3, -2]


def test_it_moves_to_a_device_and_joins_chunks_on_one(computed, make_spec):
    simulated.register()
    result = computed([1.0, 2.0, 3.0], device="sim:1")
    moved = result.to_device("sim:0")
    assert moved.device == "sim:0" and (moved + result).tolist() == [2, 4, 6]
    x = cubed.from_array(np.ones((4, 3)), chunks=(2, 3), spec=make_spec(device="sim:1"))
    with torchcubed.Report() as report:
        y = cubed.map_blocks(lambda block: result * block + result, x, dtype=x.dtype) - result
        assert y.compute().tolist() == [[1, 2, 3]] * 4
    assert not report.fallbacks and {chunk.device for chunk in report.chunks} == {"sim:1"}


def test_totals_of_booleans_and_elements_of_bfloat16_have_a_tensor(make_spec):
    x = cubed.arange(3, chunks=2, spec=make_spec())
    mask, half = (x > 0).compute(), x.astype(torch.bfloat16).compute()
    assert (mask.any().tensor.item(), mask.all().tensor.item()) == (True, False)
    assert mask.any() and not mask.all() and type(mask[0]) is np.bool_
    assert half[2].tensor.dtype == torch.bfloat16 and half.sum().tensor.item() == 3
