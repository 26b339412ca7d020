"""GPUs that cannot do the work, and GPUs that several processes or threads meet on."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cubed
import numpy as np
import pytest
import torch
import zarr
from cubed.runtime.create import create_executor

import torchcubed
from tests.devices import simulated
from torchcubed.devices import names, registry
from torchcubed.devices.torch_internals import inductor
from torchcubed.kernels import disk_cache
from torchcubed.models import traced
from torchcubed.runtime import budget
from torchcubed.runtime.schedule import schedule_of

DATA = np.arange(8 * 5000.0).reshape(8, 5000)
aten = torch.ops.aten


@pytest.fixture
def gpus(install, monkeypatch):
    """The simulated devices, under the CUDA driver, are what "auto" finds."""
    for module in (names, budget):
        monkeypatch.setattr(module, "driver", lambda k: registry.driver(k.replace("cuda", "sim")))
    return install()


def devices_used(spec):
    with torchcubed.Report() as report:
        found = (cubed.from_array(DATA, (1, 5000), spec=spec) + 1).compute()
    np.testing.assert_array_equal(found, DATA + 1)
    return {chunk.device for chunk in report.chunks}


@pytest.mark.parametrize(("old", "left"), [({0, 2}, {"sim:1", "sim:3"}), ({0, 1, 2, 3}, {"cpu"})])
def test_auto_passes_over_gpus_that_torch_has_no_kernels_for(gpus, sim, make_spec, old, left):
    def launch(operation, device):
        if device.index in old:
            raise RuntimeError("CUDA error: no kernel image is available for execution")

    sim.before = launch
    with pytest.warns(RuntimeWarning, match="leaves out sim:.*no kernel image") as warned:
        assert devices_used(make_spec(device="auto")) == left
    assert len(warned) == len(old)
    with pytest.raises(RuntimeError, match="no kernel image"):
        devices_used(make_spec(device="sim:0"))


def test_auto_passes_over_a_gpu_that_is_full(gpus, make_spec):
    gpus.free_bytes = -(1 << 27) + 1000  # and torch's cache is nearly all in use
    with pytest.warns(RuntimeWarning, match="computes on cpu: a task needs"):
        assert devices_used(make_spec(device="auto")) == {"cpu"}
    with pytest.raises(ValueError, match="exceeds its free memory"):
        devices_used(make_spec(device="sim:0"))


def test_one_thread_loads_the_linear_algebra_before_any_task(install, sim, make_spec):
    install()
    loading, loaded = threading.Lock(), []

    def lazily_loaded(operation, device):
        if "linalg" in str(operation) and not loaded:
            assert loading.acquire(blocking=False), "lazy wrapper should be called at most once"
            time.sleep(0.2)
            loaded.append(operation)

    sim.before = lazily_loaded
    x = cubed.from_array(np.eye(2) * np.ones((4, 1, 1)), (1, 2, 2), spec=make_spec(device="sim:0"))
    found = cubed.map_blocks(np.linalg.inv, x, dtype=float).compute(max_workers=4, retries=0)
    np.testing.assert_array_equal(found, x.compute())


def test_a_models_graph_is_first_launched_by_one_thread(monkeypatch):
    tuning, tuned = threading.Lock(), []

    def kernels(x):
        if not tuned:
            assert tuning.acquire(blocking=False), "two threads tune one kernel"
            time.sleep(0.2)
            tuned.append(True)
        return [x + 1]

    monkeypatch.setattr(inductor, "inductor_function", lambda graph, examples: kernels)
    run = traced._build(lambda x: [x + 1], [])
    with ThreadPoolExecutor(4) as pool:
        assert [int(each) for (each,) in pool.map(run, torch.arange(4))] == [1, 2, 3, 4]


def test_tritons_binaries_go_to_the_kernel_cache_unless_the_user_chose(monkeypatch):
    from triton import knobs

    gpu = torch.device("cuda", 0)
    for before, is_ours in (("/tmp/torchinductor_me/triton/0", True), ("/chosen", False)):
        monkeypatch.setenv("TRITON_CACHE_DIR", before)
        with disk_cache.keeping_binaries(gpu):
            assert knobs.cache.dir.startswith(str(disk_cache.directory())) == is_ours
        assert knobs.cache.dir == before


def test_worker_processes_take_at_most_a_quarter_of_a_gpu_by_starting(gpus, make_spec):
    plan = (cubed.from_array(DATA, (1, 5000), spec=make_spec(device="auto")) + 1).plan()
    steps = schedule_of(plan).steps.values()
    for free, expected in ((1 << 30, 4), (6 << 30, 8), (80 << 30, 64)):
        gpus.free_bytes = free
        assert budget.processes_for_devices(steps, 64) == expected


class Alone:
    """A chunk function that fails if it runs beside itself, in any process."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return _on_simulated_devices, (self.path,)

    def __call__(self, chunk):
        self.path.mkdir()
        time.sleep(0.3)
        self.path.rmdir()
        return chunk + 1


def _on_simulated_devices(path):
    simulated.register()
    return Alone(path)


@pytest.mark.slow
def test_worker_processes_share_a_devices_budget(sim, make_spec, tmp_path):
    executor = create_executor("processes", {"max_workers": 2, "retries": 0})
    spec = make_spec(device="sim:0", executor=executor, allowed_device_mem=7 * DATA[0].nbytes)
    x = cubed.from_array(DATA, (1, 5000), spec=spec)
    y = cubed.map_blocks(Alone(tmp_path / "running"), x, dtype=x.dtype)
    # Made here, because a worker has no simulated devices until it unpickles the function.
    cubed.store(y, target := zarr.create_array(tmp_path / "out", data=0 * DATA, chunks=(1, 5000)))
    np.testing.assert_array_equal(target[:], DATA + 1)
