"""Damages chunks at random: `python -m tests.chunks.fuzz DIRECTORY ROUNDS`.

The reader must either refuse a chunk by name, or give what zarr gives, whatever its buffer
held before. This runs in a process of its own, as a decoder's fault can be a crash.
"""

import resource
import sys
from pathlib import Path

import numpy as np
import psutil

from tests.chunks.layouts import DIRECT, assert_same, chunk_files, create, everything, sample, stale
from torchcubed.chunks.stored import StoredArray

SHAPE = (8, 12, 8)
SPARE_MEMORY = 512 << 20


def damage(data, rng):
    data = bytearray(data)
    # Headers and indexes lie at the ends.
    near_an_end = int(rng.integers(-24, 24)) % len(data)
    at = near_an_end if rng.random() < 0.5 else int(rng.integers(len(data)))
    length = int(rng.integers(1, 9))
    match rng.integers(7):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + length]
        case 2:
            data[at:at] = rng.bytes(length)
        case 3:
            data += data[:at]
        case 4:
            data[at] ^= 1 << int(rng.integers(8))
        case 5:
            data[at : at + length] = rng.bytes(length)
        case 6:
            data[at : at + length] = [b"\x00", b"\xff"][rng.integers(2)] * length
    return data


def fuzz(array, path, rounds):
    stored, intact = StoredArray(array), path.read_bytes()
    for seed in range(rounds):
        path.unlink()
        path.write_bytes(damage(intact, np.random.default_rng(seed)))
        try:
            check(stored, array, path)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


def check(stored, array, path):
    try:
        values = stored.read(everything(SHAPE), stale)
    except Exception as error:
        assert str(path) in str(error)
    else:
        assert_same(stored.read(everything(SHAPE), np.zeros), values)
        assert_same(values, array[...])


def main(root, rounds):
    cases = []
    for name, layout in DIRECT.items():
        array = create(root / name, layout, shape=SHAPE, chunks=SHAPE)
        array[...] = sample(SHAPE, array.dtype)
        cases.append((array, root / name / chunk_files(root / name)[0]))
    # Threads reserve address space, so the cap is set once zarr has started its own.
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for array, path in cases:
        print(path, flush=True)
        fuzz(array, path, rounds)
    print(f"{rounds * len(cases)} damaged chunks")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
