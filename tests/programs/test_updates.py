"""A store ends with NumPy's answer, or the call raises. No value is ever updated twice."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import cubed
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import torchcubed
from tests.programs.effort import LONG, SEED, examples, grown_by
from tests.programs.interruptions import KINDS
from tests.programs.updates import failing, random_update
from torchcubed.devices.heap import trim_heap

updates = grown_by(random_update)
# Python's own objects, and the tiles and codec buffers that no projection counts.
OVERHEAD = 8 << 20


@contextmanager
def prepared(update, allowed_mem="1GB", executor="threads"):
    with tempfile.TemporaryDirectory() as folder:
        options = {"array_namespace": torchcubed, "compile": False, "executor_name": executor}
        spec = cubed.Spec(folder, allowed_mem=allowed_mem, **options)
        results, targets = update.on_cubed(Path(folder), spec)
        stores = cubed.store(list(results.values()), list(targets.values()), compute=False)
        yield stores, lambda: {name: zarr.open_array(f"{folder}/{name}")[:] for name in targets}


def store(stores, **options):
    cubed.compute(*stores, _return_in_memory_array=False, **options)


@examples(quick=25, long=600)
@given(updates, st.sampled_from([0, 0, 0.02, 0.15]), st.sampled_from([True, True, False]))
def test_an_update_in_place_is_applied_once_however_it_fails(update, chance, optimize_graph):
    update.calls.clear()
    before, after = update.inputs() | {"new": 0}, update.on_numpy()
    with prepared(update) as (stores, stored):
        try:
            with failing(chance, update.seed):
                store(stores, optimize_graph=optimize_graph)
        except OSError as error:
            assert "an injected fault" in str(error)
            for name, values in stored().items():
                assert ((values == before[name]) | (values == after[name])).all()
            store(stores, optimize_graph=optimize_graph)
            np.testing.assert_equal(stored(), after)
        else:
            np.testing.assert_equal(stored(), after)
    assert chance or set(update.calls.values()) <= {1}


@pytest.mark.slow
def test_every_writer_that_is_interrupted_and_repeated_gives_numpys_answer(tmp_path):
    trials = len(KINDS) * (6 if LONG else 1)
    command = [sys.executable, "-m", "tests.programs.interruptions", tmp_path, SEED, trials]
    root = Path(__file__).parents[2]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=root)
    assert done.stdout.strip() == f"passed {trials}", done.stdout + done.stderr


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return int(status.partition(field + ":")[2].split()[0]) * 1024


@examples(quick=3, long=40)
@given(updates)
def test_peak_memory_is_within_the_projection(update):
    with prepared(update, executor="single-threaded") as (stores, _):
        store(stores)  # so that what a first call loads is not counted
    update = update.widened(1_000_000 // update.shape[1] // max(update.chunks["a"][0], 2))
    with prepared(update, "100MB", "single-threaded") as (stores, _):
        bound = cubed.plan(*stores).max_projected_mem
    # With no more allowed than was projected, no chunk stays resident beside a task.
    with prepared(update, bound, "single-threaded") as (stores, stored):
        assert cubed.plan(*stores).max_projected_mem <= bound
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes("VmRSS")
        store(stores)
        assert resident_bytes("VmHWM") - before <= bound + OVERHEAD
        np.testing.assert_equal(stored(), update.on_numpy())
