import json
import os
import random
import shutil
import stat
import subprocess
import tempfile

import cubed.array_api as xp
import numpy as np
import pytest

import torchcubed
from tests import support
from torchcubed.kernels import disk_cache, kernel_table

JOB = """
    import json, sys
    import cubed, cubed.array_api as xp, numpy as np, torchcubed, zarr

    path, action, compile, executor = sys.argv[1:]
    spec = cubed.Spec(
        allowed_mem="1GB", array_namespace=torchcubed, compile=compile, executor_name=executor
    )
    x = cubed.from_zarr(path, spec=spec)
    y = x * 2 - xp.mean(x, axis=0)
    if action == "precompile":
        torchcubed.precompile(y)
    else:
        with torchcubed.Report() as report:
            result = y.compute()
        data = zarr.open_array(path)[...]
        np.testing.assert_allclose(result, data * 2 - data.mean(0), atol=1e-6)
        print(json.dumps({
            "modes": sorted({chunk.mode for chunk in report.chunks}),
            "cached": sorted({each.cached for each in report.compilations}),
            "imported": "torch._inductor" in sys.modules,
        }))
"""


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHCUBED_CACHE_DIR", str(tmp_path / "kernels"))
    yield tmp_path / "kernels"
    kernel_table._entry.cache_clear()


def compilations(spec, function=xp.exp):
    """Those of a small job in a process that has forgotten its kernels."""
    kernel_table._entry.cache_clear()
    with torchcubed.Report() as report:
        result = function(xp.arange(5.0, spec=spec)).compute()
    np.testing.assert_allclose(result, getattr(np, function.__name__)(np.arange(5.0)))
    return [each.cached for each in report.compilations]


@pytest.mark.slow
def test_after_precompiling_new_processes_compile_nothing(tmp_path):
    data = support.random((95, 50))
    path = support.stored(tmp_path / "in", data, (10, 32))
    # With every chunk unreadable, to show that precompiling reads none.
    shutil.copytree(path, tmp_path / "broken")
    for chunk in (tmp_path / "broken" / "c").glob("*/*"):
        chunk.write_bytes(b"broken")
    support.run_python(JOB, tmp_path / "broken", "precompile", "auto", "threads")
    for compile, executor in (("auto", "threads"), ("True", "processes")):
        printed = support.run_python(JOB, path, "compute", compile, executor)
        assert json.loads(printed) == {"modes": ["compiled"], "cached": [True], "imported": False}


def test_precompile_refuses_what_it_cannot_help(make_spec):
    with pytest.raises(ValueError, match="array_namespace=torchcubed"):
        torchcubed.precompile(xp.ones(3) + 1)
    with pytest.raises(TypeError, match="got ndarray"):
        torchcubed.precompile(np.ones(3))
    with pytest.raises(ValueError, match="compile=False"):
        torchcubed.precompile(xp.ones(3, spec=make_spec()) + 1)


def test_damaged_stale_and_misplaced_kernels_are_rebuilt(make_spec, cache, monkeypatch):
    spec = make_spec(compile=True)
    assert compilations(spec) == [False] and compilations(spec) == [True]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    (path,) = cache.glob("*/*.zip")
    key, intact = path.parent.name, path.read_bytes()
    (build,) = disk_cache.find(key)

    generator = random.Random(0)
    for _ in range(200):
        damaged, at = bytearray(intact), generator.randrange(len(intact))
        damaged[at] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged[:at] if generator.random() < 0.3 else damaged)
        assert all(found == build for found in disk_cache.find(key))
    path.write_bytes(intact[: len(intact) // 2])
    assert compilations(spec) == [False] and compilations(spec) == [True]

    assert compilations(spec, xp.sin) == [False]
    (other,) = set(cache.glob("*/*.zip")) - {path}
    other.write_bytes(intact)
    assert compilations(spec, xp.sin) == [False]

    monkeypatch.setattr(disk_cache, "_environment", lambda device: "another torch")
    assert compilations(spec) == [False]


def test_a_cache_that_others_can_write_to_is_not_used(make_spec, cache):
    spec = make_spec(compile=True)
    compilations(spec)
    cache.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert compilations(spec) == [False]


def test_an_unwritable_cache_only_warns(make_spec, cache):
    cache.write_text("not a directory")
    with pytest.warns(UserWarning, match="TORCHCUBED_CACHE_DIR"):
        assert compilations(make_spec(compile=True)) == [False]


def test_the_cache_drops_its_oldest_kernels(make_spec, cache, monkeypatch):
    spec = make_spec(compile=True)
    compilations(spec)
    (first,) = cache.glob("*/*.zip")
    monkeypatch.setattr(disk_cache, "MAX_BYTES", first.stat().st_size * 3 // 2)
    compilations(spec, xp.sin)
    assert len(list(cache.glob("*/*.zip"))) == 1 and not first.parent.exists()


@pytest.mark.slow
def test_processes_that_start_together_compile_a_graph_once():
    code = """
        import cubed, torchcubed
        spec = cubed.Spec(allowed_mem="1GB", array_namespace=torchcubed, compile=True)
        with torchcubed.Report() as report:
            assert float((cubed.arange(3.0, spec=spec) * 2)[2].compute()) == 4
        print([each.cached for each in report.compilations])
    """
    command, environment = (
        support.python_command(code),
        os.environ | {"PYTHONPATH": str(support.ROOT)},
    )
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in "ab"]
    assert sorted(process.communicate()[0].strip() for process in processes) == [
        b"[False]",
        b"[True]",
    ]


def test_the_default_directory_outlives_inductors(monkeypatch, tmp_path):
    monkeypatch.delenv("TORCHCUBED_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_me")
    assert disk_cache.directory() == tmp_path / "torchcubed"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    assert disk_cache.directory() == tmp_path / "chosen" / "torchcubed"
