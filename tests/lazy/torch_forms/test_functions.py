"""torch's functions and methods, and einops, give on a lazy array what they give on a tensor."""

import pickle
import warnings

import cubed
import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F  # noqa: F401
import zarr

import torchcubed
from torchcubed.lazy.lazy_array import LazyArray

VALUES = torch.randn((4, 6, 5), generator=torch.Generator().manual_seed(0))
ROW = torch.arange(5.0)
PLACES = torch.tensor([[[0, 4], [2, 2]]])


@pytest.fixture
def x(lazy_spec):
    return cubed.from_array(VALUES, chunks=(3, 4, 2), spec=lazy_spec())


def check(line, x, values=VALUES, tolerance=2e-5, **names):
    with cubed.raise_if_computes():
        ours = eval(f"({line},)", globals() | names | {"x": x})
    expected = eval(f"({line},)", globals() | names | {"x": values.clone()})
    assert all(type(each) is LazyArray for each in ours)
    found = [each.tensor for each in cubed.compute(*ours)]
    torch.testing.assert_close(
        found, list(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def lines(text):
    return [each.strip() for each in text.strip().splitlines()]


LINES = """
    torch.fft.rfft(x), torch.fft.fft(x.long(), 7, dim=0, norm="ortho"), torch.fft.fftshift(x, dim=1)
    torch.fft.irfft2(torch.fft.rfft2(x), s=(6, 5)), torch.fft.fftn(x, s=(3, 3)), torch.fft.ifftn(x)
    *torch.topk(x, 2), *x.topk(3, dim=1, largest=False), *x.kthvalue(2, 0), x.topk(1, dim=0).indices
    *torch.sort(x), *x.sort(dim=0, descending=True), x.argsort(dim=1), *torch.aminmax(x, dim=1)
    torch.median(x), *x.sqrt().median(dim=0), x.quantile(0.3, dim=1), *torch.var_mean(x, dim=(0, 1))
    torch.linalg.norm(x), torch.linalg.norm(x, 1, dim=(0, 2)), x.norm(2, 1, keepdim=True)
    torch.linalg.vector_norm(x, torch.inf, 0), torch.linalg.matrix_norm(x), F.normalize(x, dim=-1)
    torch.linalg.solve(x[:, :5], x[:, 5]), torch.linalg.det(x[:, :5]), torch.linalg.svdvals(x)
    x.double(), x.to(torch.int16), x.to(dtype=torch.half), x.bool(), x.type_as(PLACES), x.detach()
    x.permute(2, 0, 1), x.permute((1, 0, 2)).contiguous(), x.transpose(1, 2), x[0].t(), x.clone()
    x.unsqueeze(1).expand(-1, 2, -1, -1), x.flatten(1), x.view(x.size(0), -1), x.view((2, -1))
    x.unflatten(1, (2, 3)), x.repeat(1, 2, 1), x.flip(0, 2), x.roll(2, 1), x[:1].squeeze(dim=0)
    *x.chunk(2, dim=1), *x.split([1, 4], -1), *torch.split(x, 3), *x[:2].unbind(), x.norm(1)
    x.gather(2, PLACES), x.index_select(1, torch.tensor([5, 0])), ROW[(x > 0).long()]
    x.softmax(1), x.log_softmax(dim=-1), F.softmin(x, 0), x.mean([0, 1]), x.sum(1, True), x.amax(0)
    x.std(dim=0), x.var(unbiased=False), *x.max(1, True), x.cumsum(dim=1), x.diff(dim=0)
    x.narrow(1, -3, 2), x.select(1, 2), torch.stack([x > 0, x.half()]), x.new_zeros(2, 3)
    x.abs().byte().div(255), x.long().mul(ROW), torch.cat([x.long(), x])
    x.clamp(min=0).pow(2), x.masked_fill(x > 1, -1), x.where(x > 0, ROW), F.threshold(x, 0.1, 2.0)
    x.clone().clamp_(0, 1).add_(ROW), torch.relu_(x + 1), F.leaky_relu_(x * 2, 0.5)
    torch.view_as_real(torch.complex(x, -x)), torch.view_as_complex(x[..., :2].contiguous())
    F.mse_loss(x, VALUES.flip(1)), F.l1_loss(x, x.flip(0), reduction="none")
    F.one_hot((x > 0).long(), 3), F.cosine_similarity(x, x.flip(0)), torch.tensordot(x, ROW, 1)
"""


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("line", lines(LINES))
def test_torchs_lines(line, x):
    check(line, x)


BFLOAT16_LINES = """
    x @ x.mT, torch.matmul(x, ROW.bfloat16()), torch.einsum("ijk,ijk->i", x, x), x * ROW.bfloat16()
    x.mean(dim=0), x.std(dim=1), x.sum(), x.cumsum(dim=0), x.softmax(1), x.norm(), *x.max(dim=1)
    torch.sort(x).values, torch.topk(x, 2).values, x.clamp(0, 1), x.clip(0, 1), x / 2, F.gelu(x)
    torch.cat([x, x]), x.flatten(1), F.pad(x, (1, 70)), torch.where(x > 0, x, 0), x.logsumexp(0)
    F.adaptive_avg_pool1d(x, 2), F.interpolate(x, 7, mode="linear"), x.tril(), torch.ones_like(x)
"""


@pytest.mark.parametrize("line", lines(BFLOAT16_LINES))
def test_bfloat16(line, x):
    check(line, x.bfloat16(), VALUES.bfloat16(), 2e-2)


def test_bfloat16_is_persisted_as_it_is_and_stored_as_float32(x, tmp_path):
    expected = VALUES.bfloat16()
    torch.testing.assert_close(torchcubed.persist(x.bfloat16()).tensor, expected, rtol=0, atol=0)
    cubed.to_zarr(x.bfloat16(), tmp_path / "x")
    np.testing.assert_array_equal(zarr.open(tmp_path / "x")[:], expected.float(), strict=True)


def test_bfloat16_passes_through_the_work_directory(lazy_spec):
    values = torch.arange(300 * 400).reshape(300, 400).bfloat16()
    x = cubed.from_array(values, chunks=(10, 400), spec=lazy_spec(allowed_mem="100kB"))
    columns = (x * 2).rechunk((300, 10))
    torch.testing.assert_close(columns.compute().tensor, values * 2, rtol=0, atol=0)


EINOPS_LINES = """
    einops.rearrange(x, "a (b c) d -> d a (c b)", c=2), einops.repeat(x, "a b c -> a (b 2) c 3")
    einops.reduce(x, "(a 2) b c -> c a", "mean"), einops.einsum(x, x, "a b c, d b c -> a d")
    layers.Rearrange("a b c -> b (a c)")(x), layers.Reduce("a (b 2) c -> a b", "max")(x)
    einops.pack([x, x[..., 0]], "a b *")[0], einops.rearrange([x, x], "n a b c -> a (n b) c")
"""


@pytest.mark.parametrize("line", lines(EINOPS_LINES))
def test_einops(line, x):
    import einops.layers.torch

    check(line, x, einops=einops, layers=einops.layers.torch)


def test_a_write_in_place_reaches_the_base(x):
    row = x[1]
    assert row.mul_(2) is row
    np.testing.assert_array_equal(x[:2], torch.stack([VALUES[0], VALUES[1] * 2]))
    with pytest.raises(RuntimeError, match="cannot write float32"):
        x.long().add_(0.5)


def test_calls_that_numpy_could_mean_are_numpys(x):
    values = VALUES.numpy()
    np.testing.assert_allclose(x.std(1), values.std(1), rtol=1e-5)
    np.testing.assert_array_equal(x.repeat(2, 1), values.repeat(2, 1))
    np.testing.assert_array_equal(x[0].transpose(0, 1), values[0])
    np.testing.assert_array_equal(x.view("int32"), values.view("int32"))


def test_a_method_with_no_lazy_form_points_to_the_verbs_for_models(x):
    with pytest.raises(AttributeError, match=r"'unfold'.*map_tiles.*map_batches"):
        x.unfold(0, 2, 2)


def test_size_is_still_pythons_number(x):
    values = VALUES.numpy()
    assert (x.size, x.size(), x.size(-1)) == (120, VALUES.size(), 5)
    for each in (x, values, values[0, 0, 0], x.compute(), torchcubed.asarray(values)):
        assert (each / x.size).dtype == (x.size * each).dtype == np.float32
    assert type(pickle.loads(pickle.dumps(x.size))) is int


LOADS = {
    "scipy": lambda x: scipy.ndimage.gaussian_filter(x, 1),
    "as_tensor": torch.as_tensor,
    "an index": lambda x: np.arange(3)[x],
}


@pytest.mark.parametrize("name", LOADS)
def test_a_call_that_loads_more_than_the_bound_warns(name, lazy_spec):
    large = cubed.ones((200, 200), dtype="int32", chunks=50, spec=lazy_spec(allowed_mem="100kB"))
    with pytest.warns(UserWarning, match=f"{name}.* loads 160.0 KB") as caught:
        assert np.shape(LOADS[name](large)) == (200, 200)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        LOADS[name](large[:10, :10])
        assert np.asarray(large).sum() == large.tensor.sum() == 200 * 200


def test_a_flag_or_an_array_in_place_of_the_axes_is_torchs(x):
    check("x.var(False), x.std(True), x.max(x * 2), x.min(ROW)", x)
