"""The one package that knows torch's private names. Here are those of tensors, modules and XLA.

Whatever eager work needs has a public stand-in, for a torch in which the private name has moved.
The compiler's names are in `inductor` and `dynamo`.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

try:
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError:
    from torchcubed.devices.torch_internals.trees import tree_leaves, tree_map_only  # type: ignore

__all__ = ["tree_leaves", "tree_map_only"]
REMEDY = "install a torch that was tested (2.13, 2.14 or 2.16), or a newer torchcubed"
_hook_handles: list[Any] = []


class UnsupportedTorch(RuntimeError):
    """This version of torch lacks a setting or a private name that the work depends on."""


def native_library_path() -> str:
    return torch._C.__file__


def plugin_device_type() -> str:
    if name := getattr(torch._C, "_get_privateuse1_backend_name", None):
        return str(name())
    return (torch.accelerator.current_accelerator() or torch.device("cpu")).type


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    base = getattr(tensor, "_base", None)
    return tensor if base is None else base


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether the tensor fills its storage, and no other tensor shares that."""
    if tensor.device.type not in ("cpu", "cuda"):
        return False
    storage = tensor.untyped_storage()
    try:
        users = torch._C._storage_Use_Count(storage._cdata) - 1  # one is `storage` itself
    except AttributeError:
        return False
    return users == 1 and tensor.is_contiguous() and storage.nbytes() == tensor.nbytes


def hook_tables(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes that hold a module's forward and backward hooks, and their options."""
    return {k: v for k, v in vars(module).items() if k.startswith(("_forward_", "_backward_"))}


def watching_operations(seen: Callable[[str, Sequence[Any], Any], None]) -> Any:
    """A context that tells `seen` the name, the arguments and the result of each operation."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError as error:
        raise UnsupportedTorch(
            f"a model's memory cannot be measured with torch {torch.__version__}: {REMEDY}"
        ) from error

    class Watcher(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # torch would import the compiler to hide this class from it

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            seen(func.overloadpacket.__name__, args, result)
            return result

    return Watcher()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Turn autocast off on every type of device. Code inside may turn it on again."""
    if disable := getattr(torch._C, "_DisableAutocast", None):
        return disable()
    stack = contextlib.ExitStack()
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xla")):
        stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Set this thread's torch function modes aside. Code inside may enter modes of its own."""
    names = (f"_{verb}_torch_function_stack" for verb in ("len", "pop", "push_on"))
    if not all(hasattr(torch._C, name) for name in names):
        with torch.device("cpu"):  # the default device is the mode that matters most
            yield
        return
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def memory_of(tensor: torch.Tensor) -> int:
    """A number that tensors on one device have in common if they share memory."""
    if tensor.is_cpu or tensor.is_cuda:  # views made by Inductor or in inference mode have no base
        return tensor.untyped_storage().data_ptr()
    return id(base_of(tensor))


@contextlib.contextmanager
def cudnn_tf32_reading_as_off() -> Iterator[None]:
    """`cudnn.allow_tf32` and `cudnn.flags` raise while only the newer switches say that it is."""
    old_switch = vars(type(torch.backends.cudnn)).get("allow_tf32")
    with contextlib.ExitStack() as undo:
        for owner, name in ((torch._C, "_get_cudnn_allow_tf32"), (old_switch, "getter")):
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, lambda: False)
        yield


def free_cached_pinned_memory() -> None:
    if free := getattr(torch._C, "_host_emptyCache", None):
        free()


def use_highest_xla_precision() -> None:
    # The public function logs a warning whenever it is called.
    sys.modules["torch_xla"]._XLAC._xla_set_mat_mul_precision("highest")


def is_pending_on_xla(tensors: list[torch.Tensor]) -> bool:
    return any(sys.modules["torch_xla"]._XLAC._check_tensor_need_materialization(tensors))


def run_xla_program(results: list[torch.Tensor], *, wait: bool) -> None:
    """Compute these lazy tensors as one program. `torch_xla.sync` would take other threads' too."""
    native = sys.modules["torch_xla"]._XLAC
    if is_pending_on_xla(results):
        # torch-xla finds programs by a hash that is the same for `a * (a - b)` and `b * (a - b)`,
        # and runs the first for both. So the graph's text goes into the shape of an empty output.
        digest = hashlib.sha256(native._get_xla_tensors_text(results).encode()).digest()
        label = torch.zeros((0, *digest[:7]), dtype=torch.uint8, device=results[0].device)
        results = [*results, label]
    # With `sync_xla_data`, the program could overwrite its inputs, which other tasks share.
    native._xla_sync_multi(results, [], wait=wait, sync_xla_data=False)


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor and its views have been written to, if torch keeps count."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def set_module_pre_hook(hook: Callable[..., Any] | None) -> None:
    """Add or remove torchcubed's hook for all modules.

    torch's own way numbers each registration, and Dynamo compiles again when the number changes.
    """
    hooks = getattr(torch.nn.modules.module, "_global_forward_pre_hooks", None)
    if hooks is None and hook is None:
        _hook_handles.pop().remove()
    elif hooks is None:
        _hook_handles.append(torch.nn.modules.module.register_module_forward_pre_hook(hook))  # type: ignore[arg-type]
    elif hook is None:
        del hooks[-1]
    else:
        hooks[-1] = hook
