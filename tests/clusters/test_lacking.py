"""Workers that lack torchcubed, or a device."""

from types import SimpleNamespace

import cubed
import numpy as np
import pytest
import torch
from cubed.runtime.create import create_executor

from tests.clusters.servers import dask_cluster, ray_cluster
from torchcubed.devices.registry import driver
from torchcubed.runtime import ray_gpus
from torchcubed.runtime.clusters import seeing_dask_workers
from torchcubed.runtime.computation import Computation


@pytest.mark.slow
@pytest.mark.parametrize("cluster", [ray_cluster, dask_cluster])
def test_workers_without_torchcubed(cluster, make_spec, tmp_path, monkeypatch):
    blocker = "import sys; sys.modules['torchcubed'] = sys.modules['torch'] = None"
    (tmp_path / "sitecustomize.py").write_text(blocker)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    values = np.arange(12.0).reshape(6, 2)

    def job(spec):
        x = cubed.from_array(values, chunks=(2, 2), spec=spec)
        return cubed.mean(cubed.concat([x[1:], x[:1]]), axis=0) + cubed.arange(2, spec=spec)

    with cluster(workers=1) as executor:
        plain = cubed.Spec(str(tmp_path / "plain"), allowed_mem="500MB", executor=executor)
        with seeing_dask_workers(executor):
            result = job(plain).compute()
        np.testing.assert_array_equal(result, values.mean(0) + np.arange(2))
        with pytest.raises(ImportError, match=r"cannot import torchcubed.*on every worker"):
            job(make_spec(executor=executor)).compute()
        if cluster is ray_cluster:
            with pytest.raises(ValueError, match="the Ray cluster has no GPU"):
                job(make_spec(executor=executor, device="cuda")).compute()


@pytest.fixture
def four_gpus(monkeypatch):
    devices = tuple(torch.device("cuda", index) for index in range(4))
    monkeypatch.setattr(driver("cuda"), "devices", lambda: devices)


@pytest.mark.parametrize("names", [("cuda",), ("auto",), ("cuda:0",)])
@pytest.mark.parametrize(
    ("visible", "given", "index"), [("", 2, 2), ("4,5,6,7", "7", 3), ("GPU-a,GPU-b", "GPU-b", 1)]
)
def test_a_ray_task_uses_the_gpu_it_is_given(four_gpus, monkeypatch, names, visible, given, index):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setitem(ray_gpus.sys.modules, "ray", SimpleNamespace(get_gpu_ids=lambda: [given]))
    ray_gpus.Request(frozenset({names}), None).use_the_one_given(run := Computation(None))
    assert run.devices(names) == (torch.device("cuda", index),)


@pytest.mark.parametrize(("chip", "wanted"), [("M2-Pro", 0), ("M4", 0), ("M60", 1), ("H100", 1)])
def test_auto_does_not_queue_for_the_gpu_of_an_apple_chip(chip, wanted):
    node = {"Alive": True, "Resources": {"CPU": 8.0, "GPU": 1.0, f"accelerator_type:{chip}": 1.0}}
    ray = SimpleNamespace(nodes=lambda: [node])
    assert ray_gpus.Request(frozenset({("auto",)}), None).options(ray).get("num_gpus", 0) == wanted


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_fork_is_refused_with_cuda(four_gpus, make_spec, device):
    executor = create_executor("processes", {"use_processes": "fork"})
    x = cubed.ones(4, spec=make_spec(executor=executor, device=device))
    with pytest.raises(ValueError, match="cannot be used in forked workers"):
        (x + 1).compute()
