import pickle
import threading

import cubed
import cubed.array_api as xp
import numpy as np
import pytest
import torch

import torchcubed
from tests.support import run_python


def spec_with(**options):
    return cubed.Spec(**{"allowed_mem": "1GB", "array_namespace": torchcubed} | options)


def test_the_module_and_its_name_give_equal_specs():
    assert spec_with() == spec_with(array_namespace="torchcubed")
    assert spec_with().array_namespace is torchcubed


@pytest.mark.parametrize(
    "other",
    [
        {"device": "cpu"},
        {"compile": False},
        {"debug": True},
        {"allowed_device_mem": 5},
        {"allowed_mem": 7},
    ],
)
def test_every_option_counts_in_comparing_pickling_and_printing(other):
    spec = spec_with(**other)
    assert spec != spec_with()
    assert pickle.loads(pickle.dumps(spec)) == spec
    ((name, value),) = other.items()
    assert f"{name}={value}" in repr(spec)


def test_a_plain_spec_is_untouched():
    plain = cubed.Spec(allowed_mem="1GB")
    assert plain != spec_with() and spec_with() != plain
    assert plain == cubed.Spec(allowed_mem="1GB", array_namespace=np)
    assert "torchcubed" not in repr(plain)
    assert b"torchcubed" not in pickle.dumps(plain)
    x = xp.ones(4, spec=plain)
    assert x.device == "cpu" and not hasattr(x, "to_device") and not hasattr(plain, "device")
    assert type((x + 1).compute()) is np.ndarray


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("device", "CUDA", "cuda"),
        ("device", "gpu", "cuda"),
        ("device", " GPU:1 ", "cuda:1"),
        ("device", "cuda:0, cuda:1", "cuda:0,cuda:1"),
        ("device", ["cuda:0", torch.device("cuda", 1)], "cuda:0,cuda:1"),
        ("device", "tpu", "xla"),
        ("device", "Auto", "auto"),
        ("compile", "true", True),
        ("compile", "False", False),
        ("compile", "AUTO\r", "auto"),
        ("compile", 0, False),
        ("debug", "yes", True),
        ("debug", "false", False),
        ("allowed_device_mem", "4 GiB", 4 << 30),
        ("allowed_device_mem", "1.5gb", 1_500_000_000),
        ("allowed_device_mem", 2e9, 2_000_000_000),
        ("allowed_device_mem", "None", None),
        ("allowed_mem", "4 GiB", 4 << 30),
    ],
)
def test_options_as_people_type_them(name, typed, meant):
    value = getattr(spec_with(**{name: typed}), name)
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize(
    ("options", "error", "remedy"),
    [
        ({"compile": "maybe"}, ValueError, "'auto', True or False"),
        ({"debug": "auto"}, ValueError, "True or False"),
        ({"device": "cdua"}, ValueError, "'cpu', 'cuda'"),
        ({"device": []}, ValueError, "'cpu', 'cuda'"),
        ({"allowed_device_mem": "lots"}, ValueError, "4 GiB"),
        ({"allowed_device_mem": -1}, ValueError, "4 GiB"),
        ({"array_namespace": "cupy"}, ValueError, "torchcubed or numpy"),
        ({"devise": "cpu"}, TypeError, "array_namespace, device, compile"),
        ({"array_namespace": None, "device": "cpu"}, TypeError, "array_namespace=torchcubed"),
    ],
)
def test_a_bad_option_lists_the_good_ones(options, error, remedy):
    with pytest.raises(error, match=remedy):
        spec_with(**options)


def test_cubeds_configuration():
    with cubed.config.set({"spec.array_namespace": "torchcubed", "spec.compile": "false"}):
        x = xp.ones(3)
    assert x.spec.compile is False
    assert isinstance((x + 1).compute(), torchcubed.Array)
    assert type((xp.ones(3) + 1).compute()) is np.ndarray


def test_a_windows_yaml_file_and_the_environment(tmp_path):
    text = 'spec:\r\n  array_namespace: torchcubed\r\n  device: CPU\r\n  allowed_mem: "1 GiB"\r\n'
    (tmp_path / "cubed.yaml").write_bytes(text.encode("utf-8-sig"))
    code = """
        from cubed import Spec, compute, ones
        import torchcubed
        x = ones(3)
        print(x.spec.device, x.spec.allowed_mem, x.spec.debug, type(compute(x + 1)[0]).__name__)
        print(type((ones(3, spec=Spec(allowed_mem="1GB")) + 1).compute()).__name__)
    """
    printed = run_python(code, CUBED_CONFIG=tmp_path / "cubed.yaml", CUBED_SPEC__DEBUG="true")
    assert printed.split() == ["cpu", str(1 << 30), "True", "Array", "ndarray"]


@pytest.mark.parametrize("imports", ["cubed, torchcubed", "torchcubed, cubed"])
def test_cubeds_own_switch_in_either_order(imports):
    code = f"""
        import {imports}
        import numpy as np
        from cubed.backend_array_api import namespace
        assert namespace is torchcubed
        zeros = cubed.random.random(6, chunks=2) * 0
        result = cubed.mean(cubed.arange(6.0, chunks=2) + zeros).compute()
        assert isinstance(result, torchcubed.Array) and float(result) == 2.5
        plain = cubed.Spec(allowed_mem="1GB", array_namespace="numpy")
        assert type(cubed.mean(cubed.arange(6.0, chunks=2, spec=plain)[1:]).compute()) is np.ndarray
    """
    run_python(code, CUBED_BACKEND_ARRAY_API_MODULE="torchcubed")


def test_an_unsupported_cubed_is_refused():
    code = """
        import cubed
        cubed.__version__ = "0.29.0"
        try:
            import torchcubed
        except ImportError as error:
            print(error)
    """
    assert "0.29.0. Install one of those: pip install 'cubed>=0.27,<0.29'" in run_python(code)


def test_a_plain_job_stays_on_numpy_while_a_torchcubed_job_runs(make_spec):
    both_running, seen = threading.Barrier(2, timeout=60), {}

    def job(spec):
        def look(chunk):
            both_running.wait()
            seen[hasattr(spec, "device")] = type(chunk)
            return chunk

        x = xp.concat([xp.arange(2, spec=spec), xp.arange(2, spec=spec)])[1:3].rechunk(2)
        return cubed.map_blocks(look, x, dtype=x.dtype).compute()

    other = threading.Thread(target=job, args=(make_spec(),))
    other.start()
    result = job(cubed.Spec(allowed_mem="1GB"))
    other.join()
    assert type(result) is np.ndarray and result.tolist() == [1, 0]
    assert seen == {True: torchcubed.Array, False: np.ndarray}


def test_an_array_made_with_no_spec_takes_the_spec_that_it_meets(make_spec, tmp_path):
    spec = make_spec()
    helper = xp.cumulative_sum(xp.ones(6, chunks=2), axis=0)
    y = xp.where(helper > 2, xp.arange(6.0, chunks=2, spec=spec), xp.asarray(-1.0))
    assert y.spec == spec
    assert np.asarray(y.compute()).tolist() == [-1, -1, 2, 3, 4, 5]
    assert type(helper.compute()) is np.ndarray
    with pytest.raises(ValueError, match="same spec"):
        xp.ones(2, spec=spec) + xp.ones(2, spec=make_spec(debug=True))
    with pytest.raises(ValueError, match="same spec"):
        xp.ones(2, spec=cubed.Spec(allowed_mem="1GB")) + xp.ones(2)
