"""Showing progress while it is made, with rich: in a notebook, in a terminal or in a log."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from torchcubed.diagnostics import summary
from torchcubed.diagnostics.progress import Progress, StepProgress, every
from torchcubed.diagnostics.wording import counted, duration, one_line, rate, size

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.25, 10
_MOST_ROWS, _BAR_WIDTH = 12, 12
_FAINT = "#888888"  # these colours can be read on both dark and light backgrounds
_RUNNING, _DONE, _ALARM = "#3a8fd9", "#2a9d6f", "#d9622b"


class Display:
    """One table for all the computations that overlap, or that run inside one `with Report()`.

    A thread draws it a few times a second, so neither tasks nor short computations wait for it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._holders = 0
        self._runs: list[Progress] = []
        self._drawing = ExitStack()

    def hold(self) -> None:
        with self._lock:
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._runs = []
                self._drawing.close()

    def show(self, run: Progress, ending: ExitStack) -> None:
        if os.getpid() != self._process:  # a DataLoader's forked worker must not draw over it
            return
        self.hold()
        ending.callback(self.release)
        with self._lock:
            self._runs.append(run)
            if len(self._runs) == 1:
                self._drawing.enter_context(_drawing(self._runs))


@contextmanager
def _drawing(runs: list[Progress]) -> Iterator[None]:
    drawn_as_ended = 0

    def draw() -> None:
        nonlocal drawn_as_ended
        if drawn_as_ended < len(shown := list(runs)):
            drawn_as_ended = sum(run.has_ended for run in shown)
            screen.draw(shown)

    with closing(_screen()) as screen:
        draw()
        with every(_SECONDS_BETWEEN_FRAMES, draw):
            yield
        draw()


def _screen() -> "_Notebook | _Terminal | _Log":
    # Standard error, so that a program's own output can still be piped.
    console = Console(stderr=True)
    if console.is_jupyter:
        return _Notebook()
    return _Terminal(console) if console.is_interactive else _Log(console)


class _Notebook:
    """rich's `Live` would need ipywidgets here, and leave nothing in the saved notebook."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        self._handle = DisplayHandle()
        self._show = self._handle.display

    def draw(self, runs: Sequence[Progress]) -> None:
        self._show(table(runs))
        self._show = self._handle.update

    def close(self) -> None:
        pass


class _Terminal:
    def __init__(self, console: Console) -> None:
        # What the program prints goes above the table, unless it is meant for a file or a pipe.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()

    def draw(self, runs: Sequence[Progress]) -> None:
        self._live.update(table(runs), refresh=True)

    def close(self) -> None:
        self._live.stop()


class _Log:
    """Plain lines: one when a step ends, and one at intervals while it runs."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._due: dict[int, float] = {}  # by the id of a step

    def draw(self, runs: Sequence[Progress]) -> None:
        now = time.monotonic()
        for run in runs:
            for number, step in enumerate(run.steps.values(), 1):
                if step.started is None:
                    continue
                due = self._due.get(id(step), step.started + _SECONDS_BETWEEN_LINES)
                is_over = run.has_ended or not step.is_running
                if now >= due or (is_over and due < math.inf):
                    self._due[id(step)] = math.inf if is_over else now + _SECONDS_BETWEEN_LINES
                    line = f"torchcubed [{number}/{len(run.steps)}] {_line(run, step)}"
                    self._console.out(line, highlight=False)

    def close(self) -> None:
        pass


def _line(run: Progress, step: StepProgress) -> str:
    facts = [f"{step.done:,}/{step.tasks:,} chunks", rate(step.bytes_per_second), _time(run, step)]
    if step.peak_bytes is not None:
        facts.append(f"peak memory {size(step.peak_bytes)} of {size(run.allowed_bytes)}")
    return f"{one_line(step.title)} ({', '.join(filter(None, facts))})"


def table(runs: Sequence[Progress]) -> Table:
    rows = [(run, step) for run in runs for step in run.steps.values()]
    # Of many steps, show those around the first that is still to finish.
    ahead = (
        i for i, (run, step) in enumerate(rows) if step.done < step.tasks and not run.has_ended
    )
    start = max(min(next(ahead, len(rows)) - _MOST_ROWS // 2, len(rows) - _MOST_ROWS), 0)
    steps = Table(box=None, pad_edge=False, header_style=_FAINT, expand=True)
    steps.add_column("step", no_wrap=True, overflow="ellipsis", ratio=1)
    steps.add_column("", width=_BAR_WIDTH)
    for heading, width in (("chunks", 7), ("throughput", 10), ("time", 12)):
        steps.add_column(heading, justify="right", no_wrap=True, min_width=width)
    for run, step in rows[start : start + _MOST_ROWS]:
        colour = _DONE if step.done == step.tasks else _ALARM if run.has_ended else _RUNNING
        steps.add_row(
            Text(one_line(step.title)),  # a string would be read as rich's markup
            _bar(step.done / max(step.tasks, 1), colour),
            f"{step.done:,}/{step.tasks:,}",
            rate(step.bytes_per_second),
            _time(run, step),
            style=_FAINT if step.started is None else None,
        )
    whole = Table.grid(expand=True)
    whole.add_row(steps)
    whole.add_row(Text(_status(runs, rows)))
    return whole


def _bar(share: float, colour: str) -> Text:
    """rich's own bar has a track that is nearly black, which looks full on a light background."""
    filled = int(share * _BAR_WIDTH)
    return Text.assemble(("━" * filled, colour), ("─" * (_BAR_WIDTH - filled), _FAINT))


def _time(run: Progress, step: StepProgress) -> str:
    if step.started is None:
        return ""
    if not step.is_running:
        return duration(step.seconds)
    if run.has_ended:
        return "stopped"
    left = step.seconds_left
    return f"{duration(step.seconds)} so far" if left is None else f"{duration(left)} left"


def _status(runs: Sequence[Progress], rows: Sequence[tuple[Progress, StepProgress]]) -> str:
    finished = sum(step.done == step.tasks for _, step in rows)
    status = f"{finished:,} of {counted(len(rows), 'step')} done"
    if (run := next((run for run in runs if not run.has_ended), None)) is None:
        return f"{status}; peak memory {summary.of_memory(runs)}"
    if run.seconds_left is not None:
        status += f", about {duration(run.seconds_left)} left"
    if run.bytes_now is not None:
        status += f"; memory {size(run.bytes_now)} of {size(run.allowed_bytes)} allowed"
        status += f", peak {size(run.peak_bytes or 0)}"
    return status
