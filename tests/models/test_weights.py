"""The caller's modules: left as they are, never stale, counted, and sent once."""

import copy
import functools
import pickle
import threading
import warnings

import cloudpickle
import cubed
import numpy as np
import pytest
import torch
import xarray
from cubed.runtime.create import create_executor
from cubed.runtime.executors.local import SingleThreadedExecutor
from cubed.runtime.pipeline import visit_nodes
from cubed.runtime.types import DagExecutor
from torch import nn

from tests.models.networks import ROWS, assert_computes, directly, mapped, network
from torchcubed import tensor_function
from torchcubed.models import shipping

GLOBAL_MODEL = network(seed=1)


def call_global_model(x):
    return GLOBAL_MODEL(x)


class PicklingExecutor(DagExecutor):
    """Like one long-lived worker process, without the wait for it to start."""

    name = "pickling"

    def __init__(self, on_the_way=lambda: None):
        super().__init__()
        self.sizes = []
        self.on_the_way = on_the_way

    def execute_dag(self, dag, callbacks=None, **options):
        def send(function, item, *, config):
            self.sizes.append(len(sent := cloudpickle.dumps((function, config))))
            self.on_the_way()
            function, config = pickle.loads(sent)
            return function(item, config=config)

        for _, node in visit_nodes(dag := dag.copy()):
            pipeline = node["pipeline"] = copy.copy(node["pipeline"])
            object.__setattr__(pipeline, "function", functools.partial(send, pipeline.function))
        SingleThreadedExecutor().execute_dag(dag, callbacks)


@pytest.fixture(params=["threads", "pickling"])
def executor(request):
    return PicklingExecutor() if request.param == "pickling" else create_executor("threads")


class Holder:
    def __init__(self, model):
        self.model = model

    def predict(self, x):
        return self.model(x)


class Pipeline(Holder):
    __call__ = Holder.predict


def scripted(model):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(model)


WAYS_TO_HOLD = {
    "module": lambda model: model,
    "closure": lambda model: lambda x: model(x),
    "default": lambda model: lambda x, model=model: model(x),
    "list": lambda model: lambda x, models=[model]: models[0](x),
    "partial": lambda model: functools.partial(lambda model, x: model(x), model),
    "forward": lambda model: model.forward,
    "method": lambda model: Holder(model).predict,
    "object": Pipeline,
    "nested": lambda model: functools.partial(tensor_function(model)),
    "script": scripted,
}


@pytest.mark.parametrize("way", WAYS_TO_HOLD)
def test_modules_are_found_wherever_a_function_holds_them(make_spec, executor, way):
    model = network()
    model[2].eval()
    state, expected = copy.deepcopy(model.state_dict()), directly(model)
    assert_computes(mapped(WAYS_TO_HOLD[way](model), make_spec()), expected, executor=executor)
    assert [each.training for each in model.modules()] == [True, True, True, False, True]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.requires_grad for each in model.parameters())


def test_a_global_module(make_spec, executor):
    y = mapped(call_global_model, make_spec())
    assert_computes(y, directly(GLOBAL_MODEL), executor=executor)
    assert GLOBAL_MODEL.training


def test_the_callers_module_is_untouched_even_meanwhile(make_spec):
    model, seen = network(), set()
    watch = {"original": lambda: (model.training, model[0].weight.data_ptr())}.get

    def hook(module, inputs):
        seen.add((watch("original")(), module.training, module[0].weight.data_ptr()))

    model.register_forward_pre_hook(hook)
    mapped(model, make_spec()).compute()
    address = model[0].weight.data_ptr()
    assert seen == {((True, address), False, address)}


def test_state_that_a_module_writes_is_each_threads_own(make_spec):
    together = threading.Barrier(2, timeout=60)

    class Scribbler(nn.Module):
        def __init__(self):
            super().__init__()
            self.scratch = nn.Buffer(torch.zeros(11, 8))
            self.table = nn.Embedding(4, 4, max_norm=0.01)
            self.shapes = []

        def forward(self, x):
            self.table(torch.arange(4))
            self.shapes.append(x.shape)
            self.last = self.scratch.copy_(x)
            together.wait()
            return self.scratch

    model = Scribbler()
    state = copy.deepcopy(model.state_dict())
    assert_computes(mapped(model, make_spec(), rows=11), ROWS, max_workers=2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.shapes == [] and not hasattr(model, "last")


def test_a_module_that_merges_its_weights_in_eval(make_spec):
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 0 if mode else 1
            return super().train(mode)

    model = Merging(8, 8)
    before = model.weight.clone()
    assert_computes(mapped(model, make_spec()), directly(model))
    assert torch.equal(model.weight, before)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["weight_norm", "parametrized", "lstm", "tied"])
