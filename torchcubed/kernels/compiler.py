"""From a call to the files of its compiled kernel, through TorchInductor."""

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from torchcubed.devices import torch_internals
from torchcubed.devices.driver import CPU
from torchcubed.kernels.program import Call
from torchcubed.kernels.signature import Signature, signature_of
from torchcubed.kernels.wrapper import cpp_kernels

# Tracing changes state that the whole process shares.
COMPILER_LOCK = threading.RLock()
_SECONDS_BEFORE_NOTICE = 3
_has_built = threading.Event()


class Build(NamedTuple):
    signature: Signature
    source: str  # Inductor's module: the kernels, and the function that calls them
    libraries: dict[str, bytes]  # the C++ kernels by name


def generate(call: Call, device: torch.device) -> Build:
    """The source alone, with nothing built."""
    signature, hints = signature_of(call)
    specs = [
        torch_internals.TensorSpec(tensor.dtype, sizes, strides)
        for tensor, sizes, strides in zip(
            call.inputs, signature.sizes, signature.strides, strict=True
        )
    ]
    with COMPILER_LOCK:
        _prepare_for_inductor()
        source, conditions = torch_internals.inductor_source(
            call.program.runner(traced=True), specs, hints, device
        )
    conditions = list(dict.fromkeys([*signature.conditions, *conditions]))
    return Build(signature._replace(conditions=conditions), source, {})


def build(call: Call, device: torch.device) -> Build:
    with compiling():
        generated = generate(call, device)
        kernels = cpp_kernels(generated.source) if device == CPU else {}
        libraries = {name: torch_internals.build_cpp_kernel(*k) for name, k in kernels.items()}
    _has_built.set()
    return generated._replace(libraries=libraries)


def is_warm() -> bool:
    """Whether this process has paid the costs that only its first compilation has."""
    return _has_built.is_set()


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


def _announce() -> None:
    print("torchcubed: compiling a kernel (the first can take half a minute)", file=sys.stderr)


def _prepare_for_inductor() -> None:
    """Its import fails where warnings are errors, and where it cannot write to its cache."""
    warnings.filterwarnings("ignore", "`torch.jit.script_method` is deprecated")
    if chosen := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        try:
            os.makedirs(chosen, exist_ok=True)
            tempfile.TemporaryFile(dir=chosen).close()
        except OSError:
            del os.environ["TORCHINDUCTOR_CACHE_DIR"]
