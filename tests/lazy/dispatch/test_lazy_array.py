"""A lazy array serves the lines that an ndarray serves, and stays lazy where it can."""

import copy
import warnings

import cloudpickle
import cubed
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
import xarray as xr

import torchcubed
from torchcubed import lazy
from torchcubed.lazy.lazy_array import LazyArray

V = np.float32([[0.5, -1, 2], [3, 0.25, -4], [7, 1, 0], [2, 6, -0.5]])
ROW = np.float32([1, 2, 3])


@pytest.fixture
def x(lazy_spec):
    return cubed.from_array(V, chunks=(3, 2), spec=lazy_spec())


def check(ours, expected):
    ours, expected = (each if isinstance(each, tuple) else (each,) for each in (ours, expected))
    assert all(type(each) is LazyArray for each in ours)
    for result, wanted in zip(cubed.compute(*ours), expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), np.asarray(wanted), 2e-6, 1e-7, strict=True)


def test_an_array_made_with_no_spec_goes_along(x):
    da = xr.DataArray(x, dims=("t", "y"))
    check(xr.where(da > 1, da, xr.zeros_like(da)).data, np.where(V > 1, V, 0))
    check(cubed.ones(3, dtype="float32") + x, V + 1)
    check(lazy.arange(3) * x, np.arange(3) * V)
    assert (lazy.arange(3) * x).spec is (cubed.ones(3) * lazy.ones(3) * x).spec is x.spec


def test_only_our_specs_get_the_class(x, tmp_path):
    assert isinstance(x, cubed.Array)
    assert x.__array_namespace__() is lazy
    plain = cubed.ones(3, dtype="uint8", spec=cubed.Spec(str(tmp_path), allowed_mem="1GB"))
    assert type(plain) is type(cubed.abs(plain)[1:]) is type(cubed.ones(3)) is cubed.Array
    assert plain.__array_namespace__() is cubed
    with pytest.raises(TypeError, match="floating-point"):
        plain / 255
    with pytest.raises(ValueError, match="same spec"):
        plain + x


def test_the_namespace_has_all_of_cubed_and_of_the_standard():
    assert set(cubed.__all__) | set(torchcubed.array_api.__all__) - {"bfloat16"} <= {*lazy.__all__}
    for chapter in ("fft", "linalg"):
        assert {*getattr(torchcubed, chapter).__all__} <= {*dir(getattr(lazy, chapter))}


NUMPY_LINES = """
    abs(x).astype("uint8") / 255; (x > .5) * x; x.astype("float16") * 2; 2 ** x; -x // 2
    x * np.float32(2); np.float64(2) * x; x - ROW; ROW - x; x + [1, 2, 3]; x @ ROW; V.T @ x
    ~(x > 0) | (x == 2); x.astype(int) << 2; divmod(x, 2); x == "a"; x != None; ROW < x; 7 % x.T[:1]
    np.exp(x); np.add(x, 1, dtype="float64"); np.modf(x); np.add.outer(x[0], ROW)
    np.add.reduce(x); np.maximum.reduce(x, 1, keepdims=True); np.add.accumulate(x, axis=1)
    np.bitwise_or.reduce(x.astype(int), axis=0); np.fmax.reduce(x, axis=(0, 1), keepdims=True)
    np.maximum.accumulate(x); np.matmul(x, V.T); scipy.special.erf(x); scipy.special.sici(x + 5)
    np.mean(x, 0); np.sum(a=x, axis=1, dtype=None, out=None); np.std(x, 0, None, None, 1, True)
    np.amax(x, axis=1); np.clip(x, 0, None); np.clip(x, a_min=0, a_max=1); np.clip(x, max=1)
    np.where(x > 0, x, 0); np.round(x, decimals=1); np.concatenate([x, V]); np.cumsum(x)
    np.zeros_like(x, shape=(2, 5)); np.linalg.norm(x, axis=1); np.transpose(x); np.copy(x)
    np.fft.rfft(x); tuple(np.split(x, 2)); np.nan_to_num(x, nan=1); np.take(x, [5, 0])
    np.lib.stride_tricks.sliding_window_view(x, 2, 0); np.sort(x, axis=None); np.median(x, 0)
    x.mean(); x.sum(0); x.std(axis=1, ddof=1); x.argmax(0); x.max(); x.cumsum(1); x.round(1)
    x.clip(0, 1); x.clip(max=1); x.reshape(2, 6); x.reshape((-1,)); x.ravel(); x.flatten(); x.T
    x.transpose(1, 0); x.swapaxes(0, 1); x[:1].squeeze(); x.repeat(2, 0); x.take([2, 0], axis=1)
    x.real; x.imag; x.conj(); x.copy(); x.view("int32"); x.dot(ROW); x.mT; x.any(0); x.argsort()
    x.diagonal(); x.trace(); x.nonzero(); x[::-1]; x[x > .5]; x[[0, 2], [1, 0]]
"""


