"""The driver of each type of device."""

from functools import cache

from torchcubed.devices.cpu import CpuDriver
from torchcubed.devices.cuda import CudaDriver
from torchcubed.devices.driver import Driver
from torchcubed.devices.mps import MpsDriver
from torchcubed.devices.xla import XlaDriver

_DRIVERS: dict[str, type[Driver]] = {
    "cpu": CpuDriver,
    "cuda": CudaDriver,
    "mps": MpsDriver,
    "xla": XlaDriver,
}


@cache
def driver(device_type: str) -> Driver:
    return _DRIVERS.get(device_type, Driver)(device_type)
