"""Run a job from Zarr to Zarr on Cubed, torchcubed or Dask, as a user would write it.

Each imports its library when called, so that a peer's process never loads torch.
"""

from pathlib import Path
from typing import Any

import cubed

from benchmarks.chunk_files import CODECS
from benchmarks.jobs import Job
from benchmarks.machine import ALLOWED_MEM, CORES
from benchmarks.threads import blas_on_one_thread


def run_cubed(job: Job) -> None:
    with blas_on_one_thread():
        cubed.store(cubed_outputs(job), job.open_outputs())


def run_torchcubed(job: Job, **options: Any) -> None:
    cubed.store(torchcubed_outputs(job, **options), job.open_outputs())


def torchcubed_outputs(job: Job, device: str = "cpu", **options: Any) -> list[cubed.Array]:
    import torchcubed

    return cubed_outputs(job, array_namespace=torchcubed, device=device, **options)


def spec_for(
    job: Any, workers: int = CORES, allowed_mem: int = ALLOWED_MEM, **options: Any
) -> cubed.Spec:
    defaults = {
        "work_dir": str(job.scratch / "intermediates"),
        "executor_options": {"max_workers": workers},
    }
    return cubed.Spec(allowed_mem=allowed_mem, **defaults | options)


def cubed_outputs(job: Job, **options: Any) -> list[cubed.Array]:
    spec = spec_for(job, zarr_compressor=CODECS[job.codec], **options)
    if job.workload.opened_by_xarray:
        arrays = [_open_with_xarray(path, "cubed", spec=spec) for path in job.inputs]
    else:
        arrays = [cubed.from_zarr(job.store(path), spec=spec) for path in job.inputs]
    return list(job.workload.compute(cubed, *arrays))


def run_dask(job: Job, on_gpu: bool = False) -> None:
    import dask.array as da
    from array_api_compat.dask import array as xp

    if job.workload.opened_by_xarray:
        arrays = [_open_with_xarray(path, "dask") for path in job.inputs]
    else:
        arrays = [da.from_zarr(job.store(path)) for path in job.inputs]
    if on_gpu:
        import cupy

        results = job.workload.compute(xp, *(array.map_blocks(cupy.asarray) for array in arrays))
        results = tuple(result.map_blocks(cupy.asnumpy) for result in results)
    else:
        results = job.workload.compute(xp, *arrays)
    # Without a lock, no two tasks may write to the same chunk.
    aligned = [x.rechunk(chunks) for x, chunks in zip(results, job.output_chunks, strict=True)]
    with blas_on_one_thread():
        da.store(aligned, job.open_outputs(), lock=False, scheduler="threads", num_workers=CORES)


def _open_with_xarray(path: Path, manager: str, **options: Any) -> Any:
    import xarray as xr

    dataset = xr.open_zarr(
        path.parent,
        chunks={},
        consolidated=False,
        chunked_array_type=manager,
        from_array_kwargs=options,
    )
    return dataset[path.name].data
