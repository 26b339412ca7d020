"""XLA devices, through torch-xla. Its tensors are lazy: a graph run on them becomes one program."""

import contextlib
import importlib
import importlib.util
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from torchcubed._task import current_task, note_fallback
from torchcubed.devices import torch_internals
from torchcubed.devices.driver import CPU, Driver
from torchcubed.devices.nans import PropagatingNaN

# Operations of the graph whose results are wrong or imprecise, or that torch-xla takes to the CPU.
_MISTRUSTED = re.compile(
    r"(arccosh|cbrt|copysign|exp2|floor_divide|fmax|fmin|hypot|left_shift|log10|log2|logaddexp2?"
    r"|nextafter|right_shift|signbit)\[.*"
    r"|remainder\[b?float.*|(fmod|remainder)\[uint.*|power\[u?int.*|isnan\[bool.*"
    r"|astype\[(uint64->b?float.*|float64->b?float16.*)"
)
# The functions outside the graph that XLA has been seen to get right.
_TRUSTED = re.compile(r"argm(ax|in)|(arg)?sort|cumsum|einsum|getitem|matmul|roll|tile|tri[lu]")


class XlaDriver(Driver):
    compiler = "device"
    # Tracing changes a lazy tensor, and tasks share the chunks that are resident.
    tasks_at_once = 1
    survives_fork = False

    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._fallbacks: dict[str, int] = {}  # torch-xla's counts, as last seen
        self._tasks = 0
        self._lock = threading.Lock()

    @cached_property
    def _xla(self) -> Any:
        """torch-xla, which takes seconds to import, or the error that importing it gave."""
        try:
            xla = importlib.import_module("torch_xla")
        except ImportError as error:
            return error
        # By default a TPU multiplies float32 matrices in bfloat16.
        torch_internals.use_highest_xla_precision()
        return xla

    @cached_property
    def _has_libtpu(self) -> bool:
        return importlib.util.find_spec("libtpu") is not None

    def devices(self) -> tuple[torch.device, ...]:
        with self._lock:
            return () if isinstance(self._xla, ImportError) else tuple(self._xla.devices())

    def accelerators(self) -> tuple[torch.device, ...]:
        plugin = os.environ.get("PJRT_DEVICE")
        likely = plugin != "CPU" if plugin else self._has_libtpu
        if not likely or isinstance(self._xla, ImportError) or self._is_cpu_plugin():
            return ()
        return self.devices()

    def absence_hint(self) -> str:
        if isinstance(self._xla, ImportError):
            return f" (it needs a torch-xla that matches torch {torch.__version__}: {self._xla})"
        return ""

    def memory(self, device: torch.device) -> int | None:
        try:
            found = self._xla.core.xla_model.get_memory_info(device)
        except RuntimeError:  # the CPU plugin does not say
            return None
        return int(found["bytes_limit"] - found["bytes_used"])

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    @contextlib.contextmanager
    def task_scope(self, device: torch.device) -> Iterator[None]:
        """Reports what torch-xla itself ran on the CPU. It counts that for the whole process."""
        with self._lock:
            if not self._tasks:
                self._fallbacks = self._count_fallbacks()
            self._tasks += 1
        try:
            yield
        finally:
            with self._lock:
                self._tasks -= 1
                before, self._fallbacks = self._fallbacks, self._count_fallbacks()
                for name, count in self._fallbacks.items():
                    for _ in range(count - before.get(name, 0)):
                        note_fallback(name, "xla devices lack this operation, so it ran on the CPU")

    def scalar(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        # torch-xla would build a 0-d tensor that is 0 or 1 into the program, and compile it anew.
        return tensor.reshape(1).to(device).reshape(())

    def upload(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        self.settle([uploaded := tensor.to(device)])
        return uploaded

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        self.settle([tensor])
        return tensor.to(CPU)

    def copy_between(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self.upload(self.download(tensor), device)

    def call(self, name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        is_ours = bool(tensors)  # a user's function holds its own
        if is_ours and not all(map(_is_trusted, name.split(", "))):
            raise NotImplementedError(name)
        try:
            with _Mending() if is_ours else _LabellingReads():
                results = function(*tensors)
            # Left lazy, each result would be a program of its own, and run again for each use.
            leaves = torch_internals.tree_leaves(results)
            self.settle([each for each in leaves if getattr(each, "is_xla", False)])
        except RuntimeError as error:
            if not is_ours or self.is_out_of_memory(error):
                raise
            raise NotImplementedError(name) from error  # such as a dtype that it cannot lower
        return results

    def settle(self, tensors: list[torch.Tensor]) -> None:
        task = current_task()
        torch_internals.run_xla_program(tensors, wait=task is None or task.debug)

    def _try_dtype(self, dtype: torch.dtype) -> bool:
        # complex128 loses its imaginary part, and results come back in the wrong complex type.
        # A TPU imitates float64 with pairs of float32, which have fewer bits and less range.
        if dtype.is_complex or (dtype == torch.float64 and not self._is_cpu_plugin()):
            return False
        # Whatever is narrowed on its way shows here, such as float32 under XLA_USE_BF16.
        if dtype.is_floating_point:
            sample = torch.tensor([1 / 3], dtype=dtype)
        else:
            sample = torch.tensor([dtype == torch.bool or torch.iinfo(dtype).max], dtype=dtype)
        return torch.equal(sample.to(self.devices()[0]).to(CPU), sample)

    def _is_cpu_plugin(self) -> bool:
        return bool(self._xla.runtime.device_type() == "CPU")

    def _count_fallbacks(self) -> dict[str, int]:
        metrics = importlib.import_module("torch_xla.debug.metrics")
        return {name: metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops()}


def _is_trusted(name: str) -> bool:
    return not _MISTRUSTED.fullmatch(name) if "[" in name else bool(_TRUSTED.fullmatch(name))


class _LabellingReads(TorchFunctionMode):
    """Computes the operands of a call that reads their values, as `.item()` does, beforehand.

    torch-xla would run that program with no label, and might take it for another. Which calls read
    is found by watching each kind, until it has been seen to leave a pending tensor on the device.
    """

    _lazy_calls: ClassVar[set[Any]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        leaves = torch_internals.tree_leaves((args, kwargs))
        kind = (func, *map(_kind_of, leaves))
        on_xla = [each for each in leaves if getattr(each, "is_xla", False)]
        if kind in self._lazy_calls or not torch_internals.is_pending_on_xla(on_xla):
            return func(*args, **(kwargs or {}))
        torch_internals.run_xla_program(on_xla, wait=False)
        downloads = _count_downloads()
        result = func(*args, **(kwargs or {}))
        if _count_downloads() == downloads:
            self._lazy_calls.add(kind)
        return result


def _kind_of(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.device.type
    return argument if isinstance(argument, str | torch.device | torch.dtype) else type(argument)


def _count_downloads() -> int:
    metrics = importlib.import_module("torch_xla.debug.metrics")
    return (metrics.metric_data("TransferFromDeviceTime") or [0])[0]


class _Mending(PropagatingNaN):
    """XLA's product with a mask passes over a NaN, as its extremes may."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.to and args[0].dtype == torch.bool and result.is_floating_point():
            return args[0].to(torch.int32).to(result.dtype)  # which XLA no longer sees as a mask
        return result
