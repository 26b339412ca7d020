"""Processes that update parts of one chunk, on a file system where `flock` fails."""

import numpy as np
import pytest
import zarr

from tests.support import run_python
from torchcubed.chunks import locks
from torchcubed.chunks.stored import StoredArray


def test_every_part_is_kept_and_a_killed_holder_is_replaced(tmp_path):
    script = """
        import errno, fcntl, os, time, numpy as np, zarr
        from torchcubed.chunks import locks
        from torchcubed.chunks.stored import StoredArray

        def no_locks(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        fcntl.flock = no_locks
        stored = StoredArray(zarr.create_array("a", shape=(4,), chunks=(4,), dtype="i8"))
        os.pwrite = lambda *args, pwrite=os.pwrite: time.sleep(0.1) or pwrite(*args)
        if not os.fork():
            with locks.exclusive(["a/c/0"], are_files=True):
                os._exit(0)
        os.wait()
        assert os.listdir("a/c") == ["0.lock"]
        for index in range(4):
            if not os.fork():
                stored.write((slice(index, index + 1),), np.array([index + 1]))
                os._exit(0)
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
    """
    run_python(script, cwd=tmp_path)
    assert zarr.open_array(tmp_path / "a")[:].tolist() == [1, 2, 3, 4]
    assert [path.name for path in (tmp_path / "a/c").iterdir()] == ["0"]


def test_a_lock_of_another_machine_is_never_taken(tmp_path, monkeypatch):
    array = zarr.create_array(tmp_path, data=np.arange(4), chunks=(4,))
    (tmp_path / "c/0.lock").write_text("999999\nanother-machine\n")
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(TimeoutError, match=r"0\.lock.*delete that file"):
        StoredArray(array).write((slice(0, 1),), np.array([9]))
    assert array[:].tolist() == [0, 1, 2, 3]
