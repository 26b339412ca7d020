"""Random programs that gather, roll, repeat and overlap, and then store into their own inputs.

Every line keeps the shape, so any result fits any input. Values stay whole numbers.
"""

import random as randomness
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import cubed
import numpy as np
import zarr

from tests.programs.plans import ON_CUBED, ON_NUMPY, execute
from torchcubed.chunks.stored import StoredArray


@dataclass
class Update:
    shape: tuple
    chunks: dict  # of each input
    lines: list
    stores: dict  # the result that goes to each input, or to a new array
    seed: int
    calls: Counter = field(default_factory=Counter, repr=False)

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))

    def widened(self, times):
        """The same program on rows that are longer, with as many chunks."""
        chunks = {name: (rows, columns * times) for name, (rows, columns) in self.chunks.items()}
        shape = self.shape[0], self.shape[1] * times
        return Update(shape, chunks, self.lines, self.stores, self.seed)

    def inputs(self):
        rng = np.random.default_rng(self.seed)
        return {name: rng.integers(0, 9, self.shape).astype("f8") for name in self.chunks}

    def on_numpy(self):
        return self._results(ON_NUMPY | self.inputs() | {"counted": lambda x, line: x + 1})

    def on_cubed(self, folder, spec):
        """The lazy results, and the arrays that they are to be stored in."""
        for name, values in self.inputs().items():
            zarr.create_array(folder / name, data=values, chunks=self.chunks[name])
        zarr.create_array(folder / "new", shape=self.shape, chunks=self.chunks["a"], dtype="f8")
        inputs = {name: cubed.from_zarr(folder / name, spec=spec) for name in self.chunks}
        results = self.results_of(inputs)
        spell = randomness.Random(self.seed).choice
        return results, {name: spell(_SPELLINGS)(folder / name) for name in results}

    def results_of(self, inputs):
        return self._results(ON_CUBED | inputs | {"counted": self._counted})

    def _counted(self, x, line):
        def add_one(block, block_id=None):
            self.calls[line, block_id] += 1
            return block + 1

        return cubed.map_blocks(add_one, x, dtype=x.dtype)

    def _results(self, names):
        names |= {"rows": self.shape[0], "columns": self.shape[1]}
        for line in self.lines:
            execute(line, names)
        return {target: names[result] for target, result in self.stores.items()}


def _through_a_link(path):
    (link := path.with_name(f"link-to-{path.name}")).symlink_to(path)
    return zarr.open_array(link)


_SPELLINGS = [
    zarr.open_array,
    _through_a_link,
    lambda path: zarr.open_array(path.as_uri()),
    lambda path: zarr.open_array(path.parent, path=path.name),
    lambda path: zarr.open_array(zarr.storage.WrapperStore(zarr.storage.LocalStore(path))),
]


def random_update(random):
    rows, columns = random.randint(6, 20), random.choice([2, 4, 6])

    def chunks():
        return random.choice([1, 1, 2, 3, 5]), random.choice([columns, columns, columns // 2])

    usable, lines = ["a", "b"], []
    for number in range(random.randint(1, 7)):
        x, y = (random.choice(usable + usable[-1:] * 3) for _ in range(2))
        order, axis, cut = list(range(rows)), random.randrange(2), random.randrange(1, rows)
        i, j = random.sample(order, 2)
        order[i], order[j] = j, i
        times = random.randint(2, 3)
        expression = random.choice(
            [
                f"{x} + {y}",
                f"{x} - {y}[{i}]",
                f"{x}[{order}]",
                f"{x}[{random.sample(order, rows)}]",
                f"{x}[{random.choices(order, k=rows)}]",
                f"{x} + xp.sum(({y} * 2)[{random.choices(order, k=rows)}], axis=0)",
                f"xp.roll({x}, {cut}, axis={axis})",
                f"xp.flip({x}, axis={axis})",
                f"xp.repeat({x}, {times}, axis=0)[{cut} : {cut} + rows]",
                f"xp.concat([{x}[{cut} :], {y}[: {cut}]])",
                f"xp.stack([{x}, {y}, {x}])[{random.randrange(3)}]",
                f"xp.max({x}, axis={axis}, keepdims=True) - {x}",
                f"xp.sum({x}, axis=0) - xp.min({x}, axis=0) + {y}",
                f"xp.cumulative_sum({x}, axis={axis})",
                f"rechunk({x}, ({random.randint(1, 5)}, columns))",
                f"overlap({x}, {axis})",
                *[f"counted({x}, {number})"] * 4,
            ]
        )
        lines.append(f"v{number} = {expression}")
        usable.append(f"v{number}")
    targets = random.choice([["a"], ["a"], ["a", "b"], ["a", "new"], ["a", "b", "new"]])
    stores = dict(zip(targets, [usable[-1], *random.choices(usable, k=2)], strict=False))
    inputs = {"a": chunks(), "b": chunks()}
    return Update((rows, columns), inputs, lines, stores, random.getrandbits(32))


@contextmanager
def failing(chance, seed):
    """Reads and writes fail at random, and a write may fail after it has taken effect."""
    random, read, write = randomness.Random(seed), StoredArray.read, StoredArray.write

    def perhaps():
        if random.random() < chance:
            raise OSError("an injected fault")

    def failing_read(self, *args):
        perhaps()
        return read(self, *args)

    def failing_write(self, *args):
        perhaps()
        write(self, *args)
        perhaps()

    with mock.patch.multiple(StoredArray, read=failing_read, write=failing_write):
        yield
