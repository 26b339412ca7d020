"""torch-xla's CPU plugin, with four devices."""

import os
import subprocess
import sys

import cubed
import numpy as np
import pytest
import torch
import torch_xla.backends
from torch_xla.debug import metrics

import torchcubed
from tests.devices.accelerator import *  # noqa: F403
from tests.devices.values import CHUNKS, PROGRAMS, assert_matches, sample

A, B = sample("float32", 0), sample("float32", 1)


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def computed(array, **options):
    with torchcubed.Report() as report:
        return np.asarray(array.compute(**options)), report


def test_a_chunk_graph_is_one_program_whatever_its_scalars(make_spec):
    x = cubed.from_array(A, CHUNKS, spec=make_spec(device="xla:1"))
    compiled = []
    for scalar in (2.5, 0.0, 1.0, -7.0):
        before = count("CompileTime"), count("ExecuteTime")
        found, report = computed(cubed.tanh(x * scalar) + cubed.cos(x) / 3)
        assert_matches(found, np.tanh(A * scalar) + np.cos(A) / 3)
        assert {(chunk.device, chunk.mode) for chunk in report.chunks} == {("xla:1", "compiled")}
        assert count("ExecuteTime") - before[1] == len(report.chunks) == 4
        compiled.append(count("CompileTime") - before[0])
    assert compiled == [1, 0, 0, 0]


def test_a_product_with_a_mask_keeps_nan(make_spec):
    values, spec = np.array([np.nan, 1, np.inf, -2], "f4"), make_spec(device="xla:0")
    x = cubed.from_array(values, 4, spec=spec)
    found, report = computed((x == 1) * x)
    np.testing.assert_array_equal(found, [np.nan, 1, np.nan, -0.0])
    assert not report.fallbacks


def test_a_single_complex_number_stays_on_the_cpu_and_says_so(make_spec):
    found, report = computed(abs(cubed.asarray(3 + 4j, spec=make_spec(device="xla:0"))))
    assert found == 5
    assert "lack complex128" in report.fallbacks[0].reason


def test_graphs_that_differ_only_in_their_wiring_are_not_confused(make_spec):
    spec = make_spec(device="xla:0")
    a, b = (cubed.from_array(data, CHUNKS, spec=spec) for data in (A, B))
    assert_matches((a * (a - b)).compute(), A * (A - B))
    assert_matches((b * (a - b)).compute(), B * (A - B))


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t.sum().item(),
        lambda t: t.cpu().sum().item(),
        lambda t: sum(t.tolist()[0]),
        lambda t: torch.hypot(t, t).sum(),
    ],
)
def test_nor_are_those_whose_values_a_model_reads(make_spec, read):
    spec = make_spec(device="xla:0")
    arrays = [cubed.from_array(data, A.shape, spec=spec) for data in (A, B)]
    for model in (lambda a, b: a + read(a * (a - b)), lambda a, b: a + read(b * (a - b))) * 2:
        found = cubed.map_blocks(torchcubed.tensor_function(model), *arrays, dtype=A.dtype)
        right = model(torch.from_numpy(A), torch.from_numpy(B))
        np.testing.assert_allclose(found.compute(), right, rtol=1e-4)


def test_many_threads_share_chunks_across_devices(make_spec):
    data = sample("float32", 0, (64, 16))
    x = cubed.from_array(data, (2, 8), spec=make_spec(device="xla"))
    for _ in range(3):
        found, report = computed((x - cubed.mean(x, axis=0)) * x[:1, :], max_workers=8, retries=0)
        assert_matches(found, (data - data.mean(0)) * data[:1])
    assert len({chunk.device for chunk in report.chunks} - {"cpu"}) == 4  # which takes the slice


def test_arrays_on_different_devices_combine(make_spec):
    x = cubed.from_array(A, CHUNKS, spec=make_spec(device="cpu"))
    found, report = computed(x.to_device("xla:0") * 2 + x.to_device("xla:3") + x)
    assert_matches(found, A * 4)
    assert {"xla:0", "xla:3"} in [{each.source, each.target} for each in report.transfers]
    a, b = (torchcubed.asarray(A, device=name) for name in ("xla:1", "xla:2"))
    assert_matches(a + b, A * 2)


@pytest.mark.parametrize("function", [np.max, np.min, np.argmax, np.argmin])
def test_extremes_see_a_nan(function):
    data = np.array([[1, np.nan, 3, 0], [np.nan, np.nan, 2, 0], [5, 0, np.nan, -1]], np.float32)
    assert_matches(function(torchcubed.asarray(data, device="xla"), axis=0), function(data, axis=0))


@pytest.mark.parametrize(
    ("data", "function", "cause"),
    [
        (sample("complex128", 0), lambda x: x * x, "lack complex128"),
        (sample("uint64", 0), lambda x: x.astype(np.float64), "astype"),
        (sample("int64", 0), lambda x: x // 7, "floor_divide"),
        (sample("float64", 0), lambda x: np.fft.rfft(x, 18), "fft"),
        (A, lambda x: np.cumprod(x, axis=0), "cumprod"),
    ],
)
def test_what_it_would_get_wrong_runs_on_the_cpu_and_is_reported(make_spec, data, function, cause):
    x = cubed.from_array(data, data.shape, spec=make_spec(device="xla"))
    found, report = computed(cubed.map_blocks(function, x, dtype=function(data).dtype))
    assert_matches(found, function(data))
    assert cause in str(report.fallbacks)


def test_what_torch_xla_takes_to_the_cpu_inside_a_model_is_reported(make_spec):
    x = cubed.from_array(A, CHUNKS, spec=make_spec(device="xla"))
    model = torchcubed.tensor_function(lambda t: torch.hypot(t, t))
    found, report = computed(cubed.map_blocks(model, x, dtype=A.dtype))
    assert_matches(found, np.hypot(A, A))
    assert [(each.function, each.count) for each in report.fallbacks] == [("aten::hypot", 4)]


def test_matrices_are_multiplied_at_the_highest_precision():
    torchcubed.ones(1, device="xla")
    assert torch_xla.backends.get_mat_mul_precision() == "highest"


def test_debug_runs_each_operation_at_once(make_spec):
    x = cubed.from_array(A, A.shape, spec=make_spec(device="xla", debug=True))
    before = count("ExecuteTime")
    assert_matches(cubed.sin(cubed.cos(cubed.tanh(x))).compute(), np.sin(np.cos(np.tanh(A))))
    assert count("ExecuteTime") - before == 3


def test_auto_neither_imports_torch_xla_nor_picks_its_cpu_plugin():
    program = (
        "import sys, cubed, torchcubed\n"
        "x = cubed.ones(4, spec=cubed.Spec(array_namespace=torchcubed))\n"
        "assert x.device == 'cpu' and 'torch_xla' not in sys.modules"
    )
    environment = {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert cubed.ones(4, spec=cubed.Spec(array_namespace=torchcubed)).device == "cpu"


@pytest.mark.parametrize("name", ["elementwise", "z-score"])
def test_inductor_works_on_the_cpu_with_this_oldest_torch(name, make_spec):
    spec = make_spec(device="cpu", compile=True)
    x, y = (cubed.from_array(data, CHUNKS, spec=spec) for data in (A, B))
    found, report = computed(PROGRAMS[name](cubed, x, y))
    assert_matches(found, PROGRAMS[name](np, A, B))
    assert {chunk.mode for chunk in report.chunks} == {"compiled"}