def lines(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


@pytest.mark.parametrize("line", lines(NUMPY_LINES))
def test_numpys_lines_stay_lazy(line, x):
    check(eval(line), eval(line, globals(), {"x": V}))


TORCH_LINES = """
    torch.sigmoid(x); torch.exp(x.astype("int32") if lazily else x.int()); torch.add(x, T, alpha=2)
    torch.clamp(x, min=0); torch.where(x > 0, x, T); F.relu(x); F.gelu(x); F.softplus(x, beta=2)
    torch.special.erf(x); torch.max(x, T); T.maximum(x); torch.frexp(x)[1]; F.leaky_relu(x, 0.1)
    T + x; T - x; x / T; T ** x; T < x; T // (x + 5); x @ T; T @ x.T; T % (x + 5); (T > 1) & (x > 0)
    torch.mean(x); torch.mean(x, dim=0); torch.sum(x > 0, 1, keepdim=True); torch.std(x, dim=0)
    torch.sum(x, (0, 1), dtype=torch.float64); torch.var(x, 1, False); x.mean(dim=1, keepdim=True)
    tuple(torch.max(x, dim=0)); torch.amin(x, 1); torch.argmax(x); torch.cumsum(x, 0)
    torch.softmax(x, 1); F.log_softmax(x, dim=0); torch.logsumexp(x, 0); torch.cat([x, x], dim=1)
    torch.stack([x, x]); torch.transpose(x, 0, 1); torch.flatten(x); torch.unsqueeze(x, 1)
    torch.einsum("ij,kj->ik", x, x); torch.zeros_like(x, dtype=torch.int8); torch.squeeze(x[:1])
"""


@pytest.mark.parametrize("line", lines(TORCH_LINES))
def test_torchs_lines_stay_lazy_with_torchs_meaning(line, x):
    names = globals() | {"T": torch.tensor(ROW)}
    expected = eval(line, names, {"x": torch.tensor(V), "lazily": False})
    check(eval(line, names, {"x": x, "lazily": True}), expected)


def test_computed_results_as_operands(x):
    mean = x.mean(0).compute()
    check(
        (x - mean, mean - x, np.maximum(mean, x)),
        (V - V.mean(0), V.mean(0) - V, np.maximum(V, mean)),
    )


def test_an_operand_is_taken_as_it_was(x):
    row, tensor = ROW.copy(), torch.ones(3)
    results = x + row, torch.mul(x, tensor)
    row[:], tensor[:] = 0, 0
    check(results, (V + ROW, V))


def test_torchs_dtypes(x):
    for each in (x.sum(0, dtype=torch.float64), cubed.astype(x, torch.float64)):
        assert each.dtype == np.float64
    assert cubed.zeros(2, dtype=torch.int8, spec=x.spec).dtype == np.int8


def test_numpys_errors(x):
    with pytest.raises(OverflowError):
        x.astype("uint8") + 300
    with pytest.raises(TypeError):
        x & 1
    with pytest.raises(ValueError, match="broadcast"):
        x + np.ones(5)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x)
    with pytest.raises(TypeError, match="cannot write"):
        torch.exp(torch.ones(4, 3), out=x)


def test_augmented_assignment_keeps_the_dtype_and_writes_to_the_array(x):
    y, earlier = x, x.copy()
    counts = x.astype("int32")
    y += np.float64(1)
    counts /= 2
    check((earlier, x, counts), (V, V + 1, V.astype("int32") / 2))
    total = np.ones((4, 3))
    total += earlier
    np.testing.assert_array_equal(total, V + 1)


def test_assignment_changes_no_copy(x):
    others = x + 0, +x, x.copy(), copy.deepcopy(x), x.astype(x.dtype), x.rechunk(x.chunksize)
    alias, expected = x, V.copy()
    for each in (x, expected):
        each[0] = 9
        each[each < 0] = 0
        each[1:, 1] += 1
        np.multiply(each, 2, out=each, where=V > 1)
        np.copyto(each, 5, where=V == 7)
        np.fill_diagonal(each, -3)
        np.add.at(each, ([0, 0], [1, 1]), 1)
        each.sort(axis=0)
    check((alias, *others), (expected, *[V] * len(others)))


def test_out(x):
    out, held = cubed.zeros(3, spec=x.spec), np.zeros(3)
    assert np.sum(x, axis=0, out=out) is out
    assert x.sum(0, out=held) is held
    check(out, held)
    np.testing.assert_array_equal(held, V.sum(0))
    with pytest.raises(TypeError, match="cast"):
        np.exp(x, out=x.astype(int))
    with pytest.raises(ValueError, match="shape"):
        np.exp(x, out=out)


