"""The angles of rotary embeddings, plain or stretched for a longer context."""

import math

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Floats
from ninelives.specs.model import RopeSpec

_BLOCK = 256


class Angles:
    """A table of cosines and sines. It grows by fixed blocks, so no entry depends on who asked first."""

    def __init__(self, rope: RopeSpec, rotary_dim: int) -> None:
        self._frequencies = frequencies(rope, rotary_dim)
        self._gain = rope.attention_factor if rope.rope_type == "yarn" else 1.0
        self._table = np.empty((2, 0, rotary_dim // 2), np.float32)
        self._filled = 0

    def at(self, positions: Ids) -> tuple[Floats, Floats]:
        needed = int(positions.max()) + 1
        while self._filled < needed:
            self._add_block()
        return self._table[0][positions], self._table[1][positions]

    def _add_block(self) -> None:
        start, end = self._filled, self._filled + _BLOCK
        if end > self._table.shape[1]:
            larger = np.empty((2, 2 * end, len(self._frequencies)), np.float32)
            larger[:, :start] = self._table[:, :start]
            self._table = larger
        # Models are trained on angles rounded to fp32, which is a visible error at far positions.
        angles = np.outer(np.arange(start, end, dtype=np.float32), self._frequencies).astype(np.float64)
        self._table[:, start:end] = self._gain * np.stack([np.cos(angles), np.sin(angles)])
        self._filled = end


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
