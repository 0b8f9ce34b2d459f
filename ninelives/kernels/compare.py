"""Tells a wrong result from one that was only rounded otherwise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import NinelivesError
from ninelives.specs.model import Dtype

# Of a row's size. That is several roundings of the dtype, and far less than any wrong index or scale does.
TOLERANCES: dict[Dtype, float] = {"float32": 2e-3, "float16": 1e-2, "bfloat16": 4e-2}
LONE_VALUE_FACTOR = 8  # how much further than its row's average one value may be off


class Disagreement(NinelivesError):
    pass


def require_close(ours: NDArray[Any], expected: NDArray[Any], dtype: Dtype) -> None:
    """Integers must be equal. Other rows must be close on average and in every value, and finite alike."""
    if ours.shape != expected.shape:
        raise Disagreement(f"its result has the shape {ours.shape} in place of {expected.shape}")
    if expected.dtype.kind != "f":
        if wrong := int((ours != expected).sum()):
            raise Disagreement(f"{wrong} of its {expected.size} answers are wrong")
        return
    is_finite = np.isfinite(expected).all(1)
    if (np.isfinite(ours).all(1) != is_finite).any():
        raise Disagreement("it is not finite in the same rows")
    if not is_finite.any():
        return
    wanted = expected[is_finite].astype(np.float64)
    errors = abs(ours[is_finite] - wanted)
    # A row that happens to be small was still summed from terms of the usual size.
    sizes = np.maximum(_rms(wanted), max(_rms(wanted).mean() / 2, 1e-30))
    worst = max((_rms(errors) / sizes).max(), (errors / (sizes + abs(wanted))).max() / LONE_VALUE_FACTOR)
    if worst > TOLERANCES[dtype]:
        raise Disagreement(
            f"it is off by {worst:.2g} of a row's size, and {dtype} allows {TOLERANCES[dtype]}"
        )


def _rms(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.sqrt(np.square(rows).mean(1, keepdims=True)))
