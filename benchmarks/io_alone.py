"""The limit of any engine: an array workload's reads and writes by themselves."""

import numpy as np

from benchmarks.chunk_files import ChunkFiles
from benchmarks.jobs import Job
from benchmarks.threads import in_threads


def run_io_alone(job: Job) -> None:
    """Read each input chunk once, and fill each output chunk with whatever was read last."""
    inputs = [ChunkFiles(path) for path in job.inputs]

    def read(indices):
        buffer = inputs[0].buffer()
        for index in indices:
            for files in inputs:
                files.read(index, buffer)
        return buffer

    def write(chunks):
        for files, index in chunks:
            files.write(index, filler[: np.prod(files.chunks)])

    filler = in_threads(read, inputs[0].indices)[0].ravel()
    outputs = [ChunkFiles(path) for path in job.outputs]
    in_threads(write, [(files, index) for files in outputs for index in files.indices])
