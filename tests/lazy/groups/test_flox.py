"""flox on lazy arrays, against flox in memory."""

import cubed
import flox
import numpy as np
import pandas as pd
import pytest
from flox.aggregations import REDUCTIONS, SCANS

import torchcubed
from tests.lazy.algebra.cases import check, chunked, values
from torchcubed.lazy.groups import members
from torchcubed.lazy.groups.layout import HostLabels, lay_out
from torchcubed.runtime.schedule import schedule_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

KEYWORDS = {
    "quantile": {"q": [0.25, 0.9]},
    "nanquantile": {"q": np.float64(0.4)},
    "nanstd": {"ddof": 1},
}


def by_loops(func, data, labels, size, fill):
    """The answer of NumPy's own function for each group of the last axis."""
    name, keywords = func.removeprefix("nan"), KEYWORDS.get(func, {})

    def one(lane, own, group):
        at = np.flatnonzero(own == group)
        if np.isnan(lane[at]).all():
            return np.full(np.shape(keywords.get("q")), fill)
        at = at[~np.isnan(lane[at])] if name != func or name == "count" else at
        if name in ("count", "first", "last"):
            return {"count": len(at), "first": lane[at[0]], "last": lane[at[-1]]}[name]
        if name == "mode":
            found, counts = np.unique(lane[at], return_counts=True)
            return found[counts.argmax()]
        result = getattr(np, name)(lane[at], **keywords)
        return at[result] if "arg" in name else result

    pairs = zip(data, np.broadcast_to(labels, data.shape), strict=True)
    found = np.array([[one(*pair, group) for group in range(size)] for pair in pairs])
    return np.moveaxis(found, 2, 0) if found.ndim == 3 else found


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("time first", "float32"),
        ("time last", "uint16"),
        ("stretches", "float32"),
        ("lazy", "float64"),
        ("for each lane", "float32"),
    ],
)
def test_every_reduction(lazy_spec, kind, dtype):
    rng, spec, pairs = np.random.default_rng(len(kind)), lazy_spec(), []
    data = values(rng, (3, 40), dtype, gaps=True).round()
    labels = rng.choice([-1, 0, 1, 3, 4], data.shape if kind == "for each lane" else 40)
    labels = np.repeat([3, 0, 3, 1], 10) if kind == "stretches" else labels
    x = cubed.from_array(data, chunks=(2, 17), spec=spec)
    if kind == "time first":
        x = cubed.from_array(data.T.copy(), chunks=(17, 2), spec=spec).T
    by = chunked(rng, labels, spec) if kind == "lazy" else labels
    for func in REDUCTIONS:
        fill = False if func in ("any", "all") else 77
        options = {"func": func, "expected_groups": np.arange(5), "fill_value": fill, "axis": -1}
        options["finalize_kwargs"] = KEYWORDS.get(func)
        # flox's own mode fails with recent versions of NumPy, and has the dtype of a maximum.
        alike = options | {
            "func": func.replace("mode", "max"),
            "engine": None if "q" in func else "numpy",
        }
        like, _ = flox.groupby_reduce(np.ones((1, 5), dtype), np.arange(5), **alike)
        expected = by_loops(func, data, labels, 5, fill).astype(like.dtype)
        pairs.append((func, flox.groupby_reduce(x, by, **options)[0], expected))
    check(pairs)


@pytest.mark.parametrize("func", ["nanmean", "nanstd", "count", "nanmax"])
def test_gaps_that_most_maps_share_are_counted_in_each(lazy_spec, func):
    random = np.random.default_rng(0)
    data, labels = random.normal(size=(12, 120)), np.arange(120) // 20 % 4
    data[:, random.random(120) < 0.3] = np.nan
    data[7, 41:50] = data[10, 100] = np.nan
    x = cubed.from_array(data, chunks=(4, 40), spec=lazy_spec())
    keywords = {"finalize_kwargs": KEYWORDS[func]} if func in KEYWORDS else {}
    found, _ = flox.groupby_reduce(x, labels, func=func, **keywords)
    np.testing.assert_allclose(found.compute(), by_loops(func, data, labels, 4, np.nan))


