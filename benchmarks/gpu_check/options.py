"""What every stage is told."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

KERNEL_STAGES = ("kernels-1", "kernels-2", "kernels-3", "kernels-4")

Figures = dict[str, Any]
Checks = dict[str, Callable[[], Figures | None]]  # each raises if it fails


class Skipped(Exception):
    """This machine cannot run the check."""


class Options(msgspec.Struct, frozen=True):
    folder: str  # for the report, the logs and the models' files
    kernels: str = "triton"
    is_tiny: bool = False  # small stand-ins for the real models, to try this command itself on a CPU
    tuning_s: float = 120.0  # a timed model's limit; the server's own default would not fit a stage

    @property
    def has_gpu(self) -> bool:
        from ninelives.specs.device import is_on_cuda

        return is_on_cuda(self.kernels)

    def place(self, name: str) -> Path:
        path = Path(self.folder, "files", name.replace(" ", "-"))
        path.mkdir(parents=True, exist_ok=True)
        return path


def require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)
