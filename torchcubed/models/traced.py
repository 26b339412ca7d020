"""A model's graphs, each captured whole by Dynamo and built by Inductor."""

import builtins
import copy
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchcubed._task import Compilation, current_task
from torchcubed.array_api.interop import users_code
from torchcubed.devices.cpu import use_threads
from torchcubed.devices.torch_internals import dynamo, inductor
from torchcubed.kernels.evaluate import take_threads
from torchcubed.kernels.inductor_module import TUNING_LOCK

_numbers = itertools.count()


def _frame(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Run as plain Python, it does nothing. So a result proves that compiled code made it.
    if is_dynamo_compiling():
        return (function(*args, **kwargs),)
    return None


class Traced:
    def __init__(self) -> None:
        # Dynamo keeps graphs, and counts them, by code object. These are this model's alone.
        code = _frame.__code__.replace(co_name=f"model_{next(_numbers)}")
        scope = {"__builtins__": vars(builtins), "is_dynamo_compiling": is_dynamo_compiling}
        self._frame = FunctionType(code, scope)
        self.graphs = 0

    def run(self, function: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any] | None:
        """The result in a tuple, or None if no graph fits, and then nothing has run."""
        if not self.graphs:
            return None
        return self._enter(dynamo.run_compiled_frame, args, function, args, kwargs)

    def compile_and_run(self, function: Any, args: Sequence[Any], kwargs: Any) -> tuple[Any]:
        start = time.perf_counter()
        # Dynamo's graphs and guards would keep the weights alive.
        weakref.finalize(self, dynamo.forget_frame, self._frame).atexit = False
        result, cached = self._enter(dynamo.compile_frame, args, _build, function, args, kwargs)
        if result is None:
            raise RuntimeError("Dynamo is switched off")
        self.graphs += 1
        if task := current_task():
            task.log.compilations.append(Compilation(time.perf_counter() - start, cached))
        return result

    def _enter(self, way: Callable[..., Any], batch: Sequence[Any], *arguments: Any) -> Any:
        for each in batch:
            if isinstance(each, torch.Tensor) and each.ndim:
                dynamo.mark_first_axis_dynamic(each)
        # Dynamo would compile again for each number of threads. The kernels take any number.
        before = use_threads(1)
        try:
            # Other threads put a hook on all modules now and then, which would change the graph.
            with users_code():
                return way(self._frame, *arguments)
        finally:
            use_threads(before)


def _build(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    reference = copy.deepcopy(graph)
    kernels = inductor.inductor_function(graph, examples)
    verdict: list[bool] = []

    def run(*inputs: Any) -> Any:
        take_threads()
        if not verdict:
            # Other threads find this graph as soon as Dynamo has it, before its first launch.
            with TUNING_LOCK:
                if not verdict:
                    eager = reference(*_scratch(inputs))
                    verdict.append(_agree(eager, kernels(*_scratch(inputs))))
        if not verdict[0]:
            raise ArithmeticError("the compiled graph's values differ from the eager ones")
        return kernels(*inputs)

    return run


def _scratch(inputs: Sequence[Any]) -> list[Any]:
    """Inputs for a trial run, which may write to them."""
    return [
        each.clone()
        if isinstance(each, torch.Tensor) and not isinstance(each, nn.Parameter)
        else each
        for each in inputs
    ]


def _agree(eager: Sequence[Any], compiled: Sequence[Any]) -> bool:
    """Inductor is known to get some operations wrong, such as the minimum of bytes."""
    for expected, actual in zip(eager, compiled, strict=True):
        if not isinstance(expected, torch.Tensor) or not expected.numel():
            continue
        if expected.is_floating_point() or expected.is_complex():
            relative = torch.finfo(expected.dtype).eps ** 0.45
            absolute = relative * float(expected.abs().nan_to_num(0, 0).mean(dtype=torch.float64))
            if not torch.allclose(actual, expected, relative, absolute, equal_nan=True):
                return False
        elif not torch.equal(actual, expected):
            return False
    return True
