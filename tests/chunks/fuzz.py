"""Damages chunks at random: `python -m tests.chunks.fuzz DIRECTORY ROUNDS`.

The reader must either refuse a chunk by name, or give what zarr gives, whatever its buffer
held before. A part of a chunk that zarr refuses may also be read as it was before the damage, since
the damage can be in a tile that the part does not touch. This runs in a process of its own, as a
decoder's fault can be a crash.
"""

import resource
import sys
from pathlib import Path

import numpy as np
import psutil

from tests.chunks.layouts import (
    DIRECT,
    TILED,
    TILED_SHAPE,
    assert_same,
    chunk_files,
    create,
    everything,
    random_selection,
    sample,
    selected,
    stale,
)
from torchcubed.chunks.stored import StoredArray

SHAPE = (8, 12, 8)
SPARE_MEMORY = 512 << 20


def damage(data, rng):
    data = bytearray(data)
    # Headers and indexes lie at the ends.
    near_an_end = int(rng.integers(-24, 48)) % len(data)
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
    stored, intact, before = StoredArray(array), path.read_bytes(), array[...]
    for seed in range(rounds):
        path.unlink()
        rng = np.random.default_rng(seed)
        path.write_bytes(damage(intact, rng))
        try:
            whole = check(stored, array, path)
            part = random_selection(array.shape, rng)
            check_part(stored, array, path, part, before if whole is None else whole)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise


def check(stored, array, path):
    """The values of the whole chunk, or None if it is refused."""
    try:
        values = stored.read(everything(array.shape), stale)
    except Exception as error:
        assert str(path) in str(error)
        return None
    assert_same(stored.read(everything(array.shape), np.zeros), values)
    assert_same(values, array[...])
    return values


def check_part(stored, array, path, part, whole):
    try:
        values = stored.read(part, stale)
    except Exception as error:
        assert str(path) in str(error)
    else:
        # zarr too reads only some chunks of a shard, which may have damage that nothing reveals.
        expected = selected(whole, part)
        is_as_before = values.tobytes() == expected.astype(values.dtype).tobytes()
        assert_same(values, expected if is_as_before else array.oindex[part])


def main(root, rounds):
    cases = []
    for name, layout in (DIRECT | TILED).items():
        shape = TILED_SHAPE if name in TILED else SHAPE
        array = create(root / name, layout, shape=shape, chunks=shape)
        array[...] = sample(shape, array.dtype)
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
