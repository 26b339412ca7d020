"""Values and errors that random cases seldom reach."""

import cubed
import numpy as np
import pytest
import torch

from torchcubed import lazy
from torchcubed.lazy.dispatch.results import as_numpy

VALUES = np.arange(60.0).reshape(3, 4, 5)


@pytest.fixture
def make(lazy_spec):
    spec = lazy_spec()
    return lambda values, chunks: cubed.from_array(np.asarray(values), chunks=chunks, spec=spec)


def test_parts_may_differ_in_chunks_and_dtypes(make):
    v = np.arange(4.0)
    assert cubed.stack([make(v, 2), make(v + 10, 1)])[1].tolist() == [10, 11, 12, 13]
    assert cubed.stack([make([1, 2], 2), make([0.5, 1.5], 2)])[1].tolist() == [0.5, 1.5]
    joined = cubed.concat([make(np.int16([1]), 1), make(np.float32([0.5]), 1)])
    assert (joined.dtype, joined.tolist()) == (np.float32, [1, 0.5])


def test_cubeds_own_spellings_keep_their_meaning(make):
    assert cubed.reshape(make(np.ones((60, 40)), 16), (-1,)).tolist() == [1] * 2400
    assert cubed.repeat(make([[1, 2]], 1), 2).tolist() == [[1, 2], [1, 2]]
    assert np.repeat(make([[1, 2]], 1), 2).tolist() == [1, 1, 2, 2]
    assert cubed.concat([make([1, 2, 3], 2)] * 2, chunks=4).chunks == ((4, 2),)
    assert cubed.broadcast_to(make([1, 2], 1), (4, 2), chunks=(3, 1)).chunks == ((3, 1), (1, 1))


@pytest.mark.parametrize(
    "key",
    [
        True,
        (0, False),
        (..., True, [1, 2]),
        ([], slice(None), 1),
        (0, slice(None), [1, 2]),
        (slice(None), [1], None, [2]),
        (slice(None), [1], ..., [2]),
        np.ix_([2, 0], [True, False, True, True], [4, 4]),
        (np.uint8(1), range(2), np.array(3)),
        (torch.tensor([2, 0]), torch.tensor([True, False, False, True])),
    ],
)
def test_keys(make, key):
    x, right = make(VALUES, 2), VALUES.copy()
    is_tensor = isinstance(key, tuple) and torch.is_tensor(key[0])
    plain = tuple(each.numpy() for each in key) if is_tensor else key
    np.testing.assert_array_equal(x[key], right[plain], strict=True)
    x[key] = right[plain] = -right[plain]
    np.testing.assert_array_equal(x, right)


def test_computed_results_are_indices(make):
    x = make(np.arange(6), 4)
    assert x[(x > 3).compute()].tolist() == x[x[4:].compute()].tolist() == [4, 5]


def test_a_lazy_index_is_not_computed_until_the_result_is(make):
    def broken(chunk):
        raise RuntimeError("computed")

    x, index = make(VALUES, 2), cubed.map_blocks(broken, make([1, 0], 1), dtype="i8")
    assert x[:, index].shape == (3, 2, 5)
    x[index] = 0
    with pytest.raises(RuntimeError, match="computed"):
        x.compute()


def test_a_lazy_index_is_checked(make):
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 0 with size 3"):
        make(VALUES, 2)[make([0, 3], 1)].compute()


def test_a_mask_that_changes_is_an_error(make, tmp_path):
    source = np.memmap(tmp_path / "mask", bool, "w+", shape=3)
    source[:] = True, False, True
    selected = make([1, 2, 3], 3)[cubed.from_array(source, 3, spec=make([], 1).spec)]
    source[1] = True
    with pytest.raises(ValueError, match="mask has changed"):
        selected.compute()


def test_later_assignments_change_nothing_that_was_made_before(make):
    x, index = make(np.arange(6), 2) + 0, np.array([5, 0, 1])
    made = [x[1:], x[index], np.roll(x, 1), np.broadcast_to(x, (2, 6)), x.rechunk(3), x[...]]
    made = [each.copy() if np.shares_memory(each, x) else each for each in made]
    x[:], index[:] = -1, 0
    rights = [range(1, 6), [5, 0, 1], [5, *range(5)], [range(6)] * 2, range(6), range(6)]
    for each, right in zip(made, rights, strict=True):
        np.testing.assert_array_equal(each.rechunk(-1), right)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["U3", "S3", [("name", "U3"), ("size", "i4")]])