@pytest.mark.parametrize("func", ["nansum", "nanmean", "nanmax", "nanmin", "nanprod"])
def test_a_group_that_is_missing_from_every_map_is_not_an_empty_one(lazy_spec, func):
    data, labels = np.random.default_rng(0).random((12, 40)), np.arange(40) // 10
    data[:, 5:20] = data[5, 33] = data[[8, 11], 25] = np.nan
    x = cubed.from_array(data, chunks=(4, 40), spec=lazy_spec())
    options = {"func": func, "expected_groups": np.arange(5), "fill_value": -1, "min_count": 0}
    found, expected = (flox.groupby_reduce(each, labels, **options)[0] for each in (x, data))
    np.testing.assert_allclose(found.compute(), expected)


@pytest.mark.parametrize("func", ["nanmean", "sum", "nanstd", "nanmax", "nanargmin", "nanlast"])
def test_stretches_of_an_expression_are_reduced_without_writing_it(lazy_spec, monkeypatch, func):
    made, stacked = [], members.Stacked
    monkeypatch.setattr(members, "WIDE", 1)
    monkeypatch.setattr(members, "_LARGE_GROUP", 1)
    monkeypatch.setattr(members, "Stacked", lambda *a, **k: made.append(k) or stacked(*a, **k))
    data, scale = np.random.default_rng(0).normal(size=(24, 5)), np.arange(1.0, 25)[:, None]
    data[3, 1] = data[8:12, 2] = np.nan
    labels = np.repeat([0, 1, -1, 2, 1], [7, 9, 1, 4, 3])
    x = cubed.from_array(data, chunks=(6, 5), spec=lazy_spec())
    keywords = {"finalize_kwargs": KEYWORDS[func]} if func in KEYWORDS else {}
    found, _ = flox.groupby_reduce(
        (x * scale + scale[:5, 0]).T, labels, func=func, expected_groups=np.arange(3), **keywords
    )
    expected = by_loops(func, (data * scale + scale[:5, 0]).T, labels, 3, np.nan)
    np.testing.assert_allclose(found.compute(), expected)
    assert made and all(each == {"is_pending": True} for each in made)


def test_defaults_several_labels_and_bins(lazy_spec):
    rng, spec, pairs = np.random.default_rng(0), lazy_spec(), []
    data = values(rng, (2, 6, 7), "float64", gaps=True)
    regions, heights = rng.integers(0, 3, (6, 7)) * 10, values(rng, (6, 7), "float64", gaps=True)
    times = np.datetime64("2000-01-01", "s") + rng.integers(0, 999, (2, 7)).astype("m8[s]")
    names, edges = np.array(list("abacbca")), np.array([-1, 0, 1, 9])
    both = {"expected_groups": ([0, 10, 20], edges), "isbin": (False, True), "fill_value": np.nan}
    cases = [
        *((data, [regions], {"func": f}) for f in ("nanmean", "nanmedian", "nanfirst", "nanvar")),
        *((data > 0, [regions], {"func": f}) for f in ("sum", "max", "any")),
        *((data, [regions], {"func": f, "expected_groups": [0, 5]}) for f in ("count", "nanmean")),
        (np.nan_to_num(data), [regions], {"func": "argmax", "engine": "numpy"}),
        (data, [regions], {"func": "nansum", "min_count": 12}),
        (data, [regions[:, :1]], {"func": "nansum"}),
        (data, [regions, heights], {"func": "nanmax", **both}),
        (data * 1j, [regions], {"func": "nanmean", "engine": "numpy"}),
    ]
    for array, by, options in cases:
        expected, *groups = flox.groupby_reduce(array, *by, **{"engine": "flox"} | options)
        for given in (by, [chunked(rng, each, spec) for each in by]):
            result, *found = flox.groupby_reduce(chunked(rng, array, spec), *given, **options)
            assert all(map(np.array_equal, groups, found))
            pairs.append((options, result, expected))
    check(pairs)
    cases = [(times, f) for f in ("max", "mean", "last", "count")] + [(data[0] + 1j, "nanprod")]
    pairs = []
    for array, func in cases:
        result, _ = flox.groupby_reduce(chunked(rng, array, spec), names, func=func)
        pairs.append((func, result, flox.groupby_reduce(array, names, func=func, engine="flox")[0]))
    check(pairs, on_torch=False)


