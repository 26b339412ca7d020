"""Apple's GPU as torch's source and its tracker describe it, on the simulated device "sim:0".

It has each limit that any torch from 2.9 on is known to have: it raises where MPS raises, gives a
wrong value where MPS may, and raises `Abort` where Metal would end the process.
"""

import contextlib
import math
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch

from tests.devices import simulated
from tests.devices.simulated import aten
from torchcubed.devices import mps, registry

_MISSING = (
    *(aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig, aten.linalg_qr, aten.linalg_lstsq),
    *(aten.frexp, aten.gcd, aten.lcm, aten.heaviside, aten.mode, aten.take, aten.put_, aten.vdot),
    *(aten.unique_dim, aten._adaptive_avg_pool3d, aten.adaptive_max_pool3d),
)
_ONLY_REAL = (aten.cumsum, aten.cumprod, aten.pow, aten.asinh, aten.index_add_, aten.scatter_add_)
_ALONG_LAST_FOUR = (aten.cumsum, aten.cumprod, aten.sort, aten.any, aten.all, aten._fft_r2c)


class Abort(BaseException):
    pass


class SimulatedMps:
    def __init__(self, state):
        self.seconds_for_each_operation = 0
        self.emptied = 0
        self._encoding = threading.Lock()
        state.missing_dtypes = (torch.float64, torch.complex128)
        state.before, state.execute = self._before, self._execute
        self.module = SimpleNamespace(
            is_available=lambda: True,
            synchronize=lambda: None,
            empty_cache=self._empty_cache,
            recommended_max_memory=lambda: 10 << 30,
            current_allocated_memory=lambda: 0,
        )

    def _empty_cache(self):
        self.emptied += 1

    def _before(self, operation, device):
        if not self._encoding.acquire(blocking=False):
            raise Abort("A command encoder is already encoding to this command buffer")
        if self.seconds_for_each_operation:
            time.sleep(self.seconds_for_each_operation)
        self._encoding.release()

    def _execute(self, operation, args, kwargs, device, target):
        packet, x = operation.overloadpacket, args[0]
        _refuse(packet, args, kwargs)
        if packet is aten.hypot:
            return (x * x + args[1] * args[1]).sqrt()
        if packet is aten.sort:  # equals come out in any order
            axis = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            ordered, order = operation(x.flip(axis), *args[1:], **kwargs)
            return ordered, x.shape[axis] - 1 - order
        if packet in (aten.max, aten.min, aten.amax, aten.amin) and x.is_floating_point():
            loser = -math.inf if packet in (aten.max, aten.amax) else math.inf
            args = (x.masked_fill(x.isnan(), loser), *args[1:])
        result = operation(*args, **kwargs)
        if packet is aten.nextafter:
            return result.masked_fill(result.abs() < torch.finfo(torch.float32).tiny, 0)
        if packet in (aten.index_add_, aten.scatter_add_, aten.scatter_reduce_):
            return result.copy_(result.int()) if result.dtype == torch.int64 else result
        return result


def _refuse(packet, args, kwargs):
    x = args[0]
    if packet in _MISSING or "sparse" in packet.__name__:
        raise NotImplementedError(f"The operator {packet} is not implemented for the MPS device")
    if packet in _ONLY_REAL and torch.is_tensor(x) and x.is_complex():
        raise RuntimeError(f"{packet} does not support complex types on MPS")
    if packet is aten._adaptive_avg_pool2d and any(map(int.__mod__, x.shape[-2:], args[1])):
        raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
    if packet in _ALONG_LAST_FOUR and x.ndim > 4:
        axes = torch.tensor(kwargs.get("dim", args[1] if len(args) > 1 else 0))
        if (axes % x.ndim < x.ndim - 4).any():
            raise Abort("This class only supports axis = 0, 1, 2, 3")


@contextlib.contextmanager
def as_mps():
    """Give the simulated device those limits, and put the MPS driver in charge of it."""
    simulated.register()
    simulation = SimulatedMps(simulated.state)
    try:
        with (
            mock.patch.object(mps, "mps", simulation.module),
            mock.patch.dict(registry._DRIVERS, sim=mps.MpsDriver),
        ):
            registry.driver.cache_clear()
            yield simulation
    finally:
        registry.driver.cache_clear()
        simulated.state.reset()
