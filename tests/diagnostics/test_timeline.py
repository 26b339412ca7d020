import pickle

import pytest

from torchcubed._task import Span
from torchcubed.diagnostics.timeline import Timeline

START = 1_800_000_000.0


def spans(*given, offset=START, worker="a"):
    return [Span(phase, offset + start, offset + end, worker) for phase, start, end in given]


def started():
    timeline = Timeline()
    timeline.resume(START)
    return timeline


def test_time_inside_another_span_counts_once():
    timeline = started()
    nested = [("copy", 1, 2), ("read", 0, 4), ("compile", 6, 8), ("copy", 8, 9), ("compute", 5, 10)]
    timeline.add(spans(*nested, ("write", 10, 10.5)), START + 11)
    expected = {"read": 3, "copy": 2, "compile": 2, "compute": 2, "write": 0.5}
    assert timeline.totals() == pytest.approx(expected)


def test_a_write_behind_the_task_takes_nothing_from_it():
    timeline = started()
    timeline.add(spans(("compute", 0, 4)) + spans(("write", 1, 3), worker="b"), START + 4)
    assert [timeline.totals()[phase] for phase in ("compute", "write")] == pytest.approx([4, 2])


def test_it_counts_the_workers_that_are_busy_at_each_time():
    timeline = started()
    timeline.add(spans(("read", 0, 2)), START + 2)
    timeline.add(spans(("read", 1, 2)), START + 3)
    busy = timeline.busy("read")
    assert [busy[len(busy) * sixths // 6] for sixths in (1, 3, 5)] == pytest.approx([1, 2, 0])


def test_time_between_computations_is_left_out():
    timeline = started()
    timeline.add(spans(("read", 0, 1)), START + 1)
    timeline.resume(START + 500)
    timeline.add(spans(("write", 500, 501)), START + 501)
    assert timeline.seconds == pytest.approx(2)
    assert sum(timeline.busy("write")[: len(timeline.busy("write")) // 2 - 1]) == 0


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_worker_whose_clock_is_off_does_not_stretch_it(skew):
    timeline = started()
    timeline.add(spans(("compute", 1, 2), offset=START + skew), START + 3)
    assert timeline.seconds == pytest.approx(3)
    assert timeline.totals()["compute"] == pytest.approx(1)


def test_its_size_does_not_grow_with_the_job():
    timeline = started()
    before = len(pickle.dumps(timeline))
    for second in range(20_000):
        timeline.add(spans(("compute", second, second + 0.25)), START + second + 1)
    assert len(pickle.dumps(timeline)) < before + 100
    assert timeline.totals()["compute"] == pytest.approx(5000)
