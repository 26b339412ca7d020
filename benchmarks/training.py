"""Feeding a training loop from Zarr: `ArrayDataset` beside a Dataset that indexes row by row."""

import math
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import cubed
import numpy as np
import torch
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


def _row_by_row(path: Path, workers: int, count: int) -> DataLoader:
    dataset = RowByRow(path)
    sampler = RandomSampler(dataset, num_samples=count, generator=torch.Generator())
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(dataset, BATCH_SIZE, sampler=sampler, **options)


def _check(batches: Iterable, values: np.ndarray, count: int) -> None:
    seen = []
    for images, rows in batches:
        if not np.array_equal(images.numpy(), values[rows.numpy()]):
            raise WrongValues(f"a batch differs from the rows {rows.tolist()}")
        seen += rows.tolist()
    if not len(seen) == len(set(seen)) == count:
        raise WrongValues(f"{len(seen)} rows came, {len(set(seen))} distinct, of {count}")


def _rate(make: Callable[[], DataLoader], values: np.ndarray, count: int, repeats: int) -> float:
    """The best rows a second, after an epoch that is checked. NaN if that fails."""
    try:
        loader, best = make(), math.inf
        _check(loader, values, count)
        for _ in range(repeats):
            start = time.perf_counter()
            for _batch in loader:
                pass
            best = min(best, time.perf_counter() - start)
    except Exception:
        traceback.print_exc()
        return math.nan
    return count / best


def measure(settings: Settings) -> Results:
    first_axis = Layout(grid=(192,), chunks=(256,)).scaled(settings.scale)
    layout = Layout((*first_axis.grid, 1, 1, 1), (*first_axis.chunks, 3, 32, 32))
    values, repeats = layout.random(0), settings.repeats
    total, sampled = len(values), min(len(values), SAMPLED_ROWS)
    rows: list[list[Cell]] = []
    targets = []
    for codec in settings.codecs:
        path = stored_input(settings.folder / "data", layout, 0, codec)
        # An epoch is short, so more of them are timed.
        ordered, shuffled = (
            _rate(partial(_array_dataset, path, shuffle), values, total, 3 * repeats)
            for shuffle in (False, True)
        )
        peers = [
            _rate(partial(_row_by_row, path, workers, sampled), values, sampled, repeats)
            for workers in (0, CORES)
        ]
        rows.append([codec, *(rate / 1000 for rate in (ordered, shuffled, *peers))])
        times = float(shuffled / np.max(peers))
        targets += [
            Target(f"Shuffled over in order, {codec}", shuffled / ordered, "at least", 0.7),
            Target(f"Shuffled over the faster row by row, {codec}", times, "at least", 10),
        ]
    return Results(
        "Training",
        f"Thousands of rows a second through a DataLoader, warm, in batches of {BATCH_SIZE}, from "
        f"{layout.shape} float32 in chunks of {layout.chunks[0]} rows. ArrayDataset has "
        f"allowed_mem={ALLOWED_MEM} and no workers. The map-style Dataset indexes Zarr for each of "
        f"{sampled} random rows. An epoch of each is checked: its values, and that no row repeats.",
        ["Codec", "In order", "Shuffled", "Row by row", f"Row by row, {CORES} workers"],
        rows,
        targets,
    )
