"""The limit: each workload as a loop written for it alone, and the reads and writes by themselves.

A thread for each core decodes chunks into reused buffers and makes one compiled pass over each.
The loops keep no bound on memory, and their writes are not atomic.
"""

import threading
from collections.abc import Callable

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.chunk_files import ChunkFiles
from benchmarks.jobs import Job
from benchmarks.threads import blas_on_one_thread, in_threads, torch_on_one_thread


def run_by_hand(job: Job) -> None:
    with torch_on_one_thread():
        _LOOPS[job.workload.compute](*map(ChunkFiles, [*job.inputs, *job.outputs]))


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


class _Kernel:
    """A function of NumPy arrays, compiled by Inductor, that writes into its first argument."""

    def __init__(self, function: Callable[..., None]) -> None:
        # The C++ wrapper releases the GIL.
        self.compiled = torch.compile(function, dynamic=False, options={"cpp_wrapper": True})
        self.ready: set[tuple[int, ...]] = set()
        self.compiling = threading.Lock()

    def __call__(self, *arrays: np.ndarray) -> None:
        tensors = [torch.from_numpy(array) for array in arrays]
        # No thread may enter a compiled function while another is compiling.
        with self.compiling:
            if arrays[-1].shape not in self.ready:
                self.compiled(*(tensor.clone() for tensor in tensors))
                self.ready.add(arrays[-1].shape)
        self.compiled(*tensors)


@_Kernel
def _add_products(sums, u, v):
    sums += torch.stack([(u * u).sum(0), (v * v).sum(0), (u * v).sum(0)])


@_Kernel
def _add_moments(sums, x):
    wide = x.double()
    sums += torch.stack([wide.sum(0), (wide * wide).sum(0)])


@_Kernel
def _standardise(out, mean, deviation, x):
    out.copy_((x - mean) / deviation)


@_Kernel
def _distance(out, *coordinates):
    out.copy_(*workloads.haversine(torch, *coordinates))


@_Kernel
def _laplacian(out, padded):
    out.copy_(workloads.laplacian(padded))


def _read_chunks(indices, *inputs):
    buffers = [files.buffer() for files in inputs]
    for index in indices:
        yield index, [files.read(index, to) for files, to in zip(inputs, buffers, strict=True)]


def _map(kernel, out, *inputs):
    def work(indices):
        result = out.buffer()
        for index, chunks in _read_chunks(indices, *inputs):
            kernel(result, *chunks)
            out.write(index, result)

    in_threads(work, out.indices)


def _means(kernel, count, dtype, *inputs):
    """The means over the first axis of `count` quantities, which `kernel` adds up."""

    def work(indices):
        sums = np.zeros((count, *inputs[0].chunks[1:]), dtype)
        for _, chunks in _read_chunks(indices, *inputs):
            kernel(sums, *chunks)
        return sums

    return sum(in_threads(work, inputs[0].indices)) / inputs[0].shape[0]


def _quadratic_means(u, v, *outputs):
    for out, mean in zip(outputs, _means(_add_products, 3, np.float32, u, v), strict=True):
        out.write((0, 0), mean)


def _haversine(lat1, lon1, lat2, lon2, out):
    _map(_distance, out, lat1, lon1, lat2, lon2)


def _z_score(x, out):
    mean, square = _means(_add_moments, 2, np.float64, x)
    moments = mean.astype(x.dtype), np.sqrt(square - mean * mean).astype(x.dtype)
    _map(lambda result, chunk: _standardise(result, *moments, chunk), out, x)


def _scaled_sum(s, t, out):
    # Entering a compiled function would take longer than these chunks do.
    _map(lambda result, s, t: np.add(2 * s, t, out=result), out, s, t)


def _matmul(a, b, out):
    left, right, product = (np.empty(files.shape, files.dtype) for files in (a, b, out))

    def read(indices):
        for index, chunks in _read_chunks(indices, a, b):
            left[a.region(index)], right[b.region(index)] = chunks

    def multiply(rows):
        np.matmul(left[rows.start : rows.stop], right, out=product[rows.start : rows.stop])

    def write(indices):
        for index in indices:
            out.write(index, product[out.region(index)])

    in_threads(read, a.indices)
    with blas_on_one_thread():
        in_threads(multiply, range(len(left)))
    in_threads(write, out.indices)


def _climatology(x, out):
    months = np.arange(x.shape[0]) % 12

    def work(indices):
        sums = np.zeros(out.shape, out.dtype)
        for index, (chunk,) in _read_chunks(indices, x):
            for month, field in zip(months[x.region(index)[0]], chunk, strict=True):
                sums[month] += field
        return sums

    counts = np.bincount(months).astype(out.dtype)
    out.write((0, 0, 0), sum(in_threads(work, x.indices)) / counts[:, None, None])


def _stencil(x, out):
    def work(indices):
        padded, result = np.zeros([size + 2 for size in x.chunks], x.dtype), out.buffer()
        inside, ahead = padded[:, 1:-1, 1:-1], x.buffer()
        first = indices[0][0]
        if first:
            inside[-2] = x.read((first - 1, 0, 0), ahead)[-1]
        x.read(indices[0], ahead)
        for index in indices:
            inside[0] = inside[-2]
            inside[1:-1] = ahead
            last = index == x.indices[-1]
            inside[-1] = 0 if last else x.read((index[0] + 1, 0, 0), ahead)[0]
            _laplacian(result, padded)
            out.write(index, result)

    in_threads(work, x.indices)


_LOOPS = {
    workloads.quadratic_means: _quadratic_means,
    workloads.haversine: _haversine,
    workloads.z_score: _z_score,
    workloads.scaled_sum: _scaled_sum,
    workloads.matmul: _matmul,
    workloads.climatology: _climatology,
    workloads.stencil: _stencil,
}
