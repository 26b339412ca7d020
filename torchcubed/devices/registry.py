"""The driver of each type of device."""

from functools import cache

from torchcubed.devices.cpu import CpuDriver
from torchcubed.devices.driver import Driver

_DRIVERS: dict[str, type[Driver]] = {"cpu": CpuDriver}


@cache
def driver(device_type: str) -> Driver:
    return _DRIVERS.get(device_type, Driver)(device_type)
