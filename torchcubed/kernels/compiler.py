"""From a call to the files of its compiled kernel, through TorchInductor."""

import math
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch

from torchcubed.devices import torch_internals
from torchcubed.devices.driver import CPU
from torchcubed.devices.precision import default_modes
from torchcubed.kernels import masks
from torchcubed.kernels.cpp_edits import quickened
from torchcubed.kernels.node import Kind
from torchcubed.kernels.program import Call, Program
from torchcubed.kernels.signature import Signature, signature_of
from torchcubed.kernels.wrapper import cpp_kernels

# Tracing changes state that the whole process shares.
COMPILER_LOCK = threading.RLock()
_SECONDS_BEFORE_NOTICE = 3
# From this many elements on, Inductor gives a pointwise kernel its largest blocks.
_FILLS_A_GPU = 1 << 17


class Build(NamedTuple):
    signature: Signature
    source: str  # Inductor's module: the kernels, and the function that calls them
    libraries: dict[str, bytes]  # the C++ kernels by name


class Recipe(NamedTuple):
    """All that a kernel is generated from. It holds no data."""

    program: Program
    dtypes: list[torch.dtype]
    signature: Signature
    hints: dict[str, int]
    device: torch.device

    @classmethod
    def of(cls, call: Call, device: torch.device) -> "Recipe":
        signature, hints = signature_of(call)
        if device != CPU:
            signature = _near_its_sizes(signature, hints, call)
        return cls(call.program, [each.dtype for each in call.inputs], signature, hints, device)


def _near_its_sizes(signature: Signature, hints: dict[str, int], call: Call) -> Signature:
    """Inductor shares work among a GPU's blocks by the sizes that it is shown, and guards none.

    So a reduction, or a kernel for few elements, serves no axis that is much longer than those.
    """
    reduces = any(each.kind is Kind.REDUCE for each in call.program.instructions)
    if not reduces and max(map(math.prod, call.shapes)) >= _FILLS_A_GPU:
        return signature
    lengths = dict.fromkeys(n for sizes in signature.sizes for n in sizes if isinstance(n, str))
    limits = [f"{name} <= {1 << hints[name].bit_length()}" for name in lengths]
    return signature._replace(conditions=[*signature.conditions, *limits])


def generate(call: Call, device: torch.device) -> Build:
    """The source alone, with nothing built."""
    return generate_from(Recipe.of(call, device))


def generate_from(recipe: Recipe) -> Build:
    program, dtypes, signature, hints, device = recipe
    function = program.runner(traced=True)
    if device == CPU:
        function, dtypes = masks.on_bytes(function, dtypes), list(map(masks.stored_as, dtypes))
    specs = list(map(torch_internals.TensorSpec, dtypes, signature.sizes, signature.strides))
    with COMPILER_LOCK, default_modes():
        _prepare_for_inductor()
        unpacks = device == CPU and _only_widens_shorts(program)
        with torch_internals.vectorising_shorts() if unpacks else nullcontext():
            source, conditions = torch_internals.inductor_source(function, specs, hints, device)
    conditions = list(dict.fromkeys([*signature.conditions, *conditions]))
    source = quickened(source) if device == CPU else source
    return Build(signature._replace(conditions=conditions), source, {})


def _only_widens_shorts(program: Program) -> bool:
    """Whether its 16-bit integers, if any, are inputs that it only converts, as in unpacking."""
    steps = program.instructions
    is_short = [each.dtype in ("int16", "uint16") for each in steps]
    for each, gives_short in zip(steps, is_short, strict=True):
        if each.operation and (gives_short or any(is_short[slot] for slot in each.operands)):
            is_widening = each.operation.name.startswith("astype") and each.dtype.itemsize > 2
            if not is_widening:
                return False
    return any(is_short)


def build(call: Call, device: torch.device) -> Build:
    with compiling():
        generated = generate(call, device)
        kernels = cpp_kernels(generated.source) if device == CPU else {}
        libraries = {name: torch_internals.build_cpp_kernel(*k) for name, k in kernels.items()}
    return generated._replace(libraries=libraries)


@contextmanager
def compiling() -> Iterator[None]:
    """Use the compiler, alone, and say so if that takes long."""
    with COMPILER_LOCK:
        _prepare_for_inductor()
        notice = threading.Timer(_SECONDS_BEFORE_NOTICE, _announce)
        notice.daemon = True
        notice.start()
        try:
            yield
        finally:
            notice.cancel()


@cache  # once in a process
def _announce() -> None:
    print("torchcubed: compiling kernels, which later runs will reuse", file=sys.stderr)


def _prepare_for_inductor() -> None:
    """Its import fails where warnings are errors, and where it cannot write to its cache."""
    warnings.filterwarnings("ignore", "`torch.jit.script_method` is deprecated")
    if chosen := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        try:
            os.makedirs(chosen, exist_ok=True)
            tempfile.TemporaryFile(dir=chosen).close()
        except OSError:
            del os.environ["TORCHINDUCTOR_CACHE_DIR"]
