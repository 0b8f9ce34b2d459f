"""The inputs that the checks share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.interface import Floats, Kernels
from ninelives.specs.worker import WorkerSpec

Results = Iterator[NDArray[Any]]

Case = Callable[[Kernels[Any], WorkerSpec], Results]

ROWS = 19


def noise(*shape: int, seed: int = 0, spread: float = 1.0) -> Floats:
    """Every dtype holds these values, so both sides start from the same."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    values *= spread
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
