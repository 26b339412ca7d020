import cubed
import numpy as np
import pytest
import zarr

import torchcubed
from tests.diagnostics.pages import assert_inert, kinds, maps, parsed, text_of
from torchcubed.diagnostics.kernel_source import trimmed
from torchcubed.kernels import compiler


def stored(tmp_path, spec, shape=(400, 500), chunks=(100, 500)):
    array = zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=chunks, dtype="f4")
    return cubed.from_zarr(str(array.store.root), spec=spec)


def test_it_gives_steps_bytes_devices_and_reasons(make_spec, tmp_path):
    x = stored(tmp_path, make_spec())
    y = cubed.exp(x - cubed.mean(x, axis=0))
    plan = torchcubed.explain(y)
    for text in (str(plan), repr(plan), text_of(parsed(plan))):
        assert "subtract, exp" in text and "4 tasks on cpu" in text
        assert text.count("800 kB of x.zarr") == 2
        assert "800 kB of y, to Zarr" in text
        assert "not fused further because its chunks are read more than once" in text
        assert "eager: compile=False" in text
    assert "exp[float32]" in str(plan) and "exp[float32]" not in repr(plan)
    assert kinds(maps(parsed(plan))[-1]) == {"eager on cpu": 4}


def test_an_intermediate_goes_to_zarr_only_if_it_is_asked_for(make_spec, tmp_path):
    x = stored(tmp_path, make_spec())
    mean = cubed.mean(x, axis=0)
    assert "2 kB of mean, in memory" in str(torchcubed.explain(x - mean))
    assert "2 kB of mean, to Zarr" in str(torchcubed.explain(x - mean, mean))


def test_the_source_comes_last_without_boilerplate(make_spec, tmp_path):
    plan = torchcubed.explain(cubed.tanh(stored(tmp_path, make_spec(compile=True))) * 3)
    steps, source = str(plan).split("Kernel source of graph 1")
    assert "compiled: " in steps and "extern" not in steps
    assert 'extern "C"' in source and "tanh" in source and "def call" in source
    assert not any(word in source for word in ("import ", "async_compile", "benchmark"))
    assert_inert(page := parsed(plan))
    assert 'extern "C"' in page.find(".//details//details/pre").text
    assert kinds(*maps(page)) == {"compiled on cpu": 4}


@pytest.mark.parametrize("form", ["{}", "k = async_compile.triton('k', '''{}''', device='cuda')"])
def test_triton_source_loses_its_launch_settings(form):
    code = "\n@triton_heuristics.pointwise(x=1)\n@triton.jit\ndef k(p):\n    tl.store(p, 1)\n"
    module = (
        f"import torch\n{form.format(code)}\n"
        "def call(args):\n    a, = args\n    args.clear()\n    k.run(a)\n    del a\n"
    )
    kernel, call = trimmed(module).split("\n\n")
    assert kernel == "@triton.jit\ndef k(p):\n    tl.store(p, 1)"
    assert call.split() == ["def", "call(args):", "a,", "=", "args", "k.run(a)"]


@pytest.mark.parametrize("source", ["HloModule jit_f {", "x = 1"])
def test_source_of_another_form_is_shown_whole(source):
    assert trimmed(source) == source


def test_it_foresees_fallbacks_and_admits_failures(make_spec, tmp_path):
    def picky(block):
        raise ValueError("these are not my data")

    x = stored(tmp_path, make_spec())
    plan = torchcubed.explain(cubed.map_blocks(lambda block: np.i0(block), x, dtype=x.dtype))
    for text in (str(plan), text_of(parsed(plan))):
        assert "i0" in text and "tensor_function" in text
    plan = torchcubed.explain(cubed.map_blocks(picky, x, dtype=x.dtype))
    assert "graphs may be missing: ValueError('these are not my data')" in str(plan)


def test_a_plan_of_100_000_chunks_stays_small(make_spec, tmp_path):
    x = stored(tmp_path, make_spec(), shape=(2500, 4000), chunks=(10, 10))
    plan = torchcubed.explain(x - cubed.mean(x))
    assert "100,000 tasks" in str(plan)
    assert len(str(plan)) < 30_000 and len(plan._repr_html_()) < 100_000


def test_an_array_with_nothing_to_compute(make_spec, tmp_path):
    plan = torchcubed.explain(stored(tmp_path, make_spec()))
    assert "nothing to compute" in str(plan) and "nothing to compute" in text_of(parsed(plan))


def test_it_computes_few_chunks_of_a_long_reduction(make_spec, tmp_path):
    def counted(block):
        shapes.append(block.shape)
        return block

    shapes, x = [], stored(tmp_path, make_spec(), shape=(61_500, 1000), chunks=(1000, 1000))
    total = cubed.sum(cubed.map_blocks(counted, x, dtype=x.dtype), axis=0)
    assert "failed" not in repr(torchcubed.explain(total))
    assert set(shapes) == {(1000, 1000), (500, 1000)} and len(shapes) <= 5


def test_an_eager_graph_gets_its_source_only_when_printed(make_spec, tmp_path, mocker):
    generate = mocker.patch.object(compiler, "generate_from")
    generate.return_value.source = "the kernel"
    plan = torchcubed.explain(cubed.cosh(stored(tmp_path, make_spec(compile="auto"))) * 7)
    assert "would not repay" in repr(plan) and "print()" in text_of(parsed(plan))
    assert not generate.called
    assert str(plan).endswith("the kernel") and str(plan) and generate.call_count == 1
