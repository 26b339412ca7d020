import itertools
from functools import partial

import cubed
import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

from tests.devices.conftest import sim as sim
from tests.models.networks import assert_computes, directly
from tests.support import LONG, random
from torchcubed import Report, map_batches, map_tiles

IMAGE = random((2, 11, 14))
MODES = [
    "constant",
    "edge",
    "linear_ramp",
    "maximum",
    "mean",
    "median",
    "minimum",
    "reflect",
    "symmetric",
    "wrap",
]


@pytest.fixture
def lazy(lazy_spec):
    def make(values, chunks, **options):
        return cubed.from_array(values, chunks=chunks, spec=lazy_spec(**options))

    return make


def convolution(ndim, channels, halo, padding=0):
    torch.manual_seed(0)
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[ndim - 1]
    return layer(channels, 3, tuple(2 * each + 1 for each in halo), padding=padding)


def on_whole(model, values, halo, mode="reflect"):
    """`model` returns no halo."""
    lead = values.shape[: -len(halo)]
    padded = np.pad(values, [(0, 0)] * len(lead) + [(each, each) for each in halo], mode)
    result = directly(model, padded.reshape((1,) * (2 - len(lead)) + padded.shape))
    return result if len(lead) == 2 else result[0]


@pytest.mark.parametrize("seed", range(600 if LONG else 45))
def test_tiles_equal_the_model_on_the_whole_image(lazy, seed):
    rng, ndim = np.random.default_rng(seed), 1 + seed % 3

    def some(least, most, count=ndim):
        return tuple(rng.integers(least, most + 1, count).tolist())

    lead, halo = some(1, 3, seed // 3 % 3), some(0, 3)
    values = random(lead + some(1, (40, 14, 7)[ndim - 1]))
    chunks = tuple(int(rng.integers(-(-n // 4), n + 1)) for n in values.shape)
    channels, mode = lead[-1] if lead else 1, str(rng.choice(MODES))
    y = map_tiles(
        convolution(ndim, channels, halo, "same" if rng.random() < 0.5 else 0),
        lazy(values, chunks),
        tile=some(2, 9),
        halo=halo,
        multiple_of=some(1, 4) if rng.random() < 0.4 else 1,
        pad_mode=mode,
        batch_size=[None, 1, 3][rng.integers(3)],
    )
    expected = on_whole(convolution(ndim, channels, halo), values, halo, mode)
    assert y.shape == expected.shape
    assert assert_computes(y, expected).fallbacks == []


@pytest.mark.parametrize("mode", MODES)
def test_each_pad_mode(lazy, mode):
    model = convolution(2, 2, (2, 1))
    y = map_tiles(model, lazy(IMAGE, (1, 5, 8)), tile=(4, 6), halo=(2, 1), pad_mode=mode)
    assert_computes(y, on_whole(model, IMAGE, (2, 1), mode))


def test_a_model_that_pools_gets_multiples_on_the_images_grid(lazy):
    def f(x):
        assert x.shape[2] % 4 == x.shape[3] % 4 == 0
        return nn.functional.interpolate(nn.functional.avg_pool2d(x, 4), scale_factor=4)

    values = random((1, 16, 24))
    y = map_tiles(f, lazy(values, (1, 7, 9)), tile=(6, 9), halo=4, multiple_of=4)
    assert_computes(y, f(torch.from_numpy(values)[None])[0])


def blended(f, values, tile, halo, blend):
    """Every tile's result, weighted by the distance to its rim."""
    counts = [-(-n // tile) for n in values.shape]
    pads = [(halo, halo + c * tile - n) for c, n in zip(counts, values.shape, strict=True)]
    padded, width = np.pad(values, pads, "reflect"), tile + 2 * halo
    centres = np.arange(width) + 0.5
    if blend == "linear":
        line = np.minimum(np.minimum(centres, width - centres), 2 * halo)
    else:
        line = np.maximum(np.exp(-0.5 * ((centres - width / 2) / (width / 8)) ** 2), 1e-3)
    sums, weights = np.zeros((2, *padded.shape))
    for corner in itertools.product(*map(range, counts)):
        window = tuple(slice(each * tile, each * tile + width) for each in corner)
        sums[window] += np.outer(line, line) * f(torch.tensor(padded[window])).numpy()
        weights[window] += np.outer(line, line)
    return (sums / weights)[tuple(slice(halo, halo + n) for n in values.shape)]


@pytest.mark.parametrize("blend", ["linear", "gaussian"])
@pytest.mark.parametrize(("tile", "halo", "chunks"), [(4, 1, 4), (5, 2, 14), (2, 3, 3), (20, 2, 6)])
def test_blending_is_a_weighted_mean_and_runs_each_tile_once(lazy, blend, tile, halo, chunks):
    calls = []

    def f(x):
        calls.append(len(x))
        return x - x.mean((-2, -1), keepdim=True)

    x = lazy(IMAGE[0], chunks)
    y = map_tiles(f, x, tile=(tile, tile), halo=halo, blend=blend, batch_size=2)
    expected = blended(f, IMAGE[0], tile, halo, blend)
    calls.clear()
    assert_computes(y, expected)
    assert sum(calls) == -(-11 // tile) * -(-14 // tile)


@pytest.mark.parametrize("shape", [(17,), (2, 2, 17), (3, 7, 6, 5)])
def test_blending_leaves_a_pointwise_function_as_it_is(lazy, shape):
    values, tile = random(shape), (3,) * (1 if shape[-1] == 17 else 3)
    y = map_tiles(torch.sin, lazy(values, 4), tile=tile, halo=2, multiple_of=2, blend="gaussian")
    assert_computes(y, np.sin(values))


def test_several_outputs_run_once(lazy):
    calls = []

    def f(x):
        calls.append(len(x))
        return {"label": x.argmax(1), "core": x[:, :1, 1:-1, 1:-1]}

    found = map_tiles(f, lazy(IMAGE, 6), tile=(6, 7), halo=1)
    calls.clear()
    label, core = map(np.asarray, cubed.compute(*found.values()))
    np.testing.assert_array_equal(label, IMAGE.argmax(0), strict=True)
    np.testing.assert_array_equal(core, IMAGE[:1], strict=True)
    assert sum(calls) == 4


def test_an_image_of_bytes_that_is_smaller_than_a_tile(lazy):
    values, model = (IMAGE * 255).astype("u1"), convolution(2, 2, (1, 1))
    y = map_tiles(lambda x: model(x / 255), lazy(values, 5), tile=(64, 64), halo=1)
    assert_computes(y, on_whole(model, values / np.float32(255), (1, 1)))


def test_a_data_array_keeps_its_spatial_coordinates(lazy):
    coords = {"band": ["a", "b"], "y": np.arange(11) / 2, "lon": (("y", "x"), IMAGE[0])}
    x = xr.DataArray(lazy(IMAGE, 6), coords, ("band", "y", "x"))
    xr.testing.assert_allclose(map_tiles(torch.neg, x, tile=(4, 4)).compute(), -x.compute())
    y = map_tiles(convolution(2, 2, (1, 1)), x, tile=(4, 4), halo=1)
    assert (y.dims, set(y.coords)) == (("channel", "y", "x"), {"y", "lon"})


def test_the_batch_size_is_chosen_to_fit(lazy):
    sizes = []

    def wide(x):
        sizes.append(len(x))
        return (x * x.new_ones(4000, 1, 1)).amax(1)

    values = random((64, 64))
    y = map_tiles(wide, lazy(values, 64, allowed_mem="50MB"), tile=(8, 8))
    assert_computes(y, values)
    assert 4 <= max(sizes) <= 50e6 / (4000 * 64 * 4)


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        (nn.Conv2d(5, 1, 1), {}, ValueError, r"map_tiles\(Conv2d\) failed .* \(1, 2, 4, 4\)"),
        (nn.Conv2d(2, 1, 3), {}, ValueError, r"\(batch, 1, 2, 2\) for \(batch, 2, 4, 4\).*deepen"),
        (nn.Conv2d(2, 1, 3, 2), {}, ValueError, "deepen"),
        (torch.sin, {"halo": "deep"}, ValueError, "must be 'auto'"),
        (torch.sin, {"pad_mode": ["wrap"] * 3}, ValueError, "one for each of 2 axes"),
        (torch.sin, {"where": IMAGE[0]}, TypeError, "must be a mask"),
        (torch.sin, {"where": IMAGE[0].T > 0}, ValueError, r"where= has shape \(14, 11\)"),
        (torch.sin, {"where": IMAGE > 0, "fill_value": None}, TypeError, "must give a number"),
        (torch.isnan, {"where": IMAGE > 0, "fill_value": np.nan}, ValueError, "does not fit"),
        (nn.Flatten(), {}, ValueError, r"map_tiles\(Flatten\) returned shape \(batch, 32\)"),
        (torch.sin, {"tile": 4}, TypeError, "a length for each"),
        (torch.sin, {"tile": (4, 0)}, ValueError, "tile=0 must be at least 1"),
        (torch.sin, {"tile": (2,) * 4}, ValueError, r"4 spatial axes.*\(2, 11, 14\)"),
        (torch.sin, {"halo": (1, 1, 1)}, ValueError, "must have 2 lengths"),
        (torch.sin, {"blend": "cosine"}, ValueError, "blend='cosine'"),
        (torch.sin, {"pad_mode": "mirror"}, ValueError, "mirror"),
        (torch.sin, {"tile": (9999, 9999)}, ValueError, "use a smaller tile"),
    ],
)
def test_errors(lazy, f, options, error, message):
    with pytest.raises(error, match=message):
        map_tiles(f, lazy(IMAGE, 6), **{"tile": (4, 4)} | options)


@pytest.mark.parametrize("blend", [None, "linear"])
def test_on_several_devices(sim, make_spec, blend):
    x = cubed.from_array(IMAGE, chunks=6, spec=make_spec(device=["sim:0", "sim:2"]))
    y = map_tiles(torch.sin, x, tile=(3, 3), halo=1, blend=blend, batch_size=2)
    report = assert_computes(y, np.sin(IMAGE))
    assert {each.device for each in report.chunks} <= {"sim:0", "sim:2"}
    assert report.fallbacks == []


def seeded(*layers):
    torch.manual_seed(0)
    model = nn.Sequential(*layers)
    for each in model.modules():
        getattr(each, "reset_parameters", lambda: None)()
    return model


def padded(values, depth, mode="reflect"):
    return np.pad(values, [(0, 0), (depth, depth), (depth, depth)], mode)


def test_several_arrays_give_a_tensor_each_and_broadcast(lazy):
    series, static = random((3, 2, 11, 14)), (IMAGE[0] * 100).astype("i2")
    model = convolution(2, 5, (1, 1))

    def f(a, b, c):
        assert (a.shape[1], b.shape[1], c.shape[1], c.dtype) == (2, 2, 1, torch.int16)
        return model(torch.cat([a, b, c / 100], 1))

    y = map_tiles(f, lazy(series, (2, 1, 5, 6)), lazy(IMAGE, 9), static, tile=(4, 5), halo=1)
    beside = np.broadcast_to([*IMAGE, static / np.float32(100)], (3, 3, 11, 14))
    assert_computes(y, on_whole(model, np.concatenate([series, beside], 1), (1, 1)))


@pytest.mark.parametrize("wrap", [tuple, list, lambda pair: [[each] for each in pair]])
def test_a_sequence_of_lazy_arrays_is_refused_unread(lazy, wrap):
    x = lazy(IMAGE, 6)
    with Report() as report, pytest.raises(TypeError, match="an argument of its own"):
        map_tiles(torch.sin, wrap([x, x + 1]), tile=(4, 4))
    assert not report.chunks


@pytest.mark.parametrize("blend", [None, "linear"])
@pytest.mark.parametrize("lead", [(3, 2), (2, 1, 3)])
def test_any_leading_axes(lazy, lead, blend):
    values, model = random((*lead, 2, 9, 8)), convolution(2, 2, (0, 0))
    y = map_tiles(model, lazy(values, 2), tile=(4, 4), halo=1, blend=blend)
    assert_computes(y, directly(model, values.reshape(-1, 2, 9, 8)).reshape(*lead, 3, 9, 8))


@pytest.mark.parametrize(
    "modes",
    [("edge", "wrap"), ("constant", "mean"), ("maximum", "linear_ramp"), ("median", "wrap")],
)
def test_a_pad_mode_for_each_axis(lazy, modes):
    model = convolution(2, 2, (2, 1))
    y = map_tiles(model, lazy(IMAGE, 6), tile=(4, 6), halo=(2, 1), pad_mode=modes)
    rows = np.pad(IMAGE, [(0, 0), (2, 2), (0, 0)], modes[0])
    assert_computes(y, directly(model, np.pad(rows, [(0, 0), (0, 0), (1, 1)], modes[1])))


# Each layer, the halo that is passed, and the padding with which the layer gives the result whole.
RESIZING = [
    (nn.AvgPool2d(2), 0, 0),
    (nn.AvgPool2d(2), 4, 0),
    (nn.AvgPool2d(4), 1, 0),
    (nn.MaxPool2d(3), 2, 0),
    (nn.AvgPool2d((2, 5), ceil_mode=False), 0, 0),
    (nn.Conv2d(2, 3, 14, 14), 0, 0),
    (nn.Conv2d(2, 3, 16, 16), 3, 0),
    (nn.Conv2d(2, 3, 3, 2, 1), 1, 0),
    (nn.Conv2d(2, 3, 3, (1, 2), 1), 4, 0),
    (nn.Conv2d(2, 3, 7, 4, 3), 3, 0),
    (nn.Conv2d(2, 3, 3, 2), 1, 1),
    (nn.Conv2d(2, 3, 3, 2), 2, 1),
    (nn.Conv2d(2, 3, 7, 4), 3, 3),
    (nn.Upsample(scale_factor=3), 0, 0),
    (nn.Upsample(scale_factor=1.5), 1, 0),
    (nn.ConvTranspose2d(2, 3, 4, 2, 1), 1, 0),
    (nn.Sequential(nn.Conv2d(2, 4, 3), nn.PixelShuffle(2)), 2, 1),
    (nn.Sequential(nn.Conv2d(2, 4, 9), nn.PixelShuffle(2)), 4, 4),
]


@pytest.mark.parametrize(("space", "tile"), [((32, 48), (16, 16)), ((37, 43), (15, 50))])
@pytest.mark.parametrize(("layer", "halo", "depth"), RESIZING)
def test_a_result_at_another_resolution(lazy, layer, halo, depth, space, tile):
    values, model = random((2, *space)), seeded(layer)
    if getattr(layer, "scale_factor", 0) == 1.5:  # its grid on a whole odd image is another
        values = values[:, :32, :42]
    y = map_tiles(model, lazy(values, 20), tile=tile, halo=halo, pad_mode="constant")
    expected = directly(model, padded(values, depth, "constant")[None])[0]
    assert y.shape == expected.shape
    assert assert_computes(y, expected).fallbacks == []


@pytest.mark.parametrize("blend", [None, "gaussian"])
def test_outputs_at_several_resolutions(lazy, blend):
    def f(x):
        return nn.functional.max_pool2d(x, 2), x, nn.functional.interpolate(x, scale_factor=2)

    values = random((2, 7, 4))
    found = map_tiles(f, lazy(values, 4), tile=(4, 4), halo=2, blend=blend, batch_size=1)
    for y, expected in zip(found, f(torch.from_numpy(values)[None]), strict=True):
        assert_computes(y, expected[0])


@pytest.mark.parametrize("is_cropped", [False, True])
def test_a_function_of_one_size_that_halves_its_input_or_cuts_its_halo(lazy, is_cropped):
    def f(x):
        assert x.shape[2:] == (16, 16)
        return x[..., 4:12, 4:12] if is_cropped else nn.functional.avg_pool2d(x, 2)

    values = random((1, 16, 24))
    y = map_tiles(f, lazy(values, 8), tile=(8, 8), halo=4)
    assert_computes(y, values if is_cropped else values.reshape(1, 8, 2, 12, 2).mean((2, 4)))


class UNet(nn.Module):
    def __init__(self, align_corners=False):
        super().__init__()
        self.inner = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(2, 4, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 2, 3, padding=1),
            nn.Upsample(scale_factor=4, mode="bilinear", align_corners=align_corners),
        )

    def forward(self, x):
        return x + self.inner(x)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def conv(size=3, **options):
    return nn.Conv2d(2, 2, size, **{"padding": size // 2} | options)


# The layers, the halo that they need, and the rim that they lose. The image's values reach 100, and
# made-up ones stay below 1, so some layers are dead for those alone.
SEEING = [
    ([nn.Identity()], 0, 0),
    ([conv(), nn.ReLU(), conv(5)], 3, 0),
    ([conv(padding=0), nn.ReLU(), conv(5, padding=0)], 3, 3),
    ([conv(), Apply(lambda x: (x - 5).relu()), conv()], 2, 0),
    ([nn.MaxPool2d(9, 1, 4), conv()], 5, 0),
    ([conv(dilation=40, padding=40)], 40, 0),
    ([UNet()], 12, 0),
    ([nn.AvgPool2d(3), conv(), nn.Upsample(scale_factor=3)], 3, 0),
    ([conv(stride=2), nn.ReLU(), conv(stride=2)], 4, 0),
    ([conv(padding=0), nn.MaxPool2d(2), conv(padding=0)], 3, 3),
    ([conv(), nn.ConvTranspose2d(2, 2, 4, 2, 1)], 2, 0),
    ([conv(), Apply(lambda x: (x > 5).float()), conv()], 2, 0),
    ([conv(), Apply(lambda x: (x.nan_to_num() - 5).relu()), conv()], 2, 0),
    ([conv(5), Apply(lambda x: torch.cat([x * 0 + 5, x], 1).argmax(1, keepdim=True))], 2, 0),
]


@pytest.mark.parametrize(("layers", "halo", "rim"), SEEING)
def test_an_automatic_halo_is_exact_and_no_deeper_than_needed(lazy, layers, halo, rim):
    values, model, widths = random((2, 36, 48)) * 100, seeded(*layers), []
    y = map_tiles(
        lambda x: widths.append(x.shape[2]) or model(x),
        lazy(values, 20),
        tile=(12, 17),
        halo="auto",
    )
    whole = directly(model, padded(values, rim + 48)[None])[0]
    edge = 48 * whole.shape[1] // (36 + 96)
    widths.clear()
    np.testing.assert_allclose(y.compute(), whole[:, edge:-edge, edge:-edge], rtol=1e-4, atol=1e-3)
    assert set(widths) == {12 + 2 * halo}


@pytest.mark.parametrize("first", [Apply(lambda x: x / 255), nn.Embedding(256, 1)])
def test_an_automatic_halo_for_integers(lazy, first):
    flat = Apply(lambda x: x.reshape(x.shape[:4]))
    values, model = (
        (IMAGE * 255).astype("i8"),
        seeded(first, flat, nn.MaxPool2d(3, 1), conv(padding=0)),
    )
    y = map_tiles(model, lazy(values, 6), tile=(4, 4), halo="auto")
    assert_computes(y, on_whole(model, values, (2, 2)))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (nn.InstanceNorm2d(2), "sees everything"),
        (nn.Sequential(conv(), nn.GroupNorm(1, 2)), "sees everything"),
        (lambda x: x + 0 * x.amax((2, 3), keepdim=True), "sees everything"),
        (lambda x: x.cumsum(3), "sees everything along spatial axis 1"),
        (lambda x: x.softmax(2).argmax(1), "sees everything"),
        (lambda x: x + torch.ones(4, 4), "only one size"),
        (lambda x: x + torch.arange(x.shape[3]), "depends on the place"),
        (UNet(align_corners=True), "depends on the place"),
    ],
)
def test_an_automatic_halo_refuses_what_no_halo_suits(lazy, f, message):
    with pytest.raises(ValueError, match=message):
        map_tiles(f, lazy(IMAGE, 6), tile=(4, 4), halo="auto")


@pytest.mark.parametrize("blend", [None, "linear"])
@pytest.mark.parametrize("mask_shape", [(11, 14), (3, 11, 14), (2, 11, 14), (3, 2, 11, 14)])
def test_a_masked_tile_is_filled_and_not_run(lazy, blend, mask_shape):
    values, calls = random((3, 2, 11, 14)), []
    mask = np.random.default_rng(1).random(mask_shape) < 0.02
    y = map_tiles(
        lambda x: calls.append(len(x)) or x * 2,
        lazy(values, (2, 1, 8, 5)),
        tile=(4, 5),
        halo=1,
        where=lazy(mask, 3),
        fill_value=np.nan,
        blend=blend,
        batch_size=2,
    )
    spread = np.broadcast_to(mask[:, None] if mask_shape == (3, 11, 14) else mask, values.shape)
    tiles = np.pad(spread.any(1), [(0, 0), (0, 1), (0, 1)]).reshape(3, 3, 4, 3, 5).any((2, 4))
    ran = tiles.repeat(4, 1).repeat(5, 2)[:, None, :11, :14]
    calls.clear()
    assert assert_computes(y, np.where(ran, values * 2, np.nan)).fallbacks == []
    assert 0 < sum(calls) == tiles.sum() < tiles.size


def test_each_output_has_its_own_fill_value_and_resolution(lazy):
    mask = np.zeros((11, 14), "u1")
    mask[3, 3] = 7
    found = map_tiles(
        lambda x: {"label": x.argmax(1), "top": nn.functional.max_pool2d(x, 2)},
        lazy(IMAGE, 6),
        tile=(4, 4),
        where=mask,
        fill_value={"label": -1, "top": np.nan},
    )
    label, top = np.full((11, 14), -1), np.full((2, 5, 7), np.nan)
    label[:4, :4] = IMAGE.argmax(0)[:4, :4]
    top[:, :2, :2] = IMAGE[:, :4, :4].reshape(2, 2, 2, 2, 2).max((2, 4))
    assert_computes(found["label"], label)
    assert_computes(found["top"], top)


def raster(data):
    mapping = xr.Variable((), 0, {"crs_wkt": "UTM", "GeoTransform": "100 10 0 900 0 -10"})
    lon = (179.3 + np.arange(14) / 5 + np.zeros((11, 1)) + 180) % 360 - 180
    coords = {"y": 895 - 10 * np.arange(11), "x": 105.0 + 10 * np.arange(14)}
    coords |= {"band": ["a", "b"], "spatial_ref": mapping, "lon": (("y", "x"), lon)}
    attrs = {"crs": "EPSG:32633", "units": "K", "transform": (10, 0, 100, 0, -10, 900)}
    x = xr.DataArray(data, coords, ("band", "y", "x"), attrs=attrs)
    x.encoding["grid_mapping"] = "spatial_ref"
    return x


def test_a_data_array_keeps_its_attributes_and_crs(lazy):
    x = raster(lazy(IMAGE, 6))
    y = map_tiles(torch.clone, x, tile=(4, 4))
    xr.testing.assert_identical(y.compute(), raster(IMAGE))
    assert y.encoding == {"grid_mapping": "spatial_ref"}


@pytest.mark.parametrize(("f", "size"), [(nn.AvgPool2d(2), 20), (nn.Upsample(scale_factor=2), 5)])
def test_coordinates_at_another_resolution_are_the_new_pixels_centres(lazy, f, size):
    x = raster(lazy(IMAGE, 6))
    y = map_tiles(f, x, tile=(4, 4))
    np.testing.assert_allclose(y.x, 100 + size * (np.arange(140 // size) + 0.5))
    np.testing.assert_allclose(y.y, 900 - size * (np.arange(110 // size) + 0.5))
    np.testing.assert_allclose(y.lon[0] % 360, 179.3 + (y.x - 105) / 50)
    assert y.attrs == x.attrs | {"transform": (size, 0, 100, 0, -size, 900)}
    assert y.spatial_ref.GeoTransform == f"100.0 {size}.0 0.0 900.0 0.0 -{size}.0"
    assert list(y.band) == ["a", "b"]
    xr.testing.assert_identical(x.compute().rename(None), raster(IMAGE))


def test_data_arrays_are_matched_by_their_dimensions_names(lazy):
    values, coords = random((2, 2, 6, 8)), {"time": [5, 6], "y": np.arange(6)}
    x = xr.DataArray(lazy(values, 4), coords, ("time", "band", "y", "x"))
    sun = x.isel(band=0).transpose("x", "time", "y")
    y = map_tiles(torch.sub, x, sun, tile=(3, 4), where=x.time > 5, fill_value=9)
    xr.testing.assert_allclose(y.compute(), (x - sun).where(x.time > 5, 9).compute())
    with pytest.raises(ValueError, match="different labels along 'y'"):
        map_tiles(torch.sub, x, sun.isel(y=slice(None, None, -1)), tile=(3, 4))


@pytest.mark.parametrize("verb", [partial(map_tiles, tile=(512, 512)), map_batches])
@pytest.mark.parametrize("by_pairs", [False, True])
def test_an_input_that_is_too_large_is_refused_before_it_is_tried(lazy, verb, by_pairs):
    made = []

    def wide(x):
        made.append(4 * x.numel() * (x.numel() if by_pairs else 100))
        assert made[-1] < 40e6
        return x + torch.empty(made[-1] // 4).numel()

    x = cubed.ones((1, 1, 512, 512), dtype="f4", spec=lazy(IMAGE, 6, allowed_mem="40MB").spec)
    with pytest.raises(ValueError, match="exceeds allowed_mem"):
        verb(wide, x)
    assert max(made) < 40e6


def test_a_small_slice_at_another_resolution_runs_one_tile(lazy):
    values, calls = random((2, 2, 1, 65, 64)), []
    x = xr.DataArray(lazy(values, 65), dims=("time", "member", "band", "y", "x"))
    y = map_tiles(lambda t: calls.append(len(t)) or nn.functional.avg_pool2d(t, 2), x, tile=(8, 8))
    calls.clear()
    assert_computes(y[1, 0, 0, 5, 6], values[1, 0, 0, 10:12, 12:14].mean())
    assert sum(calls) == 1


@pytest.mark.parametrize("views", [False, True])
def test_only_a_plain_convolutional_network_gets_its_channels_last(make_spec, views):
    layouts, model = [], seeded(conv(padding=0), nn.BatchNorm2d(2), nn.ReLU())

    def f(x):
        layouts.append(x.is_contiguous())
        return model(x.view(len(x), -1).view(x.shape) if views else x)

    y = map_tiles(f, cubed.from_array(IMAGE, chunks=6, spec=make_spec()), tile=(4, 4), halo=1)
    layouts.clear()
    assert_computes(y, on_whole(model, IMAGE, (1, 1)))
    assert set(layouts) == {views}


@pytest.mark.parametrize("blend", [None, "linear"])
def test_a_mask_of_rows_with_a_plain_spec(tmp_path, blend):
    x = cubed.from_array(IMAGE, chunks=6, spec=cubed.Spec(str(tmp_path), allowed_mem="100MB"))
    rows = np.arange(11)[:, None]
    y = map_tiles(torch.sin, x, tile=(4, 4), halo=1, blend=blend, where=rows == 5, fill_value=-2)
    np.testing.assert_allclose(y.compute(), np.where(rows // 4 == 1, np.sin(IMAGE), -2), 1e-5)


def test_an_automatic_halo_that_is_deeper_than_the_tile(lazy):
    values = random((2, 700))
    model = seeded(*(nn.Conv1d(2, 2, 3, dilation=2**power) for power in range(9)))
    y = map_tiles(model, lazy(values, 300), tile=(256,), halo="auto")
    assert_computes(y, on_whole(model, values, (511,)))


def test_a_deep_halo_for_a_function_that_pools_by_an_odd_number(lazy):
    values, model = random((1, 28, 42)), nn.Sequential(nn.AvgPool2d(7), nn.Upsample(scale_factor=7))
    y = map_tiles(model, lazy(values, 20), tile=(14, 14), halo=14)
    assert_computes(y, directly(model, values[None])[0])


@pytest.mark.parametrize(
    "down",
    [
        nn.MaxPool2d(4),
        nn.Sequential(nn.Conv2d(2, 2, 3, 2, 1), nn.AvgPool2d(2)),
        nn.Upsample(scale_factor=0.25),
        nn.Sequential(nn.PixelUnshuffle(4), nn.Conv2d(32, 2, 1)),
    ],
)
@pytest.mark.parametrize("tile", [(10, 14), (2, 6)])
def test_tiles_keep_to_the_grid_of_a_model_that_pools_inside(lazy, down, tile):
    def unet(x):
        return x + nn.functional.interpolate(down(x), x.shape[-2:])

    values = random((2, 22, 26))
    padded = torch.from_numpy(np.pad(values, [(0, 0), (5, 5), (5, 5)], "reflect"))
    y = map_tiles(unet, lazy(values, 11), tile=tile, halo=5)
    assert_computes(y, unet(padded[None])[0, :, 5:-5, 5:-5].detach().numpy())
