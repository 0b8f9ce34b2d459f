"""The kernel interface and its backends. A backend is imported only when it is chosen."""

from typing import Any

from ninelives.gpu.kernels.interface import Kernels
from ninelives.specs.device import Backend
from ninelives.specs.model import Dtype


def open_kernels(backend: Backend, dtype: Dtype = "float32") -> Kernels[Any]:
    """Make a backend ready to run, with activations no narrower than `dtype`.

    The first call in a process does the slow part.
    """
    if backend == "cpu":
        from ninelives.gpu.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype)
    from ninelives.gpu.kernels.reference import ReferenceKernels

    return ReferenceKernels()