def test_the_lines_that_need_values(x):
    assert (len(x), x.tolist(), x.item(4), x.item(1, 2)) == (4, V.tolist(), 0.25, -4)
    assert [row.tolist() for row in x] == V.tolist()
    mean = x.mean()
    assert (f"{mean:.2f}", round(mean), int(mean)) == ("1.35", 1, 1)
    assert round(mean, 1) == round(V.mean(), 1)
    assert 7 in x
    assert x.tobytes() == V.tobytes()
    assert torch.equal(x.tensor, torch.tensor(V))
    assert np.from_dlpack(x).tolist() == V.tolist()


def test_a_loop_over_a_vector_gives_lazy_elements(x):
    with cubed.raise_if_computes():
        elements = list(x[0] * 2)
    assert [type(each) for each in elements] == [LazyArray] * 3
    assert list(map(float, elements)) == (V[0] * 2).tolist()


def test_a_cast_whose_dtype_depends_on_the_values(x):
    days = np.array(["2000-01-02", "1999-12-31"])
    assert cubed.asarray(days, spec=x.spec).astype("M8").tolist() == days.astype("M8").tolist()


def test_what_is_built_from_torchs_and_scipys_functions_can_go_to_a_worker(x):
    built = F.gelu(torch.ones(3).maximum(torch.sigmoid(scipy.special.erf(np.round(x)))))
    check(cloudpickle.loads(cloudpickle.dumps(built)), F.gelu(torch.ones(4, 3)))


def test_numpys_reductions_to_one_value_are_lazy_for_every_caller(x):
    da = xr.DataArray(x, dims=("t", "y"))
    with cubed.raise_if_computes():
        inside_a_lambda = da.reduce(lambda values, axis=None: np.mean(values, axis)).data
        mean, total, close = np.mean(x), np.add.reduce(x[0]), np.allclose(x, V)
    check((mean, inside_a_lambda, total), (V.mean(), V.mean(), V[0].sum()))
    assert (bool(close), round(mean), f"{mean:.2f}") == (True, 1, "1.35")


@pytest.mark.parametrize(
    "call",
    [
        torchcubed.mean,
        torchcubed.sqrt,
        torchcubed.linalg.vector_norm,
        torchcubed.fft.rfft,
        lambda x: torchcubed.add(torchcubed.ones(3), x),
        lambda x: torchcubed.concat([x, x]),
        lambda x: torchcubed.reshape(x, (-1,)),
        lambda x: torchcubed.matmul(x, V.T),
    ],
)
def test_the_namespace_of_chunks_refuses_to_load_a_lazy_array(x, call):
    with cubed.raise_if_computes(), pytest.raises(TypeError, match=r"torchcubed\.lazy"):
        call(x)


def test_asarray_and_assignment_load_a_lazy_array(x):
    held = torchcubed.zeros(V.shape)
    held[...] = x
    assert torchcubed.asarray(x).tolist() == held.tolist() == V.tolist()


def test_a_reduction_of_more_than_fits_is_within_the_bound(lazy_spec, monkeypatch):
    x = cubed.ones((400, 1000), chunks=(20, 1000), spec=lazy_spec(allowed_mem="2MB")) + 1
    sizes, read = [], LazyArray._read_stored
    monkeypatch.setattr(LazyArray, "_read_stored", lambda x: sizes.append(x.size) or read(x))
    assert (float(np.mean(x)), int(np.max(x))) == (2, 2)
    assert sizes == [1, 1]


def test_xarrays_calls_of_numpy_stay_lazy(x):
    da = xr.DataArray(x, dims=("t", "y"))
    with cubed.raise_if_computes():
        results = (
            da.reduce(np.mean),
            np.exp(da),
            x + da,
            xr.apply_ufunc(np.add, da, ROW, dask="allowed"),
        )
    check(tuple(each.data for each in results), (V.mean(), np.exp(V), V + V, V + ROW))


def test_a_call_with_no_lazy_form_computes_and_warns_if_that_is_much(x, lazy_spec):
    with warnings.catch_warnings(action="error"):
        assert np.array_repr(x) == repr(V)
        assert (x + np.ma.masked_less(V, 0)).mask.sum() == 3
    large = cubed.ones(200_000, chunks=10_000, spec=lazy_spec(allowed_mem="1MB"))
    with pytest.warns(UserWarning, match=r"numpy.array_str has no lazy form.* 1.6 MB") as caught:
        np.array_str(large)
    assert caught[0].filename == __file__


def test_an_error_inside_a_lazy_function_is_not_a_reason_to_compute(x, monkeypatch):
    def faulty(x, axis=None):
        raise TypeError("a fault")

    monkeypatch.setattr(lazy, "mean", faulty)
    with pytest.raises(TypeError, match="a fault"):
        np.mean(x, axis=0)


def test_the_reprs_show_the_device(x):
    with cubed.raise_if_computes():
        text, page = repr(x), (x + 1)._repr_html_()
    assert f"device={x.device}" in text
    assert f"torchcubed.Array on {x.device}" in page
    assert "np.ndarray" not in page
