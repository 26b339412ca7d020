"""The arguments that torchcubed adds to `cubed.Spec`, as people type them."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torchcubed._task import CompileOption
from torchcubed.devices.names import parse_devices

_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_SIZE = re.compile(r"(?P<number>\d[\d_]*\.?\d*(e\+?\d+)?|\.\d+)(?P<prefix>[kmgtp]i?)?b?")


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
        unlimited = _word(allowed_device_mem) in ("none", "null", "auto", "")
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
    """None for a Spec that does not ask for torchcubed."""
    return getattr(spec, "_torchcubed", None)


def names_torchcubed(array_namespace: Any) -> bool:
    name = _word(getattr(array_namespace, "__name__", array_namespace))
    if name not in ("torchcubed", "numpy"):
        raise ValueError(
            f"array_namespace={array_namespace!r} is not supported: use torchcubed or numpy, "
            "as the module or its name"
        )
    return name == "torchcubed"


def parse_bytes(option: str, size: Any) -> int:
    if isinstance(size, Real) and not isinstance(size, bool) and 0 <= float(size) < float("inf"):
        return int(size)  # type: ignore[call-overload]
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(_word(size).replace(" ", ""))):
        raise ValueError(
            f"{option}={size!r} is not a size: use a number of bytes, or text such as '500MB' "
            "or '4 GiB'"
        )
    prefix = match["prefix"] or ""
    power = "kmgtp".index(prefix[0]) + 1 if prefix else 0
    return int(float(match["number"]) * (1024 if prefix.endswith("i") else 1000) ** power)


def _truth(option: str, value: Any, choices: str) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError(f"{option}={value!r} is not understood: use {choices}")
    return _TRUTH[_word(value)]


def _word(value: Any) -> str:
    return str(value).strip().lower()
