"""An accelerator in pure Python, "sim:0" to "sim:3", with real values and CUDA's rules.

Like CUDA it refuses operands from different devices, products of integer matrices, vast batches of
factorisations and spectra that no real signal has, and it sorts floats by their bits. `state`
records every real copy, and can take dtypes or operations away and make allocations fail.
Registration lasts as long as the process.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import pytest
import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
COUNT = 4
CPU = torch.device("cpu")
_FACTORIES = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
)
_PRODUCTS = (aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm)
_MOST_MATRICES = 32_000


@dataclass
class State:
    copies: list = field(default_factory=list)  # (source, target, bytes)
    missing_dtypes: tuple = ()
    # Sees each operation before it runs, with its device. It may raise.
    before: Callable = lambda operation, device: None
    # Runs an operation on the tensors behind the devices' own.
    execute: Callable = lambda operation, args, kwargs, device, target: operation(*args, **kwargs)
    # Sees each tensor that has memory of its own.
    allocated: Callable = lambda tensor: None

    def reset(self):
        vars(self).update(vars(State()))

    def fail(self, operation, error, *, times):
        """Raise `error` from the next few calls of an operation. Returns the list of failures."""
        failures, lock = [], threading.Lock()

        def before(called, device):
            with lock:
                if called.overloadpacket is operation and len(failures) < times:
                    failures.append(device)
                    raise error()

        self.before = before
        return failures


state = State()


class Meter:
    """The most memory in use on any one device at once, given each tensor that is allocated."""

    def __init__(self):
        self.peak, self._sizes, self._held = 0, {}, Counter()
        self._lock = threading.RLock()

    def add(self, tensor):
        storage = tensor.values_.untyped_storage()  # which lives as long as any view of it
        with self._lock:
            if id(storage) not in self._sizes:
                self._sizes[id(storage)] = storage.nbytes()
                self._held[tensor.device] += storage.nbytes()
                self.peak = max(self.peak, self._held[tensor.device])
                weakref.finalize(storage, self._free, id(storage), tensor.device).atexit = False

    def _free(self, key, device):
        with self._lock:
            self._held[device] -= self._sizes.pop(key)


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        if values.dtype in state.missing_dtypes:
            raise TypeError(f"Like MPS, sim devices do not support {values.dtype}")
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            *((values.stride(), values.storage_offset()) if values.layout is torch.strided else ()),
            dtype=values.dtype,
            device=torch.device("sim", device.index or 0),
        )
        tensor.values_ = values
        return tensor

    def __repr__(self):
        return f"SimulatedTensor({self.values_}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operation is aten.copy_.default:
            target, source = args[0].device, args[1].device
        else:
            source = _common_device(operation, tensors)
            target = kwargs.get("device") or source
            if "device" in kwargs:
                kwargs["device"] = CPU
        device = target if source == CPU else source
        state.before(operation, device)
        if operation.overloadpacket in _PRODUCTS and not _is_inexact(args[0]):
            raise NotImplementedError(f"{operation} is not implemented for {args[0].dtype}")
        if operation.__name__.startswith(("linalg_", "_linalg_")):
            assert args[0].shape[:-2].numel() < _MOST_MATRICES, "cuSOLVER refuses such a batch"
        if operation is aten._fft_c2r.default and len(args[1]) == 1:
            _check_real_ends(_values(args[0]), args[1][0], args[3])
        if operation in (aten.copy_.default, aten._to_copy.default) and source != target:
            copied = args[operation is aten.copy_.default]
            state.copies.append((str(source), str(target), copied.nbytes))

        given = {id(_values(tensor)): tensor for tensor in tensors}
        args, kwargs = tree_map_only(SimulatedTensor, _values, (args, kwargs))

        def wrap(values):
            if operation._schema.is_mutable and id(values) in given:
                return given[id(values)]
            if target == CPU:
                return values
            tensor = SimulatedTensor(values, target)
            if operation.is_view:
                tensor.viewed_ = tensors[0]  # whose memory lives on, even after `detach`
            elif values.layout is torch.strided:
                state.allocated(tensor)
            return tensor

        if operation.overloadpacket is aten.sort and args[0].is_floating_point():
            keys = (_bits_in_order(args[0]), *args[1:])
            _, order = state.execute(operation, keys, kwargs, device, target)
            axis = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            results = args[0].gather(axis, order), order
        else:
            results = state.execute(operation, args, kwargs, device, target)
        return tree_map_only(torch.Tensor, wrap, results)


def _check_real_ends(spectrum, axis, length):
    for end in (0,) if length % 2 else (0, length // 2):
        assert not spectrum.imag.select(axis, end).any(), "cuFFT's result is undefined"


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _bits_in_order(values):
    """As a radix sort sees floats: a NaN whose sign bit is set is the least."""
    bits = values.view(getattr(torch, f"int{8 * values.itemsize}"))
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _values(tensor):
    return getattr(tensor, "values_", tensor)


def _common_device(operation, tensors):
    # CUDA takes a 0-d tensor on the CPU for a scalar.
    devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.device != CPU}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"{operation} expected all tensors on one device, but found {found}")
    return devices.pop()


def _make(operation, *args, device, pin_memory=None, **kwargs):
    state.allocated(tensor := SimulatedTensor(operation(*args, device=CPU, **kwargs), device))
    return tensor


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(data, device=...)` copies with Python's dispatch switched off."""
    state.copies.append((str(source.device), str(target.device), source.nbytes))
    _values(target).copy_(_values(source))
    return target


@cache
def register():
    if not hasattr(backend_registration, "_DummyBackendModule") or torch.__version__ < "2.11":
        pytest.skip("a device written in Python needs torch 2.11")

    class Module(backend_registration._DummyBackendModule):
        def device_count(self):
            return COUNT

    backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=Module())
    library = torch.library.Library("aten", "IMPL")
    for operation in _FACTORIES:
        library.impl(operation, partial(_make, operation), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    return library  # the cache keeps it alive
