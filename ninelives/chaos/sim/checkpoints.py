"""Fake checkpoints: the folders that hold them, and the vaults that keep them once they are loaded."""

import asyncio
import signal
from collections.abc import Collection
from typing import Literal, NamedTuple

from ninelives.chaos.sim.device import WorkerDeath
from ninelives.config.update import Checked
from ninelives.errors import InvalidRequest, StartupError
from ninelives.gpu.vault import MemoryIds
from ninelives.specs.worker import WorkerSpec

Flaw = Literal["unreadable", "too large", "crashes", "hangs"]
CHECK_S = 0.01


class Checkpoint(NamedTuple):
    weights: int
    flaw: Flaw | None = None


class Checkpoints:
    """It is the host's `Checker` too. A fingerprint is the checkpoint's number."""

    def __init__(self, first_folder: str) -> None:
        self.folders = {first_folder: Checkpoint(0)}
        self.vaults: dict[int, int] = {}  # by their numbers among `MemoryIds`

    async def check(self, folder: str) -> Checked:
        found = self.folders.get(folder)
        await asyncio.sleep(CHECK_S)
        if found is None or found.flaw == "unreadable":
            raise InvalidRequest(f"{folder} cannot be read.")
        return Checked(folder, str(found.weights), {})

    async def confirm(self, checked: Checked) -> None:
        found = self.folders.get(checked.folder)
        if found is None or str(found.weights) != checked.fingerprint:
            raise InvalidRequest(f"{checked.folder} changed while it was read.")

    def load(self, spec: WorkerSpec, memory: MemoryIds) -> int:
        """As a worker does. Raises StartupError or WorkerDeath."""
        weights = self.vaults.get(memory.weights, self.vaults.get(memory.offloaded))
        if weights is None:
            weights, flaw = self.folders.get(spec.folder, Checkpoint(-1, "unreadable"))
            if flaw in ("crashes", "hangs"):
                raise WorkerDeath(signal.SIGSEGV if flaw == "crashes" else signal.SIGSTOP)
            if flaw:
                raise StartupError(f"The checkpoint is {flaw}.")
        if spec.device.outlives:
            self.vaults[memory.weights] = weights
            if spec.offloads:
                self.vaults.setdefault(memory.offloaded, weights)
        return weights

    def release(self, numbers: Collection[int]) -> None:
        self.vaults = {number: one for number, one in self.vaults.items() if number not in numbers}
