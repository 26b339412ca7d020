"""Convolutional networks from Zarr to Zarr, beside the loops that one would write."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import numpy as np
import torch
import zarr
from torch import nn

from benchmarks.jobs import Job, prepare
from benchmarks.machine import CORES
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.threads import in_threads, torch_on_one_thread
from benchmarks.timing import TORCHCUBED, Runner, best_times
from benchmarks.workloads import Layout, Shape, Workload

BATCH_SIZE = 16
FEATURES = 64
HALO = 3
TILES_ALONG_A_CHUNK = 4


@cache
def seeded(build: Callable[[], nn.Module]) -> nn.Module:
    """A model with the same weights in every process."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build().eval()


def predict(model: nn.Module, values: np.ndarray, batch_size: int) -> np.ndarray:
    with torch.inference_mode():
        batches = torch.from_numpy(values).split(batch_size)
        return torch.cat([model(batch) for batch in batches]).numpy()


def _network() -> nn.Module:
    # No pooling: averaged, the features of all random images would pass for one another.
    return nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 8 * 8, FEATURES),
    )


def _segmenter() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 2, 3)
    )


def embed(xp, images):
    if xp is np:
        return (predict(seeded(_network), images, BATCH_SIZE),)
    import torchcubed

    return (torchcubed.map_batches(seeded(_network), images),)


def segment(xp, image):
    if xp is np:  # in strips as wide as the image, to save memory
        padded = np.pad(image, [(0, 0), (HALO, HALO), (HALO, HALO)], "reflect")
        strips = (padded[None, :, y : y + 100 + 2 * HALO] for y in range(0, image.shape[1], 100))
        return (np.concatenate([predict(seeded(_segmenter), x, 1)[0] for x in strips], axis=1),)
    import torchcubed

    tile = _tile(image.chunksize)
    return (torchcubed.map_tiles(seeded(_segmenter), image, tile=(tile, tile), halo=HALO),)


def _tile(chunks: Shape) -> int:
    return chunks[-1] // TILES_ALONG_A_CHUNK


def workloads(scale: float) -> list[Workload]:
    rows = Layout(grid=(36,), chunks=(256,)).scaled(scale)
    images = Layout((*rows.grid, 1, 1, 1), (*rows.chunks, 3, 64, 64))
    plane = Layout(grid=(4, 6), chunks=(192, 192)).scaled(scale)
    image = Layout((1, *plane.grid), (3, *(TILES_ALONG_A_CHUNK * n for n in plane.chunks)))
    return [Workload("map_batches", embed, (images,)), Workload("map_tiles", segment, (image,))]


class _RowsByHand:
    """The three stages of a loop over the chunks."""

    def __init__(self, source: zarr.Array, target: zarr.Array) -> None:
        self.source, self.target, self.model = source, target, seeded(_network)

    def read(self, index: int) -> np.ndarray:
        rows = self.target.chunks[0]
        return self.source[index * rows : (index + 1) * rows]

    def compute(self, values: np.ndarray) -> np.ndarray:
        return predict(self.model, values, BATCH_SIZE)

    def write(self, index: int, values: np.ndarray) -> None:
        self.target.blocks[index] = values

    def __len__(self) -> int:
        return self.target.cdata_shape[0]


class _TilesByHand:
    """The same over rows of chunks. It keeps the rows that halos need, so it decodes each once."""

    def __init__(self, source: zarr.Array, target: zarr.Array) -> None:
        self.source, self.target, self.model = source, target, seeded(_segmenter)
        self.band = lru_cache(3 * CORES)(lambda index: source.blocks[:, index])

    def read(self, index: int) -> np.ndarray:
        above = [self.band(index - 1)[:, -HALO:]] if index else []
        below = [self.band(index + 1)[:, :HALO]] if index + 1 < len(self) else []
        widths = [(0, 0), (0 if above else HALO, 0 if below else HALO), (HALO, HALO)]
        return np.pad(np.concatenate([*above, self.band(index), *below], 1), widths, "reflect")

    def compute(self, values: np.ndarray) -> np.ndarray:
        tile, (height, width) = _tile(self.source.chunks), np.array(values.shape[1:]) - 2 * HALO
        result = np.empty((self.target.shape[0], height, width), np.float32)
        for y, x in itertools.product(range(0, height, tile), range(0, width, tile)):
            given = values[None, :, y : y + tile + 2 * HALO, x : x + tile + 2 * HALO]
            result[:, y : y + tile, x : x + tile] = predict(self.model, given, 1)[0]
        return result

    def write(self, index: int, values: np.ndarray) -> None:
        self.target[:, index * values.shape[1] : (index + 1) * values.shape[1]] = values

    def __len__(self) -> int:
        return self.source.cdata_shape[1]


def _by_hand(job: Job) -> _RowsByHand | _TilesByHand:
    kind = _RowsByHand if job.workload.compute is embed else _TilesByHand
    return kind(zarr.open_array(job.inputs[0], mode="r"), *job.open_outputs())


def run_prefetching_loop(job: Job) -> None:
    """The model runs on torch's own threads, while others read ahead and write behind."""
    loop = _by_hand(job)
    with ThreadPoolExecutor(2) as pool:
        reading, writes = pool.submit(loop.read, 0), []
        for index in range(len(loop)):
            values = reading.result()
            if index + 1 < len(loop):
                reading = pool.submit(loop.read, index + 1)
            writes.append(pool.submit(loop.write, index, loop.compute(values)))
        for each in writes:
            each.result()


def run_loop_on_each_core(job: Job) -> None:
    loop = _by_hand(job)

    def run(indices: Iterable[int]) -> None:
        for index in indices:
            loop.write(index, loop.compute(loop.read(index)))

    with torch_on_one_thread():
        in_threads(run, range(len(loop)))


RUNNERS = (
    TORCHCUBED,
    Runner("Prefetching loop", "benchmarks.inference:run_prefetching_loop"),
    Runner("A loop on each core", "benchmarks.inference:run_loop_on_each_core"),
)


def measure(settings: Settings) -> Results:
    chosen = workloads(settings.scale)
    jobs = [prepare(each, codec, settings.folder) for each in chosen for codec in settings.codecs]
    times = [best_times(runner, jobs, settings.repeats, settings.folder) for runner in RUNNERS]
    rows: list[list[Cell]] = []
    targets = []
    for job, ours, *loops in zip(jobs, *times, strict=True):
        rows.append([str(job), ours, *loops])
        ratio = float(ours / np.min(loops))
        targets.append(Target(f"Times the faster loop's time, {job}", ratio, "at most", 1.15))
    images, image = (each.inputs[0] for each in chosen)
    return Results(
        "Inference",
        "Seconds, warm, for three-layer convolutional networks from Zarr to Zarr: map_batches over "
        f"{images.shape} float32, and map_tiles over {image.shape} in tiles of "
        f"{_tile(image.chunks)} with a halo of {HALO}. torchcubed chooses its batch size. The "
        f"loops take {BATCH_SIZE} images or one tile at a time, and read and write with zarr. "
        "Values are checked against the model run directly.",
        ["Case", *(runner.label for runner in RUNNERS)],
        rows,
        targets,
    )
