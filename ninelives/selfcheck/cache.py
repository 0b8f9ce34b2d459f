"""Remembers on disk what has passed, under a key of the code, the machine and the shapes.

A failure is never kept, so a machine that was repaired is checked again at its next start.
"""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ninelives.config.gpus import visible_gpus
from ninelives.machine import cache_folder, write_cached
from ninelives.specs.device import CUDA_BACKENDS
from ninelives.specs.tuning import tuned_rows
from ninelives.specs.worker import WorkerSpec

_PACKAGE = Path(__file__).parent.parent
_CPU_SOURCES = (
    "selfcheck/*.py",
    "gpu/vault.py",
    "models/**/*.py",
    "weights/**/*.py",
    "kernels/*.py",
    "kernels/reference/*.py",
    "kernels/cpu/**/*.py",
)
_CUDA_SOURCES = ("kernels/triton/*.py", "kernels/flashinfer/*.py", "gpu/worker/**/*.py")
_PACKAGES = ("torch", "numpy", "numba", "llvmlite")
_CUDA_PACKAGES = ("triton", "fla-core", "flashinfer-python", "cuda-bindings")
_VARIABLES = (
    "NUMBA_CPU_NAME",
    "NUMBA_CPU_FEATURES",
    "TRITON_INTERPRET",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
)
_CPU_FIELDS = ("model name", "flags", "Features", "CPU part")
_SEAL_BYTES = hashlib.sha256().digest_size
_Kept = TypeVar("_Kept")


class ResultCache:
    def __init__(self, spec: WorkerSpec) -> None:
        is_cuda = spec.kernels in CUDA_BACKENDS
        versions = [_version(name) for name in _PACKAGES + _CUDA_PACKAGES * is_cuda]
        machine = (
            _processor(),
            visible_gpus()[:1] if is_cuda else (),
            list(map(os.environ.get, _VARIABLES)),
        )
        self._origin = hashlib.sha256(repr((versions, machine)).encode())
        for pattern in _CPU_SOURCES + _CUDA_SOURCES * is_cuda:
            for source in sorted(_PACKAGE.glob(pattern)):
                self._origin.update(hashlib.sha256(source.read_bytes()).digest())

    def kernels_key(self, spec: WorkerSpec) -> str:
        """The checks depend on neither the pools nor the step."""
        device = spec.device
        variants = (device.replaced, bool(device.graph_sizes), device.outlives, spec.logprobs_mode)
        return self._key((_shapes(spec), variants))

    def tuning_key(self, spec: WorkerSpec) -> str:
        return self._key((_shapes(spec), "tuning", tuned_rows(spec.max_step_tokens)))

    def machine_key(self, spec: WorkerSpec) -> str:
        """Return the key of the checks that depend on no model."""
        return self._key((spec.kernels, platform.release()))

    def steps_key(self, spec: WorkerSpec) -> str:
        device = replace(spec.device, tuning_limit_s=0.0)
        sizes = {"num_pages": 0, "num_slots": 0, "num_window_pages": min(spec.num_window_pages, 1)}
        return self._key(replace(spec, folder="", device=device, **sizes))

    def read(self, key: str, kind: type[_Kept]) -> _Kept | None:
        with contextlib.suppress(OSError, RuntimeError):
            sealed = _path(key).read_bytes()
            if sealed[:_SEAL_BYTES] == _seal(key, sealed[_SEAL_BYTES:]):
                return msgspec.json.decode(sealed[_SEAL_BYTES:], type=kind)
        return None

    def write(self, key: str, values: object) -> None:
        body = msgspec.json.encode(values)
        with contextlib.suppress(RuntimeError):  # the user has no home folder
            write_cached(_path(key), _seal(key, body) + body)

    def _key(self, subject: object) -> str:
        key = self._origin.copy()
        key.update(msgspec.json.encode(subject, order="deterministic"))
        return key.hexdigest()[:32]


def _shapes(spec: WorkerSpec) -> tuple[object, ...]:
    """All that decides which kernels a worker may have, and on what shapes."""
    device, model = spec.device, replace(spec.model, max_length=0)
    modes = (spec.kernels, device.is_deterministic, device.is_named and spec.kernels == "flashinfer")
    sizes = (spec.dtype, spec.page_size, spec.ranks, spec.expert_parallel)
    return modes, model, *sizes, bool(spec.speculation), spec.lora


def _path(key: str) -> Path:
    return cache_folder() / "selfcheck" / key


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _processor() -> list[str]:
    lines = [platform.system(), platform.machine()]
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        for line in iter(lambda: file.readline().strip(), ""):  # the first processor's
            lines += [line] if line.startswith(_CPU_FIELDS) else []
    return lines
