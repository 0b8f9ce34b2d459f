"""The inputs that the checks share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.interface import DeltaWeights, Floats, Kernels
from ninelives.specs.model import RecurrentSpec
from ninelives.specs.worker import WorkerSpec

Results = Iterator[NDArray[Any]]

Case = Callable[[Kernels[Any], WorkerSpec], Results]

ROWS = 19


def noise(*shape: int, seed: int = 0, spread: float = 1.0) -> Floats:
    """Return normal values that bfloat16 holds exactly, so that both sides start from the same inputs."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    values *= spread
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def gains(*shape: int) -> Floats:
    return noise(*shape, spread=0.25) + np.float32(1)


def delta_weights(kernels: Kernels[Any], shape: RecurrentSpec) -> DeltaWeights[Any]:
    """The state decays slowly, so that a wrong one shows, and the norm does not blow up a tiny result."""
    return DeltaWeights(
        taps=kernels.upload(noise(shape.taps, shape.channels, spread=0.5)),
        decay=kernels.upload(abs(noise(2, shape.value_heads, spread=0.06))),
        gain=kernels.upload(gains(1, shape.value_dim)),
        eps=1e-3,
    )
