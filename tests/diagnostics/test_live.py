"""Progress while a job runs: in a log, a terminal and a notebook."""

import io
import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import cubed
import numpy as np
import pytest
from rich.console import Console

import torchcubed
from tests.diagnostics.pages import HOSTILE
from torchcubed.diagnostics import live
from torchcubed.diagnostics.progress import Progress, StepProgress


class Watched(io.StringIO):
    """A stream that says when a pattern has been written to it."""

    def __init__(self, pattern, is_terminal):
        super().__init__()
        self.pattern, self.is_terminal, self.seen = pattern, is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if re.search(self.pattern, text, re.DOTALL):
            self.seen.set()
        return super().write(text)


@pytest.fixture(autouse=True)
def plain_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(live, "_SECONDS_BETWEEN_FRAMES", 0.01)


def mapped(make_spec, function):
    x = cubed.from_array(np.ones(8), chunks=2, spec=make_spec(executor_name="single-threaded"))
    return cubed.map_blocks(function, x, dtype=x.dtype)


def waiting_for(event):
    def wait(block, block_id=None):
        assert block_id != (3,) or event.wait(30)
        return block + 1

    return wait


@pytest.mark.parametrize("is_terminal", [True, False])
def test_it_shows_progress_while_a_task_still_runs(make_spec, monkeypatch, capsys, is_terminal):
    stream = Watched(r"3/4.*B/s.*s left.*memory .* of 500 MB", is_terminal)
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(live, "_SECONDS_BETWEEN_LINES", 0)
    y = mapped(make_spec, waiting_for(stream.seen))
    with torchcubed.Report(live=True):
        assert y.compute().tolist() == [2] * 8
        print("the program's own")
    assert re.search(r"y: .*map_blocks\(wait\).*4/4", stream.getvalue())
    assert ("\x1b" in stream.getvalue()) == is_terminal
    assert capsys.readouterr().out == "the program's own\n"


def test_a_notebook_gets_one_output_that_is_updated(make_spec, monkeypatch):
    stream, updates = Watched(r"3/4", False), []

    def display(table, display_id, update=False):
        updates.append(update)
        stream.write(table._repr_mimebundle_(None, None)["text/html"])

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr("IPython.core.display_functions.display", display)
    function = waiting_for(stream.seen)
    function.__name__ = "<img src=x>"
    with torchcubed.Report(live=True):
        mapped(make_spec, function).compute()
        mapped(make_spec, function).compute()
    assert not updates[0] and all(updates[1:]) and "2 of 2 steps done" in stream.getvalue()
    assert "&lt;img" in stream.getvalue() and "<img" not in stream.getvalue()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_gives_the_terminal_back(make_spec, monkeypatch, error):
    def fail(block, block_id=None):
        if block_id == (2,):
            raise error
        return block

    monkeypatch.setattr("sys.stderr", stream := Watched("stopped", True))
    with pytest.raises(error):
        mapped(make_spec, fail).compute(callbacks=[report := torchcubed.Report(live=True)])
    assert stream.seen.is_set() and "(2 of 4 chunks)" in str(report)
    assert stream.getvalue().rfind("\x1b[?25h") > stream.getvalue().rfind("\x1b[?25l")  # the cursor
    assert Console(stderr=True).file is stream
    assert not any(thread.name == "torchcubed-report" for thread in threading.enumerate())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_names_stay_text(make_spec, monkeypatch, is_terminal):
    def function(block):
        return block

    function.__name__ = f"[/bold][red]:smile:{HOSTILE}\x1b[2J\nforged"
    monkeypatch.setattr("sys.stderr", stream := Watched("", is_terminal))
    mapped(make_spec, function).compute(callbacks=[torchcubed.Report(live=True)])
    assert f"[/bold][red]:smile:{HOSTILE}\\x1b[2J\\nforged" in stream.getvalue()


def test_each_step_has_one_line_however_the_report_is_shared(make_spec, capsys):
    arrays = [mapped(make_spec, lambda block: block + 1) for _ in range(4)]
    with torchcubed.Report(live=True) as report, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda y: y.compute(callbacks=[report]), arrays))
        assert str(pickle.loads(pickle.dumps(report))) == str(report)
    assert capsys.readouterr().err.count("4/4 chunks") == 4


def test_nothing_is_shown_unasked(make_spec, capsys):
    with torchcubed.Report(live=True):
        pass
    with torchcubed.Report():
        mapped(make_spec, lambda block: block).compute()
    assert capsys.readouterr() == ("", "")


def running(*steps):
    run = Progress.__new__(Progress)
    run.steps, run.has_ended, run.bytes_now = dict(enumerate(steps)), False, None
    return run


def test_the_time_left_counts_the_steps_ahead_by_their_bytes():
    half_done = StepProgress("a", 10, 1000, done=5, started=0, seconds=2)
    run = running(half_done, StepProgress("b", 1, 4000))
    assert (half_done.bytes_per_second, half_done.seconds_left) == (250, 2)
    assert run.seconds_left == 2 + 16


def test_of_many_steps_it_shows_those_around_the_running_one():
    steps = [StepProgress(f"step-{n}.", 1, 8, done=int(n < 300)) for n in range(1000)]
    Console(file=(file := io.StringIO())).print(live.table([running(*steps)]))
    assert "step-300." in file.getvalue() and "300 of 1,000 steps done" in file.getvalue()
    assert len(file.getvalue().splitlines()) < 20
