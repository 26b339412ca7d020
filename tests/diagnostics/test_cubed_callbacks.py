"""Cubed's own ways of watching a computation, under a torchcubed Spec."""

import io
import shutil
import threading
from xml.etree import ElementTree

import cubed
import numpy as np
import pytest
from cubed.diagnostics.history import HistoryCallback
from cubed.diagnostics.mem_warn import MemoryWarningCallback
from cubed.diagnostics.rich import RichProgressBar
from cubed.diagnostics.timeline import TimelineVisualizationCallback
from cubed.diagnostics.tqdm import TqdmProgressBar

import torchcubed
from torchcubed.kernels import compiler, kernel_table

VALUES = np.arange(48.0).reshape(6, 8)


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def anomaly(spec):
    x = cubed.from_array(VALUES, chunks=(2, 4), spec=spec)
    return x - cubed.mean(x, axis=0)


def watch(y, *callbacks):
    np.testing.assert_allclose(y.compute(callbacks=callbacks), VALUES - VALUES.mean(axis=0))


def test_tqdm_bars_fill(make_spec):
    y, progress = anomaly(make_spec()), TqdmProgressBar(file=io.StringIO())
    watch(y, progress)
    assert all(bar.n == bar.total for bar in progress.pbars.values())
    assert sum(bar.n for bar in progress.pbars.values()) == y.plan().num_tasks


def test_rich_bars_fill(make_spec):
    y, bars = anomaly(make_spec()), RichProgressBar()
    watch(y, bars)
    assert all(task.finished for task in bars.progress.tasks)
    assert sum(task.completed for task in bars.progress.tasks) == y.plan().num_tasks


def test_history_and_timeline_have_every_task(make_spec):
    y, history, timeline = anomaly(make_spec()), HistoryCallback(), TimelineVisualizationCallback()
    watch(y, history, timeline)
    assert len(history.events_df) == len(timeline.events) == y.plan().num_tasks
    assert history.events_df.result.isna().all()
    assert history.stats_df_path.exists() and ElementTree.parse(timeline.dst).getroot().tag


def test_memory_is_measured_and_warned_of_on_processes(make_spec):
    # Python and torch alone take more than this. Cubed measures no memory on threads.
    processes = {"executor_name": "processes", "executor_options": {"max_workers": 1}}
    y, history = anomaly(make_spec(allowed_mem="20MB", **processes)), HistoryCallback()
    with pytest.warns(UserWarning, match="exceeded allowed_mem"), torchcubed.Report() as report:
        watch(y, history, MemoryWarningCallback())
    assert (history.stats_df.peak_measured_mem_end_mb_max > 20).all()
    assert sum(chunk.array == y.name for chunk in report.chunks) == 6
    assert "compute " in str(report) and "write " in str(report)
    assert "of 20 MB allowed for each worker's process" in str(report)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
@pytest.mark.parametrize("optimize_graph", [True, False])
def test_visualize_draws_the_steps_that_run(make_spec, tmp_path, optimize_graph):
    y = anomaly(make_spec())
    y.visualize(filename="plan", optimize_graph=optimize_graph, show_hidden=True)
    with torchcubed.Report() as report:
        y.compute(optimize_graph=optimize_graph)
    drawn = " ".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext())
    assert report.chunks and all(chunk.array in drawn for chunk in report.chunks)


def test_a_long_compilation_says_so_while_it_lasts(make_spec, tmp_path, monkeypatch):
    compiler._announce.cache_clear()  # it speaks once in a process

    class Terminal(io.StringIO):
        def write(self, text):
            if "compiling" in text:
                announced.set()
            return super().write(text)

    def slow_generate(*arguments):
        assert announced.wait(30)
        return generate(*arguments)

    announced, generate = threading.Event(), compiler.generate
    monkeypatch.setenv("TORCHCUBED_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr("sys.stderr", Terminal())
    monkeypatch.setattr(compiler, "_SECONDS_BEFORE_NOTICE", 0.05)
    monkeypatch.setattr(compiler, "generate", slow_generate)
    kernel_table._entry.cache_clear()
    x = cubed.from_array(VALUES, chunks=(6, 8), spec=make_spec(compile=True))
    with torchcubed.Report() as report:
        np.testing.assert_array_equal((x * x).compute(), VALUES**2)
    assert announced.is_set()
    assert "1 compiled in" in str(report) and "compile " in str(report)
