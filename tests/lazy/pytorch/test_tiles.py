import itertools

import cubed
import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

from tests.devices.conftest import sim as sim
from tests.models.networks import assert_computes, directly
from tests.support import LONG, random
from torchcubed import map_tiles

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
    y = map_tiles(wide, lazy(values, 64, allowed_mem="20MB"), tile=(8, 8))
    assert_computes(y, values)
    assert 4 <= max(sizes) <= 20e6 / (4000 * 64 * 4)


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        (nn.Conv2d(5, 1, 1), {}, ValueError, r"map_tiles\(Conv2d\) failed .* \(1, 2, 4, 4\)"),
        (nn.Conv2d(2, 1, 3), {}, ValueError, r"\(batch, 1, 2, 2\) for \(batch, 2, 4, 4\).*deepen"),
        (nn.AvgPool2d(2), {"halo": 2}, ValueError, "changes the resolution"),
        (nn.AvgPool2d(2), {"halo": 1}, ValueError, "changes the resolution"),
        (nn.Conv2d(2, 1, 3, (1, 2), 1), {"halo": 4}, ValueError, "changes the resolution"),
        (nn.Upsample(scale_factor=2), {}, ValueError, "changes the resolution"),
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