def test_text_in_the_work_directory_gives_no_warning(dtype, lazy_spec):
    values = np.arange(6).astype(dtype)
    assert cubed.asarray(values, chunks=2, spec=lazy_spec())[::-1].tolist() == values[::-1].tolist()


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
def test_records(make):
    values = np.array([(i, i / 2) for i in range(6)], [("a", "i4"), ("b", "f8")])
    x = make(values, 4)
    assert x["b"].tolist() == values["b"].tolist()
    x[1::2] = values[1::2] = (7, 7.5)
    result = np.concatenate([x[[5, 0, 4]], x[::-1]]).reshape(3, 3).T
    right = np.concatenate([values[[5, 0, 4]], values[::-1]]).reshape(3, 3).T
    np.testing.assert_array_equal(as_numpy(result.compute()), right)


@pytest.mark.parametrize(
    ("chunks", "lengths"),
    [
        (3, (3, 3)),
        (-1, (10, 8)),
        ((None, -1), (2, 8)),
        ([5, 99], (5, 8)),
        ({-1: 3}, (2, 3)),
        ({0: -1, 1: None}, (10, 4)),
        (((4, 4, 2), (8,)), (4, 8)),
        (((1, 6, 3), 2), (6, 2)),
        ("auto", (10, 8)),
        (("256B", -1), (4, 8)),
    ],
)
def test_spellings_of_chunks(make, chunks, lengths):
    assert make(np.ones((10, 8)), (2, 4)).rechunk(chunks).chunksize == lengths


def test_automatic_chunks_fit_the_bound(lazy_spec):
    x = cubed.ones((1000, 1000), chunks=(10, 1000), spec=lazy_spec(allowed_mem="4MB"))
    assert 1e5 < x.rechunk({0: -1, 1: "auto"}).chunkmem <= 4e6 / 16


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x[3], IndexError),
        (lambda x: x[[0, -4]], IndexError),
        (lambda x: x[0, 0, 0, 0], IndexError),
        (lambda x: x[..., ...], IndexError),
        (lambda x: x[[0.5]], IndexError),
        (lambda x: x["a"], IndexError),
        (lambda x: x[[True, False]], IndexError),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError),
        (lambda x: x[::0], ValueError),
        (lambda x: x.__setitem__(0, np.ones(4)), ValueError),
        (lambda x: x.__setitem__(x > 3, np.ones(4)), ValueError),
        (lambda x: x.astype("i1").__setitem__(0, 300), OverflowError),
        (lambda x: x.reshape(7, -1), ValueError),
        (lambda x: x.transpose((0, 1)), ValueError),
        (lambda x: x.squeeze(0), ValueError),
        (lambda x: np.broadcast_to(x, (4, 5)), ValueError),
        (lambda x: np.concatenate([x, x[0]]), ValueError),
        (lambda x: np.concatenate([x, x], dtype="i4"), TypeError),
        (lambda x: np.stack([x, x[1:]]), ValueError),
        (lambda x: np.repeat(x, -1), ValueError),
        (lambda x: np.tile(x, -1), ValueError),
        (lambda x: np.split(x, 2), ValueError),
        (lambda x: np.insert(x, 4, 0, axis=0), IndexError),
        (lambda x: np.delete(x, [3], axis=0), IndexError),
        (lambda x: np.take(x, np.ones(2)), TypeError),
        (lambda x: np.compress([0, 0, 0, 1], x, axis=0), IndexError),
    ],
)
def test_errors_are_numpys_and_come_at_once(make, call, error):
    for x in (VALUES.copy(), make(VALUES, 2)):
        with pytest.raises(error):
            call(x)


@pytest.mark.parametrize("chunks", [0, -2, (1, 2), {3: 1}, ((1, 1), 2, 2)])
def test_bad_chunks_are_refused(make, chunks):
    with pytest.raises(ValueError, match=r"chunk|axis"):
        lazy.rechunk(make(VALUES, 2), chunks)
