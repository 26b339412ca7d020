"""A stand-in for `torch.cuda` over the simulated devices, in which nothing happens until it must.

Each stream is a queue that runs only when the host or another stream waits for it. New device
memory holds rubbish until then, and so does memory that has been freed. Whatever forgets to wait
therefore gives a wrong value every time, where a GPU would give one now and then.
"""

import contextlib
import threading
import types
import weakref
from collections import defaultdict

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.devices.simulated import COUNT, CPU, aten

_COPIES = (aten.copy_.default, aten._to_copy.default)


def _spoil(tensor):
    tensor.untyped_storage().fill_(0x55)


def _is_sparse(value):
    return getattr(value, "layout", torch.strided) is not torch.strided


class Event:
    def __init__(self, blocking=False):
        self.stream, self.position = None, 0

    def query(self):
        return self.stream.done >= self.position

    def synchronize(self):
        self.stream.cuda.host_waits += 1
        self.stream.run(self.position)


class Stream:
    def __init__(self, cuda, device):
        self.cuda, self.device = cuda, device
        self.queue, self.done = [], 0  # functions to call, and events to wait for

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.position = self, len(self.queue)
        return event

    def wait_stream(self, other):
        self.queue.append(other.record_event())

    def run(self, position):
        """Up to `position`, and on for as long as nothing else has to run first."""
        with self.cuda.lock:
            while self.done < len(self.queue):
                work = self.queue[self.done]
                if not isinstance(work, Event):
                    work()
                elif self.done < position:
                    work.stream.run(work.position)
                elif not work.query():
                    break
                self.queue[self.done] = None
                self.done += 1
                self.cuda.recycle()


class DelayedCuda:
    Event = Event

    def __init__(self, state):
        self.lock = threading.RLock()
        self.host_waits = 0
        self.free_bytes = 1 << 30
        self.pinned = {}  # by address. A copy in flight does not keep a loan of one alive.
        self._default = [Stream(self, torch.device("sim", index)) for index in range(COUNT)]
        self._local = threading.local()
        self._users = defaultdict(list)  # for each block of device memory, the streams known of
        self._freed = []
        state.execute, state.allocated = self._execute, self._allocated

    def Stream(self, device):
        return Stream(self, device)

    def device_count(self):
        return COUNT

    def device(self, device):
        return contextlib.nullcontext()

    def default_stream(self, device):
        return self._default[device.index]

    def current_stream(self, device):
        return vars(self._local).get(str(device)) or self._default[device.index]

    @contextlib.contextmanager
    def stream(self, stream):
        before, vars(self._local)[str(stream.device)] = self.current_stream(stream.device), stream
        try:
            yield
        finally:
            vars(self._local)[str(stream.device)] = before

    def synchronize(self, device):
        self.current_stream(device).record_event().synchronize()

    def mem_get_info(self, device):
        return self.free_bytes, 100 << 30

    def empty_cache(self):
        pass

    def memory_reserved(self, device):
        return 1 << 28

    def memory_allocated(self, device):
        return 1 << 27

    def get_per_process_memory_fraction(self, device):
        return 1.0

    def get_device_properties(self, device):
        return types.SimpleNamespace(name="Delayed", major=9, minor=0, multi_processor_count=1)

    def pinned_tensor(self, shape, dtype):
        block = torch.empty(shape, dtype=dtype)
        self.pinned[block.data_ptr()] = block
        return block

    def record_stream(self, tensor, stream):
        self._users[id(tensor.values_)].append(stream)

    def recycle(self):
        """Freed memory may be reused once the streams that are known to use it have caught up."""
        for freed in list(self._freed):
            values, events = freed
            if all(event.query() for event in events):
                _spoil(values)
                self._freed[:] = [each for each in self._freed if each is not freed]

    def _allocated(self, tensor):
        def free(values):
            events = [stream.record_event() for stream in self._users.pop(id(values), ())]
            self._freed.append((values, events))

        self.record_stream(tensor, self.current_stream(tensor.device))
        weakref.finalize(tensor, free, tensor.values_).atexit = False

    def _execute(self, operation, args, kwargs, device, target):
        if operation.is_view:
            return operation(*args, **kwargs)
        stream = self.current_stream(device)
        is_async = kwargs.get("non_blocking") or (operation is aten.copy_.default and any(args[2:]))
        blocks = operation in _COPIES and not is_async and (target != device or target == CPU)
        # A sparse tensor has no one block of memory to spoil.
        blocks |= "sparse" in operation.__name__ or any(map(_is_sparse, args))
        if blocks or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *operation.tags
        }:
            self.synchronize(device)
            return operation(*args, **kwargs)

        # This call only sizes the results, and positions that are still queued hold anything.
        sizing = (*args[:2], args[2] * 0) if operation is aten.index_select.default else args
        results = args[0] if operation._schema.is_mutable else operation(*sizing, **kwargs)
        args = tree_map_only(torch.Tensor, self._by_address, args)
        targets = [] if operation._schema.is_mutable else tree_leaves(results)
        for each in targets:
            _spoil(each)

        def work():
            for each, value in zip(targets, tree_leaves(operation(*args, **kwargs)), strict=False):
                each.copy_(value)

        stream.queue.append(work)
        return results

    def _by_address(self, tensor):
        block = self.pinned.get(tensor.data_ptr())
        if block is None or not block.ndim:
            return tensor
        return block.view(-1).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
