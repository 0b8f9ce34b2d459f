"""On a child's path, this gives it a CUDA driver that shows the GPUs in SHOWN_GPUS, as nvidia-smi's lines."""

import ctypes
import os

from cuda.bindings.driver import CUdevice_attribute

GPUS = [line.split(", ") for line in os.environ["SHOWN_GPUS"].splitlines()]
ATTRIBUTES = (
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
)


def answer(target, value):
    getattr(target, "contents", target).value = value
    return 0


class Driver:
    def __init__(self, path):
        self.cuInit = lambda flags: 0 if GPUS else 100
        self.cuDeviceGetCount = lambda count: answer(count, len(GPUS))
        self.cuDeviceGet = answer
        self.cuDeviceGetName = lambda name, size, device: answer(name, GPUS[device.value][4].encode())
        self.cuDeviceTotalMem_v2 = lambda size, device: answer(size, int(GPUS[device.value][2]) << 20)
        self.cuDeviceGetAttribute = lambda value, which, device: answer(
            value, int(GPUS[device.value][1].split(".")[ATTRIBUTES.index(which)])
        )


ctypes.CDLL = Driver
