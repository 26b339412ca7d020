from unittest import mock

import numpy as np
import pytest
from hypothesis import given

import torchcubed as xp
from tests.array_api.compare import evaluate_together, tier
from tests.programs.chunk_programs import execute, random_program
from tests.programs.effort import examples, grown_by
from torchcubed.kernels import tiles

ULPS = 16
programs = grown_by(random_program)


def run(program, asarray):
    names = program.start(asarray)
    valid = program.lines[:-1] if program.error else program.lines
    for line in valid:
        execute(line, names)
    if program.error:
        with pytest.raises(program.error):
            execute(program.lines[-1], names)
    return {name: x for name, x in names.items() if name[0] in "abcv"}


def check(program, mode, tile_size=tiles.TILE_SIZE):
    expected = run(program, np.asarray)
    with mock.patch.object(tiles, "TILE_SIZE", tile_size), tier(mode) as task:
        actual = run(program, xp.asarray)
        arrays = [x for x in actual.values() if isinstance(x, xp.Array)]
        if len(arrays) % 2:  # so that the earlier results are temporaries of one graph
            evaluate_together(arrays[-2:])
        evaluate_together(arrays)
        fallbacks = {function for function, _ in task.log.fallbacks} if task else set()
        actual = {name: np.array(x) for name, x in actual.items()}
    assert program.error or fallbacks <= {"numpy.asarray"}
    for name, wanted in expected.items():
        wanted, options = np.asarray(wanted), {"strict": True, "err_msg": name}
        if name in program.scales and wanted.dtype.kind in "fc":
            info = np.finfo(wanted.dtype)
            relative = ULPS * float(info.eps)
            absolute = relative * (float(program.scales[name]) + float(info.smallest_normal))
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(actual[name], wanted, relative, absolute, **options)
        else:
            np.testing.assert_array_equal(actual[name], wanted, **options)


@examples(quick=300, long=6000)
@given(programs)
def test_eager_programs_match_numpy(program):
    check(program, "at once")
    check(program, "eager")
    check(program, "eager", tile_size=24)


@examples(quick=3, long=120)
@given(programs)
def test_compiled_programs_match_numpy(program):
    check(program, "compiled")
