"""A convolutional network over images, from Zarr to Zarr, beside the loop that one would write."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
import zarr
from torch import nn

from benchmarks.jobs import Job, prepare
from benchmarks.results import Cell, Results, Target
from benchmarks.settings import Settings
from benchmarks.threads import in_threads, torch_on_one_thread
from benchmarks.timing import TORCHCUBED, Runner, best_times
from benchmarks.workloads import Layout, Workload

BATCH_SIZE = 32
FEATURES = 64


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


def embed(xp, images):
    if xp is np:
        return (predict(seeded(_network), images, BATCH_SIZE),)
    import torchcubed

    function = torchcubed.tensor_function(seeded(_network), batch_size=BATCH_SIZE)
    chunks = (images.chunks[0], (FEATURES,))
    options = {"dtype": images.dtype, "chunks": chunks, "drop_axis": [2, 3]}
    return (xp.map_blocks(function, images, **options),)


def workload(scale: float) -> Workload:
    first_axis = Layout(grid=(32,), chunks=(256,)).scaled(scale)
    images = Layout((*first_axis.grid, 1, 1, 1), (*first_axis.chunks, 3, 64, 64))
    return Workload("inference", embed, (images,))


def run_loop(job: Job, threaded: bool) -> None:
    """Either one chunk at a time on torch's own threads, or one chunk for each core."""
    images, (features,) = zarr.open_array(job.inputs[0], mode="r"), job.open_outputs()
    model = seeded(_network)  # before the threads, which would share the generator

    def loop(blocks: Iterable[int]) -> None:
        for block in blocks:
            features.blocks[block] = predict(model, images.blocks[block], BATCH_SIZE)

    if threaded:
        with torch_on_one_thread():
            in_threads(loop, range(images.nchunks))
    else:
        loop(range(images.nchunks))


_LOOP = Runner("Plain loop", "benchmarks.inference:run_loop", {"threaded": False})
RUNNERS = (TORCHCUBED, _LOOP, replace(_LOOP, label="Threaded loop", options={"threaded": True}))


def measure(settings: Settings) -> Results:
    images = workload(settings.scale)
    jobs = [prepare(images, codec, settings.folder) for codec in settings.codecs]
    times = [best_times(runner, jobs, settings.repeats, settings.folder) for runner in RUNNERS]
    rows: list[list[Cell]] = []
    targets = []
    for job, ours, *loops in zip(jobs, *times, strict=True):
        rows.append([job.codec, ours, *loops])
        measured = f"Times the faster loop's time, {job.codec}"
        targets.append(Target(measured, ours / min(loops), "at most", 1.15))
    return Results(
        "Inference",
        f"Seconds, warm, for a three-layer convolutional network over {images.inputs[0].shape} "
        f"float32 in batches of {BATCH_SIZE}. The loops read and write with zarr. Values are "
        "checked against the model run directly.",
        ["Codec", *(runner.label for runner in RUNNERS)],
        rows,
        targets,
    )
