"""Keeping float32 whole on CUDA, where TF32 would round it to ten bits.

cuDNN uses TF32 by default, and cuBLAS if asked. torch's switches belong to the process, so they are
off while any task runs and are then put back. torch has an old and a new set of them, and refuses
to read the old ones while the two disagree.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _switch_off() -> None:
    backends: Any = torch.backends
    cublas, cudnn = backends.cuda.matmul, backends.cudnn
    switches = (cublas, cudnn.conv, cudnn.rnn)
    # The old switch for cuBLAS also sets that of oneDNN.
    for switch in (*switches, backends.mkldnn.matmul):
        _undo.callback(_set, switch, switch.fp32_precision)
    if cublas.fp32_precision == "tf32":
        with contextlib.suppress(RuntimeError):  # the user has moved on to the new switches
            _undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
    with contextlib.suppress(RuntimeError):
        if cudnn.allow_tf32:
            _undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
    for switch in switches:
        if switch.fp32_precision == "tf32":
            switch.fp32_precision = "ieee"


def _set(switch: Any, precision: str) -> None:
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
