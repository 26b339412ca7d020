"""Run benchmarks, print their tables and save them. Fails on a wrong value or a missed target."""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import field, speed
from benchmarks.chunk_files import CODECS
from benchmarks.settings import Settings

_DEFAULT = ("field", "archives", "speed", "slicing", "scaling", "inference", "training", "latency")
_ALL = (*_DEFAULT, "scripts", "large", "cluster", "memory", "memory_families", "leaks", "gpu")


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    names = options.pop("benchmarks", None) or _DEFAULT
    if unknown := [name for name in names if name not in _ALL]:
        parser.error(f"no benchmark is called {unknown[0]!r}: choose from {', '.join(_ALL)}")
    settings = Settings(**options)
    if settings.scale <= 0 or settings.repeats < 1:
        parser.error("--scale and --repeats must be positive")
    passed = True
    for name in names:
        results = importlib.import_module(f"benchmarks.{name}").measure(settings)
        results.save(settings.folder / name)
        print(f"\n{results.markdown()}", flush=True)
        passed &= results.passed
    print(f"The results are in {settings.folder}. Its data folder can be deleted at any time.")
    return 0 if passed else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("benchmarks", nargs="*", help=f"of {', '.join(_ALL)}; by default up to {_DEFAULT[-1]}")
    add(
        "--workloads",
        nargs="+",
        help="names from the table of the chosen benchmark",
    )
    add("--packings", nargs="+", choices=("float32", "int16"), help="for field")
    runners = speed.RUNNERS | field.RUNNERS
    add("--runners", nargs="+", choices=runners, help="for field, archives and speed")
    add("--codecs", nargs="+", choices=CODECS, help="for speed, inference and training")
    add("--scale", type=float, help="about how many times the standard amount of data")
    add("--repeats", type=int, help=f"timed runs, of which the best counts ({Settings.repeats})")
    add(
        "--folder",
        type=lambda text: Path(text).resolve(),
        default="bench-output",
        help="for the results, and for the inputs, which later runs reuse (%(default)s)",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
