"""Keeping the caller's choices of precision, and torch's other modes, away from tasks.

Some of torch's switches belong to the process, so they are held while any task runs and are then
put back. For float32 torch has an old and a new set of them, and refuses to read the old ones while
the two disagree.
"""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from torchcubed.devices.process_setting import ProcessSetting
from torchcubed.devices.torch_internals import (
    cudnn_tf32_reading_as_off,
    without_autocast,
    without_function_modes,
)

_ROUNDED = ("tf32", "bf16")
_SUMS_IN_16_BITS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_SUBNORMAL = 5e-324


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """torch as a new process has it, but for gradients, which are off."""
    with TORCH_DEFAULTS.held(), ExitStack() as stack:
        stack.enter_context(without_function_modes())  # the default device is one
        if _SUBNORMAL + _SUBNORMAL == 0:  # torch cannot be asked, and the switch is the thread's
            torch.set_flush_denormal(False)
            stack.callback(torch.set_flush_denormal, True)
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        with without_autocast(), torch.no_grad():
            yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Keep all of float32's precision on CUDA.

    By default cuDNN rounds float32 to ten bits, and cuBLAS may add 16-bit products in 16 bits.
    """
    with TORCH_DEFAULTS.held(), _WHOLE_IN_CUDNN.held(), _WHOLE_IN_CUBLAS.held():
        yield


def _use_defaults(undo: ExitStack) -> None:
    if (dtype := torch.get_default_dtype()) != torch.float32:
        undo.callback(torch.set_default_dtype, dtype)
        torch.set_default_dtype(torch.float32)
    backends: Any = torch.backends
    products = (backends.cuda.matmul, backends.mkldnn.matmul)
    switches = (*products, backends.mkldnn.conv, backends.mkldnn.rnn)
    if not any(switch.fp32_precision in _ROUNDED for switch in switches):
        return
    for switch in switches:
        undo.callback(_put_back, switch, switch.fp32_precision)
    with contextlib.suppress(RuntimeError):  # the user has moved on to the new switches
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    _keep_whole(switches)


def _switch_off_cublas(undo: ExitStack) -> None:
    for name in _SUMS_IN_16_BITS:
        if getattr(torch.backends.cuda.matmul, name):
            undo.callback(setattr, torch.backends.cuda.matmul, name, True)
            setattr(torch.backends.cuda.matmul, name, False)


def _switch_off_cudnn(undo: ExitStack) -> None:
    cudnn: Any = torch.backends.cudnn
    for switch in (cudnn.conv, cudnn.rnn):
        undo.callback(_put_back, switch, switch.fp32_precision)
    with contextlib.suppress(RuntimeError):  # the user has moved on to the new switches
        undo.callback(_put_back_old_switch, cudnn.allow_tf32)
    # Set cuDNN's parent switch: a child that has been set never again follows its parent.
    undo.callback(_put_back, cudnn, cudnn.fp32_precision)
    cudnn.fp32_precision = "ieee"
    _keep_whole((cudnn.conv, cudnn.rnn))
    undo.enter_context(cudnn_tf32_reading_as_off())


def _put_back_old_switch(allowed: bool) -> None:
    """A model that uses `cudnn.flags` leaves it as it read it, or at odds with the new switches."""
    with contextlib.suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32 == allowed:
            return
    with contextlib.suppress(RuntimeError):  # the user has frozen torch's flags
        torch.backends.cudnn.allow_tf32 = allowed


def _keep_whole(switches: tuple[Any, ...]) -> None:
    for switch in switches:
        if switch.fp32_precision in _ROUNDED:
            switch.fp32_precision = "ieee"


def _put_back(switch: Any, precision: str) -> None:
    # A switch that followed `torch.backends.fp32_precision` must go on following it.
    for value in ("none", precision):
        if switch.fp32_precision != precision:
            switch.fp32_precision = value


TORCH_DEFAULTS = ProcessSetting(_use_defaults)
_WHOLE_IN_CUDNN = ProcessSetting(_switch_off_cudnn)
_WHOLE_IN_CUBLAS = ProcessSetting(_switch_off_cublas)
