"""What `test_triton.py` runs in Triton's interpreter or builds for sm_90."""

import json
import sys
from pathlib import Path

import cubed
import numpy as np
import torch

import torchcubed
from benchmarks import field, field_jobs
from benchmarks.field_programs import PROGRAMS
from benchmarks.workloads import WORKLOADS, Layout
from tests.devices import everyday
from tests.devices.triton_stand_in import build_for_sm_90, calls_of, generate, interpreting
from tests.devices.values import assert_ufunc_matches, ufunc_cases
from tests.support import LONG
from torchcubed._task import Task, running
from torchcubed.array_api.array import node_of
from torchcubed.devices.driver import CPU
from torchcubed.kernels.evaluate import evaluate

OPTIONS = {"device": "cpu", "executor_name": "single-threaded", "compile": False}
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"


# Generating and building the kernels of one job takes seconds.
JOBS = list(PROGRAMS) if LONG else ["statistics", "correlation"]
KINDS = list(everyday.JOBS) if LONG else ["running sum", "packed netcdf files"]
CHOSEN_WORKLOADS = list(WORKLOADS) if LONG else ["haversine", "stencil"]


def _spec(folder):
    return cubed.Spec(
        str(folder / "work"), allowed_mem="500MB", array_namespace=torchcubed, **OPTIONS
    )


def _keep(folder, name, sources):
    (folder / f"{name}.kernels").write_text(json.dumps(sources))
    return len(sources)


def workloads(folder):
    results = {}
    for name in CHOSEN_WORKLOADS:
        workload = WORKLOADS[name]
        # The interpreter takes milliseconds for each block of a kernel.
        layouts = {2: Layout((2, 2), (5, 5)), 3: Layout((3, 1, 1), (5, 3, 4))}
        workload = workload.with_layout(layouts[len(workload.inputs[0].grid)])
        data, chunks = workload.input_values(), workload.inputs[0].chunks
        arrays = [cubed.from_array(values, chunks, spec=_spec(folder)) for values in data]
        with interpreting() as interpreter:
            found = cubed.compute(*workload.compute(cubed, *arrays))
        pairs = zip(map(np.asarray, found), workload.compute(np, *data), strict=True)
        error = max(float(abs(ours - theirs).max() / abs(theirs).max()) for ours, theirs in pairs)
        results[name] = {"kernels": _keep(folder, name, interpreter.sources()), "error": error}
    return results


def jobs(folder):
    """How many kernels each of the field's jobs has. A wrong value is an error."""
    counts = {}
    for name, packing in [*((name, "float32") for name in JOBS), ("statistics", "int16")]:
        (job := field_jobs.prepare(PROGRAMS[name], packing, 1e-9, folder)).reset()
        with interpreting() as interpreter:
            field.run_torchcubed(job, **OPTIONS, executor_options={})
        job.check()
        counts[name] = _keep(folder, f"{name}-{packing}", interpreter.sources())
    return counts


def kinds(folder):
    """How many kernels a job of each kind has. A wrong value is an error."""
    counts = {}
    for name in KINDS:
        lazy, expected = everyday.JOBS[name](_spec(folder), folder)
        with interpreting() as interpreter:
            everyday.assert_right(lazy, expected)
        counts[name] = _keep(folder, name, interpreter.sources())
    return counts


def ufuncs(folder):
    """What is wrong with each ufunc, on awkward values."""
    wrong = {}
    for dtype in _DTYPES.split() if LONG else ("int32", "float64"):
        cases = [each for each in ufunc_cases(dtype) if each[0] is not np.power or "f" in dtype]
        with interpreting() as interpreter, running(Task(CPU)), np.errstate(all="ignore"):
            found = [ufunc(*map(torchcubed.asarray, operands)) for ufunc, operands in cases]
            evaluate(map(node_of, found))
            for result, (ufunc, operands) in zip(found, cases, strict=True):
                try:
                    assert_ufunc_matches(result, ufunc, operands)
                except AssertionError as error:
                    wrong[f"{ufunc.__name__} of {dtype}"] = str(error)
        assert _keep(folder, dtype, interpreter.sources())
    return wrong


def served(folder):
    """Which square chunks a kernel is given, by what it computes and the side it was built for."""

    def sides(function, side):
        x = cubed.from_array(np.ones((side, side)), (side, side), spec=_spec(folder))
        accepts = generate(calls_of(function(x))[0]).signature.accepts
        tried = (50, 100, 5000, 1 << 16)
        return [n for n in tried if accepts([torch.empty(n, n, device="meta", dtype=float)])]

    return [sides(np.exp, 64), sides(np.exp, 512), sides(lambda x: cubed.sum(x * x), 64)]


def build(folder):
    kept = [json.loads(path.read_text()) for path in folder.glob("*.kernels")]
    kernels = {code: name for each in kept for code, name in each.items()}
    return [build_for_sm_90(name, code) for code, name in kernels.items()]


if __name__ == "__main__":
    *commands, folder = sys.argv[1:]
    print(json.dumps({command: globals()[command](Path(folder)) for command in commands}))
