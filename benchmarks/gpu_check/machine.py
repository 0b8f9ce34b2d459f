"""What this machine is, and how fast its GPU reads memory."""

import importlib.metadata
import time

import torch

from benchmarks.gpu_check.options import Checks, Figures, Options
from ninelives.config.gpus import visible_gpus
from ninelives.config.memory import format_bytes
from ninelives.kernels import cuda


def checks(options: Options) -> Checks:
    return {"versions": _versions, "gpu": lambda: _gpu(options), "bandwidth": lambda: _bandwidth(options)}


def device_of(options: Options) -> torch.device:
    return cuda.select_device(0) if options.has_gpu else torch.device("cpu")


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _versions() -> Figures:
    wanted = ("torch", "triton", "fla-core", "flashinfer-python", "transformers")
    found = {one.name: one.version for one in importlib.metadata.distributions()}
    return {name: found.get(name, "none") for name in wanted} | {"cuda": torch.version.cuda or "none"}


def _gpu(options: Options) -> Figures:
    device = device_of(options)
    if device.type != "cuda":
        return {"name": "none; these figures are a CPU's"}
    free, total = cuda.free_and_total(0)
    return {
        "name": torch.cuda.get_device_name(device),
        "capability": cuda.capability(device) / 10,
        "driver": next(
            (one.driver for one in visible_gpus()), "not listed by nvidia-smi, so auto finds no GPU"
        ),
        "free": f"{format_bytes(free)} of {format_bytes(total)}",
    }


def _bandwidth(options: Options) -> Figures:
    """The better of reading and of copying a buffer far larger than any cache."""
    device = device_of(options)
    source = torch.ones(1 << (28 if device.type == "cuda" else 22), device=device)
    target, best = torch.empty_like(source), 0.0
    for move, times in [(source.sum, 1), (lambda: target.copy_(source), 2)] * 3:
        began = now(device)
        for _ in range(10):
            move()
        best = max(best, 10 * times * source.nbytes / (now(device) - began))
    return {"gb_per_s": round(best / 1e9, 1)}
