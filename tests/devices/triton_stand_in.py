"""Inductor's CUDA kernels on a machine with no GPU: their source, a build and an interpreted run.

That proves fusion and indexing, not a GPU's arithmetic, streams or speed. Triton decides when it is
imported whether to interpret, so each command takes a process:

    python -m tests.devices.triton_stand_in interpret FOLDER    # also saves the kernels there
    python -m tests.devices.triton_stand_in build FOLDER
"""

import ast
import contextlib
import json
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import cubed
import numpy as np
import torch

import torchcubed
from torchcubed.kernels import compiler, evaluate, wrapper
from torchcubed.kernels.program import Call

GPU = torch.device("cuda", 0)
_H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    gcnArchName="",
)
# What the launching code asks of CUDA, and what serves on the CPU.
_WITHOUT_CUDA = {
    r"from torch._C import _cuda_getCurrentRawStream.*": "get_raw_stream = lambda index: 0",
    r"guards._empty_strided_cuda": "guards._empty_strided_cpu",
    r"torch.cuda._DeviceGuard\(0\)": "torch.no_grad()",
    r"torch.cuda.set_device\(0\)": "pass",
}


def generate(call: Call) -> compiler.Build:
    """What torchcubed's compiler would write for an H100."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import scheduler
    from torch._subclasses import FakeTensor
    from torch.utils import _triton

    with (
        mock.patch.object(torch.cuda, "get_device_properties", return_value=_H100),
        mock.patch.object(CudaInterface, "get_device_properties", return_value=_H100),
        mock.patch.object(scheduler, "has_triton", return_value=True),
        mock.patch.object(_triton, "triton_hash_with_backend", return_value="stand-in"),
        # `~` asks for the device, which a torch built without CUDA cannot name.
        mock.patch.object(FakeTensor, "__invert__", lambda tensor: torch.bitwise_not(tensor)),
    ):
        return compiler.generate(call, GPU)


def kernels_in(source: str) -> dict[str, str]:
    """The source of each Triton kernel in one of Inductor's modules."""
    found = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(_, ast.Call(ast.Attribute(_, "triton"), [name, code])):
                found[name.value] = code.value
    return found


def _calls_of(*arrays) -> list[Call]:
    calls, run_call = {}, evaluate.run_call

    def record(call):
        calls.setdefault(call.program, call)
        return run_call(call)

    with mock.patch.object(evaluate, "run_call", record):
        torchcubed.explain(*arrays)
    return list(calls.values())


def triton_sources(*arrays) -> list[str]:
    """The Triton kernels that these Cubed arrays would be computed with on a GPU."""
    modules = [generate(call).source for call in _calls_of(*arrays)]
    return [code for source in modules for code in kernels_in(source).values()]


@contextlib.contextmanager
def _without_driver():
    from torch._inductor.runtime import triton_helpers

    with mock.patch.object(triton_helpers, "set_driver_to_gpu"):
        yield triton_helpers


def build_for_sm_90(name: str, code: str) -> dict[str, int | str]:
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget

    with _without_driver():
        kernel = getattr(PyCodeCache.load(code), name)
    config, meta = kernel.configs[0], kernel.triton_meta
    constants = meta["constants"] | config.kwargs
    source = triton.compiler.ASTSource(kernel.fn, meta["signature"], constants, meta["configs"][0])
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    built = triton.compile(source, GPUTarget("cuda", 90, _H100.warp_size), options)
    target = re.search(r"^\.target (\w+)", built.asm["ptx"], re.MULTILINE)[1]
    return {"target": target, "bytes": len(built.asm["cubin"])}


class _NumpyLibdevice:
    """The interpreter cannot call CUDA's mathematical functions, so NumPy's take their place."""

    def __getattr__(self, name):
        import triton.language as tl
        from triton.runtime.interpreter import TensorHandle

        function = getattr(np, {"nearbyint": "rint"}.get(name, name))

        def call(*operands):
            result = np.asarray(function(*(each.handle.data for each in operands)))
            scalar = tl.int1 if result.dtype == bool else operands[0].dtype
            is_block = any(each.type.is_block() for each in operands)
            kind = tl.block_type(scalar, list(result.shape)) if is_block else scalar
            return tl.tensor(TensorHandle(result, scalar), kind)

        return call


class _Interpreter:
    """Takes the place of `run_call`."""

    def __init__(self):
        self.kernels = {}  # for each program, its builds and what runs them

    def __call__(self, call):
        known = self.kernels.setdefault(call.program, [])
        run = next((run for built, run in known if built.signature.accepts(call.inputs)), None)
        if run is None:
            source = (built := generate(call)).source
            for pattern, replacement in _WITHOUT_CUDA.items():
                source = re.sub(pattern, replacement, source)
            known.append((built, run := wrapper.load(source, {}, GPU)))
        return run(call.inputs)


def interpret(folder: Path) -> dict:
    """Compute the benchmark's workloads with every graph in Triton, and compare with NumPy."""
    os.environ["TRITON_INTERPRET"] = "1"
    from benchmarks.workloads import WORKLOADS, Layout

    options = {"array_namespace": torchcubed, "device": "cpu", "executor_name": "single-threaded"}
    spec = cubed.Spec(str(folder / "work"), allowed_mem="500MB", compile=False, **options)
    results, kernels = {}, {}
    with _without_driver() as helpers, mock.patch.object(helpers, "libdevice", _NumpyLibdevice()):
        for name, workload in WORKLOADS.items():
            # The interpreter takes milliseconds for each block of a kernel.
            layouts = {2: Layout((2, 2), (5, 5)), 3: Layout((3, 1, 1), (5, 3, 4))}
            workload = workload.with_layout(layouts[len(workload.inputs[0].grid)])
            data, chunks = workload.input_values(), workload.inputs[0].chunks
            arrays = [cubed.from_array(values, chunks, spec=spec) for values in data]
            with mock.patch.object(evaluate, "run_call", interpreter := _Interpreter()):
                found = cubed.compute(*workload.compute(cubed, *arrays))
            pairs = zip(map(np.asarray, found), workload.compute(np, *data), strict=True)
            errors = [abs(ours - theirs).max() / abs(theirs).max() for ours, theirs in pairs]
            sources = [built.source for known in interpreter.kernels.values() for built, _ in known]
            own = {code: key for source in sources for key, code in kernels_in(source).items()}
            results[name] = {"kernels": len(own), "error": float(np.max(errors))}
            kernels |= own
    (folder / "kernels.json").write_text(json.dumps(kernels))
    return {"workloads": results, "serves": _squares_served(spec)}


def _squares_served(spec: cubed.Spec) -> list[int]:
    """Which square chunks a kernel is given, if it was built for one that 32 bits can index."""
    x = cubed.from_array(np.ones((64, 64)), (64, 64), spec=spec)
    (call,) = _calls_of(cubed.exp(x))
    accepts = generate(call).signature.accepts
    return [n for n in (64, 1 << 15, 1 << 16) if accepts([torch.empty(n, n, device="meta")])]


def build(folder: Path) -> list:
    kernels = json.loads((folder / "kernels.json").read_text())
    return [build_for_sm_90(name, code) for code, name in kernels.items()]


if __name__ == "__main__":
    command, folder = sys.argv[1:]
    print(json.dumps({"interpret": interpret, "build": build}[command](Path(folder))))
