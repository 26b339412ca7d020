"""The array workloads, beside plain Cubed, Dask and the reading and writing alone."""

from dataclasses import replace

from benchmarks.comparison import compare
from benchmarks.jobs import prepare
from benchmarks.results import Results
from benchmarks.settings import Settings
from benchmarks.timing import CUBED, DASK, TORCHCUBED, Runner
from benchmarks.workloads import WORKLOADS

RUNNERS = {
    "cubed": CUBED,
    "dask": DASK,
    "built": replace(TORCHCUBED, label="kernels built", warm_up="kernels", keeps_kernels=True),
    "cold": replace(TORCHCUBED, label="first run", warm_up="imports", is_first_run=True),
    "eager": replace(TORCHCUBED, label="compile=False", options={"compile": False}),
    "io": Runner("I/O alone", "benchmarks.io_alone:run_io_alone", checked=False),
}
TARGETS = (("built", "dask", "geometric mean", 2), ("built", "dask", "worst case", 1))


def measure(settings: Settings) -> Results:
    by_codec = {
        codec: [
            prepare(workload.scaled(settings.scale), codec, settings.folder)
            for workload in settings.pick(WORKLOADS)
        ]
        for codec in settings.codecs
    }
    method = "Values are checked against NumPy."
    return compare("speed", "Array workloads", method, by_codec, RUNNERS, TARGETS, settings)
