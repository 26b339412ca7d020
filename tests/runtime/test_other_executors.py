"""Executors that run a plan with a loop of their own."""

import importlib
import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import cloudpickle
import cubed
import pytest
import zarr
from cubed.runtime.pipeline import visit_nodes
from cubed.runtime.types import DagExecutor


@pytest.fixture
def beam():
    """Stands for Beam with a runner that returns before the job ends, as Dataflow does."""
    beam = MagicMock()
    beam.PTransform = type("PTransform", (), {"__rrshift__": lambda self, name: self})
    names = ["apache_beam", "apache_beam.runners", "apache_beam.runners.runner"]
    sys.modules.update(dict.fromkeys(names, beam))
    module = importlib.import_module("cubed.runtime.executors.beam")
    yield module.BeamExecutor(), beam.Pipeline.return_value.run.return_value
    for name in (*names, module.__name__):
        del sys.modules[name]


def test_a_beam_job_that_does_not_finish_raises(make_spec, tmp_path, beam):
    executor, job = beam
    x = cubed.arange(4, chunks=2, spec=make_spec(executor=executor))
    target = zarr.create_array(tmp_path / "a", shape=(4,), chunks=(2,), dtype="i8")
    job.state = "DONE"
    cubed.store(x, target)
    job.state = "CANCELLED"
    with pytest.raises(RuntimeError, match="ended as CANCELLED"):
        cubed.store(x, target)
    job.state, job.wait_until_finish.side_effect = "FAILED", OSError("the runner's own")
    with pytest.raises(OSError, match="the runner's own"):
        cubed.store(x, target)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("beam", {}), ("coiled", {}), ("mine", {}), ("lithops", {"use_backups": False})],
)
def test_backups_are_turned_off_where_there_are_any(
    make_spec, tmp_path, monkeypatch, kind, expected
):
    given = []

    class Recording(DagExecutor):
        name = kind

        def execute_dag(self, dag, callbacks=None, spec=None, compute_id=None, **options):
            given.append(options)

    # As with a work_dir in the cloud.
    monkeypatch.setattr("torchcubed.runtime.executors.use_backups_default", lambda spec: True)
    target = zarr.create_array(tmp_path / "a", shape=(4,), chunks=(2,), dtype="i8")
    cubed.store(cubed.arange(4, chunks=2, spec=make_spec(executor=Recording())), target)
    assert given == [expected]


@pytest.mark.parametrize("fails", [False, True])
def test_a_task_that_runs_on_after_a_failure_writes_nothing(make_spec, tmp_path, fails):
    tasks = []

    class Serverless(DagExecutor):
        name = "lithops"

        def execute_dag(self, dag, **options):
            for _, node in visit_nodes(dag):
                work = node["pipeline"]
                tasks.extend(
                    cloudpickle.dumps((work.function, n, work.config)) for n in work.mappable
                )
            if fails:
                raise RuntimeError("another task has failed")
            run_tasks()

    def run_tasks():
        for function, item, config in map(cloudpickle.loads, tasks):
            function(item, config=config)

    target = zarr.create_array(tmp_path / "a", shape=(4,), chunks=(2,), dtype="i8")
    x = cubed.ones(4, dtype="i8", chunks=2, spec=make_spec(executor=Serverless()))
    with pytest.raises(RuntimeError, match="another task") if fails else nullcontext():
        cubed.store(x, target)
    assert tasks
    run_tasks()
    assert target[:].tolist() == [not fails] * 4
