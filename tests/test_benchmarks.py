"""The benchmarks at a tiny scale: their values and their verdicts, never their times."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import zarr

import torchcubed
from benchmarks import (
    archives,
    comparison,
    field,
    field_jobs,
    inference,
    latency,
    leaks,
    memory,
    memory_families,
    slicing,
    speed,
    timing,
    training,
)
from benchmarks.__main__ import main
from benchmarks.field_programs import PROGRAMS
from benchmarks.jobs import WrongValues, prepare
from benchmarks.results import Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import TINY, WORKLOADS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")


@pytest.fixture
def job(folder):
    return prepare(WORKLOADS["quadratic-means"].scaled(TINY), "raw", folder)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(timing, "in_fresh_process", lambda call, *args, kernel_cache: call(*args))


def run_and_check(runner, job):
    job.reset()
    runner.run(job)
    job.check()


def test_the_standard_sizes_are_those_of_the_published_table():
    layouts = {name: workload.scaled(1).inputs[0] for name, workload in WORKLOADS.items()}
    sizes = {name: (layout.shape, layout.chunks) for name, layout in layouts.items()}
    assert sizes.pop("small-chunks") == ((4000, 4000), (100, 100))
    assert sizes.pop("matmul") == ((6000, 6000), (2000, 2000))
    assert set(sizes.values()) == {((400, 500, 500), (20, 500, 500))}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    ("runner", "codec"), [("cubed", "raw"), ("dask", "zstd"), ("eager", "raw"), ("eager", "zstd")]
)
def test_each_engine_writes_numpys_values(runner, workload, codec, folder):
    run_and_check(speed.RUNNERS[runner], prepare(WORKLOADS[workload].scaled(TINY), codec, folder))


@pytest.mark.parametrize("packing", field_jobs.PACKINGS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_fields_jobs_give_xarrays_answers_on_torch(program, packing, folder):
    job = field_jobs.prepare(PROGRAMS[program], packing, TINY, folder)
    with torchcubed.Report() as report:
        run_and_check(field.RUNNERS["eager"], job)
    assert report.chunks and not report.fallbacks


@pytest.mark.parametrize("program", archives.PROGRAMS)
def test_the_archives_jobs_give_xarrays_answers_on_torch(program, folder):
    with torchcubed.Report() as report:
        run_and_check(archives.RUNNERS["eager"], archives.prepare(program, TINY, folder))
    assert report.chunks and not report.fallbacks


def test_a_wrong_answer_to_a_job_of_the_field_is_found(folder):
    job = field_jobs.prepare(PROGRAMS["vorticity"], "float32", TINY, folder)
    run_and_check(field.RUNNERS["dask"], job)
    zarr.open_array(job.output / "vorticity")[3, 2, 1] = np.nan
    with pytest.raises(WrongValues, match="vorticity has nan"):
        job.check()
    job.reset()
    field.RUNNERS["io"].run(job)
    assert list(job.scratch.iterdir())


def test_the_slices_are_checked(folder):
    assert slicing.measure(Settings(folder, scale=TINY, repeats=1)).correct


def test_io_alone_writes_every_chunk(job):
    job.reset()
    speed.RUNNERS["io"].run(job)
    assert all(output.nchunks_initialized == output.nchunks for output in job.open_outputs())


def test_one_wrong_element_is_found(job):
    run_and_check(timing.DASK, job)
    job.open_outputs()[-1][-1, -1] *= 1.001
    with pytest.raises(WrongValues, match="output-2"):
        job.check()


def test_a_runner_that_writes_nothing_cannot_pass_on_earlier_output(job, folder, capsys):
    run_and_check(timing.DASK, job)
    idle = timing.Runner("idle", "builtins:id")
    assert math.isnan(*timing.time_jobs(idle, [job], 1, folder))
    assert "has nan where NumPy has" in capsys.readouterr().err


def test_the_speed_targets_take_the_mean_and_the_worst_case():
    times = {"dask": np.array([72, 0.5]), "built": np.array([1, 1])}
    times |= {"dask-cold": np.array([32, 2]), "cold": np.array([4, 4])}
    targets = comparison.targets("raw", ["a", "b"], times, field.RUNNERS, field.TARGETS)
    assert [target.value for target in targets] == pytest.approx([6, 0.5, 2])
    assert [target.met for target in targets] == [True, False, False]
    assert targets[1].measure.endswith("(b)")


@pytest.mark.parametrize(
    ("seconds", "ratio", "shown"),
    [(1.0, 12.0, "met"), (1.0, 12.1, "MISSED"), (1.0, math.nan, "MISSED"), (math.nan, 1, "FAILED")],
)
def test_a_missed_target_or_a_failed_run_fails_the_benchmark(seconds, ratio, shown, tmp_path):
    results = Results("T", "", ["Seconds"], [[seconds]], [Target("Ratio", ratio, "at most", 12)])
    results.save(tmp_path / "results")
    assert shown in (tmp_path / "results.md").read_text()
    assert json.loads((tmp_path / "results.json").read_text())["passed"] is (shown == "met")


def test_the_command_runs_a_cold_process_and_saves_its_results(folder):
    chosen = "speed --workloads z-score --codecs raw --runners cold"
    assert main([*chosen.split(), f"--scale={TINY}", f"--folder={folder}"]) == 0
    case, seconds = json.loads((folder / "speed.json").read_text())["rows"][0]
    assert case == "z-score, raw" and seconds > 0
    assert (folder / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("runner", inference.RUNNERS, ids=lambda runner: runner.label)
@pytest.mark.parametrize("workload", inference.workloads(TINY), ids=lambda each: each.name)
def test_inference_equals_the_model_run_directly(runner, workload, folder):
    run_and_check(runner, prepare(workload, "zstd", folder))


@pytest.mark.parametrize(
    ("kind", "peer", "method"),
    [("rows", training.RowByRow, "__getitem__"), ("windows", training.Xbatcher, "read")],
)
def test_the_training_benchmark_checks_each_epoch(folder, monkeypatch, kind, peer, method):
    settings = Settings(folder, scale=TINY, repeats=1, codecs=["zstd"], workloads=[kind])
    assert training.measure(settings).correct
    read = getattr(peer, method)
    monkeypatch.setattr(peer, method, lambda self, index: read(self, 0))
    assert not training.measure(settings).correct


@pytest.mark.parametrize("runner", [timing.CUBED, timing.TORCHCUBED], ids=["cubed", "torchcubed"])
def test_the_slow_store_delays_every_chunk(runner, job, monkeypatch):
    waits = []

    async def record(seconds):
        waits.append(seconds)

    monkeypatch.setattr(latency, "sleep", record)
    run_and_check(runner, latency.with_latency(job, 7))
    assert waits.count(7) >= len(job.inputs) * job.workload.inputs[0].grid[0] + len(job.outputs)


@pytest.mark.parametrize("workload", memory.workloads(TINY).values(), ids=lambda each: each.name)
def test_the_memory_workloads_write_numpys_values(workload, folder):
    options = {"compile": False, "workers": memory.WORKERS, "allowed_mem": memory.ALLOWED_MEM}
    run_and_check(replace(timing.TORCHCUBED, options=options), prepare(workload, "raw", folder))


def test_the_memory_workloads_are_ten_times_the_bound():
    smallest = min(workload.nbytes for workload in memory.workloads(1).values())
    assert smallest >= 10 * memory.WORKERS * memory.ALLOWED_MEM


@pytest.mark.slow
@pytest.mark.parametrize("name", memory_families.FAMILIES)
def test_the_memory_families_write_numpys_values(name, folder):
    job = memory_families.prepare(memory_families.FAMILIES[name], TINY, folder)
    job.run()
    job.check()


def test_the_check_of_a_memory_family_sees_one_wrong_value(tmp_path):
    job = memory_families.prepare(memory_families.FAMILIES["sort"], TINY, tmp_path)
    job.run()
    zarr.open_array(job.scratch / "output-0.zarr")[3, 2, -1] += 0.01
    with pytest.raises(WrongValues):
        job.check()


def test_the_memory_families_are_ten_times_the_bound():
    for layout, dtype in memory_families.layouts(1).values():
        itemsize = memory_families.LETTERS if dtype == "str" else np.dtype(dtype).itemsize
        nbytes = math.prod(layout.shape) * itemsize
        assert nbytes >= 10 * memory_families.WORKERS * memory_families.ALLOWED_MEM


def test_the_leak_check_sees_files_left_open(monkeypatch):
    anomaly, files = leaks.anomaly, []

    def leaky(*args):
        files.extend(open(__file__) for _ in range(10))  # noqa: SIM115
        return anomaly(*args)

    monkeypatch.setattr(leaks, "anomaly", leaky)
    _, _, gained = leaks.growth({"array_namespace": "torchcubed", "compile": False}, count=2)
    for file in files:
        file.close()
    assert gained >= 20


def test_the_gpu_benchmark_fails_without_a_gpu(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="No CUDA GPU"):
        main(["gpu", f"--folder={folder}"])
