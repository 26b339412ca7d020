"""What only a real GPU can show."""

import cubed
import numpy as np
import pytest
import torch

import torchcubed
from tests.devices.accelerator import *  # noqa: F403
from tests.devices.accelerator import stored
from tests.devices.values import (
    CHUNKS,
    DTYPES,
    PROGRAMS,
    assert_matches,
    assert_ufunc_matches,
    sample,
    ufunc_cases,
)
from torchcubed._task import Task, running
from torchcubed.array_api.array import node_of
from torchcubed.devices.registry import driver
from torchcubed.kernels.evaluate import evaluate

GPU = torch.device("cuda", 0)


def test_auto_chooses_the_gpus(make_spec):
    assert cubed.ones(4, spec=make_spec(device="auto")).device.type == "cuda"


@pytest.mark.parametrize("name", ["elementwise", "z-score", "reductions", "overlap"])
def test_triton_kernels_match_numpy(name, make_spec):
    spec, data = make_spec(device="cuda", compile=True), [sample("float32", n) for n in (0, 1)]
    result = PROGRAMS[name](cubed, *(cubed.from_array(x, CHUNKS, spec=spec) for x in data))
    with torchcubed.Report() as report:
        assert_matches(result.compute(), PROGRAMS[name](np, *data))
    assert "compiled" in {chunk.mode for chunk in report.chunks}


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "complex" not in name])
def test_each_ufunc_in_triton(dtype):
    # Inductor is not given integer powers, and one would keep the whole graph eager.
    cases = [case for case in ufunc_cases(dtype) if case[0] is not np.power or "float" in dtype]
    with running(task := Task(GPU, compile=True)), np.errstate(all="ignore"):
        found = [ufunc(*map(torchcubed.asarray, operands)) for ufunc, operands in cases]
        evaluate(map(node_of, found))
        assert task.mode == "compiled"
        for result, (ufunc, operands) in zip(found, cases, strict=True):
            assert_ufunc_matches(result, ufunc, operands)


def test_a_kernel_takes_an_input_that_is_not_aligned():
    data = sample("float32", 0, (4099,))
    with running(Task(GPU, compile=True)):
        assert_matches(torchcubed.asarray(data, device=GPU)[3:] * 2 + 1, data[3:] * 2 + 1)


def test_explain_shows_triton(make_spec):
    x = cubed.from_array(sample("float32", 0), CHUNKS, spec=make_spec(device="cuda", compile=True))
    assert "tl.store" in str(torchcubed.explain(cubed.exp(x) + 1))


def test_copies_wait_for_a_busy_gpu():
    kind, busy = driver("cuda"), torch.ones(4096, 4096, device=GPU)
    results = []
    for number in range(12):
        torch.mm(busy, busy)
        results.append(kind.upload(torch.full((1 << 22,), float(number)), GPU) * 2)
    for number, result in enumerate(results):
        torch.mm(busy, busy)
        assert (kind.download(result + 1) == 2 * number + 1).all()
    kind.release()


def test_operations_and_scalars_never_synchronise():
    data = sample("float32", 0, (512, 512))
    with running(Task(GPU)):
        torch.cuda.set_sync_debug_mode("error")
        try:
            small, large = (torchcubed.asarray(x, device=GPU) for x in (data[0], data))
            found = (np.exp(large) * 2 + small).tensor
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_matches(found.cpu().numpy(), np.exp(data) * 2 + data[0])


def test_tf32_lowers_no_precision_and_stays_the_users_choice(make_spec):
    data = sample("float32", 0, (512, 512))
    x = cubed.from_array(data, (512, 512), spec=make_spec(device="cuda"))
    torch.set_float32_matmul_precision("high")
    try:
        found = np.asarray((x @ x).compute())
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    # TF32 would be out by about 0.02.
    np.testing.assert_allclose(found, data.astype(float) @ data, atol=1e-3)


def test_device_memory_stays_within_its_bound(make_spec, tmp_path):
    x, data = stored(tmp_path / "in", make_spec(device="cuda:0", allowed_device_mem="6MB"))
    torch.cuda.reset_peak_memory_stats(GPU)
    before = torch.cuda.memory_allocated(GPU)
    np.testing.assert_array_equal(np.asarray((x - cubed.max(x)).compute()), data - data.max())
    assert torch.cuda.max_memory_allocated(GPU) - before <= 6e6


def test_worker_processes_use_the_gpus(make_spec, tmp_path):
    x, data = stored(tmp_path / "in", make_spec(device="auto", executor_name="processes"))
    with torchcubed.Report() as report:
        np.testing.assert_array_equal(np.asarray((x + x).compute(max_workers=2)), data + data)
    assert all(chunk.device.startswith("cuda:") for chunk in report.chunks)
