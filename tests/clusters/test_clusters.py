"""The same programs on real Ray and Dask clusters, each of two worker processes."""

import multiprocessing
import os
import signal
import time
import uuid
from dataclasses import replace

import cubed
import numpy as np
import pytest
import s3fs
import torch
import xarray as xr
import zarr
from cubed.runtime.create import create_executor
from torch import nn

import torchcubed
from benchmarks.field_jobs import prepare
from benchmarks.field_programs import PROGRAMS
from benchmarks.workloads import TINY
from tests.clusters.servers import dask_cluster, ray_cluster, s3_bucket
from tests.models.networks import ROWS, assert_computes, directly, mapped, modes, network
from tests.support import LONG, random

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as url:
        yield url


@pytest.fixture(scope="module", params=["ray", "dask"])
def executor(request, bucket):
    is_ray = request.param == "ray"
    # Ray takes our word for the GPUs.
    with ray_cluster(workers=2, gpus=2) if is_ray else dask_cluster(workers=2) as executor:
        yield executor


@pytest.fixture
def spec(make_spec, executor):
    return make_spec(executor=executor)


def rows(spec):
    return cubed.from_array(ROWS, chunks=(2, 8), spec=spec)


def test_tasks_run_in_two_workers_and_report_back(spec, tmp_path):
    (folder := tmp_path / "workers").mkdir()

    def meet(chunk):
        assert isinstance(chunk, torchcubed.Array)
        (folder / str(os.getpid())).touch()
        deadline = time.monotonic() + 120
        while len(os.listdir(folder)) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return chunk

    x = cubed.map_blocks(meet, rows(spec), dtype="f4")
    y = x - cubed.mean(x, axis=0)
    report = assert_computes(y, ROWS - ROWS.mean(0))
    assert len({*os.listdir(folder)} - {str(os.getpid())}) >= 2
    produced = [chunk for chunk in report.chunks if chunk.array == y.name]
    assert sorted(chunk.coords for chunk in produced) == [(i, 0) for i in range(11)]
    assert {(chunk.device, chunk.mode) for chunk in produced} == {("cpu", "eager")}


def test_weights_reach_each_worker_once_and_are_never_stale(spec, tmp_path):
    (folder := tmp_path / "arrivals").mkdir()

    class Noted(nn.Sequential):
        def __setstate__(self, state):
            (folder / f"{os.getpid()}.{uuid.uuid4()}").touch()
            super().__setstate__(state)

    model = Noted(*network(hidden=1000))
    y = mapped(model, spec, rows=2)
    assert_computes(y, directly(nn.Sequential(*model)))
    arrivals = [path.stem for path in folder.iterdir()]
    assert arrivals and len(arrivals) == len(set(arrivals))
    model[3].bias.data += 1
    assert_computes(y, directly(nn.Sequential(*model)))
    assert model.training and not list(tmp_path.rglob("model-*"))


def test_workers_compile_once_and_use_precompiled_kernels(make_spec, executor):
    x = rows(make_spec(executor=executor, compile=True))
    mine, theirs = (cubed.sin, cubed.cos) if executor.name == "ray" else (cubed.tanh, cubed.atan)
    on_numpy = {each: getattr(np, each.__name__) for each in (mine, theirs)}

    torchcubed.precompile(y := mine(x) * x)
    report = assert_computes(y, on_numpy[mine](ROWS) * ROWS)
    assert modes(report) == {"compiled"}
    assert [each.cached for each in report.compilations] in ([True], [True, True])

    report = assert_computes(theirs(x) * x, on_numpy[theirs](ROWS) * ROWS)
    assert modes(report) == {"compiled"}
    assert sorted(each.cached for each in report.compilations) in ([False], [False, True])

    model = nn.Linear(8, 8)
    torchcubed.precompile(y := cubed.map_blocks(torchcubed.tensor_function(model), x, dtype="f4"))
    report = assert_computes(y, directly(model))
    assert modes(report) == {"compiled"}
    assert [each.cached for each in report.compilations] in ([True], [True, True])


def test_an_object_store_as_input_output_and_work_dir(bucket, executor):
    assert_runs_in_store(f"{bucket}/{executor.name}", executor)


def test_an_object_store_on_threads(bucket):
    assert_runs_in_store(f"{bucket}/threads", create_executor("threads"))


