"""Dynamo's private names, for compiling users' models. It is imported only on use."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


def uncompiled_module(module: torch.nn.Module) -> torch.nn.Module:
    """The module inside one that `torch.compile` returned, or else the module itself."""
    return dict(module._modules.items()).get("_orig_mod", module)  # type: ignore[return-value]


def compiled_alike(compiled: Any, inner: torch.nn.Module) -> torch.nn.Module:
    """Another module, compiled with the options of one that `torch.compile` returned."""
    return type(compiled)(inner, compiled.dynamo_ctx)


def compiler_and_source(each: Any) -> tuple[Any, Callable[..., Any]] | None:
    """The compiler, with its options, and the function behind a result of `torch.compile`."""
    if not isinstance(each, FunctionType) or "_torchdynamo_orig_callable" not in vars(each):
        return None
    cell = dict(zip(each.__code__.co_freevars, each.__closure__ or (), strict=True)).get("self")
    if cell is None or type(cell.cell_contents).__name__ != "OptimizeContext":
        return None
    return cell.cell_contents, vars(each)["_torchdynamo_orig_callable"]


def keep_compiled_call(copied: object) -> None:
    """Move what `Module.compile` made to an attribute that pickling the module does not drop."""
    if call := vars(copied).pop("_compiled_call_impl", None):
        vars(copied)["_call_impl"] = call


def dynamo_counts() -> tuple[int, int]:
    """How many graphs Dynamo has captured, and how many of those Inductor's cache had."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"], counters["inductor"]["fxgraph_cache_hit"]


def mark_first_axis_dynamic(tensor: torch.Tensor) -> None:
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, 0)


def compile_frame(
    frame: Callable[..., Any], backend: Callable[..., Any], *args: Any
) -> tuple[Any, bool]:
    """Call `frame` through Dynamo as one graph. Also say whether Inductor's cache had that."""
    from torch._dynamo import config
    from torch._dynamo.utils import counters

    misses = ("fxgraph_cache_miss", "fxgraph_cache_bypass")
    before = [counters["inductor"][name] for name in misses]
    # With floats as inputs of a graph, Inductor can reuse one call's value for the next.
    with config.patch(specialize_float=True, allow_rnn=True):
        result = torch.compile(frame, backend=backend, fullgraph=True)(*args)
    return result, before == [counters["inductor"][name] for name in misses]


def run_compiled_frame(frame: Callable[..., Any], *args: Any) -> Any:
    """Call `frame`, in its compiled form if one fits these arguments. Nothing is compiled.

    Unlike a function from `torch.compile`, this works while another thread is in `make_fx`.
    """
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    before = set_eval_frame(False)  # type: ignore[arg-type]
    try:
        return frame(*args)
    finally:
        set_eval_frame(before)


def forget_frame(frame: Any) -> None:
    """Drop what Dynamo keeps for a function that has globals of its own."""
    torch._C._dynamo.eval_frame.reset_code(frame.__code__)
    frame.__globals__.clear()
