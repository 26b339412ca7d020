import inspect
import types

import pytest
import torch

from tests.devices import simulated
from tests.devices.delayed_cuda import DelayedCuda
from tests.devices.simulated import SimulatedTensor
from torchcubed.devices import cuda, registry


@pytest.fixture
def sim():
    """The state of the simulated devices, fresh."""
    simulated.register()
    simulated.state.reset()
    yield simulated.state
    simulated.state.reset()
    registry.driver("sim").release()


@pytest.fixture(params=["cpu", "sim", "sim:1 without float64"])
def device(request):
    if request.param != "cpu":
        state = request.getfixturevalue("sim")
        if "without" in request.param:
            state.missing_dtypes = (torch.float64, torch.complex128)
    return request.param.split()[0]


@pytest.fixture
def install(sim, monkeypatch):
    """Puts the CUDA driver, with one piece of its source replaced, in charge of "sim" devices."""

    def install(old="", new=""):
        source = inspect.getsource(cuda)
        assert not old or source.count(old) == 1
        module, delayed = types.ModuleType(cuda.__name__), DelayedCuda(sim)
        exec(source.replace(old, new), vars(module))
        module.cuda, module._pinned_tensor = delayed, delayed.pinned_tensor
        module.CudaDriver.compiler = None
        monkeypatch.setattr(SimulatedTensor, "record_stream", lambda *a: delayed.record_stream(*a))
        monkeypatch.setitem(registry._DRIVERS, "sim", module.CudaDriver)
        registry.driver.cache_clear()
        return delayed

    yield install
    registry.driver.cache_clear()
