"""A torch that lacks a setting, or whose private names have moved, still gives right answers."""

import cubed
import numpy as np
import pytest

import torchcubed
from tests.support import run_python
from torchcubed.devices import registry, torch_internals
from torchcubed.devices.torch_internals import inductor, trees
from torchcubed.kernels import compiler, tiers


@pytest.mark.parametrize("setting", [*inductor._NEEDED_IN_TRITON, "emulate_precision_casts"])
def test_without_a_numerical_setting_a_gpu_runs_eagerly_and_says_so(
    sim, make_spec, monkeypatch, request, setting
):
    from torch._inductor import config

    known = {name: None for name in config.get_config_copy() if name != setting}
    monkeypatch.setattr(type(config), "get_config_copy", lambda self: known)
    monkeypatch.setattr(registry.driver("sim"), "compiler", "inductor")
    monkeypatch.setattr(tiers, "_warned", False)
    monkeypatch.setattr(tiers, "entry_for", tiers.Entry)
    inductor.lacking_settings.cache_clear()
    request.addfinalizer(inductor.lacking_settings.cache_clear)
    a = cubed.from_array(np.arange(1.0, 5), 2, spec=make_spec(device="sim:0", compile=True))
    with pytest.warns(RuntimeWarning, match="cannot be told to") as warned:  # noqa: SIM117
        with torchcubed.Report() as report:
            np.testing.assert_array_equal(((a * a + a) / a).compute(), np.arange(2.0, 6))
    assert len(warned) == 1 and {chunk.mode for chunk in report.chunks} == {"eager"}
    assert "install a torch that was tested" in report.fallbacks[0].reason


@pytest.mark.slow
def test_with_every_private_name_moved_auto_runs_eagerly_with_one_warning(tmp_path):
    code = """
        import pathlib, sys, types, warnings
        import cubed, numpy as np, torch

        class Public:
            '''torch, as torchcubed would see it with no private names.'''
            def __init__(self, module):
                self.wrapped = module
            def __getattr__(self, name):
                if name == "_C":
                    return types.SimpleNamespace(__file__=torch._C.__file__)
                if name.startswith("_") and not name.startswith("__"):
                    raise AttributeError(name)
                found = getattr(self.wrapped, name)
                return Public(found) if isinstance(found, types.ModuleType) else found

        import builtins
        plain = builtins.__import__
        def importing(name, scope=None, *args, **options):
            if (scope or {}).get("__name__", "").startswith("torchcubed"):
                if name.startswith("torch.") and "._" in name and "_device" not in name:
                    raise ModuleNotFoundError(f"No module named {name!r}")
                if name == "torch" and "torch_internals" in scope["__name__"]:
                    return Public(torch)
            return plain(name, scope, *args, **options)
        builtins.__import__ = importing

        import torchcubed
        from torchcubed.kernels import kernel_table, tiers
        tiers._SECONDS_OF_EAGER_WORK = -1
        kernel_table.Entry.order = kernel_table.Entry.build  # the builder would see the real torch
        spec = cubed.Spec(sys.argv[1], allowed_mem="100MB", array_namespace=torchcubed)
        x, layer = cubed.from_array(np.ones((4, 2), "f4"), 2, spec=spec), torch.nn.ReLU()
        y = cubed.map_blocks(lambda block: layer(block), np.exp(x) - 1, dtype="f4").sum(0)
        z = cubed.map_blocks(torchcubed.tensor_function(layer), x * 2, dtype="f4")
        with warnings.catch_warnings(record=True) as warned, torch.autocast("cpu"):
            found = cubed.compute(y, z)
        assert np.allclose(found[0], 4 * (np.e - 1)) and np.allclose(found[1], 2)
        print(*(each.message for each in warned), sep="\\n")
    """
    (warning,) = run_python(code, tmp_path, TORCHCUBED_CACHE_DIR=tmp_path / "cache").splitlines()
    assert "runs eagerly" in warning and "a newer torchcubed" in warning


def test_the_stand_ins_for_trees_agree_with_torchs():
    tree = {"a": [1, ("x", 2)], "b": inductor.TensorSpec(3, [4], None)}
    assert trees.tree_leaves(tree) == torch_internals.tree_leaves(tree)
    assert trees.tree_map_only(int, str, tree) == torch_internals.tree_map_only(int, str, tree)


@pytest.mark.parametrize("compile", [True, "auto"])
def test_windows_runs_eagerly_with_one_message(make_spec, monkeypatch, compile):
    monkeypatch.setattr(compiler, "IS_WINDOWS", True)
    monkeypatch.setattr(tiers, "_SECONDS_OF_EAGER_WORK", -1)
    monkeypatch.setattr(tiers, "_warned", False)
    monkeypatch.setattr(tiers, "entry_for", tiers.Entry)
    a = cubed.from_array(np.arange(4.0), 2, spec=make_spec(compile=compile))
    with pytest.warns(RuntimeWarning, match="no kernels on Windows") as warned:  # noqa: SIM117
        with torchcubed.Report() as report:
            assert ((a * a - a) * a - a).sum().compute() == 16
    assert len(warned) == 1 and {chunk.mode for chunk in report.chunks} == {"eager"}
