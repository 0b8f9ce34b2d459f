"""Rotary embeddings, plain or stretched for a longer context."""

import math
from collections.abc import Callable, Sequence
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import ForwardBatch, RopeAxes
from ninelives.kernels.interface import Floats, Kernels, T
from ninelives.specs.model import RopeSpec
from ninelives.specs.rounding import round_up

_BLOCK = 256


class Rope(Generic[T]):
    """Rotates q and k by a table on the device. That is filled in fixed blocks, as rows first reach them."""

    def __init__(
        self, kernels: Kernels[T], rope: RopeSpec, rotary_dim: int, max_length: int, axes: Sequence[int] = ()
    ) -> None:
        """`axes` are `VisionSpec.rope_axes`."""
        self.rotary_dim = rotary_dim
        self._kernels = kernels
        self._frequencies = frequencies(rope, rotary_dim)
        self._gain = rope.attention_factor if rope.rope_type == "yarn" else 1.0
        self._table = kernels.zeros((round_up(max_length, _BLOCK), rotary_dim), np.float32)
        self._filled = 0
        self._axes = kernels.send(np.array(axes, np.int32)) if axes else None

    def of_heads(self, heads: int, head_dim: int) -> Callable[[T, ForwardBatch], T]:
        """Return the rotation of each row's first heads."""

        def rotate(qkv: T, batch: ForwardBatch) -> T:
            axes = None if batch.rope_offsets is None else RopeAxes(batch.rope_offsets, self._axes)
            return self._kernels.rope(qkv, batch.positions, self._table, heads, head_dim, axes)

        return rotate

    def extend_to(self, length: int) -> None:
        while self._filled < length:
            positions = np.arange(self._filled, self._filled + _BLOCK, dtype=np.float32)
            self._kernels.write(self._table[self._filled :], self.rows_for(positions).astype(np.float32))
            self._filled += _BLOCK

    def rows_for(self, positions: Floats) -> NDArray[np.float64]:
        # Models are trained on angles rounded to fp32, which is a visible error at far positions.
        angles = np.outer(positions, self._frequencies).astype(float)
        return np.hstack([self._gain * np.cos(angles), self._gain * np.sin(angles)])


def frequencies(rope: RopeSpec, rotary_dim: int) -> Floats:
    """Radians per position for each pair of a head: a blend of the plain rate and one `factor` slower."""
    exponents = np.arange(0, rotary_dim, 2, dtype=np.float32) / np.float32(rotary_dim)
    plain = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    slowed = _slowed_share(rope, plain.astype(np.float64))
    return (plain * (1 - slowed + slowed / rope.factor)).astype(np.float32)


def _slowed_share(rope: RopeSpec, plain: NDArray[np.float64]) -> NDArray[np.float64]:
    context = rope.original_max_position_embeddings
    match rope.rope_type:
        case "default":
            return np.zeros_like(plain)
        case "linear":
            return np.ones_like(plain)
        case "llama3":
            turns = context * plain / math.tau
            band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-12)
            return np.clip((rope.high_freq_factor - turns) / band, 0, 1)
        case "yarn":
            # The ramp runs between the pairs that turn beta_fast and beta_slow times in the old context.
            low, high = (
                len(plain) * math.log(context / (math.tau * beta), rope.rope_theta)
                for beta in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, 2 * len(plain) - 1)
            return np.clip((np.arange(len(plain), dtype=np.float64) - low) / (high - low or 0.001), 0, 1)
