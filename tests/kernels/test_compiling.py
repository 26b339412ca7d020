import itertools
import os
import time
import warnings
from contextlib import suppress

import cubed
import cubed.array_api as xp
import numpy as np
import psutil
import pytest
import torch

import torchcubed
from tests.support import random, run_python
from torchcubed.kernels import build_queue, inductor_module, kernel_table, tiers


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHCUBED_CACHE_DIR", str(tmp_path / "kernels"))
    kernel_table._entry.cache_clear()
    yield
    kernel_table._entry.cache_clear()


def computed(array):
    with torchcubed.Report() as report:
        return np.asarray(array.compute()), report


def test_a_chain_is_one_kernel_that_really_runs(make_spec, monkeypatch):
    data, bind, launches = random((6, 40)), inductor_module._bind, []

    def counting_bind(*arguments):
        kernel = bind(*arguments)
        return lambda *values: (launches.append(None), kernel(*values))

    monkeypatch.setattr(inductor_module, "_bind", counting_bind)
    x = cubed.from_array(
        data, chunks=(2, 40), spec=make_spec(compile=True, executor_name="single-threaded")
    )
    y = xp.tanh(x * 3 + 1) / (xp.exp(x) + 2)
    assert len(computed(y)[1].compilations) == 1
    launches.clear()
    with torch.profiler.profile() as profile:
        result, report = computed(y)
    assert len(launches) == 3 and {chunk.mode for chunk in report.chunks} == {"compiled"}
    assert not {"aten::tanh", "aten::exp", "aten::mul"} & {event.name for event in profile.events()}
    np.testing.assert_allclose(result, np.tanh(data * 3 + 1) / (np.exp(data) + 2), rtol=1e-5)


def test_ragged_edges_and_new_scalars_need_few_kernels(make_spec):
    data = random((91, 41, 33))
    x = cubed.from_array(data, chunks=(10, 20, 16), spec=make_spec(compile=True))
    for run, (a, b) in enumerate([(2.0, 0.5), (2.0, 0.5), (3.5, 3.5), (1.0, 0.0)]):
        result, report = computed(xp.mean(xp.sin(x * a) + b, axis=0))
        np.testing.assert_allclose(result, (np.sin(data * a) + b).mean(0), rtol=1e-5, atol=1e-6)
        assert report.fallbacks == [] and {chunk.mode for chunk in report.chunks} == {"compiled"}
        assert 0 < len(report.compilations) <= 8 if run == 0 else report.compilations == []


def test_one_kernel_is_right_for_every_size_stride_and_broadcast(make_spec):
    def function(a, b):
        return np.sum(a[:, 1:] * b[:, 1:] + a[:, :-1], axis=0, keepdims=True)

    spec, sizes = make_spec(compile=True), [(40, 33), (1, 33), (40, 2), (3, 300), (1, 2), (17, 17)]
    for (rows, columns), broadcast in itertools.product(sizes, [False, True]):
        a, b = random((rows, columns), "f8"), random((1 if broadcast else rows, columns), "f8", 1)
        arrays = [xp.asarray(each, spec=spec) for each in (a, b)]
        y = cubed.map_blocks(function, *arrays, dtype="f8", chunks=(1, columns - 1))
        np.testing.assert_allclose(y.compute(), function(a, b), rtol=1e-12)


@pytest.mark.parametrize("step", [lambda x: x * x, lambda x: 2.5 * x * (1 - x)])
@pytest.mark.slow
def test_a_long_loop_that_reuses_its_state_is_a_few_small_kernels(make_spec, step):
    def iterate(chunk):
        for _ in range(600):
            chunk = step(chunk)
        return chunk

    data = np.array([0.25, 0.5, 1.0])
    y = cubed.map_blocks(iterate, xp.asarray(data, spec=make_spec(compile=True)), dtype="f8")
    result, report = computed(y)
    np.testing.assert_allclose(result, iterate(data))
    assert len(report.compilations) <= 4 and report.chunks[0].mode == "compiled"


def test_a_graph_that_only_passes_bits_on(make_spec):
    x = xp.asarray(np.array([[1, 2**63]], "uint64"), spec=make_spec(compile=True))
    assert computed(xp.astype(x, xp.int64))[0].tolist() == [[1, -(2**63)]]
    assert computed(+x.T)[0].tolist() == [[1], [2**63]]


def let_the_builder_finish():
    if builder := build_queue._builder:
        builder.communicate(timeout=300)  # the end of its input tells it to leave when it is done
        build_queue._stop()


