"""Adding a layer to the network that made its inputs.

The planner fuses operations chunk by chunk, so in a chain of convolutions each would need the
neighbouring chunks of the one before. A network is instead one operation on the model's input, with
the halo of all its layers. Each new layer builds that operation again, and the old one goes unused.
When halos would waste too much work, or memory is short, a new network starts from a stored array.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from torchcubed.compat.internals import CoreArray, memory_repr
from torchcubed.devices.dtypes import from_numpy, native, torch_holds
from torchcubed.lazy.build import (
    Block,
    Lazy,
    Shape,
    Spans,
    chunk_shape,
    fitted_chunks,
    operation,
    task_memory,
)
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.networks.ambiguity import warn_if_ambiguous
from torchcubed.lazy.networks.layers import Layer, Region
from torchcubed.lazy.networks.running import Network
from torchcubed.lazy.networks.tiles import Graph, Tiling, longest
from torchcubed.lazy.networks.traces import Trace, hidden, record, trace_of
from torchcubed.lazy.operands import as_operand, lazy_of, shrunk, spec_of
from torchcubed.lazy.source_copies import kept
from torchcubed.lazy.write_through import snapshot
from torchcubed.plan.declared import COSTLY, PURE

# Building a network takes time that grows with the square of its depth.
_DEEPEST = 128
# How many times the least work a network may take. It ends sooner where branches have just met,
# because a branch that is cut off later has to run the layers before it again.
_MOST_WASTE, _MOST_WASTE_AT_A_JOIN = 1.75, 1.3
# An array in memory that is over this share of a task's is an operand in chunks, not a weight.
_ROOM_FOR_A_WEIGHT = 1 / 8
# A network whose layers cost more than this for each element is never computed twice.
_MOST_COST_REPEATED = 4


def is_weight(value: Any, x: Lazy) -> bool:
    """Whether each task that works on `x` can hold all of this array."""
    return bool(value.nbytes <= _ROOM_FOR_A_WEIGHT * task_memory(x))


def held_or_lazy(value: Any, x: Lazy) -> Any:
    """An operand of which each tile of `x` needs only a part."""
    return value if is_weight(value, x) else lazy_of(value, x)


def layered(layer: Layer, *inputs: Any) -> Lazy:
    """The result of a layer, fused with those before it if that pays. The first input is lazy."""
    if 0 in layer.shape:
        return lazy_of(np.empty(layer.shape, layer.dtype), *inputs)
    if any(map(trace_of, inputs)) and (result := _fused(layer, inputs)) is not None:
        return result
    with hidden():
        trace = _trace(layer, inputs)
    graph = Graph(trace)
    tiling = graph.fitted(_like_input(layer, inputs[0]))
    if tiling.nbytes > graph.memory:
        raise ValueError(
            f"{layer.label} needs {memory_repr(tiling.nbytes)} for a block of shape "
            f"{longest(tiling.parts[0].made)} and its weights, which exceeds allowed_mem "
            f"({memory_repr(graph.memory)}): allow more memory"
        )
    return _built(trace, graph, tiling)


def traced(build: Callable[[], Lazy], describe: Callable[[], Layer], *inputs: Any) -> Lazy:
    """The result of a cheap operation, such as a sum or a slice, through which layers can fuse.

    It is the ordinary operation that `build` makes, so that many of them share one run of the
    network before them. But where it joins branches of a network, each would run what they share.
    """
    traces = {trace for trace in map(trace_of, inputs) if trace}
    if not traces or max(trace.depth for trace in traces) >= _DEEPEST:
        return build()
    layer, inputs = describe(), tuple(map(as_operand, inputs))
    lazy = next(x for x in inputs if trace_of(x))
    is_held = all(isinstance(x, CoreArray) or is_weight(x, lazy) for x in inputs)
    if not (is_held and all(torch_holds(x.dtype) and 0 not in x.shape for x in (layer, *inputs))):
        return build()
    if len(traces) > 1:
        return build() if (result := _fused(layer, inputs)) is None else result
    trace = _trace(layer, inputs)
    with hidden():
        result = build()
    record(result, trace)
    return result


def _trace(layer: Layer, inputs: Sequence[Any]) -> Trace:
    spec = spec_of(*inputs)

    def given(x: Any) -> Trace:
        if isinstance(x, CoreArray):
            warn_if_ambiguous(x)
        x = snapshot(x) if isinstance(x, CoreArray) else kept(x, spec, in_memory=True)
        return Trace(Layer("input", x.shape, native(x.dtype)), given=x)

    traces = tuple(trace_of(x) or given(x) for x in inputs)
    branches = {each for each in traces if each.given is None}
    follows_join = len(branches) > 1 or (layer.cost == 1 and any(t.follows_join for t in branches))
    return Trace(layer, traces, None, 1 + max(each.depth for each in traces), follows_join)


def _fused(layer: Layer, inputs: Sequence[Any]) -> Lazy | None:
    trace = _trace(layer, inputs)
    if trace.depth > _DEEPEST:
        return None
    graph, first = Graph(trace), next(index for index, x in enumerate(inputs) if trace_of(x))
    tiling = graph.fitted(_like_input(layer, inputs[first], first))
    ends_well = trace.inputs[first].follows_join and not trace.follows_join
    most = _MOST_WASTE_AT_A_JOIN if ends_well else _MOST_WASTE
    if tiling.nbytes > graph.memory or graph.waste(tiling) > most:
        return None
    return _built(trace, graph, tiling)


def _like_input(layer: Layer, x: Lazy, position: int = 0) -> Shape:
    """Chunks for a layer's result that are as many as those of one of its inputs."""
    steps = list(layer.shape)
    for (axis, _), step, length in zip(layer.uses[position], chunk_shape(x), x.shape, strict=True):
        if axis is not None and step < length:
            ratio = layer.shape[axis] / length
            steps[axis] = step * round(ratio) if ratio >= 1 else -(-step // round(1 / ratio))
    return fitted_chunks(steps, layer.shape)


def _built(trace: Trace, graph: Graph, tiling: Tiling) -> Lazy:
    weights = [nn.Parameter(from_numpy(each), requires_grad=False) for each in graph.weights]
    computed = [layer for layer in graph.layers if layer.function]
    blocks = []
    for x, part in zip(graph.sources, graph.parts(tiling.steps), strict=False):
        spans = [
            Spans(root, start, stop) if np.ndim(start) else Spans(None, [start], [stop])
            for start, stop, root in part.wanted
        ]
        blocks.append(Block(_readable(x, part.wanted, graph, tiling), spans))
    result = operation(
        ", ".join(dict.fromkeys(layer.label for layer in computed)),
        Network(graph.layers, graph.inputs, nn.ParameterList(weights), tiling.steps),
        *blocks,
        shape=graph.shape,
        chunks=tiling.steps,
        dtype=trace.layer.dtype,
        traits=COSTLY if sum(layer.cost for layer in computed) > _MOST_COST_REPEATED else PURE,
        block_id=True,
        extra_bytes=tiling.activations,
        fixed_bytes=graph.weight_bytes,
        by_edges=True,
    )
    record(result, trace)
    return result


def _readable(x: Lazy, block: Region, graph: Graph, tiling: Tiling) -> Lazy:
    """`x`, in smaller chunks if decoding its own would exceed a task's memory or its work."""
    own, lengths = chunk_shape(x), longest(block)
    room = math.ceil(math.prod(own) * graph.decoded_share)
    work = tiling.work * math.prod(tiling.steps) / math.prod(graph.shape)
    is_shared = any(np.ndim(span.start) for span in block)
    if math.prod(own) <= room and not (is_shared and math.prod(own) > 4 * work):
        return x
    return rechunked(x, shrunk(list(map(min, own, lengths)), room))
