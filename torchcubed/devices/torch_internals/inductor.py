"""Inductor's private names: its settings, and building kernels. It is imported only on use."""

import builtins
import contextlib
import copy
import copyreg
import inspect
import math
import os
import pkgutil
import platform
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from torchcubed.devices.torch_internals import UnsupportedTorch

Dimension = int | str  # a fixed length, or the name of a symbol
_LARGEST_EXPANSION = 1000
# Integers must wrap. Otherwise the C++ compiler may turn `a + b > a` into `b > 0`.
_CPP_FLAGS: tuple[str, ...] = ("-fwrapv",)
if platform.machine() == "x86_64":
    # ATen leaves conversions, as of floats to doubles, to the C++ compiler. For Intel's CPUs that
    # writes each vector to the stack in halves, and reading it back whole stalls the loop.
    _CPP_FLAGS += ("-mprefer-vector-width=512",)


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    sizes: Sequence[Dimension]
    strides: Sequence[Dimension] | None  # None when contiguous


# How Inductor builds our kernels. A setting that this version of torch lacks is left out.
_INDUCTOR_SETTINGS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "size_asserts": False,
    "comprehensive_padding": False,
    "cpp_wrapper": False,
    "cpp.dynamic_threads": True,
    # Inductor would spend seconds on building a trial for each of the CPU's vector extensions.
    "cpp.vec_isa_ok": True,
    # Timing several block sizes stalls the whole GPU, for kernels that memory bounds anyway.
    "triton.autotune_pointwise": False,
    # Inductor counts each scalar as a read, and would write out an unpacked chunk to share it.
    "realize_reads_threshold": 24,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 100,
    # Rewrites that change rounding, or the sign of a zero.
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    "joint_graph_constant_folding": False,
    "triton.mix_order_reduction": False,  # it adds in float32, whatever the dtype
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
}
# Without these a kernel would give other values. torch 2.11 is the first that has Triton's.
_NEEDED_SETTINGS = {
    "pattern_matcher": "keep the order of arithmetic",
    "joint_graph_constant_folding": "keep the sign of a zero",
    "emulate_precision_casts": "round each product",
}
_NEEDED_IN_TRITON = {
    "eager_numerics.division_rounding": "divide exactly",
    "eager_numerics.disable_ftz": "keep subnormal numbers",
}
# Where the user's tools are, which changes no value.
_USERS_SETTINGS = ("cpp.cxx",)
# Inductor reads these at each build, and would leave a kernel unoptimised.
_DEBUG_VARIABLES = ("TORCHINDUCTOR_DEBUG_COMPILE", "TORCHINDUCTOR_DEBUG_SYMBOL")


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """Inductor as torch ships it, but for `_INDUCTOR_SETTINGS`. The user's settings return."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    ours: dict[Any, Any] = {
        config: _INDUCTOR_SETTINGS,
        autograd_config: {"enable_autograd_cache": False},
    }
    with contextlib.ExitStack() as stack:
        for name in _DEBUG_VARIABLES:
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        for module, settings in ours.items():
            changes = {}
            for name, shipped in _shipped_settings(module).items():
                wanted, entry = settings.get(name, shipped), module._config[name]
                if name in _USERS_SETTINGS:
                    continue
                if isinstance(entry.env_value_force, bool | str):  # which outranks `patch`
                    stack.callback(setattr, entry, "env_value_force", entry.env_value_force)
                    entry.env_value_force = wanted
                elif not getattr(entry, "deprecated", False) and getattr(module, name) != wanted:
                    changes[name] = copy.copy(wanted)
            stack.enter_context(module.patch(changes))
        yield


@cache
def _shipped_settings(config: ModuleType) -> dict[str, Any]:
    """The defaults of one of torch's modules of settings.

    It takes hundreds of them from the environment on import, so its source is run again with none.
    """
    bare_os = ModuleType("os")
    vars(bare_os).update(vars(os), environ={}, getenv={}.get)

    def importing(name: str, *args: Any) -> Any:
        return bare_os if name == "os" else __import__(name, *args)

    fresh = ModuleType(f"{config.__name__}_as_shipped")
    fresh.__file__ = config.__file__
    vars(fresh)["__builtins__"] = vars(builtins) | {"__import__": importing}
    sys.modules[fresh.__name__] = fresh
    try:
        exec(inspect.getsource(config), vars(fresh))
    finally:
        del sys.modules[fresh.__name__]
    return {name: each.default for name, each in fresh._config.items() if each.alias is None}


@cache
def lacking_settings(device_type: str) -> list[str]:
    """What this torch's Inductor cannot be told to do, and must on this type of device."""
    try:
        from torch._inductor import config

        known = config.get_config_copy()
    except (ImportError, AttributeError):  # compiling says that these have moved
        return []
    needed = _NEEDED_SETTINGS | ({} if device_type == "cpu" else _NEEDED_IN_TRITON)
    return [what for name, what in needed.items() if name not in known]


