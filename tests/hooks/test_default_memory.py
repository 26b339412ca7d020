"""A Spec needs no argument but `array_namespace`."""

import pickle
import resource

import cubed
import pytest
from cubed.runtime.create import create_executor
from cubed.runtime.types import DagExecutor

import torchcubed
from tests.support import run_python
from torchcubed.devices import limits
from torchcubed.runtime import budget, executors

GB = 10**9


def spec_with(**options):
    return cubed.Spec(array_namespace=torchcubed, **options)


class Elsewhere(DagExecutor):
    name = "elsewhere"


@pytest.fixture
def machine(monkeypatch):
    """Eight cores and 16 GB."""
    monkeypatch.setattr(limits, "total_memory", lambda: 16 * GB)
    monkeypatch.setattr(budget, "core_count", lambda: 8)


def test_arrays_of_two_such_specs_combine():
    first, second = spec_with(), pickle.loads(pickle.dumps(spec_with()))
    assert first == second
    total = cubed.ones((200, 200), chunks=50, spec=first) + cubed.ones(200, spec=second)
    assert float(total.mean().compute()) == 2


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, GB),
        ({"allowed_mem": None}, GB),
        ({"allowed_mem": "auto"}, GB),
        ({"reserved_mem": "200MB"}, GB),
        ({"executor_options": {"max_workers": "2"}}, 4 * GB),
        ({"executor_name": "single-threaded"}, 8 * GB),
        ({"executor": create_executor("processes", {"max_workers": 4})}, 2 * GB),
        ({"executor_name": "lithops"}, 2 * GB),
        ({"executor": Elsewhere()}, 2 * GB),
        ({"allowed_mem": "300MB"}, 300_000_000),
        ({"allowed_mem": 0}, 0),
    ],
)
def test_half_of_the_memory_is_divided_among_the_workers(machine, options, allowed):
    assert spec_with(**options).allowed_mem == allowed


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_ulimit(machine, monkeypatch, kind):
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(
        resource, "getrlimit", lambda asked: (8 * GB if asked == kind else unlimited, unlimited)
    )
    assert spec_with().allowed_mem == GB // 2


def test_little_memory_for_many_cores_gives_fewer_workers(machine, monkeypatch):
    monkeypatch.setattr(limits, "total_memory", lambda: GB // 2)
    spec = spec_with()
    assert spec.allowed_mem == GB // 8
    assert executors.local_workers(create_executor("threads"), {}, spec) == 2
    with pytest.raises(ValueError, match="give a larger allowed_mem"):
        spec_with(reserved_mem="1GB")


def test_compute_may_name_more_workers():
    x = cubed.arange(8, chunks=2, spec=spec_with(executor_options={"max_workers": 1}))
    assert int(x.sum().compute(max_workers=16)) == 28


def test_cubeds_configuration():
    with cubed.config.set({"spec.array_namespace": "torchcubed"}):
        assert cubed.ones(3).spec == spec_with()
        with cubed.config.set({"spec.allowed_mem": "2GB"}):
            assert cubed.ones(3).spec == spec_with(allowed_mem="2GB", reserved_mem="100MB")
        assert cubed.ones(3).spec == spec_with()
    assert cubed.ones(3).spec == cubed.Spec(allowed_mem="2GB", reserved_mem="100MB")


def test_a_file_and_the_environment(tmp_path):
    (tmp_path / "cubed.yaml").write_text("spec:\n  array_namespace: torchcubed\n")
    code = """
        import os, cubed, torchcubed
        assert cubed.ones(3).spec == cubed.Spec(array_namespace=torchcubed)
        os.environ["CUBED_SPEC__ALLOWED_MEM"] = "2GB"
        cubed.config.refresh()
        assert cubed.ones(3).spec.allowed_mem == 2 * 10**9
    """
    run_python(code, CUBED_CONFIG=tmp_path / "cubed.yaml")


def test_an_array_that_is_made_with_no_spec():
    assert torchcubed.lazy.ones(3).spec == spec_with()
