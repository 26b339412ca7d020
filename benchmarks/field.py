"""The field's thirteen xarray jobs, beside Dask and the reading and writing alone."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numcodecs import Blosc

from benchmarks.comparison import compare
from benchmarks.engines import spec_for
from benchmarks.field_jobs import PACKINGS, SHAPE, FieldJob, chunk_files, output_bytes, prepare
from benchmarks.field_programs import PROGRAMS
from benchmarks.machine import CORES
from benchmarks.results import Results
from benchmarks.settings import Settings
from benchmarks.threads import blas_on_one_thread, in_threads
from benchmarks.timing import Runner


def run_torchcubed(job: FieldJob, device: str = "cpu", **options: Any) -> None:
    import torchcubed

    spec = spec_for(job, array_namespace=torchcubed, device=device, **options)
    job.run(chunks={}, chunked_array_type="cubed", from_array_kwargs={"spec": spec})


def run_dask(job: FieldJob) -> None:
    import dask

    with blas_on_one_thread(), dask.config.set(scheduler="threads", num_workers=CORES):
        job.run(chunks={}, chunked_array_type="dask")


def run_io_alone(job: FieldJob) -> None:
    """Decode each input chunk once, and encode as many bytes as the results have."""
    codec, files = Blosc("lz4", 5, Blosc.SHUFFLE), chunk_files(job)
    filler = np.frombuffer(codec.decode(files[0].read_bytes()), job.packing)

    def read(paths):
        buffer = np.empty_like(filler)
        for path in paths:
            codec.decode(path.read_bytes(), out=buffer)

    def write(starts):
        for start in starts:
            part = filler[: (nbytes - start) // filler.itemsize]
            (job.scratch / str(start)).write_bytes(codec.encode(part))

    nbytes = output_bytes(job)
    job.scratch.mkdir(parents=True)
    in_threads(read, files)
    in_threads(write, range(0, nbytes, filler.nbytes))


_OURS = Runner("torchcubed", "benchmarks.field:run_torchcubed")
_DASK = Runner("Dask", "benchmarks.field:run_dask", warm_up="tiny")
RUNNERS = {
    "dask": _DASK,
    # Its tiny job also keeps numba's compiling, which takes seconds, out of the timing.
    "dask-cold": replace(_DASK, label="Dask's first run", is_first_run=True),
    "built": replace(_OURS, label="kernels built", warm_up="kernels", keeps_kernels=True),
    "cold": replace(_OURS, label="first run", warm_up="imports", is_first_run=True),
    "eager": replace(_OURS, label="compile=False", options={"compile": False}),
    "io": Runner("I/O alone", "benchmarks.field:run_io_alone", checked=False),
}
TARGETS = (
    ("built", "dask", "geometric mean", 5.5),
    ("built", "dask", "worst case", 1.5),
    ("cold", "dask-cold", "geometric mean", 3),
)


def measure(settings: Settings) -> Results:
    by_packing = {
        packing: [
            prepare(program, packing, settings.scale, settings.folder)
            for program in settings.pick(PROGRAMS)
        ]
        for packing in settings.packings or PACKINGS
    }
    gigabytes = math.prod(SHAPE) * 4e-9 * settings.scale
    return compare(
        "field",
        "The field's jobs",
        f"Plain xarray on variables of {gigabytes:.2g} GB as float32, in Blosc LZ4. Dask has flox, "
        "numbagg and bottleneck. Values are checked against xarray in memory in float64.",
        by_packing,
        RUNNERS,
        TARGETS,
        settings,
    )
