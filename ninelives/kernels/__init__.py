"""The kernel interface and its backends. A backend is imported only when it is chosen."""

import contextlib
import importlib
from typing import Any

from ninelives.errors import StartupError
from ninelives.kernels.interface import Kernels
from ninelives.kernels.segments import HostMapper, Mapper
from ninelives.specs.device import CUDA_BACKENDS, Backend, DeviceSpec, is_on_cuda
from ninelives.specs.model import Dtype
from ninelives.specs.worker import WorkerSpec


def warm_up(backend: Backend) -> None:
    """Do the slow part of opening a backend. It creates no CUDA context, and so takes no device memory.

    What fails here is left for the self-check, which may choose another backend.
    """
    with contextlib.suppress(ImportError, OSError, StartupError):
        if backend in CUDA_BACKENDS:
            importlib.import_module("ninelives.kernels.triton.backend")
        else:
            open_kernels(backend)


def open_chosen(spec: WorkerSpec) -> Kernels[Any]:
    return open_kernels(spec.kernels, spec.dtype, spec.device_index, spec.device)


def open_mapper(spec: WorkerSpec) -> Mapper:
    """Return the mapper for the spec's device. Its backend must have been opened."""
    if not is_on_cuda(spec.kernels):
        return HostMapper()
    from ninelives.kernels.cuda import select_device
    from ninelives.kernels.cuda_segments import CudaMapper

    return CudaMapper(select_device(spec.device_index))


def open_kernels(
    backend: Backend, dtype: Dtype = "float32", device_index: int = 0, spec: DeviceSpec | None = None
) -> Kernels[Any]:
    """Make a backend ready to run, with activations no narrower than `dtype`. Raises StartupError."""
    if backend in CUDA_BACKENDS:
        from ninelives.kernels.cuda import open_gpu

        return open_gpu(backend, dtype, device_index, spec)
    if backend == "cpu":
        from ninelives.kernels.cpu.backend import CpuKernels

        return CpuKernels(dtype)
    from ninelives.kernels.reference import ReferenceKernels

    return ReferenceKernels()
