"""Breaks `cpu` kernels in every process that a test starts, the serving worker included."""

import ctypes
import os
import time
from pathlib import Path

from ninelives.errors import StartupError
from ninelives.kernels.cpu.backend import CpuKernels

VARIABLE = "PLANTED_KERNELS"


def refuse(*arguments):
    raise StartupError("this CPU lacks a feature.")


def starve(*arguments):
    raise RuntimeError("CUDA error: out of memory")


real_norm = CpuKernels.rms_norm
PLANTS = {
    "wrong norm": ("rms_norm", lambda self, weight, eps: real_norm(self, weight[::-1].copy(), eps)),
    "crashing rope": ("rope", lambda *arguments: ctypes.string_at(0)),
    "raising sampler": ("sample", lambda *arguments: 1 / 0),
    "hanging attention": ("kv_cache", lambda *arguments: time.sleep(3600)),
    "refusing backend": ("__init__", refuse),
    "full device": ("__init__", starve),
    "starving matmul": ("linear", lambda *arguments: bytearray(1 << 60)),
}


def plant(monkeypatch, folder: Path, *names: str) -> None:
    """Children get the host's module path, and Python imports `sitecustomize` from it."""
    (folder / "sitecustomize.py").write_text(f"import {__name__}; {__name__}.take_root()\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv(VARIABLE, ",".join(names))


def take_root() -> None:
    for name in filter(None, os.environ[VARIABLE].split(",")):
        setattr(CpuKernels, *PLANTS[name])
