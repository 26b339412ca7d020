"""A model on a lazy array gives what it gives in memory."""

import warnings

import cloudpickle
import cubed
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import stored
from torchcubed.lazy.lazy_array import LazyArray


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def residual(channels, norm=nn.BatchNorm2d):
    def forward(x, first, second, relu):
        out = second(relu(first(x)))
        out += x
        return relu(out)

    def half():
        return nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), norm(channels))

    return Lambda(forward, half(), half(), nn.ReLU(inplace=True))


def unet(given, made, inner):
    def forward(x, down, inner, up, last):
        skip = down(x)
        y = up(inner(F.max_pool2d(skip, 2)))
        y = F.pad(y, [0, skip.size()[3] - y.size(3), 0, skip.shape[2] - y.shape[2]])
        return last(torch.cat([skip, y], dim=1))

    down = nn.Sequential(nn.Conv2d(given, 4, 3, padding=1), nn.GELU())
    return Lambda(forward, down, inner, nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, made, 3, 1, 1))


def squeezed_and_excited(x, gate):
    return x * gate(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))[:, :, None, None].sigmoid()


def channels_last(x, *layers):
    return x + nn.Sequential(*layers[1:])(layers[0](x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def cropped_and_turned(x):
    return x[1, :, 2:-3:2, :9] + x[0, :, :9, 4:13].mT[:, :8]


def prepared(text):
    """A model in eval mode, none of whose weights or statistics is zero or one."""
    torch.manual_seed(0)
    model = eval(f"Sequential({text})", vars(nn) | globals())
    for name, value in model.state_dict().items():
        if value.is_floating_point() and value.ndim == 1:
            value.uniform_(0.5, 1.5) if "var" in name else value.uniform_(-1, 1)
    return model.eval()


def check(model, values, x, tolerance=2e-5):
    with cubed.raise_if_computes():
        ours = model(x)
    assert type(ours) is LazyArray
    assert cubed.plan(ours).max_projected_mem <= x.spec.allowed_mem
    found, expected = ours.compute().tensor, model(values.clone()).detach()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return ours


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def lines(text):
    return [each.strip() for each in text.strip().splitlines()]


PLANES = """
    Conv2d(4, 6, 3), ReLU(inplace=True), Conv2d(6, 2, (1, 5), padding=(0, 2), bias=False)
    Conv2d(4, 6, 5, stride=(2, 3), padding=(2, 7), dilation=(1, 2), groups=2)
    Conv2d(4, 2, 4, padding="same", dilation=(1, 3)), Conv2d(2, 2, 1, stride=2, padding="valid")
    Conv2d(4, 2, 5, 1, 2, padding_mode="reflect"), Conv2d(2, 2, 3, 2, 2, padding_mode="replicate")
    Conv2d(4, 2, 3, padding=1, padding_mode="circular"), ConstantPad2d((-2, 3, 70, -1), 1.5)
    ConvTranspose2d(4, 2, (4, 3), (2, 3), padding=(1, 2), output_padding=(0, 2), dilation=(1, 2))
    Conv2d(4, 8, 3, padding=1), PixelShuffle(2), PReLU(2), PixelUnshuffle(2), ChannelShuffle(2)
    MaxPool2d(3, 2, 1, ceil_mode=True), MaxPool2d(2, dilation=2), LPPool2d(2, 2)
    AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), AvgPool2d(4, 3, 1, True)
    AdaptiveAvgPool2d((9, None)), AdaptiveMaxPool2d((5, 7))
    Upsample(scale_factor=2), Conv2d(4, 1, 3), Upsample(scale_factor=(1, 3), mode="bilinear")
    Upsample(scale_factor=2, mode="bilinear", align_corners=True), Upsample((20, 31))
    Conv2d(4, 1, 1), Upsample(scale_factor=(2, 3), mode="bicubic")
    Upsample(scale_factor=1.3, mode="bicubic"), Upsample(scale_factor=0.7, mode="nearest-exact")
    Lambda(lambda x: F.interpolate(x, (7, 50), mode="bilinear", antialias=True))
    Conv2d(4, 4, 3), BatchNorm2d(4), Dropout2d(), residual(4), AdaptiveAvgPool2d(1), Flatten()
    residual(4, lambda n: GroupNorm(2, n)), InstanceNorm2d(4, affine=True), Softmax(1)
    BatchNorm2d(4, track_running_stats=False), LayerNorm([4, 23, 29]), LocalResponseNorm(3)
    unet(4, 3, unet(4, 4, Conv2d(4, 4, 3, padding=1)))
    Conv2d(4, 4, 3), Lambda(squeezed_and_excited, Linear(4, 4)), Conv2d(4, 2, 3), GLU(1)
    Lambda(channels_last, Conv2d(4, 4, 7, padding=3, groups=4), LayerNorm(4), Linear(4, 4))
    Conv2d(4, 2, 3), Lambda(cropped_and_turned), Conv2d(2, 1, 2)
    Lambda(lambda x: x + F.relu(x, inplace=True)), Flatten(), Linear(4 * 23 * 29, 3), Dropout()
"""


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("text", lines(PLANES))
def test_layers_on_an_image_in_many_tiles(text, lazy_spec):
    values = randn(2, 4, 23, 29)
    x = cubed.from_array(values, chunks=(1, 3, 8, 10), spec=lazy_spec(allowed_mem="100kB"))
    check(prepared(text), values, x)


OTHER_SHAPES = {
    "Conv1d(2, 3, 9, 2, 4), MaxPool1d(3), ConvTranspose1d(3, 2, 5, 3), AvgPool1d(2)": (3, 2, 500),
    "Upsample(777, mode='linear'), AdaptiveAvgPool1d(3), LPPool1d(2, 2)": (1, 2, 500),
    "Conv3d(2, 2, 3, padding=1), AvgPool3d(3, 2, 1), MaxPool3d(2), Conv3d(2, 1, 1)": (2, 9, 12, 14),
    "ConvTranspose3d(2, 1, 2, 2), Upsample(scale_factor=0.6, mode='trilinear')": (1, 2, 5, 8, 9),
    "Linear(6, 50), BatchNorm1d(50), SiLU(), RMSNorm(50), Linear(50, 2), LogSoftmax(1)": (300, 6),
    "Conv2d(2, 2, 3), Lambda(lambda x: F.avg_pool2d(x, x.shape[1:]))": (2, 150, 160),
}


@pytest.mark.parametrize("text", OTHER_SHAPES)
def test_rows_signals_and_volumes(text, lazy_spec):
    values = randn(*OTHER_SHAPES[text])
    chunks = [-(-n // 3) for n in values.shape]
    x = cubed.from_array(values, chunks=tuple(chunks), spec=lazy_spec(allowed_mem="150kB"))
    check(prepared(text), values, x)


def test_chunks_that_are_uneven_and_shorter_than_the_halo(lazy_spec):
    values = randn(3, 11, 12)
    x = cubed.from_array(values, chunks=(2, 4, 5), spec=lazy_spec())
    x = x.rechunk(((1, 2), (1, 1, 6, 1, 2), (2, 9, 1)))
    check(prepared("Conv2d(3, 2, 7, padding=3), Tanh(), Conv2d(2, 2, 5, 2)"), values, x)


def test_nan_spreads_as_it_does_in_memory(lazy_spec):
    values = randn(1, 1, 9, 9)
    values[..., 1, 1] = values[..., 6, 4] = np.nan
    x = cubed.from_array(values, chunks=4, spec=lazy_spec())
    check(nn.Upsample((17, 13), mode="bilinear", align_corners=True), values, x)


def test_an_embedding(lazy_spec):
    labels, model = torch.arange(24).reshape(6, 4) % 7, prepared("Embedding(7, 3), Linear(3, 2)")
    x = cubed.from_array(labels, chunks=(4, 3), spec=lazy_spec())
    check(model, labels, x)
    with pytest.raises(IndexError):
        model(x - 1).compute()


def test_a_widening_network_is_cut_to_fit_and_stores_no_activation(tmp_path, lazy_spec):
    values, spec = randn(1, 3, 192, 192), lazy_spec(allowed_mem="6MB")
    x = cubed.from_zarr(stored(tmp_path / "x", values.numpy(), (1, 3, 192, 192)), spec=spec)
    model = prepared("Conv2d(3, 64, 3), ReLU(), Conv2d(64, 8, 1), residual(8), Conv2d(8, 1, 3)")
    y = check(model, values, x)
    assert y.npartitions > 4
    assert cubed.plan(y).total_nbytes_written == y.nbytes


def test_a_network_that_sees_too_far_is_stored_on_the_way(lazy_spec):
    values = randn(1, 2, 64, 64)
    x = cubed.from_array(values, chunks=32, spec=lazy_spec(allowed_mem="400kB"))
    y = check(prepared("*[Conv2d(2, 2, 3, padding=2, dilation=2) for _ in range(10)]"), values, x)
    assert y.nbytes < cubed.plan(y).total_nbytes_written < 6 * y.nbytes


def test_norms_and_slices_do_not_make_a_layer_run_again(lazy_spec, monkeypatch):
    values, made, conv2d = randn(1, 2, 64, 64), [], F.conv2d
    x = cubed.from_array(values, chunks=32, spec=lazy_spec(allowed_mem="400kB"))
    y = prepared(
        "*[Sequential(Conv2d(2, 2, 1), GroupNorm(1, 2)) for _ in range(3)], Conv2d(2, 2, 1)"
    )(x)
    monkeypatch.setattr(F, "conv2d", lambda x, **rest: made.append(x.numel()) or conv2d(x, **rest))
    cubed.compute(y[:, 0] * 2, y[:, 1], y.mean())
    assert sum(made) == 4 * values.numel()


def test_a_result_keeps_the_weights_that_it_was_built_with(lazy_spec):
    values, model = (
        randn(1, 2, 8, 8),
        prepared("Conv2d(2, 99, 3), BatchNorm2d(99), Conv2d(99, 30, 3)"),
    )
    y, expected = model(cubed.from_array(values, chunks=4, spec=lazy_spec())), model(values)
    for value in model.state_dict().values():
        value.zero_()
    found = cloudpickle.loads(cloudpickle.dumps(y)).compute().tensor
    torch.testing.assert_close(found, expected.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4), nn.RReLU()], ids=str)
def test_training_mode_is_refused(layer, lazy_spec):
    with pytest.raises(ValueError, match=r"training mode.*model\.eval\(\)"):
        layer(cubed.ones((6, 4), dtype="float32", chunks=2, spec=lazy_spec()))


def test_errors_come_when_the_layer_is_called(lazy_spec):
    x = cubed.ones((1, 3, 8, 8), dtype="float32", chunks=4, spec=lazy_spec(allowed_mem="100kB"))
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        nn.Conv2d(4, 2, 3)(x)
    with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
        nn.Conv2d(3, 2, 9)(x)
    with pytest.raises(RuntimeError, match=r"x\.float\(\)"):
        nn.Conv2d(3, 2, 3)(x.double())
    with pytest.raises(ValueError, match="exceeds allowed_mem"):
        nn.Conv2d(3, 2000, 3)(x)


def test_a_layer_with_no_lazy_form_points_to_the_verbs_for_models(lazy_spec):
    x = cubed.ones(
        (1, 1, 200, 200), dtype="float32", chunks=50, spec=lazy_spec(allowed_mem="100kB")
    )
    with pytest.warns(UserWarning, match="map_tiles.*map_batches"):
        assert nn.Unfold(2)(x).shape == (1, 4, 199 * 199)


def test_a_model_in_bfloat16(lazy_spec):
    values = randn(1, 2, 9, 9).bfloat16()
    model = prepared("Conv2d(2, 4, 3), residual(4), GroupNorm(2, 4), Linear(7, 3), Softmax(-1)")
    check(model.bfloat16(), values, cubed.from_array(values, chunks=5, spec=lazy_spec()), 2e-2)


def test_autocast_is_taken_as_it_was_at_the_call(make_spec):
    values, model = randn(1, 2, 9, 9), prepared("Conv2d(2, 4, 3), ReLU(), Linear(7, 3)")
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = model(cubed.from_array(values, chunks=5, spec=make_spec())), model(values)
    torch.testing.assert_close(y.compute().tensor, expected.detach())


def test_a_batch_of_no_images(lazy_spec):
    values = randn(0, 2, 9, 9)
    model = prepared("Conv2d(2, 4, 3), BatchNorm2d(4), Upsample(5), MaxPool2d(2)")
    check(model, values, cubed.from_array(values, chunks=5, spec=lazy_spec()))


@pytest.mark.parametrize(
    "method",
    [
        lambda y: y.max(1)[1],
        lambda y: y.relu().min(0).values,
        lambda y: (y * 2).std(),
        lambda y: y.view(3, -1).var(1, keepdims=True),
        lambda y: y.topk(2)[0],
        lambda y: y.sort()[1],
        lambda y: y.transpose(0, 1),
        lambda y: y.repeat(2, 1),
    ],
)
def test_methods_after_a_layer_are_a_tensors(method, lazy_spec):
    values, layer = randn(6, 4), nn.Linear(4, 3)
    found = method(layer(cubed.from_array(values, chunks=2, spec=lazy_spec())))
    np.testing.assert_allclose(found.compute(), method(layer(values)).detach(), atol=1e-5)


def test_numpys_keywords_keep_their_meaning_after_a_layer(lazy_spec):
    values, layer = randn(6, 4), nn.Linear(4, 3)
    y = layer(cubed.from_array(values, chunks=2, spec=lazy_spec()))
    wanted = layer(values).detach().numpy().std(axis=1)
    np.testing.assert_allclose(cubed.compute(y.std(axis=1), np.std(y, 1)), [wanted] * 2, atol=1e-5)


@pytest.mark.parametrize(
    "forward",
    [lambda x, layer: layer(x / x.std(1)[:, None]), lambda x, layer: layer(x - x.max(0)[0])],
)
def test_a_method_that_a_tensor_would_answer_otherwise_warns_before_a_layer(forward, lazy_spec):
    x = cubed.from_array(randn(6, 4), chunks=2, spec=lazy_spec())
    with warnings.catch_warnings(action="error"):
        apart = x.std(1)
        nn.Linear(4, 3)(x / x.std(axis=0) / x.std(dim=0))
        assert apart.var().shape == ()
    with pytest.warns(UserWarning, match="is used before a model's layers") as caught:
        Lambda(forward, nn.Linear(4, 3))(x)
    assert len(caught) == 1


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_scripted_model_loads_its_input(make_spec):
    values, model = randn(1, 2, 5, 5), prepared("Conv2d(2, 3, 3), ReLU()")
    with torch.no_grad():
        found = torch.jit.trace(model, values)(cubed.from_array(values, chunks=3, spec=make_spec()))
        np.testing.assert_allclose(found, model(values), atol=1e-5)


def test_a_model_goes_on_after_a_layer_that_loads_its_input(make_spec):
    values, model = randn(3, 5, 4), prepared("TransformerEncoderLayer(4, 2, 8, batch_first=True)")
    found = model(cubed.from_array(values, chunks=2, spec=make_spec())).compute().tensor
    torch.testing.assert_close(found, model(values).detach(), rtol=1e-4, atol=1e-4)
