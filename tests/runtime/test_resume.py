"""`resume=True` writes whatever is missing, and nothing if nothing is."""

import cubed
import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import torchcubed

VALUES = np.arange(1.0, 49).reshape(6, 8)


@pytest.fixture
def spec(make_spec):
    return make_spec(executor_name="single-threaded")


def resumed(values, target, spec, region=None):
    """Whether anything had to be computed."""
    with torchcubed.Report() as report:
        cubed.store(cubed.from_array(values, chunks=4, spec=spec), target, region, resume=True)
    return bool(report.chunks)


@pytest.mark.parametrize(
    ("layout", "last"),
    [
        ({"chunks": (2, 2), "shards": (4, 4)}, "c/1/1"),
        ({"chunks": (2, 2), "shards": {"shape": (4, 4), "index_location": "start"}}, "c/1/1"),
        ({"chunks": (4, 3)}, "c/1/2"),
        ({"chunks": (4, 4), "zarr_format": 2}, "1.1"),
    ],
)
def test_a_missing_or_empty_chunk_among_stray_files(tmp_path, spec, layout, last):
    target = zarr.create_array(tmp_path, name="a", shape=(6, 8), dtype=float, **layout)
    path = tmp_path / "a" / last
    assert resumed(VALUES, target, spec)
    for stray in (f"{path.name}.partial", f"{path.name}0", f"0{path.name}", ".DS_Store"):
        path.with_name(stray).write_bytes(path.read_bytes())
    assert not resumed(VALUES, target, spec)
    for spoil in (path.unlink, lambda: path.write_bytes(b"")):
        spoil()
        assert resumed(VALUES, target, spec)
        assert_array_equal(target[...], VALUES)


def test_a_shard_that_lacks_a_chunk(tmp_path, spec):
    target = zarr.create_array(
        tmp_path / "a", shape=(6, 8), chunks=(2, 2), shards=(6, 8), dtype=float
    )
    target[:4] = VALUES[:4]
    assert resumed(VALUES, target, spec)
    assert_array_equal(target[...], VALUES)


def test_regions(tmp_path, spec):
    target = zarr.create_array(tmp_path / "a", shape=(6, 8), chunks=(2, 4), dtype=float)
    assert resumed(VALUES[2:4], target, spec, np.s_[2:4, :])
    assert not resumed(VALUES[2:4], target, spec, np.s_[2:4, :])
    for rows in (np.s_[:1], np.s_[4:], np.s_[1:2]):  # the last one's chunks are there already
        assert resumed(VALUES[rows], target, spec, (rows,))
    assert_array_equal(target[...], VALUES)


def test_chunks_of_the_fill_value_are_not_taken_for_the_missing_one(tmp_path, spec):
    values = np.where(VALUES > 36, VALUES, 0)
    config = {"write_empty_chunks": False}
    target = zarr.create_array(
        tmp_path / "a", shape=(6, 8), chunks=(4, 4), dtype=float, config=config
    )
    target[:, :4] = values[:, :4]
    assert resumed(values, target, spec)
    assert_array_equal(target[...], values)


def test_records_that_lack_a_chunk_or_a_field(tmp_path, spec):
    records = np.array([(n, n / 2) for n in range(6)], [("n", "i8"), ("half", "f8")])
    zarr.create_array(tmp_path / "a", name="n", data=records["n"], chunks=(4,))
    assert resumed(records, tmp_path / "a", spec)
    assert not resumed(records, tmp_path / "a", spec)
    (tmp_path / "a/half/c/1").unlink()
    assert resumed(records, tmp_path / "a", spec)
    assert_array_equal(zarr.open_array(tmp_path / "a/half")[:], records["half"])


def test_an_update_in_place_cannot_be_resumed(tmp_path, spec):
    target = zarr.create_array(tmp_path / "a", data=VALUES, chunks=(4, 4))
    with pytest.raises(ValueError, match="also reads it"):
        cubed.store(cubed.from_zarr(tmp_path / "a", spec=spec) + 1, target, resume=True)
    assert_array_equal(target[...], VALUES)


@pytest.mark.parametrize("region", [None, np.s_[2:6, :]])
@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (2, 8)}])
def test_old_chunks_are_not_taken_for_finished_ones(tmp_path, spec, layout, region):
    def failing(chunk):
        if chunk[0, 0] == VALUES[4, 0]:
            raise ValueError("negative pressure")
        return chunk

    target = zarr.create_array(tmp_path / "a", data=-VALUES, chunks=(2, 4), **layout)
    files, values = set((tmp_path / "a").rglob("*")), VALUES[region or ...]
    x = cubed.from_array(values, chunks=(2, 8), spec=spec)
    with pytest.raises(ValueError, match="negative pressure"):
        cubed.store(cubed.map_blocks(failing, x, dtype=float), target, region)
    assert resumed(values, target, spec, region)
    assert_array_equal(target[region or ...], values)
    assert set((tmp_path / "a").rglob("*")) == files
    assert not resumed(values, target, spec, region)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("job", [np.negative, lambda x: np.cumsum(x, 0), lambda x: x[1:] - x[:-1]])
def test_a_step_goes_on_from_its_finished_chunks(tmp_path, spec, job, exists):
    values, wanted = np.arange(1.0, 161).reshape(40, 4), tmp_path / "wanted"
    zarr.create_array(tmp_path / "x", data=values, chunks=(2, 4))
    if exists:
        wanted = zarr.create_array(wanted, shape=job(values).shape, chunks=(2, 4), dtype=float)
    intact = (damaged := tmp_path / "x/c/15/0").read_bytes()

    def run(**options):
        cubed.to_zarr(job(cubed.from_zarr(tmp_path / "x", spec=spec)), wanted, **options)

    damaged.write_bytes(b"damaged")
    with pytest.raises(ValueError, match="15"):
        run()
    damaged.write_bytes(intact)
    with torchcubed.Report() as report:
        run(resume=True)
    assert_array_equal(zarr.open_array(tmp_path / "wanted")[...], job(values))
    assert 5 <= len(report.chunks) <= 6


def test_a_job_whose_scratch_cannot_fit_is_refused_with_its_size(tmp_path, spec):
    zarr.create_array(tmp_path / "x", shape=(10**5, 10**5, 10**5), chunks=(100,) * 3, dtype="f4")
    x = cubed.map_blocks(lambda chunk: chunk, cubed.from_zarr(tmp_path / "x", spec=spec))
    with pytest.raises(OSError, match=r"needs 4\.0 PB in work_dir"):
        cubed.to_zarr(x - x.mean(axis=0), tmp_path / "out")
    assert not list((tmp_path / "work").rglob("zarr.json"))
