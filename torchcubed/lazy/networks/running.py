"""The function of a network's operation: all its layers, for one tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchcubed import array_api
from torchcubed._task import note_mode, span
from torchcubed.array_api.array import Array, device_of, node_of, wrap
from torchcubed.array_api.operands import result_node
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import from_torch, to_torch
from torchcubed.devices.registry import driver
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.kernels.evaluate import evaluate, take_threads
from torchcubed.lazy.networks.layers import Layer, Region, Span, parts_for
from torchcubed.lazy.protocol import Shape
from torchcubed.models.function import note_lacking
from torchcubed.models.model import model_of


@dataclass(frozen=True)
class Network:
    layers: Sequence[Layer]  # the lazy arrays, the weights, and then each layer after its inputs
    inputs: Sequence[Sequence[int]]
    weights: nn.ParameterList  # a module, so that it goes to each device once in a computation
    steps: Shape

    def __call__(self, *blocks: Any, block_id: Shape) -> Array:
        last, arrays = self.layers[-1], list(map(array_api.asarray, blocks))
        along = zip(block_id, self.steps, last.shape, strict=True)
        tile = tuple(Span(index * step, min((index + 1) * step, n)) for index, step, n in along)
        parts, home = parts_for(self.layers, self.inputs, tile), record.default_device()
        device = record.device_for(last.label, home, *{layer.dtype for layer in self.layers})
        values = {
            index: (_on(device, x), part.wanted)
            for index, (x, part) in enumerate(zip(arrays, parts, strict=False))
        }
        weights: Any = model_of(self.weights).on(device, last.label)[0]
        for index, weight in enumerate(weights, len(blocks)):
            node = record.leaf(weight.detach(), self.layers[index].dtype)
            values[index] = wrap(node), tuple(Span(0, n) for n in weight.shape)
        last_uses = {source: index for index, each in enumerate(self.inputs) for source in each}
        for index in range(len(values), len(self.layers)):
            layer, sources, part = self.layers[index], self.inputs[index], parts[index]
            given = [_cropped(*values[s], to) for s, to in zip(sources, part.blocks, strict=True)]
            values[index] = _applied(layer, given, part.blocks[0], device), part.made
            for source in set(sources):
                if last_uses[source] == index:
                    del values[source]
        return _on(home, _cropped(*values[len(self.layers) - 1], tile))


def _on(device: torch.device, x: Array) -> Array:
    return x if device_of(x) == device else wrap(record.to_device(node_of(x), device))


def _cropped(x: Array, held: Region, wanted: Region) -> Array:
    if x.shape == tuple(each.stop - each.start for each in wanted):
        return x
    pairs = zip(held, wanted, strict=True)
    return x[tuple(slice(int(b.start - a.start), int(b.stop - a.start)) for a, b in pairs)]


def _applied(layer: Layer, given: list[Array], block: Region, device: torch.device) -> Array:
    """The result is evaluated, or it would keep its inputs for longer than the plan has counted."""
    function: Any = layer.function
    if not layer.takes_tensors:
        result = array_api.asarray(function(*given)).astype(layer.dtype, copy=False)
        evaluate([node_of(result)])
        return result
    evaluate(nodes := list(map(node_of, given)))
    tensors = [to_torch(record.tensor_of(node), node.dtype) for node in nodes]
    options = {"starts": [int(each.start) for each in block]} if layer.takes_starts else {}
    note_mode("eager")
    take_threads()
    with span("compute"):
        try:
            made = driver(device.type).call(layer.label, lambda: function(*tensors, **options), ())
        except NotImplementedError:
            if device == CPU:
                raise
            made = move(function(*(move(each, CPU) for each in tensors), **options), device)
            note_lacking(layer.label, device)
    result = wrap(result_node(*from_torch(made), nodes), scalar=False)
    return result.astype(layer.dtype, copy=False)  # autocast differs between devices
