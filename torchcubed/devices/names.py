"""From what people type for a device to the devices that this process has."""

import re
from typing import Any

import torch

from torchcubed.devices.driver import CPU
from torchcubed.devices.registry import driver
from torchcubed.devices.torch_internals import plugin_device_type

_SYNONYMS = {"gpu": "cuda", "tpu": "xla"}
_NAME = re.compile(r"(?P<type>[a-z_][a-z_0-9]*)(?::(?P<index>\d+))?")
_CHOICES = "'auto', 'cpu', 'cuda', 'cuda:1', 'mps', 'xla', a torch.device, or a list of them"


class Device(str):
    """The name of a device, or of several joined by commas. It equals the same `torch.device`."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, str(other) if isinstance(other, torch.device) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def type(self) -> str:
        return self.split(",")[0].split(":")[0]


def parse_devices(value: Any) -> tuple[str, ...]:
    """Spell `value` in the standard way, without asking whether the devices are there."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not parts or not all(isinstance(part, str | torch.device) for part in parts):
        raise ValueError(f"device={value!r} names no device: use {_CHOICES}")
    names = []
    for word in ",".join(map(str, parts)).lower().split(","):
        match = _NAME.fullmatch(re.sub(r"\s*:\s*", ":", word.strip(" \t\r\n[]'\"")))
        kind = _SYNONYMS.get(match["type"], match["type"]) if match else ""
        if not match or not (kind == "auto" or _is_device_type(kind)):
            raise ValueError(
                f"device={value!r} names no type of device that torch knows: use {_CHOICES}. "
                f"Present here: {_present()}"
            )
        index = match["index"] and int(match["index"])
        names.append(kind if index is None or (kind, index) == ("cpu", 0) else f"{kind}:{index}")
    if names != ["auto"] and any(name.startswith("auto") for name in names):
        raise ValueError(f"device={value!r}: 'auto' stands alone, with no index or other device")
    return tuple(dict.fromkeys(names))


def resolve_devices(names: tuple[str, ...]) -> tuple[torch.device, ...]:
    """The devices of this process that parsed names stand for."""
    if names == ("auto",):
        return driver("cuda").devices() or driver("xla").accelerators() or (CPU,)
    found: list[torch.device] = []
    for name in names:
        kind = name.partition(":")[0]
        matches = [device for device in driver(kind).devices() if name in (kind, str(device))]
        if not matches:
            raise ValueError(
                f"device {name!r} is not available{driver(kind).absence_hint()}. "
                f"Present here: {_present(kind)}. Choose one of those, or device='auto'"
            )
        found += matches
    return tuple(dict.fromkeys(found))


def resolve_device(value: Any) -> torch.device:
    """The one device that `value` names, or the first if it names several."""
    return resolve_devices(parse_devices(value))[0]


def present_devices(*also: str) -> list[torch.device]:
    kinds = ("cpu", "cuda", "mps", plugin_device_type(), *also)
    return [device for kind in dict.fromkeys(kinds) for device in driver(kind).devices()]


def _present(*also: str) -> str:
    return ", ".join(map(str, present_devices(*also)))


def _is_device_type(kind: str) -> bool:
    try:
        torch.device(kind)
    except RuntimeError:
        return False
    return True
