"""One version of the weights, and the workers that load it while they serve no core."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ninelives.gpu.first_load import FirstLoad
from ninelives.gpu.supervisor import WorkerSupervisor
from ninelives.gpu.vault import MemoryIds
from ninelives.messages.base import Message
from ninelives.messages.weights import WeightVersion
from ninelives.messages.workers import WorkerLost, WorkerReady
from ninelives.specs.worker import WorkerSpec

MAX_TRIES = 2  # of one replica's worker, so that one stray kill does not fail an update


@dataclass
class Weights:
    """No worker, pool or vault ever holds two versions."""

    version: WeightVersion
    spec: WorkerSpec
    first_load: FirstLoad
    memory: MemoryIds
    is_on_device: bool = True


MakeSupervisor = Callable[[int, Weights, Callable[[Message], None], bool], WorkerSupervisor]
"""From a replica, its weights, the listener, and whether it is on trial."""


class Trial:
    """A worker for each replica, which must load and answer the canary. A failure here harms no request."""

    def __init__(self, make: MakeSupervisor, weights: Weights, replicas: Iterable[int]) -> None:
        self.failure = ""
        self.supervisors = {one: make(one, weights, partial(self._on_message, one), True) for one in replicas}
        self._tries = dict.fromkeys(self.supervisors, 1)
        self._ready: set[int] = set()
        self._is_closed = False
        for supervisor in self.supervisors.values():
            supervisor.start()

    @property
    def is_ready(self) -> bool:
        return self._ready >= self.supervisors.keys()

    def close(self) -> None:
        """End the workers that no core has taken out of `supervisors`."""
        self._is_closed = True
        for supervisor in self.supervisors.values():
            supervisor.close()

    def _on_message(self, replica: int, message: Message) -> None:
        if isinstance(message, WorkerReady):
            self._ready.add(replica)
        elif isinstance(message, WorkerLost) and not self._is_closed:
            self._ready.discard(replica)
            if message.is_startup_error:
                self.failure = message.detail
            elif self._tries[replica] == MAX_TRIES:
                self.failure = f"The worker that loaded them was lost {MAX_TRIES} times: {message.detail}."
            else:
                self._tries[replica] += 1
                self.supervisors[replica].start()


def without_cache(spec: WorkerSpec, weight_bytes: int, *, offloads: bool) -> WorkerSpec:
    """For a worker that only fills the vaults of weights. Its canary runs on the scratch pages."""
    if not spec.device.outlives:
        return spec
    return replace(
        spec,
        num_pages=min(spec.num_pages, 1),
        num_window_pages=min(spec.num_window_pages, 1),
        num_slots=min(spec.num_slots, 1),
        device=replace(spec.device, graph_sizes=(), planned_bytes=weight_bytes),
        offloads=offloads,
    )
