"""Quantised matrices that still lie in their files. A value is (code - zero point) times a group's scale."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec
from ninelives.weights.stored import Stored

_MIDDLE = 8  # the zero point of a symmetric model
_SHIFTS = 4 * np.arange(INPUTS_PER_WORD, dtype=np.int32)


@dataclass(frozen=True, slots=True)
class Fp8:
    quant: QuantSpec
    codes: Stored  # [out_features, in_features]
    block_scales: Stored  # [blocks of outputs, groups]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def scales(self) -> NDArray[np.float32]:
        """Return [groups, width]."""
        return self.block_scales.widened().T[:, np.arange(self.shape[0]) // self.quant.block_rows]


@dataclass(frozen=True, slots=True)
class Int4:
    name: str
    quant: QuantSpec
    codes: Stored  # [depth / 8, width]; input 8r + j lies in bits 4j to 4j + 3 of row r
    group_scales: Stored  # [groups, width], in 16 bits
    zeros: Stored  # [groups, width / 8], packed along the outputs
    groups: Stored | None  # [depth]
    first_zero: int = 0  # the place of the first output in the first word of `zeros`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[1], INPUTS_PER_WORD * self.codes.shape[0]

    def scales(self) -> NDArray[np.float32]:
        return self.group_scales.widened()

    def zero_points(self) -> NDArray[np.uint8]:
        """Return [groups, width].

        Classic GPTQ stores each point less one. Qwen3.5's releases do not, and do not say so. Both are
        symmetric, so a symmetric model's stored points are only checked.
        """
        words = self.zeros.view()
        stored = (words[:, :, None] >> _SHIFTS & 15).reshape(len(words), -1)
        stored = stored[:, self.first_zero : self.first_zero + self.shape[0]]
        if not self.quant.symmetric:
            points: NDArray[np.uint8] = (stored + self.quant.zero_shift).astype(np.uint8) & 15
            return points
        if stored[0, 0] not in (_MIDDLE - 1, _MIDDLE) or (stored != stored[0, 0]).any():
            raise StartupError(
                f"{self.name}.qzeros is not all 7 or all 8, although config.json says that sym is true."
            )
        return np.full(stored.shape, _MIDDLE, np.uint8)

    def input_groups(self) -> NDArray[np.int32] | None:
        """Return each input's group, or None if the groups are consecutive runs.

        A rank's slice of shuffled inputs keeps every group of the whole, however few of them it has of each.
        """
        if self.groups is None:
            return None
        groups, in_features, count = self.groups.view(), self.shape[1], self.group_scales.shape[0]
        if np.array_equal(groups, np.arange(in_features) // self.quant.group_for(in_features)):
            return None
        if groups.min() < 0 or groups.max() >= count:
            raise StartupError(
                f"{self.name}.g_idx names a group outside 0 to {count - 1}; download it again."
            )
        return np.array(groups, np.int32)


Weight = Stored | Fp8 | Int4  # each is [out_features, in_features]
