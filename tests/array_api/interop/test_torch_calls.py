import cubed
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torchcubed as xp
from tests.array_api.compare import tier
from torchcubed.array_api.array import node_of, wrap
from torchcubed.kernels.evaluate import evaluate

VALUES = np.arange(-6, 6, dtype="float32").reshape(3, 4)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.sin(x * 2),
        lambda x: torch.cat([x, torch.ones(1, 4), x]),
        lambda x: torch.max(x, dim=1).indices,
        lambda x: torch.ones(4) - x,
        lambda x: torch.linalg.vector_norm(x.T, dim=0),
        lambda x: torch.ops.aten.add(x, 1),
        lambda x: torch.as_tensor(x + 1).sum(),
        lambda x: F.softmax(x, dim=-1).sum(dim=0),
        lambda x: torch.exp(x).unsqueeze(0).double().detach().cpu().numpy(),
        lambda x: F.linear(x, torch.ones(2, 4, requires_grad=True)).detach(),
    ],
)
def test_torch_calls_give_torchs_answers(call):
    with tier("eager") as task:
        result = call(xp.asarray(VALUES))
        if isinstance(result, xp.Array):
            evaluate([node_of(result)])
    expected = np.asarray(call(torch.tensor(VALUES)))
    np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
    assert (task.mode, task.log.fallbacks) == ("eager", {})


def test_results_are_arrays_with_their_own_dtypes():
    result = torch.clone(xp.asarray([65535], dtype="uint16"))
    assert (type(result), result.dtype, result.tolist()) == (xp.Array, "uint16", [65535])


@pytest.mark.parametrize(
    "write",
    [
        torch.relu_,
        lambda x: F.relu(x, True),
        lambda x: torch.clamp(x, min=0, out=x),
        lambda x: torch.ops.aten.relu_.default(x),
        lambda x: x.clamp_(min=0),
        lambda x: x[:2].relu_(),
        lambda x: torch.as_tensor(x).relu_(),
        lambda x: x.numpy().clip(0, out=x.numpy()),
        torch.nn.ReLU(inplace=True),
    ],
)
def test_a_write_changes_the_array_but_not_what_it_shared(write):
    with tier("eager"):
        chunk = node_of(xp.asarray(VALUES))
        x = wrap(chunk)
        pending = x * 1
        write(x)
        assert x.tolist() == VALUES.clip(0).tolist()
        assert pending.tolist() == wrap(chunk).tolist() == VALUES.tolist()


def test_a_result_does_not_share_memory_with_the_arguments():
    with tier("eager"):
        x, tensor = xp.asarray(VALUES), torch.zeros(4)
        viewed, other = torch.broadcast_tensors(x, tensor)
        x[0] = tensor[0] = 9
        viewed[1] = 7
        assert (viewed[0, 0], other[0, 0], x[1, 0]) == (-6, 0, -2)


def test_a_tensor_that_is_written_to_stays_a_tensor():
    tensor = torch.zeros(3, 4)
    assert tensor.add_(xp.asarray(VALUES)) is tensor


class Standardise(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x.view(x.size(0), -1) / x.std(1, True, True))


@pytest.mark.parametrize(
    ("function", "falls_back"),
    [(lambda model, block: model(block), False), (lambda m, b: m(torch.from_numpy(b)), True)],
)
def test_a_module_in_a_chunk_function_gets_tensors(make_spec, function, falls_back):
    model = Standardise()
    x = cubed.from_array(VALUES, chunks=(2, 4), spec=make_spec())
    with xp.Report() as report:
        result = cubed.map_blocks(lambda b: function(model, b), x, dtype="float32").compute()
    np.testing.assert_allclose(result, model(torch.tensor(VALUES)).detach(), 1e-5, atol=1e-6)
    assert bool(report.fallbacks) == falls_back
    assert not torch.nn.modules.module._global_forward_pre_hooks
