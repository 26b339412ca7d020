"""Random chains of NumPy's or xarray's calls, run on lazy arrays and in memory."""

import re
import tempfile
import textwrap
import warnings
from pathlib import Path
from typing import NamedTuple

import cubed
import numpy as np
import xarray as xr
import zarr
from numpy.lib.stride_tricks import sliding_window_view

import torchcubed
from tests.programs import chain_calls

CALLS = {"numpy": chain_calls.NUMPY, "xarray": chain_calls.XARRAY}
_MOST_ELEMENTS = 10_000
_MOST_CHUNKS = 100
# Fifty times the largest array. A chain that is refused with so much has failed.
_AMPLE_MEMORY = 50 * 8 * _MOST_ELEMENTS


class Chain(NamedTuple):
    library: str
    code: str  # one assignment to a line
    outputs: tuple[str, ...]
    allowed_mem: int = 100_000
    workers: int = 1
    compile: bool = False

    def script(self):
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields[2:])
        return (
            "from tests.programs.chains import Chain, check\n"
            f'code = """\n{textwrap.dedent(self.code).strip()}\n"""\n'
            f"check(Chain({self.library!r}, code, {options}))"
        )


class _Scope(dict):
    """The names that a chain's lines use and assign: lazy with a Spec, in memory without."""

    def __init__(self, library, spec=None):
        super().__init__(np=np, xr=xr, sliding_window_view=sliding_window_view)
        self.update(source=self._source, rechunk=self._rechunk)
        self._is_labelled, self._spec = library == "xarray", spec

    def run(self, line):
        name, _, call = line.strip().partition(" = ")
        # In memory xarray has no fills without bottleneck, whose windows are less exact than NumPy.
        fills = bool(re.search(r"\.([bf]fill|interpolate_na)\(", call))
        # Beside an empty bin, xarray counts a group of NaNs as NaN with flox, and as 0 without.
        plainly = {"use_bottleneck": fills, "use_numbagg": False, "use_flox": ".count(" in call}
        with xr.set_options(**{} if self._spec else plainly), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self[name] = eval(call, dict(self))
        return self[name]

    def _source(self, seed, shape, dtype, chunks, stored=False):
        data = _values(seed, shape, dtype)
        if self._spec and stored:
            path = Path(self._spec.work_dir, f"source{seed}.zarr")
            zarr.create_array(path, data=data, chunks=chunks)
            data = cubed.from_zarr(path, spec=self._spec)
        elif self._spec:
            data = cubed.from_array(data, chunks=chunks, spec=self._spec)
        if not self._is_labelled:
            return data
        time = xr.date_range("2000-01-01", periods=shape[0], freq="11D")
        spaces = {dim: np.arange(n) ** 1.5 for dim, n in zip("yx", shape[1:], strict=False)}
        return xr.DataArray(data, {"time": time} | spaces, ["time", *spaces])

    def _rechunk(self, x, chunks):
        if not self._spec:
            return x
        if self._is_labelled:
            return x.chunk(dict(zip(x.dims, chunks, strict=True)))
        return x.rechunk(chunks)


