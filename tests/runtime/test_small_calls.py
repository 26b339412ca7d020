"""A function that makes thousands of small calls runs on NumPy, and is reported so."""

import cubed
import numpy as np
import pytest
import torch

import torchcubed


def looping(step, days):
    def function(chunk):
        level = chunk * 0
        for _ in range(days):
            level = step(level * 0.5 + chunk)
        return level

    return function


def run(function, spec, length=4):
    spec = spec(compile=False, executor_name="single-threaded")
    x = cubed.from_array(np.ones(3 * length), chunks=length, spec=spec)
    y = cubed.map_blocks(function, x, dtype="f8")
    with torchcubed.Report() as report:
        np.testing.assert_allclose(y.compute(), 2)
    return {chunk.mode for chunk in report.chunks}, report.fallbacks


def test_only_the_start_of_the_first_chunk_is_recorded(make_spec):
    recorded = []

    def step(level):
        recorded.append(type(level) is not np.ndarray)
        return level

    modes, (fallback,) = run(looping(step, 3000), make_spec)
    assert modes == {"numpy"} and "small calls" in fallback.reason and fallback.count == 3
    assert 0 < sum(recorded) <= 510


def test_a_loop_that_writes_slices_is_stopped_sooner(make_spec):
    recorded = []

    def filled(chunk):
        for day in range(len(chunk)):
            recorded.append(type(chunk) is not np.ndarray)
            chunk[day] = chunk[day] * 2
        return chunk

    assert run(filled, make_spec, 100)[0] == {"numpy"} and 0 < sum(recorded) <= 20


@pytest.mark.parametrize(("days", "length"), [(100, 4), (520, 40_000)])
def test_few_calls_or_large_ones_stay_on_torch(make_spec, days, length):
    assert run(looping(lambda level: level, days), make_spec, length) == ({"eager"}, [])


def test_a_function_that_needs_torch_goes_on_being_recorded(make_spec):
    assert run(looping(torch.relu, 520), make_spec) == ({"eager"}, [])


def test_a_handler_in_the_function_cannot_spoil_its_result(make_spec):
    def careful(chunk):
        try:
            return looping(lambda level: level, 600)(chunk)
        except BaseException:
            return chunk * np.nan

    assert run(careful, make_spec)[0] == {"numpy"}


def test_a_function_that_traps_floating_point_errors_gets_them(make_spec):
    def strict(chunk):
        with np.errstate(divide="raise"):
            return 1 / chunk

    def guarded(chunk):
        try:
            return strict(chunk)
        except FloatingPointError:
            return -chunk

    def quiet(chunk):
        with np.errstate(divide="ignore"):
            return 1 / chunk

    x = cubed.from_array(np.array([2.0, 4, 0, 5]), 2, spec=make_spec())
    with torchcubed.Report() as report:
        assert cubed.map_blocks(quiet, x).tolist() == [0.5, 0.25, np.inf, 0.2]
    assert not report.fallbacks
    with torchcubed.Report() as report:
        assert cubed.map_blocks(guarded, x).tolist() == [0.5, 0.25, 0, -5]
    assert "np.errstate" in report.fallbacks[0].reason
    with pytest.raises(FloatingPointError):
        cubed.map_blocks(strict, x).compute()
