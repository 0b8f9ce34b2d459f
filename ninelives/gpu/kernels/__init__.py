"""The kernel interface and its backends. A backend is imported only when it is chosen."""

import contextlib
import importlib
from typing import Any

from ninelives.errors import StartupError
from ninelives.gpu.kernels.interface import Kernels
from ninelives.specs.device import CUDA_BACKENDS, Backend
from ninelives.specs.model import Dtype


def warm_up(backend: Backend) -> None:
    """Do the slow part of opening a backend. It creates no CUDA context, so a spare holds no device memory.

    What fails here is left for the self-check, which may choose another backend.
    """
    with contextlib.suppress(ImportError, OSError, StartupError):
        if backend in CUDA_BACKENDS:
            importlib.import_module("ninelives.gpu.kernels.triton.backend")
        else:
            open_kernels(backend)


def open_kernels(backend: Backend, dtype: Dtype = "float32", device_index: int = 0) -> Kernels[Any]:
    """Make a backend ready to run, with activations no narrower than `dtype`. Raises StartupError."""
    if backend in CUDA_BACKENDS:
        from ninelives.gpu.kernels.card import open_card

        return open_card(backend, dtype, device_index)
    if backend == "cpu":
        from ninelives.gpu.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype)
    from ninelives.gpu.kernels.reference import ReferenceKernels

    return ReferenceKernels()
