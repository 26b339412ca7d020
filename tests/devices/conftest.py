import inspect
import types

import pytest

from tests.devices import simulated
from tests.devices.delayed_cuda import DelayedCuda
from tests.devices.simulated import SimulatedTensor
from tests.devices.simulated_mps import as_mps
from torchcubed.devices import cuda, registry


@pytest.fixture
def sim():
    """The state of the simulated devices, fresh."""
    simulated.register()
    simulated.state.reset()
    yield simulated.state
    simulated.state.reset()
    registry.driver("sim").release()


@pytest.fixture
def mps(sim):
    """Makes "sim" one device, with the limits and the driver of Apple's."""
    with as_mps() as simulation:
        yield simulation


@pytest.fixture(params=["cpu", "sim", "mps"])
def device(request):
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(request.param)
    return "sim"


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
