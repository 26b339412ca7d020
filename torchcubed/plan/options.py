"""The arguments that torchcubed adds to `cubed.Spec`, as people type them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

from torchcubed._task import CompileOption
from torchcubed.devices.names import parse_devices

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_SIZE = re.compile(r"(?P<number>\d[\d_]*\.?\d*(e\+?\d+)?|\.\d+)(?P<prefix>[kmgtp]i?)?b?")
_SWITCHES = ("compute_arrays_in_parallel", "use_backups")
_LEAST_COUNTS = {"batch_size": 1, "max_tasks_per_child": 1, "max_workers": 1, "retries": 0}
_UNSET = ("none", "null", "")


@dataclass(frozen=True)
class Options:
    device: tuple[str, ...] = ("auto",)
    compile: CompileOption = "auto"
    allowed_device_mem: int | None = None
    debug: bool = False

    @classmethod
    def parse(
        cls,
        device: Any = None,
        compile: Any = None,
        allowed_device_mem: Any = None,
        debug: Any = None,
    ) -> "Options":
        unlimited = is_automatic(allowed_device_mem)
        limit = None if unlimited else parse_bytes("allowed_device_mem", allowed_device_mem)
        if limit == 0:
            raise ValueError("allowed_device_mem must be above zero, or None to ask the device")
        automatic = compile is None or _word(compile) == "auto"
        return cls(
            parse_devices("auto" if device is None else device),
            "auto" if automatic else _truth("compile", compile, "'auto', True or False"),
            limit,
            debug is not None and _truth("debug", debug, "True or False"),
        )

    def __str__(self) -> str:
        return (
            f"array_namespace=torchcubed, device={','.join(self.device)}, compile={self.compile}, "
            f"allowed_device_mem={self.allowed_device_mem}, debug={self.debug}"
        )


def options_of(spec: Any) -> Options | None:
    """A Spec's options, or None if it does not ask for torchcubed."""
    return getattr(spec, "_torchcubed", None)


def names_torchcubed(array_namespace: Any) -> bool:
    name = _word(getattr(array_namespace, "__name__", array_namespace))
    if name not in ("torchcubed", "numpy"):
        raise ValueError(
            f"array_namespace={array_namespace!r} is not supported: use torchcubed or numpy, "
            "as the module or its name"
        )
    return name == "torchcubed"


def is_automatic(size: Any) -> bool:
    """Whether a size is left for torchcubed to choose."""
    return _word(size) in (*_UNSET, "auto")


def parse_bytes(option: str, size: Any) -> int:
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= float(size) < float("inf"):
        return int(size)  # type: ignore[call-overload]
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(_word(size).replace(" ", ""))):
        raise ValueError(
            f"Invalid value: {option}={size!r} is not a size: use a number of bytes, or text such "
            "as '500MB' or '4 GiB'"
        )
    prefix = match["prefix"] or ""
    power = "kmgtp".index(prefix[0]) + 1 if prefix else 0
    return int(
        Fraction(match["number"].replace("_", ""))
        * (1024 if prefix.endswith("i") else 1000) ** power
    )


def parse_executor_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The environment gives `false` as text, which Cubed would take for true."""
    parsed = dict(options)
    for name, value in options.items():
        if (name in _SWITCHES or name in _LEAST_COUNTS) and _word(value) in _UNSET:
            parsed[name] = None
        elif name in _SWITCHES:
            parsed[name] = _truth(name, value, "True or False")
        elif name in _LEAST_COUNTS:
            parsed[name] = _count(name, value, _LEAST_COUNTS[name])
        elif name == "use_processes" and isinstance(value, str):
            parsed[name] = _TRUTH.get(_word(value), _word(value))
    return parsed


def _count(option: str, value: Any, least: int) -> int:
    digits = _word(value).removesuffix(".0")
    if not digits.isdecimal() or int(digits) < least:
        raise ValueError(f"{option}={value!r} is not understood: use a whole number from {least}")
    return int(digits)


def _truth(option: str, value: Any, choices: str) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError(f"{option}={value!r} is not understood: use {choices}")
    return _TRUTH[_word(value)]


def _word(value: Any) -> str:
    return str(value).strip().lower()
