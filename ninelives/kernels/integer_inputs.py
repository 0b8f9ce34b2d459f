"""How activations are quantised for an integer product with quantised weights.

Each block of a row has its own step: its largest magnitude, or LEAST_PEAK, times 1 / `largest`. A value's
code is its quotient by that step, rounded to the nearest even. All of it is in fp32. No row affects another.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ninelives.specs.quantisation import CODE_BITS
from ninelives.weights.quantised import Quantised, RoundedOnLoad, Weight

BLOCKS = (8, 16, 32, 64)  # of inputs; one never crosses the edge of a group of weights
_LONGEST_BLOCKS = {8: 32, 16: 64}  # by the inputs' bits
LEAST_PEAK = 1e-30


class InputCodes(NamedTuple):
    block: int
    bits: int
    weight_bits: int

    @property
    def largest(self) -> int:
        return (1 << self.bits - 1) - 1


def input_codes(weights: Iterable[Weight], int8_input_bits: int) -> InputCodes | None:
    """Return the codes of the inputs that these weights share, or None if the inputs stay as they are.

    Weights of 4 bits meet inputs of 8. Those of 8 meet `int8_input_bits`, which is 0 for a backend that
    has no integer products.
    """
    found = {_codes_for(weight, int8_input_bits) for weight in weights} if int8_input_bits else set()
    return found.pop() if len(found) == 1 else None


def _codes_for(weight: Weight, int8_input_bits: int) -> InputCodes | None:
    if isinstance(weight, RoundedOnLoad):
        bits, group_size = 8, weight.shape[1]
    elif isinstance(weight, Quantised) and weight.code_type != "fp8" and weight.read_g_idx() is None:
        bits, group_size = CODE_BITS[weight.code_type], weight.group_size
    else:
        return None
    input_bits = int8_input_bits if bits == 8 else 8
    block = math.gcd(_LONGEST_BLOCKS[input_bits], group_size, weight.shape[1])
    return InputCodes(block, input_bits, bits) if block in BLOCKS else None
