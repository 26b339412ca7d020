"""Models on the simulated accelerator."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices.conftest import sim as sim
from tests.models.networks import ROWS, assert_computes, directly, mapped, network


def devices(report):
    return {chunk.device for chunk in report.chunks}


@pytest.mark.parametrize("batch_size", [None, 1])
def test_weights_go_once_to_each_device(sim, make_spec, batch_size):
    model = network(hidden=13)
    y = mapped(model, make_spec(device=["sim:0", "sim:2"]), rows=2, batch_size=batch_size)
    report = assert_computes(y, directly(model))
    assert (devices(report), report.fallbacks) == ({"sim:0", "sim:2"}, [])
    assert sorted(map(tuple, report.transfers)) == sorted(sim.copies)
    weights = sum(each.nbytes for each in model.state_dict().values())
    assert sum(each.nbytes for each in report.transfers) == 2 * weights + 2 * ROWS.nbytes
    assert {each.device.type for each in model.state_dict().values()} == {"cpu"}


def test_tensors_that_a_function_holds_or_is_given_follow_the_chunk(sim, make_spec):
    matrix = torch.eye(8) * 2

    def function(x, *, shift):
        assert x.device == torch.device("sim", 1)
        return x @ matrix + shift

    y = mapped(function, make_spec(device="sim:1"), shift=np.ones(8, "f4"))
    assert devices(assert_computes(y, 2 * ROWS + 1)) == {"sim:1"}
    assert matrix.device.type == "cpu"


def test_a_result_left_on_the_cpu_returns_to_the_device(sim, make_spec):
    y = mapped(lambda x: x.cpu(), make_spec(device="sim:1"))
    assert devices(assert_computes(y, ROWS)) == {"sim:1"}


def test_weights_of_a_dtype_that_the_device_lacks(sim, make_spec):
    sim.missing_dtypes = (torch.float64,)
    model = nn.Linear(8, 8).double()
    y = mapped(lambda x: model(x.double()).float(), make_spec(device="sim:1"))
    report = assert_computes(y, directly(model, ROWS.astype("f8")))
    assert ["lack float64" in each.reason for each in report.fallbacks] == [True]


def test_an_operation_that_the_device_lacks(sim, make_spec):
    sim.fail(torch.ops.aten.sin, NotImplementedError, times=100)
    y = mapped(lambda x: x.add_(1).sin(), make_spec(device="sim:1"))
    report = assert_computes(y, np.sin(ROWS + 1))
    assert [(each.function, each.count) for each in report.fallbacks] == [("<lambda>", 4)]