def _values(seed, shape, dtype):
    """Floats have scattered NaNs, a gap of several rows, and a series that is all NaN."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "i":
        return rng.integers(-4, 9, shape, dtype)
    values = rng.normal(size=shape).astype(dtype)
    values[rng.random(shape) < rng.choice([0.01, 0.1, 0.4])] = np.nan
    start = rng.integers(shape[0])
    values[start : start + rng.integers(shape[0] // 4)] = np.nan
    if len(shape) == 3:
        values[:, 0, 1] = np.nan
    return values


def random_chain(library, rng):
    """A chain of three to eight calls, and the templates that it was made from."""
    scope, arrays, lines, templates = _Scope(library), {}, [], []
    shape = (rng.randint(12, 70), rng.randint(2, 7), rng.randint(2, 9))[: rng.choice([1, 2, 3, 3])]
    for seed, name in enumerate("ab"):
        dtype = rng.choice(["float64", "float64", "float32", "float32", "int32"])
        chunks = (1, *shape[1:]) if rng.random() < 0.25 else _few_chunks(rng, shape)
        lines.append(f"{name} = source({seed}, {shape}, {dtype!r}, {chunks}, {rng.random() < 0.5})")
        arrays[name] = scope.run(lines[-1])
    length = rng.randint(3, 8)
    while len(templates) < length:
        template = rng.choice(rng.choice(list(CALLS[library].values())))
        fields = chain_calls.Fields(rng, arrays)
        fields["chunks"] = _few_chunks(rng, arrays[fields["x"]].shape)
        name = f"v{len(templates) + 1}"
        line = f"{name} = {template.format_map(fields)}"
        try:
            result = scope.run(line)
        except (ValueError, KeyError, IndexError, AttributeError, TypeError):
            continue  # the call does not suit this array, even in memory
        if _is_worth_testing(result, is_last=len(templates) == length - 1):
            arrays[name] = result
            lines.append(line)
            templates.append(template)
    *earlier, last = list(arrays)[2:]
    outputs = (*rng.sample(earlier, rng.choice([0, 0, 1, 2])), last)
    allowed_mem, workers = rng.choice([4_000, 20_000, 100_000, 500_000]), rng.choice([1, 2, 3, 8])
    return Chain(library, "\n".join(lines), outputs, allowed_mem, workers), templates


def _few_chunks(rng, shape):
    while True:
        chunks = chain_calls.odd_chunks(rng, shape)
        if np.ceil(np.divide(shape, chunks)).prod() <= _MOST_CHUNKS:
            return chunks


def _is_worth_testing(result, is_last):
    values = np.asarray(result)
    has_room = is_last or (values.size > 3 and values.ndim <= 4)
    is_tame = values.size <= _MOST_ELEMENTS and not (abs(values) > 1e6).any()
    # NumPy's own functions compute a scalar at once, so it would test no plan of several outputs.
    is_array = not np.isscalar(result) and values.size > 0
    return is_array and has_room and is_tame and np.isfinite(values).mean() > 0.2


def check(chain):
    try:
        _compare(chain)
    except Exception as error:
        error.add_note(f"To run this chain alone, from the repository's root:\n{chain.script()}")
        raise


def _compare(chain):
    memory = _Scope(chain.library)
    steps = [np.asarray(memory.run(line)) for line in chain.code.strip().splitlines()]
    # A difference of large numbers keeps their rounding errors, so the largest sets the tolerance.
    largest = max(np.nanmax(abs(each), initial=1) for each in steps)
    atol = largest * (3e-5 if any(each.dtype == "float32" for each in steps) else 1e-11)
    lazies, results = _compute_in_little_memory(chain)
    for name, lazy, result in zip(chain.outputs, lazies, results, strict=True):
        expected = memory[name]
        assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype), f"{name} was misdeclared"
        if chain.library == "xarray":
            assert lazy.dims == expected.dims, name
            xr.testing.assert_equal(lazy.coords.to_dataset(), expected.coords.to_dataset())
        np.testing.assert_allclose(
            np.asarray(result), np.asarray(expected), rtol=0, atol=atol, err_msg=name, strict=True
        )


def _compute_in_little_memory(chain):
    """A chain may be refused for lack of memory before it runs. It then gets four times as much."""
    allowed_mem = chain.allowed_mem
    while True:
        with tempfile.TemporaryDirectory() as folder, torchcubed.Report() as report:
            try:
                return _compute(chain, folder, allowed_mem)
            except ValueError as error:
                if "allowed_mem" not in str(error) or report.chunks or allowed_mem >= _AMPLE_MEMORY:
                    raise
        allowed_mem *= 4


def _compute(chain, folder, allowed_mem):
    spec = cubed.Spec(
        folder,
        allowed_mem=allowed_mem,
        executor_name="threads",
        executor_options={"max_workers": chain.workers},
        array_namespace=torchcubed,
        compile=chain.compile,
    )
    scope = _Scope(chain.library, spec)
    for line in chain.code.strip().splitlines():
        result = scope.run(line)
        assert isinstance(_data(result), cubed.Array), f"not lazy: {line}"
    lazies = [scope[name] for name in chain.outputs]
    return lazies, cubed.compute(*map(_data, lazies))


def _data(x):
    return x.data if isinstance(x, xr.DataArray) else x
