import copy
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cubed
import numpy as np
import pytest

import torchcubed
from tests.diagnostics.pages import HOSTILE, assert_inert, kinds, maps, parsed, text_of
from torchcubed._task import Chunk, Compilation, Fallback, Transfer
from torchcubed.devices.limits import peak_memory
from torchcubed.diagnostics import progress
from torchcubed.diagnostics.summary import remedy


def ones(spec):
    return cubed.from_array(np.ones((6, 8), np.float32), chunks=(2, 2), spec=spec)


def report_of(array, **options):
    with torchcubed.Report() as report:
        array.compute(**options)
    return report


def report_with(chunks):
    report = torchcubed.Report()
    report.chunks += chunks
    return report


def numpy_on_the_diagonal(block, block_id=None):
    return np.i0(block) if block_id[0] == block_id[1] else block + 1


def test_its_public_attributes():
    own = set(dir(torchcubed.Report())) - set(dir(cubed.Callback))
    public = {name for name in own if not name.startswith("_")}
    assert public == {"chunks", "transfers", "fallbacks", "compilations"}


@pytest.mark.parametrize(("entered", "passed"), [(True, 0), (False, 1), (True, 1), (False, 2)])
def test_each_task_counts_once_however_it_is_registered(make_spec, entered, passed):
    report, other = torchcubed.Report(), torchcubed.Report()
    y = cubed.map_blocks(numpy_on_the_diagonal, ones(make_spec()), dtype=np.float32)
    with report if entered else other:
        y.compute(callbacks=[other, *[report] * passed])
    for each in (report, other):
        assert sorted(chunk.coords for chunk in each.chunks) == list(np.ndindex(3, 4))
        assert [(fallback.function, fallback.count) for fallback in each.fallbacks] == [
            ("numpy.i0", 3)
        ]


def test_it_adds_up_computations_and_ignores_plain_ones(make_spec, tmp_path):
    with torchcubed.Report() as report:
        (ones(make_spec()) + 1).compute()
        before = str(report)
        (ones(cubed.Spec(str(tmp_path), allowed_mem="100MB")) + 1).compute()
        assert str(report) == before
    with report:
        (ones(make_spec()) * 2).compute()
    assert "24 chunks of 2 arrays" in str(report)
    assert len(maps(parsed(report))) == 2


def test_threads_may_share_it(make_spec):
    report, arrays = torchcubed.Report(), [ones(make_spec()) + n for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda array: array.compute(callbacks=[report]), arrays))
    assert "48 chunks of 4 arrays" in str(report)


def test_an_empty_report_says_why():
    report = torchcubed.Report()
    assert "array_namespace=torchcubed" in str(report)
    assert "array_namespace=torchcubed" in text_of(parsed(report))


def test_it_survives_pickling(make_spec):
    report = report_of(ones(make_spec()) + 1)
    assert pickle.loads(pickle.dumps(report))._repr_html_() == report._repr_html_()


def test_both_forms_give_modes_devices_fallbacks_and_remedies(make_spec):
    y = cubed.map_blocks(numpy_on_the_diagonal, ones(make_spec()), dtype=np.float32)
    report = report_of(y)
    report.transfers += [Transfer("cpu", "cuda:0", 1_500_000)] * 2
    report.compilations += [Compilation(2, False), Compilation(1.5, False), Compilation(0.02, True)]
    (fallback,) = report.fallbacks
    assert repr(report) == str(report)
    for text in (str(report), text_of(parsed(report))):
        assert "9 eager, 3 numpy" in text and "12 on cpu" in text
        assert "3 MB from cpu to cuda:0" in text
        assert "2 compiled in 3.5 s, 1 loaded from the cache in 20 ms" in text
        assert fallback.reason in text and "tensor_function" in text
        assert all(phase in text for phase in ("read", "compute", "write"))


def test_many_routes_are_summed_by_type_of_device():
    report = report_with([Chunk("a", (), "cuda:0", "copy")])
    report.transfers += [Transfer("cpu", f"cuda:{n}", 1000) for n in range(8)]
    assert "transfers    8 kB from cpu to cuda\n" in str(report)


def test_the_map_puts_each_chunk_in_its_place(make_spec):
    y = cubed.map_blocks(numpy_on_the_diagonal, ones(make_spec()), dtype=np.float32)
    expected = {(i, j): f"{'numpy' if i == j else 'eager'} on cpu" for i, j in np.ndindex(3, 4)}
    assert maps(parsed(report_of(y))) == [expected]


def test_the_map_shows_how_far_a_failed_computation_came(make_spec):
    def fail_in_the_last_row(block, block_id=None):
        if block_id[0] == 2:
            raise ValueError("no")
        return block + 1

    y = cubed.map_blocks(fail_in_the_last_row, ones(make_spec()), dtype=np.float32)
    with torchcubed.Report() as report, pytest.raises(ValueError, match="no"):
        y.compute(executor=cubed.runtime.create.create_executor("single-threaded"))
    assert kinds(*maps(parsed(report))) == {"eager on cpu": 8, "not computed": 4}


@pytest.mark.parametrize("counts", [(), (1,), (7,), (333,), (1, 5, 1), (2, 3, 4), (2, 1, 2, 3)])
def test_a_small_grid_has_a_square_for_each_chunk(counts):
    report = report_with(Chunk("a", at, "cpu", "copy") for at in np.ndindex(counts))
    assert kinds(*maps(parsed(report))) == {"copy on cpu": np.prod(counts)}


