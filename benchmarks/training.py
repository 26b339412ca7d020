"""Feeding a training loop from Zarr: `ArrayDataset` beside Datasets that read sample by sample."""

import math
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cubed
import numpy as np
import torch
import xarray as xr
import xbatcher
import zarr
from torch.utils.data import DataLoader, Dataset, RandomSampler

import torchcubed
from benchmarks.jobs import WrongValues, stored_input
from benchmarks.machine import CORES
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.workloads import Layout

BATCH_SIZE = 64
# Less than half of the data, so that shuffling cannot hold it all.
ALLOWED_MEM = "200MB"
# Each row costs the map-style Dataset the same, so it is timed on a sample of them.
SAMPLED_ROWS = 1024

# Windows of four variables, each a map of the globe at 1.5 degrees, with one map to a chunk.
WINDOW, WINDOWS_IN_A_BATCH, SAMPLED_WINDOWS = 6, 16, 128
VARIABLES, TIMES, MAP = ("t", "u", "v", "z"), 1024, (121, 240)
# Its half for samples holds less than half of the data.
ALLOWED_MEM_FOR_WINDOWS = "400MB"

Check = Callable[[Any], list[int]]


class RowByRow(Dataset):
    def __init__(self, path: Path) -> None:
        self.images = zarr.open_array(path, mode="r")

    def __len__(self) -> int:
        return self.images.shape[0]

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return torch.from_numpy(self.images[row]), row


def _array_dataset(path: Path, shuffle: bool) -> DataLoader:
    spec = cubed.Spec(allowed_mem=ALLOWED_MEM, array_namespace=torchcubed, device="cpu")
    images = cubed.from_zarr(str(path), spec=spec)
    rows = np.arange(len(images))
    dataset = torchcubed.ArrayDataset(images, rows, batch_size=BATCH_SIZE, shuffle=shuffle)
    return DataLoader(dataset, batch_size=None)


class WindowByWindow(Dataset):
    """Indexes Zarr for each window. The means and deviations were computed beforehand."""

    def __init__(self, paths: dict[str, Path], moments: dict[str, tuple[float, float]]) -> None:
        self.arrays = {name: zarr.open_array(path, mode="r") for name, path in paths.items()}
        self.moments = moments

    def __len__(self) -> int:
        return self.arrays["t"].shape[0] - WINDOW + 1

    def __getitem__(self, start: int) -> dict[str, np.ndarray]:
        sample = self.read(start)
        for name, (mean, deviation) in self.moments.items():
            sample[name] -= mean
            sample[name] /= deviation
        return sample | {"step": np.arange(start, start + WINDOW)}

    def read(self, start: int) -> dict[str, np.ndarray]:
        return {name: x[start : start + WINDOW] for name, x in self.arrays.items()}


class Xbatcher(WindowByWindow):
    """Without Dask, which would add a graph to each window."""

    def __init__(self, paths: dict[str, Path], moments: dict[str, tuple[float, float]]) -> None:
        super().__init__(paths, moments)
        ds = _opened(paths, chunks=None)
        sizes = dict(ds.sizes) | {"axis_0": WINDOW}
        self.windows = xbatcher.BatchGenerator(ds, sizes, input_overlap={"axis_0": WINDOW - 1})

    def read(self, start: int) -> dict[str, np.ndarray]:
        return {name: x.values for name, x in self.windows[start].items()}


def _opened(paths: dict[str, Path], **options: Any) -> xr.Dataset:
    options |= {"consolidated": False, "mask_and_scale": False}
    return xr.Dataset({n: xr.open_zarr(x.parent, **options)[x.name] for n, x in paths.items()})


def _windows(paths: dict[str, Path]) -> DataLoader:
    spec = cubed.Spec(allowed_mem=ALLOWED_MEM_FOR_WINDOWS, array_namespace=torchcubed, device="cpu")
    ds = _opened(paths, from_array_kwargs={"spec": spec})
    ds = ((ds - ds.mean()) / ds.std()).assign(step=("axis_0", np.arange(ds.sizes["axis_0"])))
    options = {"window": WINDOW, "batch_size": WINDOWS_IN_A_BATCH, "shuffle": True}
    return DataLoader(torchcubed.ArrayDataset(ds, **options), batch_size=None)


def _sampled(make: Callable[[], Dataset], batch_size: int, workers: int, count: int) -> DataLoader:
    dataset: Any = make()
    sampler = RandomSampler(dataset, num_samples=count, generator=torch.Generator())
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def _checked_rows(values: np.ndarray, batch: Any) -> list[int]:
    images, rows = batch
    if not np.array_equal(images.numpy(), values[rows.numpy()]):
        raise WrongValues(f"a batch differs from the rows {rows.tolist()}")
    return rows.tolist()


