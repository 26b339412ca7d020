"""What users of torch do with a model: hooks, gradients and their own compilation."""

import contextlib
import threading

import cubed
import numpy as np
import pytest
import torch
from torch import nn

import torchcubed
from tests.models.networks import ROWS, assert_computes, directly, mapped, modes, network


def in_batches(f, spec):
    return torchcubed.map_batches(f, cubed.from_array(ROWS, chunks=(6, 8), spec=spec), batch_size=6)


both_ways = pytest.mark.parametrize("apply", [mapped, in_batches])


@both_ways
def test_a_hook_that_saves_features_gives_each_batch_its_own(make_spec, apply):
    model, seen, meeting = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), {}, threading.Barrier(2)
    model[0].register_forward_hook(lambda module, args, result: seen.update(features=result))

    def features(batch):
        model(batch)
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.2)  # for another thread to overwrite the features, if it can
        return seen["features"]

    y = apply(features, make_spec(executor_name="threads", executor_options={"max_workers": 2}))
    expected = directly(model[0])
    meeting.reset()
    assert_computes(y, expected)


@both_ways
def test_a_function_may_turn_gradients_on(make_spec, apply):
    model = network()

    def saliency(batch):
        with torch.enable_grad():
            model(batch.requires_grad_()).square().sum().backward()
        return batch.grad

    y = apply(saliency, make_spec())
    found = np.asarray(y.compute())
    assert all(each.grad is None for each in model.parameters())
    model.eval()
    np.testing.assert_allclose(found, saliency(torch.tensor(ROWS)), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@both_ways
@pytest.mark.parametrize("form", ["module", "in place", "function"])
def test_the_users_own_compilation_runs_and_is_reported(make_spec, apply, form):
    model, runs = network(), []
    expected = directly(model)

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    if form == "in place":
        model.forward = torch.compile(model.forward, backend=backend)
    f = torch.compile(model if form == "module" else lambda x: model(x), backend=backend)
    report = assert_computes(apply(model if form == "in place" else f, make_spec()), expected)
    assert len(runs) == 4 and report.compilations
    assert "compiled" in modes(report)


def test_torchs_functions_join_the_graph_of_a_chunk_function(make_spec):
    x = cubed.from_array(ROWS, chunks=ROWS.shape, spec=make_spec())
    y = cubed.map_blocks(lambda block: torch.tanh(block * 2) + 1, x, dtype="float32")
    assert_computes(y, np.tanh(ROWS * 2) + 1)
    plan = str(torchcubed.explain(y))
    assert "tanh[float32]" in plan and "graph 1" in plan and "graph 2" not in plan
