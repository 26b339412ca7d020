"""A function is finite wherever NumPy's is, though a step on the way to it might overflow."""

import cubed
import numpy as np
import pytest

import torchcubed

NAMES = "sinh cosh tanh exp exp2 expm1 arcsinh arccosh arctan log1p cbrt hypot logaddexp".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("dtype", "compile"), [("f2", False), ("f4", False), ("f8", False), ("f4", True)]
)
@np.errstate(all="ignore")
def test_near_the_largest_float(make_spec, dtype, compile):
    largest = float(np.finfo(dtype).max)
    edges = [np.log(largest) + np.linspace(-1, 1, 32), np.log2(largest) + np.linspace(-1, 1, 32)]
    sizes = np.concat([*edges, largest / np.linspace(1, 4, 32), [0, 1, np.inf, np.nan]])
    values = np.concat([sizes, -sizes]).astype(dtype)

    def apply_all(x):
        return np.stack([(f := getattr(np, name))(*[x] * f.nin) for name in NAMES])

    x = cubed.from_array(values, chunks=-1, spec=make_spec(compile=compile))
    y = cubed.map_blocks(apply_all, x, dtype=dtype, new_axis=0, chunks=(len(NAMES), len(values)))
    with torchcubed.Report() as report:
        found = np.asarray(y.compute())
    assert not report.fallbacks and bool(report.compilations) == compile
    for name, ours, numpys in zip(NAMES, found, apply_all(values), strict=True):
        info = np.finfo(dtype)
        np.testing.assert_allclose(ours, numpys, 8 * info.eps, info.tiny, err_msg=name)