def test_auto_compiles_a_job_that_comes_back_at_low_priority(make_spec, monkeypatch):
    monkeypatch.setattr(tiers, "_SECONDS_OF_REPEATED_WORK", 1e-9)
    spec = make_spec(compile="auto", executor_name="single-threaded")
    y = xp.cos(cubed.from_array(np.arange(40.0), chunks=20, spec=spec)) * 2
    computed(y)
    assert not build_queue.is_running()
    assert {chunk.mode for chunk in computed(y)[1].chunks} == {"eager"}
    builder, lowered = psutil.Process(build_queue._builder.pid), min(os.nice(0) + 10, 19)
    while builder.nice() != lowered:
        assert build_queue.is_running()
        time.sleep(0.01)
    let_the_builder_finish()
    kernel_table._entry.cache_clear()
    result, report = computed(y)
    assert {chunk.mode for chunk in report.chunks} == {"compiled"}
    np.testing.assert_allclose(result, np.cos(np.arange(40.0)) * 2)


def test_a_script_orders_a_kernel_only_when_its_runs_have_paid_for_one(make_spec, monkeypatch):
    orders, ordering_runs = [], []
    monkeypatch.setattr(build_queue, "place", orders.append)
    monkeypatch.setattr(tiers, "_unseen_seconds", lambda *_: 3.0)  # what each run's graph takes
    y = xp.cos(cubed.from_array(np.arange(40.0), chunks=40, spec=make_spec(compile="auto")))
    for run in range(10):
        kernel_table._entry.cache_clear()  # as in a new process
        y.compute()
        ordering_runs += [run] * len(orders)
        orders.clear()
    assert ordering_runs == [4, 8]


def test_a_failed_compilation(make_spec, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    monkeypatch.setattr(tiers, "_SECONDS_OF_EAGER_WORK", -1)
    monkeypatch.setattr(tiers, "_warned", False)
    x = cubed.from_array(np.arange(40.0), chunks=20, spec=make_spec(compile="auto"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            computed(x * 2)
            result, report = computed(x + 1)
            let_the_builder_finish()
            kernel_table._entry.cache_clear()
    assert sum("could not compile" in str(warning.message) for warning in caught) == 1
    assert result.tolist() == list(range(1, 41))
    assert {chunk.mode for chunk in report.chunks} == {"eager"}
    assert "apt install g++" in report.fallbacks[0].reason


@pytest.mark.parametrize("leave", ["os._exit", "sys.exit"])
def test_the_builder_ends_with_its_parent_which_never_waits_for_it(leave, tmp_path):
    code = f"""
        import os, sys, cubed, torchcubed
        from torchcubed.kernels import build_queue, tiers
        tiers._SECONDS_OF_EAGER_WORK = -1
        for compile in (False, "auto"):
            spec = cubed.Spec(allowed_mem="1GB", array_namespace=torchcubed, compile=compile)
            cubed.exp(cubed.arange(4.0, spec=spec)).compute()
            print(build_queue._builder and build_queue._builder.pid, flush=True)
        build_queue._builder.wait = lambda *_: os._exit(1)
        {leave}(0)
    """
    none, builder = run_python(code, TORCHCUBED_CACHE_DIR=tmp_path).split()
    assert none == "None"
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(builder))
        psutil.wait_procs([process], timeout=10)
        assert process.status() == psutil.STATUS_ZOMBIE
    assert not list(tmp_path.glob("*/*.zip"))


@pytest.mark.slow
def test_with_no_cpp_compiler(tmp_path):
    code = """
        import cubed, torchcubed
        for compile in ("auto", True):
            spec = cubed.Spec(allowed_mem="1GB", array_namespace=torchcubed, compile=compile)
            try:
                print(float(cubed.sum(cubed.arange(4.0, spec=spec) + 1).compute()))
            except RuntimeError as error:
                print(error)
    """
    printed = run_python(code, CXX=tmp_path / "none", TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")
    assert printed.startswith("10.0\n") and "apt install g++" in printed


def test_without_compiling_nothing_is_imported_or_changed():
    code = """
        import sys, torch
        settings = lambda: (torch.get_num_threads(), torch.is_grad_enabled())
        before = settings()
        import cubed, torchcubed
        for executor in ("threads", "single-threaded"):
            spec = cubed.Spec(
                allowed_mem="1GB", array_namespace=torchcubed, compile=False, executor_name=executor
            )
            x = cubed.random.random((8, 8), chunks=3, spec=spec)
            y = cubed.std(cubed.exp(x @ x)[1:] - cubed.mean(x, axis=0))
            y.compute(), str(torchcubed.explain(y))
        assert settings() == before
        print(list({"torch._dynamo", "torch._inductor", "xarray", "ray"} & set(sys.modules)))
    """
    assert run_python(code).strip() == "[]"
