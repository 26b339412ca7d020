"""The layers of `torch.nn.functional`, apart from those that resample and the elementwise ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from torchcubed import lazy
from torchcubed.lazy.build import Lazy, task_memory
from torchcubed.lazy.dispatch.binding import Function
from torchcubed.lazy.networks.fusing import held_or_lazy, is_weight, layered
from torchcubed.lazy.networks.layers import Layer, Window, broadcast_uses
from torchcubed.lazy.operands import as_operand, lazy_of
from torchcubed.lazy.torch_forms.functions import vector_norm, widened
from torchcubed.lazy.torch_forms.kernels import on_tiles, torch_dtype, zeros
from torchcubed.lazy.torch_forms.resampling import adaptive_pool, interpolate

# About this many multiplications take as long as copying an element.
_PRODUCTS_IN_A_COPY = 32
# oneDNN stores channels in groups of this many.
_CHANNEL_GROUP = 16
# Each tile gets all of a layer's padding, so deeper padding is an operation of its own.
_DEEPEST_PADDING = 64
# A row that a layer needs whole must fit in a task this many times.
_ROWS_IN_A_TASK = 64
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _each(value: Any, dims: int) -> list[int]:
    values = np.atleast_1d(value).tolist()
    if len(values) not in (1, dims):
        raise ValueError(f"expected one number or {dims}, one for each spatial axis, not {value}")
    return values * (dims // len(values))


def _space(name: str, x: Any, dims: int) -> range:
    if x.ndim - dims not in (1, 2):
        raise RuntimeError(
            f"{name} takes {dims + 1} axes, or {dims + 2} with the batch's, and was given the "
            f"shape {tuple(x.shape)}"
        )
    return range(x.ndim - dims, x.ndim)


def _sliding(
    name: str, x: Any, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> dict[int, Window | None]:
    dims, windows = len(kernel), dict[int, Window | None]()
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, _each(dilation, dims), strict=True)]
    if isinstance(padding, str):
        padding = [(span - 1) // 2 * (padding == "same") for span in spans]
    along = zip(
        _space(name, x, dims), spans, _each(stride, dims), _each(padding, dims), strict=True
    )
    for axis, span, step, pad in along:
        if "transpose" in name:
            after = max(-(-pad // max(step, 1)), -((span - 2 * pad) // max(step, 1)) + 1)
            before = max(span - 1 - pad, 0) // max(step, 1)
            windows[axis] = Window(x.shape[axis], before, after, up=step)
        else:  # torch refuses a stride of zero when it is tried
            after, down = span - step - pad, max(step, 1)
            windows[axis] = Window(x.shape[axis], pad, after, down=down, least=max(span, 1))
    return windows


def _convolved(name: str, x: Any, weight: Any, bias: Any, **options: Any) -> Lazy:
    dims, is_transposed = int(name[-2]), "transpose" in name
    if weight.ndim != dims + 2:
        raise RuntimeError(f"{name} takes a weight of {dims + 2} axes, not {tuple(weight.shape)}")
    sliding = (options[key] for key in ("stride", "padding", "dilation"))
    axes = _sliding(name, x, weight.shape[2:], *sliding) | {-dims - 1: None}
    given = x.shape[-dims - 1]
    made = weight.shape[1] * options["groups"] if is_transposed else weight.shape[0]
    # oneDNN copies the block and the result into its own layout.
    scratch = [-(-n // _CHANNEL_GROUP) * _CHANNEL_GROUP / max(n, 1) for n in (given, made)]
    scratch[0] += 1
    # Without it torch unfolds every window, as it also does for narrow volumes.
    is_float32 = weight.dtype in (torch.float32, np.float32)
    if dims == 3 or not (is_float32 and torch.backends.mkldnn.is_available()):
        unfolded = math.prod(weight.shape[1:]) * options["groups"]
        scratch[not is_transposed] += unfolded / max(weight.shape[0], 1)
    cost = 2 + math.prod(weight.shape) / max(made, 1) / _PRODUCTS_IN_A_COPY
    weights = {"weight": weight, "bias": bias}
    return on_tiles(name, x, axes, weights, scratch=(scratch[0], scratch[1]), cost=cost, **options)


def _conv(
    name: str,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Lazy:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolved(name, input, weight, bias, **options)


def _conv_transpose(
    name: str,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Lazy:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolved(name, input, weight, bias, output_padding=output_padding, **options)


def _pooled(name: str, x: Lazy, kernel_size: Any, stride: Any, **options: Any) -> Lazy:
    kernel = _each(kernel_size, int(name[-2]))
    stride = kernel_size if stride is None or not np.size(stride) else stride
    padding, dilation = options.get("padding", 0), options.get("dilation", 1)
    axes = _sliding(name, x, kernel, stride, padding, dilation)
    is_plain = not (np.any(padding) or np.any(np.not_equal(dilation, 1)))
    is_plain = is_plain and not (options.get("divisor_override") or "norm_type" in options)
    if is_plain and tuple(kernel) == x.shape[-len(kernel) :]:  # a window that may not fit in memory
        return adaptive_pool(f"adaptive_{name}", x, 1)
    # Finding a maximum also notes its position, in eight bytes.
    scratch = (3, 8 / x.dtype.itemsize)
    cost = 1 + math.prod(kernel) / _PRODUCTS_IN_A_COPY
    options |= {"kernel_size": kernel_size, "stride": stride}
    return on_tiles(name, x, axes, scratch=scratch, cost=cost, **options)


def _max_pool(
    name: str,
    input: Lazy,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Lazy:
    if return_indices:
        return NotImplemented
    options = {"padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _pooled(name, input, kernel_size, stride, **options)


def _avg_pool(
    name: str,
    input: Lazy,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Lazy:
    options = {"padding": padding, "ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    if divisor_override is not None:
        options["divisor_override"] = divisor_override
    return _pooled(name, input, kernel_size, stride, **options)


def _lp_pool(
    name: str,
    input: Lazy,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Lazy:
    return _pooled(name, input, kernel_size, stride, norm_type=norm_type, ceil_mode=ceil_mode)


def _pixel_shuffle(input: Lazy, upscale_factor: int) -> Lazy:
    axes = {axis: Window(input.shape[axis], up=upscale_factor) for axis in (-2, -1)}
    return on_tiles("pixel_shuffle", input, {**axes, -3: None}, upscale_factor=upscale_factor)


def _pixel_unshuffle(input: Lazy, downscale_factor: int) -> Lazy:
    step = max(downscale_factor, 1)
    axes = {axis: Window(input.shape[axis], down=step, least=step) for axis in (-2, -1)}
    return on_tiles("pixel_unshuffle", input, {**axes, -3: None}, downscale_factor=downscale_factor)


def _pad(input: Lazy, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Lazy:
    if len(pad) % 2 or len(pad) > 2 * input.ndim or mode not in _PAD_MODES:
        raise RuntimeError(
            f"pad takes two widths for each of at most {input.ndim} axes, and a mode among "
            f"{list(_PAD_MODES)}. It was given {tuple(pad)} and {mode!r}"
        )
    pairs = np.reshape([*pad, *[0] * (2 * input.ndim - len(pad))], (-1, 2))[::-1]
    if (pairs < 0).any():
        if mode != "constant":
            return NotImplemented
        crops = zip(np.maximum(-pairs, 0).tolist(), input.shape, strict=True)
        input = input[tuple(slice(before, n - after) for (before, after), n in crops)]
    widths = np.maximum(pairs, 0).tolist()
    if mode != "circular" and max(pad, default=0) <= _DEEPEST_PADDING and input.size:
        axes = {
            axis: Window(n, before, -before, least=1 + max(before, after) * (mode == "reflect"))
            for axis, (n, (before, after)) in enumerate(zip(input.shape, widths, strict=True))
            if before or after
        }
        options = {"pad": [max(int(each), 0) for each in pad], "mode": mode, "value": value}
        return on_tiles("pad", input, axes, **options)
    limits = {"reflect": np.subtract(input.shape, 1), "circular": input.shape}.get(mode, np.inf)
    if (pairs.max(axis=1) > limits).any():
        raise RuntimeError(f"{mode} padding of {tuple(pad)} exceeds the shape {input.shape}")
    fill = {"constant_values": value or 0} if mode == "constant" else {}
    return lazy.pad(input, widths, _PAD_MODES[mode], **fill)


def _holds_rows(x: Any, elements: int) -> bool:
    return bool(_ROWS_IN_A_TASK * elements * x.dtype.itemsize <= task_memory(x))


def _linear(input: Any, weight: Any, bias: Any = None) -> Lazy:
    x, weight = lazy_of(input, weight, bias), as_operand(weight)
    if weight.ndim == 2 and is_weight(weight, x) and _holds_rows(x, max(weight.shape)):
        cost = 2 + weight.shape[1] / _PRODUCTS_IN_A_COPY
        return on_tiles("linear", x, {-1: None}, {"weight": weight, "bias": bias}, cost=cost)
    dtype = torch.nn.functional.linear(zeros((1, 1), x), zeros((1, 1), weight)).dtype
    product = lazy.matmul(x, weight.T)
    return lazy.astype(product if bias is None else product + bias, dtype, copy=False)


def _embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lazy:
    if max_norm is not None:  # torch rewrites the rows that are looked up
        return NotImplemented
    x = lazy_of(input, weight)
    torch.nn.functional.embedding(zeros(1, x), torch.zeros(1, 1, device="cpu"))
    # torch refuses a negative index, where NumPy would count from the end.
    return lazy.take(lazy_of(weight, x), lazy.where(x < 0, len(weight), x), axis=0)


def _refuse_training(name: str, cause: str) -> None:
    raise ValueError(
        f"{name} in training mode {cause}, so it cannot be lazy. Call model.eval() first. To "
        "train, take batches from torchcubed.ArrayDataset"
    )


def _dropout(name: str, input: Lazy, p: float = 0.5, training: bool = True) -> Lazy:
    if training and p:
        _refuse_training(name, "is random")
    return input


def _rrelu(input: Lazy, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    if training:
        _refuse_training("rrelu", "is random")
    return torch.nn.functional.leaky_relu(input, (lower + upper) / 2)  # type: ignore[arg-type]


def _standardised(
    name: str, x: Lazy, mean: Any, variance: Lazy, eps: float, weight: Any, bias: Any
) -> Lazy:
    """The statistics and the weights broadcast against `x`."""
    if not torch_dtype(x).is_floating_point:
        raise RuntimeError(f"{name} takes floats, not {x.dtype}: cast the array, as with x.float()")
    work = variance.dtype
    affine = 1 if weight is None else weight, 0 if bias is None else bias
    given = mean, 1 / lazy.sqrt(variance + eps), *affine
    operands = [as_operand(each).astype(work) for each in given]
    uses = [broadcast_uses(each.shape, x.ndim) for each in (x, *operands)]
    layer = Layer(name, x.shape, x.dtype, _scaled, uses, scratch=(0, 2 * work.itemsize))
    return layered(layer, x, *(held_or_lazy(each, x) for each in operands))


def _scaled(x: Any, mean: Any, scale: Any, weight: Any, bias: Any) -> Any:
    return (x.astype(mean.dtype, copy=False) - mean) * scale * weight + bias


def _moments(x: Lazy, axes: Sequence[int]) -> tuple[Lazy, Lazy]:
    x, options = widened(x), {"axis": tuple(axes), "keepdims": True}
    return lazy.mean(x, **options), lazy.var(x, **options)


def _by_channel(x: Lazy, *vectors: Any) -> list[Any]:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [None if each is None else as_operand(each).reshape(shape) for each in vectors]


def _channel_norm(
    name: str,
    input: Lazy,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    use_input_stats: bool = False,
) -> Lazy:
    """`batch_norm` and `instance_norm`, which have two names for using the input's statistics."""
    if not (training or use_input_stats):
        weights = {"running_mean": running_mean, "running_var": running_var}
        weights |= {"weight": weight, "bias": bias}
        return on_tiles("batch_norm", input, {1: None}, weights, eps=eps)
    if running_mean is not None:
        _refuse_training(name, "updates the model's statistics")
    axes = [*[0] * (name == "batch_norm"), *range(2, input.ndim)]
    return _standardised(
        name, input, *_moments(input, axes), eps, *_by_channel(input, weight, bias)
    )