def is_inductor_import(module: str) -> bool:
    return module.startswith("torch._inductor")


class _Generated(BaseException):
    """Stops Inductor once it has written its source. Inductor would wrap an `Exception`."""


def inductor_source(
    function: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
    specs: Sequence[TensorSpec],
    hints: dict[str, int],
    device: torch.device,
) -> tuple[str, list[str]]:
    """Inductor's module for `function`, and conditions on the symbols under which it is right.

    Dynamo is left out: it has no Python to capture here, and it would specialise on scalars.
    """
    import sympy
    from torch._dynamo.source import LocalSource
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.graph import GraphLowering
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
    from torch.utils._sympy.printers import PythonPrinter

    shapes = ShapeEnv(duck_shape=False)
    fake = FakeTensorMode(shape_env=shapes)
    symbols: dict[Dimension, Any] = {}
    our_names = {}
    for name, hint in hints.items():
        origin = LocalSource(name)
        symbol = shapes.create_symbol(hint, origin, DimDynamic.DYNAMIC)
        symbols[name] = shapes.create_symintnode(symbol, hint=hint, source=origin)
        our_names[symbol] = sympy.Symbol(name, integer=True)

    def example(spec: TensorSpec) -> torch.Tensor:
        sizes = [symbols.get(size, size) for size in spec.sizes]
        if spec.strides is None:
            return torch.empty(sizes, dtype=spec.dtype, device=device)
        strides = [symbols.get(stride, stride) for stride in spec.strides]
        return torch.empty_strided(sizes, strides, dtype=spec.dtype, device=device)

    def traced(*arguments: Any) -> list[torch.Tensor]:
        inputs = arguments[len(symbols) :]
        # Inductor writes nothing for a graph that only passes its inputs on.
        return [y.clone() if any(y is x for x in inputs) else y for y in function(inputs)]

    def stop(source: str) -> None:
        raise _Generated(source)

    if lacking := lacking_settings(device.type):
        raise UnsupportedTorch(
            f"torch {torch.__version__} cannot be told to {' or to '.join(lacking)} in "
            f"{device.type} kernels"
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(_our_settings())
        with fake:
            examples = [example(spec) for spec in specs]
        # The symbols come first, as from Dynamo: torch 2.14 takes none from a tensor's sizes.
        examples = [*symbols.values(), *examples]
        graph = make_fx(traced, tracing_mode="symbolic")(*examples)
        _name_large_expressions(graph)
        stack.enter_context(tracing(TracingContext(fake)))
        stack.callback(setattr, GraphLowering, "save_output_code", GraphLowering.save_output_code)
        GraphLowering.save_output_code = _only_in_this_thread(stop)
        try:
            compile_fx(graph, examples)
        except _Generated as generated:
            conditions = [guard.expr.xreplace(our_names) for guard in shapes.guards]
            source = generated.args[0] + _passing_symbols(list(hints), specs)
            return source, [PythonPrinter().doprint(each) for each in conditions]
    raise RuntimeError("Inductor generated no source")


@contextlib.contextmanager
def vectorising_shorts() -> Iterator[None]:
    """Inductor's C++ is scalar for a whole loop that reads int16, though ATen has its vectors."""
    from torch._inductor.codegen import cpp

    cpp.VECTORIZABLE_DTYPES.append(torch.int16)
    try:
        yield
    finally:
        cpp.VECTORIZABLE_DTYPES.remove(torch.int16)


def _passing_symbols(names: list[str], specs: Sequence[TensorSpec]) -> str:
    """Source that makes the module's `call` take just the tensors."""
    places = {
        dimension: f"tensors[{index}].{kind}({axis}), "
        for index, spec in enumerate(specs)
        for kind, dimensions in (("size", spec.sizes), ("stride", spec.strides or ()))
        for axis, dimension in enumerate(dimensions)
    }
    symbols = "".join(places[name] for name in names)
    return f"\n\ndef call(tensors, call=call):\n    return call([{symbols}*tensors])\n"


def _name_large_expressions(module: torch.fx.GraphModule) -> None:
    """Inductor expands a value at each use, which for `x = x * x` in a loop never ends.

    It would also compute a value that is broadcast, such as a mean, again for each element.
    """
    import torch._inductor.test_operators

    sizes: dict[Any, int] = {}
    for node in list(module.graph.nodes):
        operands = [each for each in node.args if isinstance(each, torch.fx.Node)]
        sizes[node] = 1 + sum(sizes.get(each, 1) for each in operands)
        own, readers = _element_count(node), map(_element_count, node.users)
        is_broadcast = node.op == "call_function" and own > 1 and max(readers, default=0) > own
        if own and (sizes[node] > _LARGEST_EXPANSION or (is_broadcast and _computes(node))):
            with module.graph.inserting_after(node):
                named = module.graph.call_function(torch.ops._inductor_test.realize.default)
            node.replace_all_uses_with(named)
            named.args = (node,)
    module.recompile()


def _element_count(node: torch.fx.Node) -> int:
    """A node's size in the call that was traced. Zero for anything but a tensor."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return 0
    return math.prod(n if isinstance(n, int) else n.node.hint for n in value.shape)  # type: ignore[attr-defined]


def _computes(node: torch.fx.Node) -> bool:
    """Whether a node is more than a view of an input."""
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node.op == "call_function"


def _only_in_this_thread(callback: Callable[[str], None]) -> Callable[[str], None]:
    owner = threading.get_ident()
    return lambda source: callback(source) if threading.get_ident() == owner else None


def build_cpp_kernel(argument_types: list[str], source: str) -> bytes:
    """A shared library that exports the function `kernel`."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    # Inductor loads whatever its own cache holds under the source's hash, damaged or not.
    unique = f"{source}\n// {uuid.uuid4()}\n"
    with _our_settings():
        binding = CppPythonBindingsCodeCache.load_pybinding(
            argument_types, unique, extra_flags=_CPP_FLAGS
        )
    path = Path(binding.__self__.__file__)
    library = path.read_bytes()
    for leftover in path.parent.glob(path.name.partition(".")[0] + ".*"):
        leftover.unlink(missing_ok=True)
    return library


def cpp_command(name: str) -> str:
    """The command that builds `name`.cpp into `name`.so, in the current directory."""
    from torch._inductor.cpp_builder import CppBuilder, CppTorchOptions
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    with _our_settings():
        options = CppTorchOptions(pick_vec_isa(), warning_all=False, extra_flags=_CPP_FLAGS)
        return str(CppBuilder(name, f"{name}.cpp", options, ".").get_command_line())


def load_inductor_module(source: str) -> Any:
    """Import Inductor's module for an accelerator, which builds its Triton kernels."""
    from torch._inductor.codecache import PyCodeCache

    with _our_settings():
        return PyCodeCache.load(source)


def inductor_function(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
    """Inductor's build of a graph from Dynamo, through Inductor's own cache."""
    from torch._inductor.compile_fx import compile_fx

    names = ("compile_threads", "cpp.dynamic_threads", "emulate_precision_casts")
    settings = {name: _INDUCTOR_SETTINGS[name] for name in names}
    # The cache's key is a pickle, which would name whichever module happened to import torch first.
    copyreg.pickle(torch.memory_format, lambda each: (pkgutil.resolve_name, (str(each),)))
    try:
        return compile_fx(graph, examples, config_patches=settings)  # type: ignore[return-value]
    finally:
        del copyreg.dispatch_table[torch.memory_format]
