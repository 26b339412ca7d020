import tempfile
from unittest import mock

import cubed
import numpy as np
import zarr
from hypothesis import given
from hypothesis import strategies as st

import torchcubed
from tests.programs.effort import examples, grown_by
from tests.programs.plans import random_plan
from torchcubed.kernels import tiles
from torchcubed.runtime import batches

plans = grown_by(random_plan)


def compute(plan, allowed_mem, executor="threads", compile=False, **options):
    with (
        tempfile.TemporaryDirectory() as folder,
        # So that these small plans are tiled and batched too.
        mock.patch.object(tiles, "TILE_SIZE", 32),
        mock.patch.object(batches, "_BATCHES_FOR_EACH_WORKER", 1),
    ):
        spec = cubed.Spec(
            folder,
            allowed_mem=allowed_mem,
            executor_name=executor,
            array_namespace=torchcubed,
            compile=compile,
        )
        stored = []

        def open_stored(values, chunks):
            path = f"{folder}/input{len(stored)}.zarr"
            stored.append((zarr.create_array(path, data=values, chunks=chunks), values))
            return cubed.from_zarr(path, spec=spec)

        results = cubed.compute(*plan.results(plan.on_cubed(spec, open_stored)), **options)
        for source, values in stored:
            np.testing.assert_array_equal(source[...], values)
        return results


def compute_in_little_memory(plan, **options):
    """With the least memory that the plan accepts, few chunks stay resident and the rest spill."""
    for allowed_mem in (256 << doublings for doublings in range(20)):
        try:
            return compute(plan, allowed_mem, **options)
        except ValueError as error:
            if "mem" not in str(error):
                raise
    raise AssertionError("no amount of memory was enough")


def check(plan, results):
    for name, actual, expected in zip(
        plan.outputs, results, plan.results(plan.on_numpy()), strict=True
    ):
        np.testing.assert_array_equal(np.asarray(actual), expected, name, strict=True)


@examples(quick=20, long=500)
@given(plans, st.sampled_from(["threads", "single-threaded"]))
def test_plans_match_numpy_however_they_are_run(plan, executor):
    check(plan, compute(plan, "100MB", executor))
    check(plan, compute(plan, "100MB", executor, optimize_graph=False))
    check(plan, compute_in_little_memory(plan, executor=executor))


@examples(quick=1, long=25)
@given(plans)
def test_compiled_plans_match_numpy(plan):
    check(plan, compute(plan, "100MB", compile=True))
