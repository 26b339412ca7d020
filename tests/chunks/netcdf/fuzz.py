"""Damages files at random: `python -m tests.chunks.netcdf.fuzz DIRECTORY ROUNDS`.

The reader must refuse a file by name, leave it to the library, or give the values that were
written or that the library gives.
Damage goes wherever the reader looks for itself: HDF5's chunks and their index, and all of a
netCDF-3 file. The rest of an HDF5 file is only ever parsed by that library.
"""

import contextlib
import io
import resource
import sys
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import psutil

from tests.chunks.fuzz import SPARE_MEMORY, damage
from tests.chunks.netcdf.files import H5PY, NETCDF, WHOLE, sample, write_hdf5, write_netcdf
from torchcubed.chunks.netcdf import chunked, classic
from torchcubed.chunks.netcdf.arrays import FileArray
from torchcubed.chunks.netcdf.libraries import H5pyDataset, NetCDF4Variable


def targets(path):
    """The runs of bytes to damage."""
    data = path.read_bytes()
    if data[:4] in classic.MAGIC:
        header = classic.locate(io.BytesIO(data), "before").offset
        return [(0, header), (header, len(data) - header)]
    with h5py.File(path) as file:
        dataset = file["v"]
        if not dataset.chunks:
            return [(dataset.id.get_offset(), dataset.nbytes)]
        chunks = list(map(dataset.id.get_chunk_info, range(dataset.id.get_num_chunks())))
    # An entry of the index is a chunk's size, filter mask, coordinates and offset.
    entries = [data.find(each.byte_offset.to_bytes(8, "little")) for each in chunks]
    return [(each.byte_offset, each.size) for each in chunks] + [
        (at - 40, 48) for at in entries[::3] if at > 40
    ]


def damaged(intact, runs, rng):
    start, size = runs[rng.integers(len(runs))]
    run = damage(intact[start : start + size], rng)
    if start + size < len(intact) or intact[:4] not in classic.MAGIC:
        run = run[:size].ljust(size, b"\0")  # what follows stays in its place
    return intact[:start] + run + intact[start + size :]


def check(path, has_intact_header):
    """Whether values were compared."""
    is_classic = path.read_bytes()[:3] == b"CDF"
    if not has_intact_header:  # on which netCDF itself may crash
        with path.open("rb") as raw, contextlib.suppress(LookupError, ValueError):
            classic.locate(raw, "v")
        return False
    with netCDF4.Dataset(path) if is_classic else h5py.File(path) as file:
        library = NetCDF4Variable(file["v"]) if is_classic else H5pyDataset(file["v"])
        array = FileArray(library)
        try:
            # A small part of a chunk is inflated by another routine than all of it.
            corner = array.read_directly(np.s_[0:1, 0:1, 0:1])
            values = array.read_directly(WHOLE)
        except ValueError as error:
            assert str(path) in str(error)
            return False
        if values is None:
            return False
        assert corner.tobytes() == values[:1, :1, :1].tobytes()
        # HDF5 may fail to find a chunk under a damaged key that its listing passes over.
        if values.tobytes() != sample(values.dtype).tobytes():
            assert values.tobytes() == np.asarray(library.read(WHOLE), values.dtype).tobytes()
        return True


def main(root, rounds):
    paths = [write_hdf5(root / name, options) for name, options in H5PY.items()]
    paths += [write_netcdf(root / name, *layout) for name, layout in NETCDF.items()]
    chunked._LARGEST_HELD = 0
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    compared = 0
    for path in paths:
        print(path, flush=True)
        intact, runs = path.read_bytes(), targets(path)
        for seed in range(rounds):
            data = damaged(intact, runs, np.random.default_rng(seed))
            path.unlink()
            path.write_bytes(data)
            has_intact_header = (
                data.startswith(intact[: runs[1][0]]) if intact[:3] == b"CDF" else True
            )
            try:
                compared += check(path, has_intact_header)
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
    assert compared
    print(f"{rounds * len(paths)} damaged files, of which {compared} were read")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