def test_every_device_and_mode_has_its_own_colour():
    modes, devices = ["numpy", "eager", "compiled", "copy"], [f"cuda:{n}" for n in range(8)]
    chunks = (Chunk("a", (i, j), devices[j], modes[i]) for i, j in np.ndindex(4, 8))
    paths = parsed(report_with(chunks)).iter("path")
    assert len({path.get("stroke") for path in paths if path.findtext("title")}) == 32


@pytest.mark.parametrize("counts", [(100_000,), (50, 50, 40)])
def test_a_large_map_is_small_and_keeps_a_lone_fallback_and_every_device(counts):
    report = report_with(
        Chunk("a", at, f"cuda:{at[-1] % 2}", "numpy" if index == 54_321 else "compiled")
        for index, at in enumerate(np.ndindex(counts))
    )
    assert len(report._repr_html_()) < 30_000 and len(str(report)) < 500
    shown = kinds(*maps(parsed(report)))
    assert shown.pop("numpy on cuda:1") == 1
    assert set(shown) == {"compiled on cuda:0", "compiled on cuda:1"}
    assert max(shown.values()) < 3 * min(shown.values())


def test_of_many_arrays_it_draws_those_that_fell_back():
    chunks = (Chunk(f"a{n}", (0,), "cpu", "numpy" if n == 700 else "eager") for n in range(1000))
    page = parsed(report_with(chunks))
    assert len(maps(page)) == 18 and {(0, 0): "numpy on cpu"} in maps(page)
    assert "and 982 more arrays" in text_of(page)


def test_names_stay_text(make_spec):
    def function(block):
        return block

    function.__name__ = f"{HOSTILE}\x1b[2J\nforged"
    dates = cubed.from_array(np.arange(4).astype("M8[D]"), chunks=2, spec=make_spec())
    y = cubed.map_blocks(function, dates, dtype=dates.dtype)
    for shown in (report_of(y), torchcubed.explain(y)):
        assert_inert(page := parsed(shown))
        assert HOSTILE in text_of(page) and HOSTILE in str(shown)
        assert "\x1b" not in str(shown) and "\nforged" not in str(shown)


@pytest.mark.parametrize(
    ("function", "reason", "advice"),
    [
        ("add", "torch has no datetime64 dtype, so it ran on NumPy", "int64"),
        ("sort", "xla devices lack this operation, so it ran on the CPU", "back and forth"),
        ("add", "xla devices lack complex128, so it ran on the CPU", "Cast"),
        ("numpy.asarray", "a chunk was converted to a NumPy array", "__array_namespace__"),
        ("torch.compile", "it failed, so the graph ran eagerly: no g++", "compile=False"),
        ("Net", "it would not compile, so it ran eagerly: Unsupported", "objects to"),
        ("compile_table", "torchcubed has no such function", "Array API"),
    ],
)
def test_each_kind_of_fallback_has_its_remedy(function, reason, advice):
    assert advice in remedy(Fallback(function, reason, 1))


@pytest.mark.parametrize("kind", ["a user's function", "NumPy's alone", "a dtype that torch lacks"])
def test_work_on_numpy_shows_in_the_timeline(make_spec, kind):
    x = cubed.from_array(np.arange(4).astype("M8[D]"), chunks=2, spec=make_spec())
    if kind == "a user's function":
        y = cubed.map_blocks(lambda block: block[::-1], x, dtype=x.dtype)
    elif kind == "NumPy's alone":
        y = cubed.map_blocks(lambda block: np.array(memoryview(block)), ones(x.spec), dtype="f4")
    else:
        y = cubed.maximum(x, x)
    report = report_of(y)
    assert {chunk.mode for chunk in report.chunks} == {"numpy"}
    assert re.search("worker time .*compute", str(report))


def test_each_step_has_its_own_time_and_peak_memory(make_spec, monkeypatch):
    def hungry(block):
        machine.clock += 3
        machine.rss += 70_000_000
        assert sampled.acquire(timeout=30) and sampled.acquire(timeout=30)
        machine.rss -= 70_000_000
        return block

    def memory_info():
        if machine.rss > 400_000_000:
            sampled.release()
        return copy.copy(machine)

    machine, sampled = SimpleNamespace(clock=0, rss=400_000_000), threading.Semaphore(0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: machine.clock))
    process = SimpleNamespace(memory_info=memory_info)
    monkeypatch.setattr(progress, "psutil", SimpleNamespace(Process=lambda: process))
    x = cubed.from_array(np.ones(1000), chunks=500, spec=make_spec(executor_name="single-threaded"))
    report = report_of(cubed.map_blocks(hungry, x, dtype=x.dtype)[:] * 2)
    with report:
        (x + 1).compute()
    assert "70 MB of 500 MB allowed for 1 worker, on top of 400 MB held before" in str(report)
    assert re.search(r" 6 s  .*hungry.*\n +0 ms  .*add", str(report))
    rows = [text_of(row) for row in parsed(report).iter("tr")]
    assert sum(row.endswith(("2 6 s 1.33 kB/s 70 MB", "2 0 ms 0 B")) for row in rows) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands a peak down to a child")
def test_a_workers_peak_is_its_own_and_not_its_parents(make_spec):
    np.ones(1_000_000_000, np.uint8)
    spec = make_spec(executor_name="processes", executor_options={"max_workers": 1})
    (run,) = report_of(ones(spec) + 1)._runs
    assert 100_000_000 < run.peak_bytes < peak_memory() - 500_000_000
