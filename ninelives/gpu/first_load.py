"""What the first worker of a version of the weights loaded. Every later one must have loaded the same."""

import math

from ninelives.messages.workers import Loaded, WorkerLost
from ninelives.specs.device import CUDA_BACKENDS
from ninelives.specs.worker import WorkerSpec

CANARY_TOLERANCE = 0.05
GPU_CANARY_TOLERANCE = 0.5  # a GPU may sum in another order at each start; bf16 logits step by 0.125


class FirstLoad:
    def __init__(self, spec: WorkerSpec) -> None:
        self._folder = spec.folder
        self._tolerance = GPU_CANARY_TOLERANCE if spec.kernels in CUDA_BACKENDS else CANARY_TOLERANCE
        self._first: Loaded | None = None

    @property
    def is_known(self) -> bool:
        return self._first is not None

    def check(self, loaded: Loaded) -> WorkerLost | None:
        """Say what is wrong with a worker, if anything. The first that passes is remembered."""
        first = self._first or loaded
        for name, value in loaded.fingerprints.items():
            if first.fingerprints.get(name) != value:
                detail = (
                    f"The weights in {self._folder} have changed since they were first loaded: {name} "
                    "differs; put them back, or serve the new ones with update_weights."
                )
                return WorkerLost("worker crashed", detail, is_startup_error=True)
        if not all(map(math.isfinite, loaded.canary)):
            detail = "The model's output is not finite; check its weights."
            return WorkerLost("worker crashed", detail, is_startup_error=True)
        if (
            len(first.canary) != len(loaded.canary)
            or math.dist(first.canary, loaded.canary) > self._tolerance
        ):
            return WorkerLost("worker crashed", "its answer to the canary is not the first worker's")
        self._first = first
        return None
