"""Random Cubed plans, as lines of code that run with either NumPy or Cubed as `xp`.

Values stay small whole numbers, NaN or halves, so every order of evaluation gives the same bits.
"""

import warnings
from dataclasses import dataclass

import cubed
import numpy as np


def clobber(block):
    block += 1
    block[...] = block * 2
    return block


def through_numpy(block):
    np.asarray(block)[...] -= 1
    return block


def first_clobbered(first, second):
    first *= 2
    return first - second


def neighbours(padded, axis):
    moved = np.moveaxis(padded, axis, 0)
    return np.moveaxis(moved[2:] - moved[:-2], 0, axis)


def _overlap(x, axis):
    depth = {each: int(each == axis) for each in range(x.ndim)}
    options = {"dtype": x.dtype, "chunks": x.chunks, "depth": depth, "boundary": 0, "trim": False}
    return cubed.map_overlap(neighbours, x, axis=axis, **options)


FUNCTIONS = {each.__name__: each for each in (clobber, through_numpy, first_clobbered)}
ON_NUMPY = FUNCTIONS | {
    "xp": np,
    "rechunk": lambda x, chunks: x,
    "blocks": lambda function, *arrays: function(*map(np.array, arrays)),
    "overlap": lambda x, axis: neighbours(
        np.pad(x, [(int(each == axis),) * 2 for each in range(x.ndim)]), axis
    ),
}
ON_CUBED = FUNCTIONS | {
    "xp": cubed,
    "rechunk": lambda x, chunks: x.rechunk(chunks),
    "blocks": lambda function, first, *others: cubed.map_blocks(
        function, first, *(x.rechunk(first.chunksize) for x in others), dtype=first.dtype
    ),
    "overlap": _overlap,
}


@dataclass
class Plan:
    inputs: dict  # name: (values, chunks, how it is given to Cubed)
    lines: list
    outputs: list

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))

    def __repr__(self):
        given = (f"{n}: {x.dtype}{x.shape} {how}" for n, (x, *how) in self.inputs.items())
        return "\n".join(["", *given, *self.lines, f"outputs: {self.outputs}"])

    def on_numpy(self):
        return ON_NUMPY | {name: x for name, (x, *_) in self.inputs.items()}

    def on_cubed(self, spec, open_stored):
        def source(values, chunks, how):
            if how == "from_zarr":
                return open_stored(values, chunks)
            return getattr(cubed, how)(values, chunks=chunks, spec=spec)

        return ON_CUBED | {name: source(*given) for name, given in self.inputs.items()}

    def results(self, names):
        for line in self.lines:
            execute(line, names)
        return [names[name] for name in self.outputs]


def execute(line, names):
    with warnings.catch_warnings(action="ignore"):
        exec(line, names)


def _chunks(random, shape):
    return tuple(max(1, -(-n // random.choice([1, 2, 2, 3, 5]))) for n in shape)


def random_plan(random):
    rng = np.random.default_rng(random.getrandbits(32))
    lengths = [random.choice([1, 4, 7, 7, 10, 13]) for _ in range(random.choice([1, 2, 2, 2, 3]))]
    dtypes = random.choice([["float64"], ["float32", "float64"], ["int64", "int32", "uint8"]])
    inputs = {}
    for name in "abc"[: random.randint(1, 3)]:
        shape = tuple(lengths if name == "a" else lengths[random.randrange(len(lengths)) :])
        values = rng.integers(0, 5, shape).astype(random.choice(dtypes))
        if values.dtype.kind == "f" and random.random() < 0.3:
            values[rng.random(shape) < 0.05] = np.nan
        how = random.choice(["asarray", "from_array", "from_zarr", "from_zarr"])
        inputs[name] = values, _chunks(random, shape), how
    plan = Plan(inputs, [], [])
    values, usable = plan.on_numpy(), list(inputs)
    # Plain Cubed plans each line too, and decides which of them Cubed supports.
    planned = plan.on_cubed(None, cubed.from_array)
    for _ in range(random.randint(3, 14)):
        name = f"v{len(plan.lines)}"
        line = f"{name} = {_expression(random, usable, values)}"
        try:
            execute(line, values)
            execute(line, planned)
        except (AssertionError, IndexError, NotImplementedError, TypeError, ValueError):
            continue
        result = values[name] = np.asarray(values[name])
        alike = (planned[name].shape, planned[name].dtype) == (result.shape, result.dtype)
        small = 0 < result.size < 3000 and planned[name].npartitions < 100
        if alike and small and not (abs(result.astype(float)) > 500).any():
            plan.lines.append(line)
            usable.append(name)
    plan.outputs = sorted({usable[-1], *random.choices(usable, k=random.randint(0, 3))})
    return plan


def _expression(random, usable, values):
    x, y, z = (random.choice(usable + usable[-2:] * 2) for _ in range(3))
    shape = values[x].shape
    axis = random.randrange(max(len(shape), 1))
    axes = random.choice([None, axis, axis, tuple(range(axis + 1))])
    keepdims, length = random.random() < 0.5, (*shape, 1)[axis]
    reduction = random.choice(["sum", "sum", "max", "min", "nansum"])
    start = random.randrange(length)
    same_shape = random.choice([name for name in usable if values[name].shape == shape])
    pointwise = [
        f"{x} {random.choice('+-*')} {y}",
        f"{x} * {random.randint(2, 3)} + {y}",
        f"{x} + {random.randint(0, 2)}",
        f"xp.maximum({x}, {y})",
        f"xp.where({x} > {y}, {x}, {z})",
        f"{x} - xp.{reduction}({x}, axis={axes}, keepdims=True)",
        f"xp.{reduction}({x}, axis={axes}, keepdims={keepdims})",
    ]
    others = [
        f"xp.astype({x}, xp.float64)",
        f"xp.mean(xp.stack([{x}, {x} + 1]), axis=0)",
        f"xp.argmax(xp.astype({x} > 1, xp.int8), axis={axis})",
        f"xp.cumulative_sum({x}, axis={axis})",
        f"{x}[{':, ' * axis}{start}:{random.randint(start, length) + 1}:{random.randint(1, 3)}]",
        f"{x}[{':, ' * axis}{start}]",
        f"{x}[{':, ' * axis}{random.sample(range(length), random.choice([length, start + 1]))}]",
        f"xp.permute_dims({x}, {tuple(random.sample(range(len(shape)), len(shape)))})",
        f"xp.expand_dims({x}, axis={axis})",
        f"xp.broadcast_to({x}, {(2, *shape)})",
        f"xp.flip({x}, axis={axis})",
        f"xp.roll({x}, 2, axis={axis})",
        f"xp.concat([{x}, rechunk({same_shape}, getattr({x}, 'chunksize', 0))], axis={axis})",
        f"rechunk({x}, {_chunks(random, shape)})",
        f"rechunk({x}, {_chunks(random, shape)})",
        f"xp.matmul({x}, xp.matrix_transpose({y}))",
        f"xp.matmul(xp.matrix_transpose({same_shape}), {x})",
        f"xp.ones_like({x}) + xp.zeros_like({y})",
        f"blocks({random.choice(['clobber', 'clobber', 'through_numpy'])}, {x})",
        f"blocks(clobber, {x}) + {x}",
        f"blocks(first_clobbered, {x}, {x})",
        f"blocks(first_clobbered, {x}, xp.astype({same_shape}, {x}.dtype))",
        f"overlap({x}, {axis})",
    ]
    return random.choice(random.choice([pointwise, others]))