@pytest.mark.parametrize("executor", ["dask"], indirect=True)
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_dataset_in_an_object_store_is_appended_to_updated_and_replaced(bucket, executor):
    url = f"{bucket}/updated"
    spec = cubed.Spec(
        f"{url}-work", allowed_mem="500MB", array_namespace=torchcubed, executor=executor
    )
    ours = {"from_array_kwargs": {"spec": spec}}
    part = xr.Dataset({"a": ("t", [1.0, 2, 3])}).chunk(2, **ours)
    part.to_zarr(url)
    part.to_zarr(url, append_dim="t")
    for mode in ("r+", "w"):
        (xr.open_zarr(url, **ours) * 2).to_zarr(url, mode=mode)
    assert xr.open_zarr(url, chunks=None).a.values.tolist() == [4, 8, 12] * 2
    keys = s3fs.S3FileSystem(skip_instance_cache=True).find(bucket)
    assert not [key for key in keys if ".torchcubed" in key or "staged-" in key]


def assert_runs_in_store(url, executor):
    zarr.create_array(f"{url}/in", data=ROWS, chunks=(6, 8))
    spec = cubed.Spec(
        f"{url}/work", allowed_mem="500MB", array_namespace=torchcubed, executor=executor
    )
    model = network(hidden=1000)
    x = cubed.from_zarr(f"{url}/in", spec=spec)
    y = cubed.map_blocks(torchcubed.tensor_function(model), x - cubed.mean(x, axis=0), dtype="f4")
    cubed.to_zarr(y, f"{url}/out")
    expected = directly(model, ROWS - ROWS.mean(0))
    np.testing.assert_allclose(zarr.open_array(f"{url}/out")[...], expected, atol=1e-5)
    total = torchcubed.persist(cubed.sum(y, axis=0))
    assert_computes(total, expected.sum(0))
    kept = s3fs.S3FileSystem(skip_instance_cache=True).find(f"{url}/work")
    assert kept and not [name for name in kept if "model-" in name]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the workers have CUDA")