def _group_norm(
    input: Lazy, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Lazy:
    count, channels = input.shape[:2]
    if num_groups < 1 or channels % num_groups:
        raise RuntimeError(f"group_norm cannot make {num_groups} groups of {channels} channels")
    means, variances = _moments(input, range(2, input.ndim))
    shape, grouped = means.shape, (count, num_groups, channels // num_groups)
    means, variances = means.reshape(grouped), variances.reshape(grouped)
    mean = means.mean(axis=2, keepdims=True)
    variance = (variances + (means - mean) ** 2).mean(axis=2, keepdims=True)
    mean, variance = (lazy.broadcast_to(each, grouped).reshape(shape) for each in (mean, variance))
    return _standardised(
        "group_norm", input, mean, variance, eps, *_by_channel(input, weight, bias)
    )


def _row_norm(
    name: str,
    input: Lazy,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Lazy:
    """`layer_norm` and `rms_norm`."""
    shape, is_centred = tuple(normalized_shape), name == "layer_norm"
    axes = range(input.ndim - len(shape), input.ndim)
    if input.shape[-len(shape) :] != shape:
        raise RuntimeError(f"{name} over {shape} was given the shape {input.shape}")
    if _holds_rows(input, math.prod(shape)):
        weights = {"weight": weight} | ({"bias": bias} if is_centred else {})
        options: dict[str, Any] = {"normalized_shape": shape, "eps": eps, "scratch": (3, 0)}
        return on_tiles(name, input, dict.fromkeys(axes), weights, **options)
    mean, variance = _moments(input, axes)
    if is_centred:
        return _standardised(name, input, mean, variance, eps, weight, bias)
    eps = torch.finfo(torch_dtype(variance)).eps if eps is None else eps
    return _standardised(name, input, 0, variance + mean * mean, eps, weight, bias)


def _local_response_norm(input: Lazy, size: int, **options: Any) -> Lazy:
    return on_tiles("local_response_norm", input, {1: None}, scratch=(5, 0), size=size, **options)


def _prelu(input: Lazy, weight: Any) -> Lazy:
    return on_tiles("prelu", input, {1: None} if input.ndim > 1 else {}, {"weight": weight})


def _glu(input: Lazy, dim: int = -1) -> Any:
    values, gates = lazy.split(input, 2, axis=dim)
    return values * torch.sigmoid(gates)  # type: ignore[arg-type]


def _normalize(input: Lazy, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Lazy:
    return input / lazy.maximum(vector_norm(input, p, dim, keepdim=True), eps)


def _cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Lazy:
    a, b = (_normalize(x, 2, dim, eps) for x in lazy.broadcast_arrays(x1, x2))
    return lazy.sum(a * b, axis=dim)


def _loss(name: str, input: Any, target: Any, reduction: str = "mean", **others: Any) -> Lazy:
    if any(each is not None for each in others.values()):
        return NotImplemented
    errors = (torch.square if name == "mse_loss" else torch.abs)(torch.sub(input, target))
    return {"mean": lazy.mean, "sum": lazy.sum, "none": lazy.asarray}[reduction](errors)


def _one_hot(input: Lazy, num_classes: int = -1) -> Lazy:
    if num_classes < 0:
        return NotImplemented
    return _embedding(input, np.eye(num_classes, dtype=np.int64))


def _named(function: Function, *names: str) -> dict[str, Function]:
    return {name: partial(function, name) for name in names}


def _for_each_rank(function: Function, *kinds: str) -> dict[str, Function]:
    return _named(function, *(f"{kind}{dims}d" for kind in kinds for dims in (1, 2, 3)))


LAYERS: dict[str, Function] = {
    **_for_each_rank(_conv, "conv"),
    **_for_each_rank(_conv_transpose, "conv_transpose"),
    **_for_each_rank(_max_pool, "max_pool"),
    **_for_each_rank(_avg_pool, "avg_pool"),
    **_for_each_rank(_lp_pool, "lp_pool"),
    **_for_each_rank(adaptive_pool, "adaptive_avg_pool", "adaptive_max_pool"),
    **_for_each_rank(_dropout, "dropout"),
    **_named(_dropout, "dropout", "alpha_dropout", "feature_alpha_dropout"),
    **_named(_channel_norm, "batch_norm", "instance_norm"),
    **_named(_loss, "l1_loss", "mse_loss"),
    **_named(_row_norm, "layer_norm", "rms_norm"),
    "channel_shuffle": lambda input, groups: on_tiles(
        "channel_shuffle", input, {1: None}, groups=groups
    ),
    "cosine_similarity": _cosine_similarity,
    "embedding": _embedding,
    "glu": _glu,
    "group_norm": _group_norm,
    "interpolate": interpolate,
    "linear": _linear,
    "local_response_norm": _local_response_norm,
    "normalize": _normalize,
    "one_hot": _one_hot,
    "pad": _pad,
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "prelu": _prelu,
    "rrelu": _rrelu,
}
