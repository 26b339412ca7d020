"""Random programs on chunks, as lines of NumPy code.

A program is grown by running each new line on NumPy, and so is valid unless NumPy raises. Only
correctly rounded operations feed later lines, because a comparison or a cast would magnify a
difference in the last place. The others end a chain, and are compared with a tolerance.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np

from tests.array_api.compare import NUMPY_DTYPES, edge_values

EXACT_UNARY = (
    "negative absolute sign square floor ceil trunc rint isnan isinf isfinite logical_not invert "
    "conjugate real imag copy ravel nan_to_num zeros_like"
)
EXACT_BINARY = (
    "add subtract multiply true_divide floor_divide remainder fmod maximum minimum fmax fmin equal "
    "not_equal less less_equal greater greater_equal logical_and logical_or logical_xor "
    "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
)
EXACT_REDUCTIONS = "max min nanmax nanmin any all count_nonzero argmax argmin"
TOTALS = "sum nansum prod cumsum"
ROUNDED_UNARY = "sqrt exp log log1p expm1 sin cos tanh arctan cbrt deg2rad"
ROUNDED_BINARY = "hypot arctan2 power"
AVERAGES = "mean nanmean var nanstd median"
OPERATORS = ["+", "-", "*", "/", "//", "%", "&", "|", "^", "<", "==", ">="]
SCALARS = "0 1 -1 2 3 7 127 -128 255 2**31 2**63-1 2**64-1 True 0.5 -2.5 3.0 1e30 np.nan np.inf"
TYPED_SCALARS = "np.float32(1.5) np.int8(-3) np.uint8(200) np.int64(5) np.float64(0.1) np.uint64(3)"
# The product and the quotient of complex numbers are not correctly rounded.
NOT_FOR_COMPLEX = ("multiply", "divide", "square", "absolute", "sign", " * ", " / ", "*=", "/=")
# These may give either of 0.0 and -0.0, so adding zero settles the sign.
ANY_ZERO = ("max", "min", "sort", "clip")


@dataclass
class Program:
    inputs: dict
    lines: list = field(default_factory=list)
    # For the results that are not exact: the size of the numbers that they were rounded from.
    scales: dict = field(default_factory=dict)
    error: type | None = None  # what the last line raises

    def _repr_pretty_(self, printer, cycle):
        printer.text(repr(self))

    def __repr__(self):
        given = (
            f"{n} = np.array({x.tolist()}, '{x.dtype}').reshape({x.shape})"
            for n, x in self.inputs.items()
        )
        return "\n".join(["", *given, *self.lines])

    def start(self, asarray):
        return {"np": np} | {name: asarray(x.copy()) for name, x in self.inputs.items()}


def execute(line, names):
    with warnings.catch_warnings(action="ignore"):
        exec(line, names)


def random_values(random, dtype, shape):
    rng = np.random.default_rng(random.getrandbits(32))
    values = rng.integers(0 if dtype[0] in "ub" else -9, 10, shape)
    values = np.asarray(values % 2 if dtype == "bool" else values / (4 if "float" in dtype else 1))
    edges = rng.random(shape) < random.choice([0, 0.1, 0.6])
    return np.where(edges, rng.choice(edge_values(dtype), shape), values.astype(dtype))


def random_program(random):
    lengths = [random.choice([0, 1, 1, 2, 3, 3, 4, 5, 5, 17, 17, 35]) for _ in range(3)]
    if random.random() < 0.7:
        lengths = [n or 4 for n in lengths]
    inputs = {}
    for name in "abc"[: random.randint(1, 3)]:
        kept = lengths[random.choice([0, 0, 1, 1, 2, 3]) :]
        shape = tuple(1 if random.random() < 0.15 else n for n in kept)
        dtype = random.choice([*NUMPY_DTYPES, "float32", "float32", "float64", "int64"])
        inputs[name] = random_values(random, dtype, shape)
    writer = _Writer(random, Program(inputs))
    for _ in range(random.randint(2, 16)):
        if writer.program.error is None:
            writer.add_line()
    return writer.program


class _Writer:
    def __init__(self, random, program):
        self.random, self.program = random, program
        self.names = program.start(np.asarray)
        self.usable = list(program.inputs)

    def add_line(self):
        self.used, self.scale = [], None
        name = f"v{len(self.program.lines)}"
        kinds = [self.pointwise] * 5 + [self.view, self.write] * 3
        kind = self.random.choice(
            [*kinds, self.reduction, self.reduction, self.moved, self.rounded]
        )
        line = kind()
        if line is None or self.is_undefined(line):
            return
        if any(word in line for word in ANY_ZERO) and "f" in self.kinds_used():
            line += " + 0"
        line = line if kind == self.write else f"{name} = {line}"
        try:
            execute(line, self.names)
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            # A line may be wrong in both dtype and shape, and then either error is right.
            shapes = {self.names[each].shape for each in self.used}
            if self.random.random() > 0.05 or (isinstance(error, TypeError) and len(shapes) > 1):
                return
            self.program.error = next(c for c in type(error).__mro__ if c.__module__ == "builtins")
        self.program.lines.append(line)
        if self.scale is not None:
            self.program.scales[name] = self.scale
        elif np.size(self.names.get(name, ())) < 50_000 and name in self.names:
            self.usable.append(name)

    def is_undefined(self, line):
        if "logical_" in line and "2**64" in line:  # NumPy overflows, where we take its truth
            return True
        return "c" in self.kinds_used() and any(word in line for word in NOT_FOR_COMPLEX)

    def kinds_used(self):
        return {self.names[name].dtype.kind for name in self.used}

    def pick(self, words):
        return self.random.choice(words.split())

    def array(self):
        self.used.append(self.random.choice(self.usable + self.usable[-2:]))
        return self.used[-1], self.names[self.used[-1]]

    def operand(self):
        if self.random.random() < 0.65:
            return self.array()[0]
        return f"({self.pick(f'{SCALARS} {TYPED_SCALARS}')})"

    def axis(self, x):
        return self.random.randrange(-x.ndim, x.ndim) if x.ndim else None

    def axes(self, x):
        several = tuple(self.random.sample(range(x.ndim), self.random.randint(0, x.ndim)))
        return self.random.choice([None, several, self.axis(x), self.axis(x)])

    def key(self, x):
        items = []
        for n in x.shape[: self.random.randint(0, x.ndim)]:
            start, stop = (self.random.choice(["", self.random.randint(-n, n)]) for _ in "12")
            sliced = f"{start}:{stop}:{self.pick('1 1 2 -1 -2')}"
            single = str(self.random.randrange(-n, n)) if n else ":"
            items.append(self.random.choice([sliced, sliced, single, ":", "None, :"]))
        return ", ".join(items + ["..."] * (not items or self.random.random() < 0.3))

    def fancy_key(self, name, x):
        if not x.size or not x.ndim or self.random.random() < 0.5:
            return f"{name} > {self.pick('0 1 -1')}"
        axis = self.random.randrange(x.ndim)
        return ":, " * axis + str([self.random.randrange(x.shape[axis]) for _ in range(3)])

    def pointwise(self):
        name, x = self.array()
        match self.random.randrange(8):
            case 0:
                function = self.pick(EXACT_UNARY)
                # These give views or copies according to a layout that only NumPy keeps.
                suffix = ".copy()" if function in ("ravel", "imag") else ""
                return f"np.{function}({name}){suffix}"
            case 1 | 2:
                return f"np.{self.pick(EXACT_BINARY)}({name}, {self.operand()})"
            case 3 | 4:
                return f"{name} {self.random.choice(OPERATORS)} {self.operand()}"
            case 5:
                return f"{self.operand()} {self.random.choice(OPERATORS)} {name}"
            case 6:
                other = self.pick("0 1 True") if self.random.random() < 0.3 else self.array()[0]
                return f"np.where({self.array()[0]} != 0, {name}, {other})"
        dtype = self.random.choice(NUMPY_DTYPES)
        return f"{name}.astype('{dtype}')" if _casts_portably(x, dtype) else None

    def view(self):
        name, x = self.array()
        order = tuple(self.random.sample(range(x.ndim), x.ndim))
        if not isinstance(x, np.ndarray):
            return None
        return self.random.choice(
            [
                f"{name}[{self.key(x)}]",
                f"{name}[{self.key(x)}]",
                f"{name}.transpose({order})",
                f"np.flip({name}, {self.axis(x)})",
                f"np.squeeze({name})",
                f"np.broadcast_to({name}, {(2, *x.shape)})" if x.ndim < 4 else f"{name}.T",
                f"{name}.reshape({x.shape[::-1]})" + ("" if name in "abc" else ".copy()"),
            ]
        )

    def moved(self):
        name, x = self.array()
        return self.random.choice(
            [
                f"{name}[{self.fancy_key(name, x)}]",
                f"np.concatenate([{name}, {self.array()[0]}], {self.axis(x)})",
                f"np.stack([{name}, {name}], {self.axis(x) or 0})",
                f"np.roll({name}, 2, {self.axis(x)})",
                f"np.sort({name}, {self.axis(x)})",
                f"np.pad({name}, 1, '{self.pick('constant edge wrap')}')",
                f"np.clip({name}, {self.pick('0 1 None')}, {self.pick('1 5')})",
            ]
        )

    def write(self):
        name, x = self.array()
        if not isinstance(x, np.ndarray):
            return None
        if not x.flags.writeable:
            return f"{name}[...] = 1"
        other, y = self.array()
        if not _casts_portably(y, x.dtype) or self.random.random() < 0.3:
            other = self.pick("0 1 7 True 2.5")
        function = self.pick("add subtract less")
        key, operator = self.key(x), self.pick("+ - * / // % & |")
        return self.random.choice(
            [
                f"{name}[{key}] = {other}",
                f"{name}[{key}] = {name}[{self.key(x)}].copy()",
                f"{name}[{self.fancy_key(name, x)}] = {self.pick('0 1 7')}",
                f"{name} {operator}= {other}",
                f"{name}[{key}] {operator}= {self.pick('1 3 True')}",
                f"np.{function}({name}, {other}, out={name}, where={name} != 1)",
                f"np.asarray({name})[{key}] = 3",
            ]
        )

    def reduction(self):
        name, x = self.array()
        function = self.pick(f"{EXACT_REDUCTIONS} {TOTALS} {TOTALS} {AVERAGES}")
        axis = self.axis(x) if function.startswith(("arg", "cum")) else self.axes(x)
        if function in AVERAGES.split() or (function in TOTALS.split() and x.dtype.kind in "fc"):
            finite = np.abs(x[np.isfinite(x)].astype(complex))
            # The order of the terms decides whether a total overflows on the way.
            if function == "prod" or x.dtype == "float16" or finite.max(initial=0) > 1e15:
                return None
            power = 2 if function == "var" else 1
            self.scale = finite.sum() if "sum" in function else finite.max(initial=0) ** power
        keepdims = "" if function == "cumsum" else f", keepdims={self.random.random() < 0.5}"
        return f"np.{function}({name}, axis={axis}{keepdims})"

    def rounded(self):
        name, x = self.array()
        other, y = self.array()
        if "c" in (x.dtype.kind, y.dtype.kind):
            return None
        self.scale = 0
        if self.random.random() < 0.7:
            return f"np.{self.pick(ROUNDED_UNARY)}({name})"
        return f"np.{self.pick(ROUNDED_BINARY)}({name}, {self.random.choice([other, 2, 3])})"


def _casts_portably(x, dtype):
    """What a float beyond an integer dtype's range becomes depends on the processor."""
    if x.dtype.kind not in "fc" or np.dtype(dtype).kind not in "iu":
        return x.dtype.kind != "c" or np.dtype(dtype).kind == "c"
    return x.dtype.kind == "f" and bool(np.all((x >= 0) & (x < 100)))
