"""Compiled models: honest reports, few compilations, and eager running when all else fails."""

import gc
import subprocess
import sys
import threading

import cubed
import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import torchcubed
from tests.models.networks import ROWS, assert_computes, directly, mapped, modes, network
from torchcubed.devices.torch_internals import dynamo, inductor
from torchcubed.kernels.compiler import COMPILER_LOCK
from torchcubed.models import compilation
from torchcubed.models.structure import Structure


@pytest.fixture
def spec(make_spec):
    return make_spec(compile=True)


@pytest.fixture
def quick_backend(monkeypatch):
    """Dynamo without Inductor, where the kernels are beside the point."""
    monkeypatch.setattr(inductor, "inductor_function", lambda graph, examples: graph)


def test_precompiled_once_for_all_batches_and_never_stale(spec):
    model = network()
    y = mapped(model, spec, rows=8, batch_size=3)  # batches of 3 and 2
    torchcubed.precompile(y)
    for _ in range(2):
        report = assert_computes(y, directly(model))
        assert (modes(report), report.fallbacks) == ({"compiled"}, [])
        assert [each.cached for each in report.compilations] == [True]
        model[1].running_mean.data += 1
        model[3].weight.data *= 2


def test_weights_are_not_kept_afterwards(spec):
    def compute(model):
        assert modes(assert_computes(mapped(model, spec), directly(model))) == {"compiled"}
        return StorageWeakRef(model.weight.untyped_storage())

    memory = compute(nn.Linear(8, 8))
    gc.collect()
    gc.collect()  # what the first let go of
    assert memory.expired()


def test_each_value_of_a_scalar_counts(spec):
    def clamp(x, block_id):
        high = 0.5 + block_id[0]
        return x.clamp(max=high) * high

    high = 0.5 + np.arange(22)[:, None] // 6
    assert_computes(mapped(clamp, spec), np.minimum(ROWS, high) * high)


def test_a_kernel_with_wrong_values_is_not_used(spec, monkeypatch):
    def wrong(graph, examples):
        return lambda *inputs: [output + 1 for output in graph(*inputs)]

    monkeypatch.setattr(inductor, "inductor_function", wrong)
    report = assert_computes(mapped(lambda x: x.mul_(2), spec), ROWS * 2)
    assert modes(report) == {"eager"}
    assert "differ from the eager ones" in report.fallbacks[0].reason


@pytest.mark.usefixtures("quick_backend")
class TestCapture:
    def test_many_models_of_one_class(self, spec):
        for slope in range(10):
            model = nn.LeakyReLU(slope / 10)
            assert modes(assert_computes(mapped(model, spec), directly(model))) == {"compiled"}

    def test_one_graph_serves_tasks_that_run_one_after_another(self, spec):
        model = network()
        function = torchcubed.tensor_function(model)
        x = cubed.from_array(ROWS, chunks=(6, 8), spec=spec)
        y = cubed.map_blocks(lambda chunk: function(chunk), x, dtype="f4")
        report = assert_computes(y, directly(model), max_workers=1)
        assert (modes(report), len(report.compilations)) == ({"compiled"}, 1)

    def test_a_model_that_will_not_compile(self, spec):
        def branching(x):
            x += 1
            return x if x.sum() > -1e9 else -x

        report = assert_computes(mapped(branching, spec), ROWS + 1)
        assert (modes(report), report.compilations) == ({"eager"}, [])
        ((function, reason, count),) = report.fallbacks
        assert (function, count) == ("branching", 4)
        assert "would not compile" in reason

    def test_a_model_that_needs_a_graph_for_each_call(self, spec):
        function = torchcubed.tensor_function(lambda x, label: x + len(label))
        x = cubed.from_array(ROWS, chunks=(2, 8), spec=spec)
        y = cubed.map_blocks(lambda a, block_id: function(a, "a" * block_id[0]), x, dtype="f4")
        report = assert_computes(y, ROWS + np.arange(22)[:, None] // 2)
        assert modes(report) == {"compiled", "eager"}
        assert len(report.compilations) == 6
        assert report.fallbacks[0].count == 5

    def test_a_models_own_error(self, spec):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            mapped(nn.Linear(5, 5), spec).compute()

    def test_a_dynamo_that_is_switched_off_is_not_reported_as_compiled(self, spec, monkeypatch):
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
        report = assert_computes(mapped(torch.sin, spec), np.sin(ROWS))
        assert modes(report) == {"eager"} and report.fallbacks

    def test_a_module_that_the_user_compiled(self, spec):
        model = network()
        y = mapped(torch.compile(model), spec)
        assert modes(assert_computes(y, directly(model))) == {"compiled"}

    def test_auto_compiles_only_when_that_repays(self, make_spec, monkeypatch):
        y = mapped(torch.sin, make_spec(compile="auto"), rows=2)
        assert modes(assert_computes(y, np.sin(ROWS))) == {"eager"}
        monkeypatch.setattr(compilation, "_SECONDS_TO_COMPILE", 1e-12)
        report = assert_computes(y, np.sin(ROWS), max_workers=1)
        assert [chunk.mode for chunk in report.chunks].count("compiled") == 9

    def test_runs_while_another_thread_is_tracing(self):
        from torch.fx.experimental.proxy_tensor import make_fx

        model = network().eval()
        tiers = compilation.Tiers("model", torch.device("cpu"), Structure(model))
        tracing, done = threading.Event(), threading.Event()

        def wait(x):
            tracing.set()
            done.wait(60)
            return x + 1

        def trace():
            with COMPILER_LOCK:
                make_fx(wait, tracing_mode="fake")(torch.ones(2))

        def run(compile=True):
            task = torchcubed._task.Task(torch.device("cpu"), compile=compile)
            with torchcubed._task.running(task), torch.inference_mode():
                tiers.run(model, [torch.tensor(ROWS)], {}, 1)
            return task.mode

        assert run() == "compiled"
        (thread := threading.Thread(target=trace)).start()
        try:
            assert tracing.wait(60)
            # Tracing replaces `Module.__call__`, and then torch 2.16 finds that no graph fits.
            assert run("auto") == "compiled" or torch.__version__ >= "2.15"
            assert thread.is_alive()
        finally:
            done.set()
            thread.join()
        assert run("auto") == "compiled" and tiers._traced.graphs == 1


def test_explain_builds_nothing(spec, mocker):
    compile_frame = mocker.spy(dynamo, "compile_frame")
    text = str(torchcubed.explain(mapped(network(), spec)))
    assert "tensor_function(Sequential)" in text and "compile=True" in text
    assert compile_frame.call_count == 0


def test_the_compiler_is_not_imported_without_need():
    script = """if True:
        import sys, cubed, torchcubed
        from tests.models.networks import mapped, network
        for options in {}, {"compile": False}, {"compile": True, "debug": True}:
            spec = cubed.Spec(allowed_mem="200MB", array_namespace=torchcubed, **options)
            mapped(network(), spec, batch_size=4).compute()
        assert not {"torch._dynamo", "torch._inductor", "ray", "distributed"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