@pytest.mark.parametrize("labels", [np.arange(30) % 4, np.repeat([2, 0, 1], [3, 22, 5])])
def test_every_scan(lazy_spec, labels):
    data = values(np.random.default_rng(0), (2, 30), "float64", gaps=True)
    x, table = cubed.from_array(data, chunks=(1, 7), spec=lazy_spec()), pd.DataFrame(data.T)
    expected = {
        "cumsum": table.groupby(labels).transform(lambda each: each.cumsum(skipna=False)),
        "nancumsum": table.fillna(0).groupby(labels).cumsum(),
        "ffill": table.groupby(labels).ffill(),
        "bfill": table.groupby(labels).bfill(),
    }
    check([(f, flox.groupby_scan(x, labels, func=f), expected[f].to_numpy().T) for f in SCANS])


@pytest.mark.parametrize("order", ["cyclic", "random"])
def test_groups_that_together_exceed_the_bound(lazy_spec, order):
    rng = np.random.default_rng(0)
    data, labels = values(rng, (400, 300), "float32", gaps=True), np.arange(400) // 2 % 101
    labels = rng.permutation(labels) if order == "random" else labels
    x = cubed.from_array(data, chunks=(20, 300), spec=lazy_spec(allowed_mem="600kB")).T
    results = [
        (f, *(flox.groupby_reduce(each, labels, func=f, engine="flox")[0] for each in (x, data.T)))
        for f in ("nanmean", "max", "nanmedian")
    ]
    check(results)


def test_a_scan_longer_than_the_bound(lazy_spec):
    data, labels = np.arange(6000) % 7, np.arange(6000) // 500 % 3
    x = cubed.from_array(data, chunks=1000, spec=lazy_spec(allowed_mem="300kB"))
    expected = pd.Series(data).groupby(labels).cumsum().to_numpy()
    check([("cumsum", flox.groupby_scan(x, labels, func="cumsum"), expected)])


@pytest.mark.parametrize("period", [730, 365, 12])
def test_a_calendar_reads_each_chunk_about_once(lazy_spec, period):
    x = cubed.empty((181, 360, 1460), chunks=(181, 360, 48), spec=lazy_spec(allowed_mem="1GB"))
    labels = HostLabels(np.arange(1460) // 2 % period, (1460,))
    same, _, (reads,) = lay_out("mean", x, 1, labels, period, 21, 72)
    assert same is x
    assert (reads.stops - reads.starts).sum() <= 1.2 * 31


def test_a_transposed_input_is_not_stored_although_chunks_are_read_twice(lazy_spec):
    x = cubed.ones((1460, 181, 360), dtype="f4", chunks=(48, 181, 360), spec=lazy_spec())
    result, _ = flox.groupby_reduce((x + x).T, np.arange(1460) // 2 % 365, func="nanmean")
    assert "T, groupby_reduce" in str(torchcubed.explain(result))


@pytest.mark.parametrize("allowed_mem", ["200MB", "3MB"])  # the second cuts the lanes
@pytest.mark.parametrize("func", ["nanmean", "nanvar", "nanargmax", "nanlast"])
def test_groups_take_the_uneven_chunks_of_files_as_they_are(lazy_spec, allowed_mem, func):
    data, spec = np.random.default_rng(0).random((40, 50, 100)), lazy_spec(allowed_mem=allowed_mem)
    files = np.split(data, [30, 31, 62, 70], axis=-1)
    x = np.concatenate([cubed.from_array(each, each.shape, spec=spec) for each in files], axis=-1)
    for labels in (np.arange(100) // 9, np.arange(100) // 4 % 3):
        found, _ = flox.groupby_reduce(x, labels, func=func)
        np.testing.assert_allclose(found, flox.groupby_reduce(data, labels, func=func)[0])
        steps = schedule_of(cubed.plan(found)).steps.values()
        assert allowed_mem == "3MB" or all(op.label != "rechunk" for s in steps for op in s.ops)