def test_a_worker_that_lacks_the_device(make_spec, executor, tmp_path):
    x = rows(make_spec(executor=executor, device="cuda"))
    with pytest.raises(ValueError, match=r"device 'cuda(:\d)?' is not available"):
        cubed.to_zarr(x + 1, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("executor", ["ray"], indirect=True)
def test_ray_tasks_ask_for_a_gpu_only_where_they_may_use_one(make_spec, executor):
    def given(chunk):
        import ray

        share = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
        return np.broadcast_to([share, os.getpid()] * 4, chunk.shape)

    x = cubed.map_blocks(given, rows(make_spec(executor=executor)), dtype="f8")
    result = np.asarray(x.compute())
    assert set(result[:, 0]) == {1}
    assert len(set(result[:, 1])) <= 2  # Ray's habit is a new worker for each task with a GPU
    assert set(np.asarray(x.compute(num_gpus=0.5))[:, 0]) == {0.5}
    on_cpu = cubed.map_blocks(given, x.to_device("cpu"), dtype="f8")
    assert set(np.asarray(on_cpu.compute())[:, 0]) == {0}
    with pytest.raises(ValueError, match="from 0 to 1"):
        x.compute(num_gpus=2)


@pytest.fixture(scope="module")
def field_jobs(bucket, tmp_path_factory):
    folder = tmp_path_factory.mktemp("field")
    jobs = {name: prepare(program, "float32", TINY, folder) for name, program in PROGRAMS.items()}
    (source,) = {job.source for job in jobs.values()}
    s3fs.S3FileSystem().put(str(source), f"{bucket}/{source.name}", recursive=True)
    return jobs


@pytest.mark.parametrize("name", PROGRAMS)
def test_field_job(name, field_jobs, bucket, executor):
    assert_job_is_right(field_jobs[name], bucket, executor)


@pytest.mark.parametrize("name", PROGRAMS)
def test_field_job_in_processes(name, field_jobs, bucket):
    # Spawned workers would import all this again for each job.
    multiprocessing.set_forkserver_preload(["torchcubed", "xarray", "flox.xarray", "s3fs"])
    executor = create_executor("processes", {"use_processes": "forkserver", "max_workers": 2})
    assert_job_is_right(field_jobs[name], bucket, executor)


def assert_job_is_right(job, bucket, executor):
    """Its input, its output and its work directory are all in the bucket."""
    url = f"{bucket}/{executor.name}-{job.program.name}"
    stores = {job.source: f"{bucket}/{job.source.name}", job.output: f"{url}/output"}
    spec = cubed.Spec(
        f"{url}/work", allowed_mem="500MB", array_namespace=torchcubed, executor=executor
    )
    with torchcubed.Report() as report:
        replace(job, store=stores.get).run(
            chunks={}, chunked_array_type="cubed", from_array_kwargs={"spec": spec}
        )
    assert report.chunks
    job.reset()
    s3fs.S3FileSystem(skip_instance_cache=True).get(f"{url}/output", str(job.output), True)
    job.check()


def test_large_steps(spec, tmp_path):
    first, second = random(50_000), random(50_000, seed=1)
    x, y = (cubed.from_array(each, chunks=10_000, spec=spec) for each in (first, second))
    assert_computes((x - cubed.mean(x)) * y, (first - first.mean()) * second)
    assert not list(tmp_path.rglob("step-*"))


def test_small_tasks_are_reported_one_by_one(spec):
    y = cubed.arange(700, chunks=1, spec=spec) * 2
    report = assert_computes(y, np.arange(700) * 2)
    assert sorted(chunk.coords for chunk in report.chunks) == [(i,) for i in range(700)]


def test_a_failure_is_retried_and_then_stops_the_job(spec, tmp_path):
    (folder := tmp_path / "calls").mkdir()

    def failing(chunk):
        (folder / f"{int(chunk[0])}.{uuid.uuid4()}").touch()
        time.sleep(0.1)
        raise ValueError("negative pressure")

    y = cubed.map_blocks(failing, cubed.arange(60, chunks=1, spec=spec), dtype="i8")
    with pytest.raises(ValueError, match="negative pressure"):
        y.compute(retries=0)
    assert_computes(rows(spec) + 1, ROWS + 1)  # behind whatever was left in the queues
    assert len({path.stem for path in folder.iterdir()}) < 40

    def failing_once(chunk):
        if not (marker := tmp_path / "failed").exists():
            marker.touch()
            raise OSError("try again")
        return chunk

    assert_computes(cubed.map_blocks(failing_once, rows(spec), dtype="f4"), ROWS)
    with pytest.raises(TypeError, match="has no option 'max_workers'"):
        y.compute(max_workers=2)


def test_a_straggler_gets_a_backup(spec, tmp_path):
    def stuck_once(chunk, block_id):
        if block_id[0] == 10 and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            deadline = time.monotonic() + 60
            while not (tmp_path / "backup").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        elif block_id[0] == 10:
            (tmp_path / "backup").touch()
        return chunk

    y = cubed.map_blocks(stuck_once, rows(spec), dtype="f4")
    assert len(assert_computes(y, ROWS, use_backups=True).chunks) == 11
    assert (tmp_path / "backup").exists()


@pytest.mark.skipif(not LONG, reason="it writes 100,000 files: set TORCHCUBED_LONG_TESTS=1")
@pytest.mark.parametrize("executor", ["dask"], indirect=True)
def test_a_hundred_thousand_chunks(spec, tmp_path):
    size = 400_000
    cubed.to_zarr(cubed.arange(size, chunks=4, spec=spec) * 2 + 1, tmp_path / "odd")
    x = cubed.from_zarr(tmp_path / "odd", spec=spec)
    assert x.npartitions == 100_000
    total, wrong = cubed.sum(x), x != cubed.arange(1, 2 * size, 2, chunks=4, spec=spec)
    assert list(map(int, cubed.compute(total, cubed.any(wrong)))) == [size**2, 0]


def test_a_worker_that_is_killed_mid_job(spec, tmp_path):
    marker, client, model = tmp_path / "killed", os.getpid(), network(hidden=1000)

    def die_once(x, block_id):
        if block_id[0] == 5 and os.getpid() != client and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return model(x)

    y = mapped(die_once, spec, rows=2)
    report = assert_computes(y, directly(model))
    assert marker.exists()
    assert sorted(chunk.coords for chunk in report.chunks) == [(i, 0) for i in range(11)]


@pytest.mark.parametrize("ending", ["backup", "failure"])
def test_no_task_writes_after_its_computation(spec, tmp_path, ending):
    def stuck_once(chunk, block_id):
        is_stuck = block_id[0] == (10 if ending == "backup" else 0)
        if is_stuck and not (tmp_path / "stuck").exists():
            (tmp_path / "stuck").touch()
            wait_for(tmp_path / "returned")
        elif ending == "failure":
            wait_for(tmp_path / "stuck")
            raise ValueError("negative pressure")
        return chunk

    def wait_for(path):
        deadline = time.monotonic() + 60
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    target = zarr.create_array(tmp_path / "out", shape=ROWS.shape, chunks=(2, 8), dtype="f4")
    y = cubed.map_blocks(stuck_once, rows(spec), dtype="f4")
    if ending == "backup":
        cubed.store(y, target, use_backups=True)
    else:
        with pytest.raises(ValueError, match="negative pressure"):
            cubed.store(y, target, retries=0, batch_size=2)
    target[...] = 7
    (tmp_path / "returned").touch()
    time.sleep(1)  # in which the stuck task would write
    assert_computes(rows(spec) + 1, ROWS + 1)
    assert (target[...] == 7).all()
