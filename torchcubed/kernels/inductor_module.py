"""Running the module that Inductor wrote.

On the CPU its kernels are called through ctypes. That releases the GIL, which Inductor's own
bindings hold, and a process that finds its kernels in the cache never imports the compiler.
"""

import ast
import contextlib
import ctypes
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.driver import CPU
from torchcubed.devices.torch_internals import inductor
from torchcubed.kernels.program import Runner

# Inductor's accelerator kernels assume that every input is aligned to this many bytes.
_ALIGNMENT = 16
# A kernel's first launch times its variants and unloads the losers. Modules may share a kernel.
TUNING_LOCK = threading.Lock()
# conda-forge's torch has `exp` and the like in another library, which a kernel reaches only through
# torch's. The linker would drop that one if the kernel named nothing in it.
_NEEDING_TORCH = """
#ifdef __linux__
extern "C" int aoti_torch_device_type_cpu();
int (*needing_torch)() = aoti_torch_device_type_cpu;
#endif
"""


def cpp_kernels(source: str) -> dict[str, tuple[list[str], str]]:
    """The argument types and the C++ source of each kernel, by name."""
    kernels = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"), given)):
                types, code = map(ast.literal_eval, given)
                kernels[name] = (types, code + _NEEDING_TORCH)
    return kernels


def load(source: str, libraries: dict[str, bytes], device: torch.device) -> Runner:
    if device != CPU:
        return _launcher(inductor.load_inductor_module(source).call)
    module = ast.parse(source)
    module.body = [statement for statement in module.body if not _needs_inductor(statement)]
    names: dict[str, Any] = {"__name__": "torchcubed_kernel"}
    exec(compile(module, "<Inductor's wrapper>", "exec"), names)
    names["empty_strided_cpu"] = _pooled
    for name, (types, _) in cpp_kernels(source).items():
        names[name] = _bind(libraries[name], types)
    call = names["call"]
    return lambda inputs: list(call(list(inputs)))


def _launcher(call: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]) -> Runner:
    """Inductor's `call` picks the device itself, and launches on the thread's current stream."""
    is_tuned = False

    def launch(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        nonlocal is_tuned
        with contextlib.nullcontext() if is_tuned else TUNING_LOCK:
            results = list(call([_aligned(tensor) for tensor in inputs]))
            is_tuned = True
        return results

    return launch


def _needs_inductor(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return inductor.is_inductor_import(statement.module or "")
    return any(getattr(part, "id", None) == "async_compile" for part in ast.walk(statement))


def _bind(library: bytes, types: list[str]) -> Callable[..., None]:
    # A private copy: a library that changes on disk while it is loaded crashes the process.
    with tempfile.NamedTemporaryFile(prefix="torchcubed-", suffix=".so") as file:
        file.write(library)
        file.flush()
        kernel = ctypes.CDLL(file.name).kernel
    pointers = [name.endswith("*") for name in types]
    scalars = {"const int64_t": ctypes.c_int64}
    kernel.argtypes = [ctypes.c_void_p if name.endswith("*") else scalars[name] for name in types]
    kernel.restype = None

    def call(*arguments: Any) -> None:
        pairs = zip(arguments, pointers, strict=True)
        kernel(*[value.data_ptr() if pointer else value for value, pointer in pairs])

    return call


def _pooled(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return empty_tensor((_extent(sizes, strides),), dtype, CPU).as_strided(sizes, strides)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    sizes, strides = tensor.shape, tensor.stride()
    return tensor.as_strided((_extent(sizes, strides),), (1,)).clone().as_strided(sizes, strides)


def _extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