def test_modules_with_derived_weights(make_spec, executor, kind):
    model = nn.LSTM(8, 8, batch_first=True) if kind == "lstm" else network(hidden=8)
    if kind == "weight_norm":
        nn.utils.weight_norm(model[0])
    elif kind == "parametrized":
        nn.utils.parametrizations.spectral_norm(model[0])
    elif kind == "tied":
        model[3].weight = model[0].weight

    def function(x):
        return model(x[:, None])[0][:, 0] if kind == "lstm" else model(x)

    result = np.asarray(mapped(function, make_spec()).compute(executor=executor))
    model.eval()
    np.testing.assert_allclose(result, function(torch.tensor(ROWS)).detach(), atol=1e-5)


def test_changes_between_computations_are_seen(make_spec, executor):
    model = nn.Sequential(nn.Linear(8, 1000), nn.LeakyReLU(), nn.Linear(1000, 8))
    y = mapped(model, make_spec())
    changes = [
        lambda: None,
        lambda: model[0].weight.detach().mul_(2),
        lambda: model[0].bias.data.add_(1),
        lambda: setattr(model[2].bias, "data", torch.ones(8)),
        lambda: model[0].load_state_dict(nn.Linear(8, 1000).state_dict()),
        lambda: setattr(model[1], "negative_slope", 0.5),
        lambda: model.__setitem__(1, nn.Tanh()),
        lambda: model.register_forward_hook(lambda module, inputs, output: -output),
    ]
    for change in changes:
        change()
        assert_computes(y, directly(model), executor=executor)


def test_weights_travel_once_and_are_removed(make_spec, tmp_path, mocker):
    model, executor = network(hidden=10_000), PicklingExecutor()
    reads = mocker.spy(shipping, "_read")
    y = mapped(model, make_spec(), rows=2)
    twice = cubed.map_blocks(tensor_function(model), y - cubed.mean(y, axis=0), dtype="f4")
    once = directly(model)
    assert_computes(twice, directly(model, once - once.mean(0)), executor=executor)
    assert max(executor.sizes) < 100_000 < model[0].weight.nbytes
    paths = [getattr(call.args[0].source, "path", "") for call in reads.call_args_list]
    assert sum(path.startswith("model-") for path in paths) == 1
    assert not list(tmp_path.rglob("model-*"))


@pytest.mark.parametrize(
    ("pattern", "harm", "message"),
    [
        ("model-*/zarr.json", lambda path: path.unlink(), "work_dir that the client and all"),
        ("model-*/c/0", lambda path: path.write_bytes(path.read_bytes()[::-1]), "not those"),
        ("model-*/c/0", lambda path: path.unlink(), "not those"),
    ],
)
def test_weights_that_a_worker_cannot_trust(make_spec, tmp_path, pattern, harm, message):
    executor = PicklingExecutor(lambda: [harm(path) for path in tmp_path.rglob(pattern)])
    with pytest.raises(OSError, match=message):
        mapped(network(hidden=1000), make_spec()).compute(executor=executor)


def through_xarray(function, x):
    labelled = xarray.DataArray(x, dims=("a", "b"))
    return xarray.apply_ufunc(function, labelled, dask="parallelized", output_dtypes=["f4"]).data


@pytest.mark.parametrize(
    "apply",
    [
        lambda f, x: cubed.map_blocks(f, x, dtype="f4"),
        lambda f, x: cubed.map_blocks(lambda a, block_id: f(a) + f(a), x, dtype="f4"),
        lambda f, x: cubed.map_overlap(f, x, dtype="f4", chunks=x.chunks, depth=0, boundary=0),
        lambda f, x: cubed.apply_gufunc(f, "(i)->(i)", x, output_dtypes="f4") + 1,
        lambda f, x: cubed.apply_gufunc(f, "(i)->(i)", x, output_dtypes="f", vectorize=True),
        lambda f, x: cubed.map_blocks(tensor_function(lambda a: f(a)), x, dtype="f4"),
        through_xarray,
    ],
)
def test_weights_count_toward_the_memory_bound(make_spec, apply):
    def projected(model, **options):
        x = cubed.from_array(ROWS, chunks=(6, 8), spec=make_spec(**options))
        return cubed.plan(apply(tensor_function(model), x))

    model = nn.Linear(1000, 1000, bias=False)
    extra = projected(model).max_projected_mem - projected(nn.ReLU()).max_projected_mem
    assert extra == pytest.approx(4_000_000, rel=0.01)
    with pytest.raises(ValueError, match="exceeds allowed_mem"):
        projected(model, allowed_mem="3MB").validate()
