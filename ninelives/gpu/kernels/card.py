"""Opens a backend on an NVIDIA card."""

import importlib.util
from typing import Any

import torch

from ninelives.config.backend import LEAST_CAPABILITY, is_interpreted
from ninelives.errors import StartupError
from ninelives.gpu.kernels.interface import Kernels
from ninelives.specs.device import Backend
from ninelives.specs.model import Dtype

_EXTRAS = {"triton": "cuda", "flashinfer": "flashinfer"}


def open_card(backend: Backend, dtype: Dtype, index: int) -> Kernels[Any]:
    for package in ("triton", backend):
        if not importlib.util.find_spec(package):
            raise StartupError(f"The package {package} is missing; install ninelives[{_EXTRAS[backend]}].")
    device = select_device(index)
    from ninelives.gpu.kernels.triton.backend import TritonKernels

    return TritonKernels(dtype, device)


def select_device(index: int) -> torch.device:
    """Make a card the current one, which creates its context. Triton's interpreter needs none."""
    if is_interpreted():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no card that its driver can run" if torch.version.cuda else "is built without CUDA"
        raise StartupError(f"torch {torch.__version__} {cause}; use --kernels cpu, or mend the installation.")
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"These settings need {index + 1} cards and CUDA sees {count}; "
            "lower --tensor-parallel-size or --data-parallel-size."
        )
    if (found := capability(torch.device("cuda", index))) < LEAST_CAPABILITY:
        raise StartupError(
            f"The card has compute capability {found / 10} and the kernels need {LEAST_CAPABILITY / 10}; "
            "use --kernels cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def capability(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
