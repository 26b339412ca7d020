"""Full disks, read-only targets, failing stores, and writers that are interrupted."""

import errno
import os
import pickle
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import zarr
from zarr.storage import LocalStore, WrapperStore

from tests.chunks.layouts import (
    CHUNKS,
    LAYOUTS,
    assert_same,
    chunk_files,
    create,
    everything,
    read_async,
    sample,
    v3,
)
from torchcubed.chunks import files
from torchcubed.chunks.stored import StoredArray

CHUNK = everything(CHUNKS)
OLD, NEW = sample(CHUNKS, "f4", 1), sample(CHUNKS, "f4", 2)


def filled(root, name="v3 raw"):
    array = create(root, LAYOUTS[name])
    array[CHUNK] = OLD
    return array


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture(params=["scratch", "a user's array"])
def either_way_to_publish(request, monkeypatch):
    monkeypatch.setattr("torchcubed.chunks.stored.is_scratch", lambda _: request.param == "scratch")


def test_a_users_chunk_is_replaced_by_a_rename_which_flushes_it(tmp_path, mocker):
    stored, renames = StoredArray(filled(tmp_path)), mocker.spy(os, "replace")
    stored.write(CHUNK, NEW)
    assert [call.args[1] for call in renames.call_args_list] == [str(tmp_path / "c/0/0/0")]


@pytest.mark.parametrize("name", ["v3 raw", "v3 zstd", "shards index first", "v3 crc32c first"])
def test_the_disk_fills_in_the_middle_of_a_chunk(tmp_path, name):
    array = filled(tmp_path, name)
    stored = StoredArray(array)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            stored.write(CHUNK, NEW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert error.errno == errno.EFBIG
        assert str(tmp_path / "c/0/0/0") in str(error)
    assert_same(OLD, array[CHUNK])
    assert chunk_files(tmp_path) == ["c/0/0/0"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("open", PermissionError(errno.EACCES, "Permission denied")),
        ("pwrite", OSError(errno.ENOSPC, "No space left on device")),
        ("replace", OSError(errno.EROFS, "Read-only file system")),
        ("pwrite", KeyboardInterrupt()),
    ],
    ids=["denied", "full", "read-only", "interrupted"],
)
def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch, call, error):
    array = filled(tmp_path)
    stored, open_files = StoredArray(array), psutil.Process().num_fds()
    with monkeypatch.context() as patch, pytest.raises(type(error)) as caught:
        patch.setattr(os, call, failing(error))
        stored.write(CHUNK, NEW)
    assert isinstance(error, KeyboardInterrupt) or str(tmp_path / "c/0/0/0") in str(caught.value)
    assert_same(OLD, array[CHUNK])
    assert chunk_files(tmp_path) == ["c/0/0/0"]
    assert psutil.Process().num_fds() <= open_files


def test_a_failed_read_is_not_a_missing_chunk(tmp_path, monkeypatch):
    stored = StoredArray(filled(tmp_path))
    monkeypatch.setattr(os, "preadv", failing(OSError(errno.EIO, "Input/output error")))
    with pytest.raises(OSError, match=re.escape(str(tmp_path / "c/0/0/0"))) as caught:
        stored.read(CHUNK)
    assert caught.value.errno == errno.EIO


def test_short_reads_and_writes_are_continued(tmp_path, monkeypatch):
    array = filled(tmp_path)
    preadv, pwrite = os.preadv, os.pwrite
    monkeypatch.setattr(os, "preadv", lambda file, out, at: preadv(file, [out[0][:7]], at))
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, data[:7], at))
    stored = StoredArray(array)
    stored.write(CHUNK, NEW)
    assert_same(NEW, array[CHUNK])
    assert_same(stored.read(CHUNK), NEW)


def test_a_store_opened_for_reading_is_not_written(tmp_path):
    filled(tmp_path)
    stored = StoredArray(zarr.open_array(tmp_path, mode="r"))
    with pytest.raises(ValueError, match=re.escape(str(tmp_path)) + ".*read-only"):
        stored.write(CHUNK, NEW)
    assert stored.direct
    assert_same(stored.read(CHUNK), OLD)


@pytest.mark.usefixtures("either_way_to_publish")
def test_a_directory_in_a_chunks_place_is_left_alone(tmp_path):
    stored = StoredArray(create(tmp_path, v3()))
    (tmp_path / "c/0/0/0").mkdir(parents=True)
    (tmp_path / "c/0/0/0/notes").write_text("mine")
    with pytest.raises(OSError, match="c/0/0/0"):
        stored.write(CHUNK, NEW)
    assert chunk_files(tmp_path) == ["c/0/0/0/notes"]


class Throttled(Exception):
    def __str__(self):
        return "slow down"


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: ConnectionResetError(errno.ECONNRESET, "Connection reset"),
        lambda: OSError("no route"),
        lambda: RuntimeError("expired", 403),
        TimeoutError,
        Throttled,
    ],
)
def test_a_failing_store_is_named(tmp_path, make_error):
    class Failing(WrapperStore):
        async def get(self, key, *args, **kwargs):
            if key.startswith("c/"):
                raise make_error()
            return await super().get(key, *args, **kwargs)

        async def set(self, key, value):
            raise make_error()

    filled(tmp_path)
    stored = StoredArray(zarr.open_array(Failing(LocalStore(tmp_path)), mode="r+"))
    where = re.escape("[0:4, 0:6, 0:4]") + ".*" + re.escape(str(tmp_path / "c/0/0/0"))
    for attempt in (
        lambda: stored.read(CHUNK),
        lambda: read_async(stored, CHUNK),
        lambda: stored.write(CHUNK, NEW),
    ):
        with pytest.raises(type(make_error()), match=where) as caught:
            attempt()
        assert getattr(caught.value, "errno", None) == getattr(make_error(), "errno", None)


@pytest.mark.parametrize("name", ["v2 raw", "v3 raw"])
def test_what_a_killed_writer_leaves_is_not_a_chunk(tmp_path, monkeypatch, name):
    array = create(tmp_path / "live", LAYOUTS[name])
    # The disk as it is at the last moment before the chunk appears.
    monkeypatch.setattr(
        files, "_publish", lambda *_: shutil.copytree(tmp_path / "live", tmp_path / "killed")
    )
    StoredArray(array).write(CHUNK, NEW)
    monkeypatch.undo()
    killed = zarr.open_array(tmp_path / "killed")
    assert len(chunk_files(tmp_path / "killed")) == 1
    assert killed.nchunks_initialized == 0
    StoredArray(killed).write(CHUNK, NEW)
    assert killed.nchunks_initialized == 1
    assert_same(NEW, killed[CHUNK])


@pytest.mark.usefixtures("either_way_to_publish")
def test_no_reader_sees_half_a_chunk(tmp_path):
    region = np.s_[0:200_000,]
    stored = StoredArray(create(tmp_path, v3(), shape=(200_000,), chunks=(200_000,)))
    stored.write(region, np.ones(200_000, "f4"))

    def overwrite(value):
        for _ in range(50):
            stored.write(region, np.full(200_000, value, "f4"))

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(overwrite, value) for value in (2, 3)]
        while not all(writer.done() for writer in writers):
            values = stored.read(region)
            assert values.min() == values.max() != 0
    assert [writer.exception() for writer in writers] == [None, None]
    assert chunk_files(tmp_path) == ["c/0"]