def _checked_windows(normalised: dict[str, np.ndarray], batch: Any) -> list[int]:
    starts = batch["step"][:, 0].tolist()
    for name, values in normalised.items():
        for found, start in zip(batch[name].numpy(), starts, strict=True):
            expected = values[start : start + WINDOW]
            if found.shape != expected.shape or not np.abs(found - expected).max() < 1e-4:
                raise WrongValues(f"the window of {name} that starts at {start} differs")
    return starts


def _rate(make: Callable[[], DataLoader], check: Check, count: int, repeats: int) -> float:
    """The best samples a second, after an epoch that is checked. NaN if that fails."""
    try:
        loader, best = make(), math.inf
        seen = [each for batch in loader for each in check(batch)]
        if not len(seen) == len(set(seen)) == count:
            raise WrongValues(f"{len(seen)} samples came, {len(set(seen))} distinct, of {count}")
        for _ in range(repeats):
            start = time.perf_counter()
            for _batch in loader:
                pass
            best = min(best, time.perf_counter() - start)
    except Exception:
        traceback.print_exc()
        return math.nan
    return count / best


def _peer(
    make: Callable[[], Dataset], batch_size: int, check: Check, count: int, repeats: int
) -> float:
    """Its rate with no workers or with one for each core, whichever is higher."""
    loaders = (partial(_sampled, make, batch_size, workers, count) for workers in (0, CORES))
    return float(np.max([_rate(each, check, count, repeats) for each in loaders]))


def _measure_rows(settings: Settings, codec: str) -> tuple[list[Cell], list[Target]]:
    first_axis = Layout(grid=(192,), chunks=(256,)).scaled(settings.scale)
    layout = Layout((*first_axis.grid, 1, 1, 1), (*first_axis.chunks, 3, 32, 32))
    path = stored_input(settings.folder / "data", layout, 0, codec)
    check, total = partial(_checked_rows, layout.random(0)), layout.shape[0]
    # An epoch is short, so more of them are timed.
    ordered, shuffled = (
        _rate(partial(_array_dataset, path, shuffle), check, total, 3 * settings.repeats)
        for shuffle in (False, True)
    )
    sampled = min(total, SAMPLED_ROWS)
    peer = _peer(partial(RowByRow, path), BATCH_SIZE, check, sampled, settings.repeats)
    return [f"Rows, {codec}", ordered, shuffled, peer, ""], [
        Target(f"Rows: shuffled over in order, {codec}", shuffled / ordered, "at least", 0.7),
        Target(f"Rows: shuffled over indexing Zarr, {codec}", shuffled / peer, "at least", 10),
    ]


def _measure_windows(settings: Settings, codec: str) -> tuple[list[Cell], list[Target]]:
    layout = Layout((max(round(TIMES * settings.scale), WINDOW + 2), 1, 1), (1, *MAP))
    paths, moments, normalised = {}, {}, {}
    for seed, name in enumerate(VARIABLES):
        paths[name] = stored_input(settings.folder / "data", layout, seed, codec)
        values = layout.random(seed)
        mean, deviation = moments[name] = float(values.mean(dtype="f8")), float(values.std())
        normalised[name] = (values - mean) / deviation
    check, total = partial(_checked_windows, normalised), layout.shape[0] - WINDOW + 1
    ours = _rate(partial(_windows, paths), check, total, settings.repeats)
    sampled = min(total, SAMPLED_WINDOWS)
    peers = [
        _peer(partial(kind, paths, moments), WINDOWS_IN_A_BATCH, check, sampled, settings.repeats)
        for kind in (WindowByWindow, Xbatcher)
    ]
    times = ours / float(np.max(peers))
    target = Target(f"Windows: shuffled over the faster peer, {codec}", times, "at least", 10)
    return [f"Windows, {codec}", "", ours, *peers], [target]


def measure(settings: Settings) -> Results:
    kinds = settings.pick({"rows": _measure_rows, "windows": _measure_windows})
    found = [kind(settings, codec) for kind in kinds for codec in settings.codecs]
    return Results(
        "Training",
        f"Samples a second through a DataLoader, warm. Rows are 3 by 32 by 32 float32, in batches "
        f"of {BATCH_SIZE}, with allowed_mem={ALLOWED_MEM}. Windows are {WINDOW} steps of "
        f"{len(VARIABLES)} normalised variables of {MAP}, one map to a chunk, in batches of "
        f"{WINDOWS_IN_A_BATCH}, with allowed_mem={ALLOWED_MEM_FOR_WINDOWS}. ArrayDataset has no "
        f"workers. Each peer has none or {CORES}, whichever is faster, and reads {SAMPLED_ROWS} "
        f"rows or {SAMPLED_WINDOWS} windows at random. Means and deviations are computed before "
        "the timing. An epoch of each is checked: its values, and that no sample repeats.",
        ["Samples", "In order", "Shuffled", "Indexing Zarr", "xbatcher"],
        [row for row, _ in found],
        [target for _, targets in found for target in targets],
    )
