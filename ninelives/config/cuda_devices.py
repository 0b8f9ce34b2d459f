"""`python -m ninelives.config.cuda_devices`: prints the GPUs that CUDA shows, in its order, as JSON.

It is a process of its own, so that the host never initialises CUDA. It creates no context.
"""

import ctypes
import json

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_NAME_BYTES = 256


def list_devices() -> list[tuple[str, int, int]]:
    """Return the name, the compute capability and the bytes of each. Raises OSError."""
    driver = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    found = []

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            raise OSError(f"{function} failed with {status}")

    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.pointer(count))
    for ordinal in range(count.value):
        device = ctypes.c_int()
        major = ctypes.c_int()
        minor = ctypes.c_int()
        name, size = ctypes.create_string_buffer(_NAME_BYTES), ctypes.c_size_t()
        call("cuDeviceGet", ctypes.pointer(device), ordinal)
        call("cuDeviceGetName", name, _NAME_BYTES, device)
        call("cuDeviceGetAttribute", ctypes.pointer(major), _CAPABILITY_MAJOR, device)
        call("cuDeviceGetAttribute", ctypes.pointer(minor), _CAPABILITY_MINOR, device)
        call("cuDeviceTotalMem_v2", ctypes.pointer(size), device)
        found.append((name.value.decode(errors="replace"), 10 * major.value + minor.value, size.value))
    return found


if __name__ == "__main__":
    print(json.dumps(list_devices()))
