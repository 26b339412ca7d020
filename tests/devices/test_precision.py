"""What the caller has told torch never reaches a task, and is as it was afterwards."""

from contextlib import contextmanager

import cubed
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import torchcubed
from tests.support import random
from torchcubed.array_api import products

VALUES = random((128, 128))


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.mm else result


@contextmanager
def changed(get, change, value):
    before = get()
    change(value)
    try:
        yield
    finally:
        change(before)


def settings():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch.backends.mkldnn.matmul.fp32_precision == "bf16",
        torch.backends.mkldnn.conv.fp32_precision == "bf16",
        (new := torch.empty(0)).dtype,
        new.device.type,
    )


CALLERS = {
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "device": lambda: torch.device("meta"),
    "mode": Doubling,
    "dtype": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "medium": lambda: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "bf16": lambda: torch.backends.mkldnn.flags(
        enabled=True, allow_tf32=None, fp32_precision="bf16"
    ),
}


@pytest.mark.parametrize("executor", ["single-threaded", "threads"])
@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_modes_stay_outside(make_spec, caller, executor):
    inside = set()

    def product(chunk):
        inside.add(settings())
        return torch.mm(torch.tensor(np.asarray(chunk)), torch.tensor(VALUES))

    x = cubed.from_array(VALUES, chunks=(64, 128), spec=make_spec(executor_name=executor))
    y = cubed.map_blocks(product, x, dtype="f4")
    with CALLERS[caller]():
        before = settings()
        found = y.compute()
        assert settings() == before
    assert inside == {settings()} == {(False, False, False, False, torch.float32, "cpu")}
    np.testing.assert_allclose(found, VALUES.astype("f8") @ VALUES, rtol=2e-6)


@pytest.mark.parametrize("rows", [4, 128])
def test_a_long_product_is_as_accurate_as_numpys(rows):
    a, b = np.full((rows, 4096), 0.1, "f4"), np.full((4096, rows), 0.1, "f4")
    exact, found = a.astype("f8") @ b, np.asarray(torchcubed.asarray(a) @ torchcubed.asarray(b))
    assert abs(found - exact).max() <= 2 * abs(a @ b - exact).max()


@pytest.mark.parametrize("batch", [(), (2, 1)])
def test_a_product_shared_among_threads(monkeypatch, mocker, batch):
    monkeypatch.setattr(products, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(products, "blas_threads", lambda: 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pools = mocker.spy(products, "ThreadPoolExecutor")
    a, b = random((*batch, 20, 14)), random((9, 7))
    found = torchcubed.asarray(a)[..., ::2] @ torchcubed.asarray(b).T
    np.testing.assert_allclose(found, a[..., ::2] @ b.T, rtol=1e-5)
    assert pools.call_count == 1
