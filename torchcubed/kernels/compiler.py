"""From a call to the files of its compiled kernel, through TorchInductor."""

import math
import os
import re
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch

from torchcubed.devices.driver import CPU
from torchcubed.devices.precision import default_modes
from torchcubed.devices.torch_internals import inductor
from torchcubed.kernels import masks
from torchcubed.kernels.inductor_module import cpp_kernels
from torchcubed.kernels.node import Kind
from torchcubed.kernels.operations.cpu_tiles import COMPARISONS
from torchcubed.kernels.program import Call, Program
from torchcubed.kernels.signature import Signature, signature_of

# Tracing changes state that the whole process shares.
COMPILER_LOCK = threading.RLock()
_SECONDS_BEFORE_NOTICE = 3
# From this many elements on, Inductor gives a pointwise kernel its largest blocks.
_FILLS_A_GPU = 1 << 17
# Kernels use GCC's builtins, and are loaded from a file that is still open.
IS_WINDOWS = sys.platform == "win32"


class UnsupportedSystem(RuntimeError):
    pass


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


def can_build(device: torch.device) -> bool:
    """Whether this system and this torch give kernels at all. If not, `generate` says why."""
    return not (IS_WINDOWS or inductor.lacking_settings(device.type))


def generate(call: Call, device: torch.device) -> Build:
    """The source alone, with nothing built."""
    return generate_from(Recipe.of(call, device))


def generate_from(recipe: Recipe) -> Build:
    if IS_WINDOWS:
        raise UnsupportedSystem(
            "torchcubed builds no kernels on Windows. Use WSL for them, or pass compile=False"
        )
    program, dtypes, signature, hints, device = recipe
    function = program.runner(traced=True)
    if device == CPU:
        function, dtypes = masks.on_bytes(function, dtypes), list(map(masks.stored_as, dtypes))
    specs = list(map(inductor.TensorSpec, dtypes, signature.sizes, signature.strides))
    with COMPILER_LOCK, default_modes():
        _prepare_for_inductor()
        unpacks = device == CPU and _only_widens_shorts(program)
        with inductor.vectorising_shorts() if unpacks else nullcontext():
            source, conditions = inductor.inductor_source(function, specs, hints, device)
    conditions = list(dict.fromkeys([*signature.conditions, *conditions]))
    source = quickened(source) if device == CPU else source
    return Build(signature._replace(conditions=conditions), source, {})


def _only_widens_shorts(program: Program) -> bool:
    """Whether the program's int16 values, if any, are inputs that it only widens or compares."""
    steps = program.instructions
    is_short = [each.dtype in ("int16", "uint16") for each in steps]
    for each, gives_short in zip(steps, is_short, strict=True):
        if each.operation and (gives_short or any(is_short[slot] for slot in each.operands)):
            name = each.operation.name.partition("[")[0]
            if not (name in COMPARISONS or (name == "astype" and each.dtype.itemsize > 2)):
                return False
    return any(is_short)


def build(call: Call, device: torch.device) -> Build:
    with compiling():
        generated = generate(call, device)
        kernels = cpp_kernels(generated.source) if device == CPU else {}
        libraries = {name: inductor.build_cpp_kernel(*k) for name, k in kernels.items()}
    return generated._replace(libraries=libraries)


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the compiler's lock, and tell the user if compiling takes long."""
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
    """Importing Inductor would fail where warnings are errors, or its cache is read-only."""
    warnings.filterwarnings("ignore", "`torch.jit.script_method` is deprecated")
    if chosen := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        try:
            os.makedirs(chosen, exist_ok=True)
            tempfile.TemporaryFile(dir=chosen).close()
        except OSError:
            del os.environ["TORCHINDUCTOR_CACHE_DIR"]


# Edits that make Inductor's C++ quicker, and change no value.


_AHEAD = """template <typename T> struct Ahead {
    const T* row;
    const T* operator+(int64_t i) const {
        __builtin_prefetch(reinterpret_cast<const char*>(row + i) + 384, 0, 2);
        return row + i;
    }
};
template <typename T> inline Ahead<T> ahead(const T* row) { return {row}; }
"""
_SHORTS_TO_DOUBLES = "at::vec::convert<double,2,int16_t,1>"
_DOUBLES = """constexpr int LANES = at::vec::Vectorized<float>::size();
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef double Doubles __attribute__((vector_size(8 * LANES)));
inline auto doubles(const at::vec::Vectorized<int16_t>& given) {
    Shorts shorts;
    std::memcpy(&shorts, &given, sizeof shorts);
    Doubles wide = __builtin_convertvector(__builtin_convertvector(shorts, Ints), Doubles);
    return at::vec::VectorizedN<double, 2>::loadu(&wide);
}
"""


def quickened(source: str) -> str:
    return _with_vector_unpacking(_with_prefetching(source))


def _with_prefetching(source: str) -> str:
    """Make the C++ of a reduction ask for each row's next cache lines as it reads the row.

    Inductor reduces a leading axis by walking down it, through more rows at once than the CPU's
    own prefetcher follows. This halves the time, and keeps each graph one kernel.
    """
    if "tmp_acc" not in source:
        return source
    source = re.sub(r"::loadu\((in_ptr\d+) \+", r"::loadu(ahead(\1) +", source)
    return source.replace('extern "C"', _AHEAD + 'extern "C"')


def _with_vector_unpacking(source: str) -> str:
    """ATen turns a vector of int16 into doubles one lane at a time, which is half of a mean."""
    if _SHORTS_TO_DOUBLES not in source:
        return source
    source = source.replace(_SHORTS_TO_DOUBLES, "doubles")
    return source.replace('extern "C"', _DOUBLES + 'extern "C"')
