"""How activations are quantised for an integer product with quantised weights.

Each block of a row has its own step: its largest magnitude, or LEAST_PEAK, times 1 / `largest`. A value's
code is its quotient by that step, rounded to the nearest even. All of it is in fp32. No row affects another.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.specs.quantisation import CODE_BITS
from ninelives.weights.quantised import Quantised, RoundedOnLoad, Weight

SHORTEST_BLOCK = 8  # of inputs; every block is a multiple of this
LONGEST_BLOCKS = {8: 32, 16: 256}  # by the inputs' bits
LEAST_PEAK = 1e-30


class InputCodes(NamedTuple):
    block: int
    bits: int
    weight_bits: int
    g_idx: bytes = b""  # of weights in act-order, as int32

    @property
    def largest(self) -> int:
        return (1 << self.bits - 1) - 1

    def order(self) -> NDArray[np.int64] | None:
        """For act-order, return the inputs sorted by their groups. The blocks are cut from that order."""
        return np.argsort(np.frombuffer(self.g_idx, np.int32), kind="stable") if self.g_idx else None


def input_codes(weights: Iterable[Weight], int8_input_bits: int) -> InputCodes | None:
    """Return the codes of the inputs that these weights share, or None if the inputs stay as they are.

    Weights of 4 bits meet inputs of 8. Those of 8 meet `int8_input_bits`, which is 0 for a backend that
    has no integer products.
    """
    found = {_codes_for(weight, int8_input_bits) for weight in weights} if int8_input_bits else set()
    return found.pop() if len(found) == 1 else None


def longest_block(input_bits: int, *sizes: int) -> int:
    """Return the longest block that divides all these numbers of inputs, or 0 if none does."""
    common, blocks = math.gcd(*sizes), range(LONGEST_BLOCKS[input_bits], 0, -SHORTEST_BLOCK)
    return next((block for block in blocks if common % block == 0), 0)


def _codes_for(weight: Weight, int8_input_bits: int) -> InputCodes | None:
    in_features, g_idx = weight.shape[1], None
    if isinstance(weight, RoundedOnLoad):
        bits, group_size = 8, in_features
    elif isinstance(weight, Quantised) and weight.code_type != "fp8":
        bits, group_size, g_idx = CODE_BITS[weight.code_type], weight.group_size, weight.read_g_idx()
    else:
        return None
    if g_idx is not None and not np.array_equal(np.sort(g_idx), np.arange(in_features) // group_size):
        return None  # a rank's slice of shuffled inputs fills its groups unevenly
    input_bits = int8_input_bits if bits == 8 else 8
    block = longest_block(input_bits, group_size, in_features)
    return InputCodes(block, input_bits, bits, b"" if g_idx is None else g_idx.tobytes()) if block else None
