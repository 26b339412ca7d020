"""Inductor's CUDA kernels on a machine with no GPU: their source, a build and an interpreted run.

That proves fusion and indexing, not a GPU's arithmetic, streams or speed. Triton decides when it is
imported whether to interpret, so each command takes a process:

    python -m tests.devices.triton_runs workloads FOLDER    # also saves the kernels there
    python -m tests.devices.triton_runs build FOLDER
"""

import ast
import contextlib
import os
import re
import types
from unittest import mock

import numpy as np
import torch

import torchcubed
from torchcubed.kernels import compiler, evaluate, inductor_module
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
_UNLIKE_NUMPYS = {
    "fma": lambda a, b, c: (a.astype(float) * b + c).astype(a.dtype),
    "isfinited": np.isfinite,
    "mul": np.multiply,
    "nearbyint": np.rint,
    "rcp": np.reciprocal,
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
            case ast.FunctionDef(name, decorator_list=[ast.Call(), _]):  # as torch 2.16 has them
                above = "\n".join(source.splitlines()[: statement.end_lineno])
                found[name] = "import torch\n" + above[above.rindex("# kernel path") :]
    return found


def calls_of(*arrays) -> list[Call]:
    calls, run_call = {}, evaluate.run_call

    def record(call):
        calls.setdefault(call.program, call)
        return run_call(call)

    with mock.patch.object(evaluate, "run_call", record):
        torchcubed.explain(*arrays)
    return list(calls.values())


def triton_sources(*arrays) -> list[str]:
    """The Triton kernels that these Cubed arrays would be computed with on a GPU."""
    modules = [generate(call).source for call in calls_of(*arrays)]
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

        function = _UNLIKE_NUMPYS.get(name) or getattr(np, name)

        def call(*operands):
            arguments = [each.handle.data if hasattr(each, "handle") else each for each in operands]
            operands = [each for each in operands if hasattr(each, "handle")]
            result = np.asarray(function(*arguments))
            scalar = tl.int1 if result.dtype == bool else operands[0].dtype
            is_block = any(each.type.is_block() for each in operands)
            kind = tl.block_type(scalar, list(result.shape)) if is_block else scalar
            return tl.tensor(TensorHandle(result, scalar), kind)

        return call


def _numpy_assembly(code, constraints, operands, **_):
    """Nor can it run the few instructions that Inductor writes out in assembly."""
    return getattr(_NumpyLibdevice(), code.partition(".")[0])(*operands)


def _reduce_by_halves(self, tensors):
    """The interpreter's own way calls the function that combines once for each element."""
    axis, dtypes = self.axis, [each.dtype for each in tensors]
    arrays = [each.handle.data for each in tensors]
    while arrays[0].shape[axis] > 1:  # Triton's blocks are powers of two
        halves = zip(*(np.split(each, 2, axis) for each in arrays), strict=True)
        operands = [each for half in halves for each in map(self.to_tensor, half, dtypes)]
        found = self.combine_fn.fn(*operands)
        arrays = [each.handle.data for each in (found if isinstance(found, tuple) else [found])]
    arrays = arrays if self.keep_dims else [each.squeeze(axis) for each in arrays]
    return list(map(self.to_tensor, arrays, dtypes))


def _in_few_blocks(autotune):
    """The interpreter takes milliseconds for a block, whatever its size."""

    def widened(size_hints, configs, *args, **kwargs):
        if "XBLOCK" in configs[0].kwargs:
            configs[0].kwargs["XBLOCK"] = min(size_hints["x"], 512)
        return autotune(size_hints, configs[:1], *args, **kwargs)

    return widened


class _Interpreter:
    """Takes the place of `run_call`."""

    def __init__(self):
        self.kernels = {}  # for each program, its builds and what runs them

    def sources(self):
        """Of each kernel so far, with its name."""
        modules = [built.source for known in self.kernels.values() for built, _ in known]
        return {code: name for source in modules for name, code in kernels_in(source).items()}

    def __call__(self, call):
        if not all(each.traced for each in call.program.operations):
            return call.program.run(call.inputs)
        known = self.kernels.setdefault(call.program, [])
        run = next((run for built, run in known if built.signature.accepts(call.inputs)), None)
        if run is None:
            source = (built := generate(call)).source
            for pattern, replacement in _WITHOUT_CUDA.items():
                source = re.sub(pattern, replacement, source)
            known.append((built, run := inductor_module.load(source, {}, GPU)))
        return run(call.inputs)


@contextlib.contextmanager
def interpreting():
    """Every graph that torchcubed would compile on a GPU runs in Triton's interpreter."""
    os.environ["TRITON_INTERPRET"] = "1"
    from torch._inductor.runtime import triton_heuristics as heuristics

    with (
        mock.patch.object(
            heuristics, "cached_autotune", _in_few_blocks(heuristics.cached_autotune)
        ),
        mock.patch("triton.runtime.interpreter.ReduceOps.generic_reduce", _reduce_by_halves),
        _without_driver() as helpers,
        mock.patch.object(helpers, "libdevice", _NumpyLibdevice()),
        mock.patch("triton.language.inline_asm_elementwise", _numpy_assembly),
        mock.patch.object(evaluate, "run_call", interpreter := _Interpreter()),
    ):
        yield interpreter
