"""Turns named tensors into a backend's operations, and reports the progress."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from ninelives.gpu.kernels.interface import Kernels, Linear, T
from ninelives.gpu.weights.checkpoint import Checkpoint
from ninelives.gpu.weights.stored import Stored


class Loader(Generic[T]):
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[T], on_progress: Callable[[int, int], None]
    ) -> None:
        self.kernels = kernels
        self._checkpoint = checkpoint
        self._on_progress = on_progress
        self._done_bytes = 0
        self._total_bytes = checkpoint.left_bytes

    def linear(self, widths: Mapping[str, int], depth: int, *, bias: bool = False) -> Linear[T]:
        """Load one projection whose output is that of the named modules, side by side."""
        weights = [self._checkpoint.take(f"{name}.weight", width, depth) for name, width in widths.items()]
        biases = [self._checkpoint.take(f"{name}.bias", width) for name, width in widths.items() if bias]
        linear = self.kernels.linear(weights, biases)
        self._report(weights + biases)
        return linear

    def swiglu(self, gate: str, up: str, width: int, depth: int, *, bias: bool) -> Callable[[T], T]:
        weights = [self._checkpoint.take(f"{name}.weight", width, depth) for name in (gate, up)]
        biases = [self._checkpoint.take(f"{name}.bias", width) for name in (gate, up) if bias]
        swiglu = self.kernels.swiglu(weights, biases)
        self._report(weights + biases)
        return swiglu

    def rms_norm(self, name: str, width: int, eps: float) -> Callable[[T], T]:
        weight = self._checkpoint.take(f"{name}.weight", width)
        norm = self.kernels.rms_norm(weight.widened(), eps)
        self._report([weight])
        return norm

    def _report(self, loaded: Sequence[Stored]) -> None:
        self._done_bytes += sum(stored.size_bytes for stored in loaded)
        self._on_progress(self._done_bytes, self._total_bytes)
