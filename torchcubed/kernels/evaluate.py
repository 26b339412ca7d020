"""Giving pending nodes their tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchcubed._task import current_task, note_fallback, span
from torchcubed.devices.buffers import empty_tensor
from torchcubed.devices.cpu import use_threads
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import NUMPY_DTYPES, STORAGE_DTYPES
from torchcubed.devices.heap import trim_heap
from torchcubed.devices.registry import driver
from torchcubed.devices.torch_internals import memory_of, tree_map_only
from torchcubed.devices.transfers import move
from torchcubed.kernels.node import Kind, Node, pending_order, rearranged
from torchcubed.kernels.program import Call, extract
from torchcubed.kernels.tiers import run_call

# Nodes that programs do not contain: their inputs are evaluated, and then they are applied.
_OUTSIDE_PROGRAMS = (Kind.BROADCAST, Kind.CONCAT)


def evaluate(roots: Iterable[Node]) -> None:
    """Evaluate `roots` together, so that they share one pass over their inputs."""
    roots = [root for root in roots if root.tensor is None]
    order = pending_order(roots)
    # Data movement at the end of the graph waits until the rest has been computed.
    computed: set[Node] = set()
    for node in reversed(order):
        if node.operation or node in computed:
            computed.update((node, *node.inputs))
    trailing = [node for node in order if node not in computed]
    wanted = [*roots, *(source for node in trailing for source in node.inputs)]

    for node in order:
        if node.kind in _OUTSIDE_PROGRAMS and node in computed and node.tensor is None:
            evaluate([node])
        elif node.operation and not node.operation.traced and _is_done_apart(node):
            _compute([node], node.device)
    by_device: dict[torch.device, dict[Node, None]] = {}
    for node in wanted:
        if node in computed and node.tensor is None:
            by_device.setdefault(node.device, {})[node] = None
    del order, computed
    for device, outputs in by_device.items():
        _compute(list(outputs), device)
    # A concat that only feeds other concats, as in padding each side in turn, is copied just once.
    needed = {*roots, *(s for node in trailing if not _is_host_concat(node) for s in node.inputs)}
    for node in trailing:
        if node in needed or not _is_host_concat(node):
            node.settle(_moved_data(node))


def take_threads() -> None:
    """Use this task's share of the cores, which grows as the other tasks of its step finish."""
    if (task := current_task()) and task.threads:
        use_threads(task.threads())


def call_on_device(name: str, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
    """Call `function` where its tensors are, or on the CPU if that device has no such operation."""
    device = tensors[0].device if tensors else CPU
    if task := current_task():
        trim_heap(task.heap_slack)
    try:
        result = driver(device.type).call(name, function, tensors)
        if task and task.debug:
            driver(device.type).synchronize(device)
        return result
    except Exception as error:
        if device == CPU or not isinstance(error, NotImplementedError):
            if task and task.debug:
                error.add_note(f"The operation that failed is {name}, on {device}.")
            raise
    note_fallback(name, f"{device.type} devices lack this operation, so it ran on the CPU")
    result = function(*(move(tensor, CPU) for tensor in tensors))
    return tree_map_only(torch.Tensor, lambda tensor: _back_on(device, tensor), result)


def _back_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A result may have a dtype that the device lacks, as the FFT of real numbers does on XLA."""
    return move(tensor, device) if driver(device.type).holds(NUMPY_DTYPES[tensor.dtype]) else tensor


def _compute(outputs: list[Node], device: torch.device) -> None:
    order = pending_order(outputs)
    again = (s for node in order if not node.times_computed for s in node.inputs)
    outputs = list(dict.fromkeys([*outputs, *filter(_is_worth_keeping, again)]))
    for node in order:
        node.times_computed += 1

    call, positions = extract(order, outputs)
    take_threads()
    name = ", ".join(dict.fromkeys(operation.name for operation in call.program.operations))
    results = call_on_device(
        name, lambda *inputs: _unshared(call._replace(inputs=list(inputs))), call.inputs
    )
    for node, position in zip(outputs, positions, strict=True):
        node.settle(results[position])


def _is_done_apart(node: Node) -> bool:
    """Whether to evaluate at once what leaves the complex numbers, so that the rest can compile."""
    if node.dtype.kind == "c" or not (task := current_task()) or task.compile is False:
        return False
    return node.inputs[0].dtype.kind == "c" and 4 * node.nbytes <= task.pending_limit


def _is_worth_keeping(node: Node) -> bool:
    """Whether to store a value that is being computed again.

    Otherwise a loop that looks at its state in each round would start from the beginning in each.
    A single operation on stored values is repeated once more, which is quicker than storing it.
    """
    is_single = all(source.tensor is not None for source in node.inputs)
    return node.operation is not None and node.times_computed > is_single


def _unshared(call: Call) -> list[torch.Tensor]:
    """Run a call. An operation that has nothing to do may return its input, which is copied."""
    borrowed = set(map(memory_of, call.inputs))
    return [
        tensor.clone() if memory_of(tensor) in borrowed else tensor for tensor in run_call(call)
    ]


def _moved_data(node: Node) -> torch.Tensor:
    tensors = [source.tensor for source in node.inputs if source.tensor is not None]
    if node.kind is Kind.REARRANGE:
        return rearranged(tensors[0], node.axes)
    if node.kind is Kind.BROADCAST:
        return tensors[0].expand(node.shape)
    with span("compute"):
        if not _is_host_concat(node):
            return torch.cat(tensors, node.axes[0])
        whole = empty_tensor(node.shape, STORAGE_DTYPES[node.dtype], CPU)
        pending = [(node, whole)]
        while pending:
            part, target = pending.pop()
            if part.tensor is not None:
                target.copy_(part.tensor)
            else:
                lengths = [source.shape[part.axes[0]] for source in part.inputs]
                pending += zip(part.inputs, target.split(lengths, part.axes[0]), strict=True)
        return whole


def _is_host_concat(node: Node) -> bool:
    return node.kind is Kind.CONCAT and node.device == CPU
