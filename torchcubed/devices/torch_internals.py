"""The one place that knows torch's private names. The compiler is imported only on use."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Dimension = int | str  # a fixed length, or the name of a symbol


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    sizes: Sequence[Dimension]
    strides: Sequence[Dimension] | None  # None when contiguous


# Those that this version of torch lacks are left out.
_INDUCTOR_SETTINGS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
    "size_asserts": False,
    "comprehensive_padding": False,
    "cpp_wrapper": False,
    "cpp.dynamic_threads": True,
    # Rewrites that change rounding, or the sign of a zero.
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    "joint_graph_constant_folding": False,
    "cpp.enable_unsafe_math_opt_flag": False,
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
}


def native_library_path() -> str:
    return torch._C.__file__


def plugin_device_type() -> str:
    return torch._C._get_privateuse1_backend_name()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether torch allocated the tensor's memory, just for it, and no other tensor shares that."""
    if tensor.device.type not in ("cpu", "cuda"):
        return False
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata) - 1  # one is `storage` itself
    return users == 1 and storage.resizable() and storage.nbytes() == tensor.nbytes


def uncompiled_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside one that `torch.compile` returned, or else the module itself."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def forget_compiled_call(copied: object) -> None:
    """After `Module.compile`, a copy of the module would otherwise call the original."""
    vars(copied).pop("_compiled_call_impl", None)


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
    from torch._functorch import config as autograd_config
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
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
        source = LocalSource(name)
        symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        symbols[name] = shapes.create_symintnode(symbol, hint=hint, source=source)
        our_names[symbol] = sympy.Symbol(name, integer=True)

    def example(spec: TensorSpec) -> torch.Tensor:
        sizes = [symbols.get(size, size) for size in spec.sizes]
        if spec.strides is None:
            return torch.empty(sizes, dtype=spec.dtype, device=device)
        strides = [symbols.get(stride, stride) for stride in spec.strides]
        return torch.empty_strided(sizes, strides, dtype=spec.dtype, device=device)

    def stop(source: str) -> None:
        raise _Generated(source)

    known = config.get_config_copy()
    settings = {name: value for name, value in _INDUCTOR_SETTINGS.items() if name in known}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(config.patch(settings))
        stack.enter_context(autograd_config.patch(enable_autograd_cache=False))
        with fake:
            examples = [example(spec) for spec in specs]
        graph = make_fx(lambda *inputs: function(inputs), tracing_mode="symbolic")(*examples)
        stack.enter_context(tracing(TracingContext(fake)))
        stack.callback(setattr, GraphLowering, "save_output_code", GraphLowering.save_output_code)
        GraphLowering.save_output_code = _only_in_this_thread(stop)
        try:
            compile_fx(graph, examples)
        except _Generated as generated:
            conditions = [guard.expr.xreplace(our_names) for guard in shapes.guards]
            return generated.args[0], [PythonPrinter().doprint(each) for each in conditions]
    raise RuntimeError("Inductor generated no source")


def _only_in_this_thread(callback: Callable[[str], None]) -> Callable[[str], None]:
    owner = threading.get_ident()
    return lambda source: callback(source) if threading.get_ident() == owner else None


def build_cpp_kernel(argument_types: list[str], source: str) -> bytes:
    """A shared library that exports the function `kernel`."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    # Inductor loads whatever its own cache holds under the source's hash, damaged or not.
    unique = f"{source}\n// {uuid.uuid4()}\n"
    binding = CppPythonBindingsCodeCache.load_pybinding(argument_types, unique)
    path = Path(binding.__self__.__file__)
    library = path.read_bytes()
    for leftover in path.parent.glob(path.name.partition(".")[0] + ".*"):
        leftover.unlink(missing_ok=True)
    return library


def load_inductor_module(source: str) -> Any:
    """Import Inductor's module for an accelerator, which builds its Triton kernels."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    with config.patch(compile_threads=1):
        return PyCodeCache.load(source)
