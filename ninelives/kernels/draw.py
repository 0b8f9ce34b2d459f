"""The definition of keyed sampling, which every backend follows.

1. Tokens outside `allowed` or the pick's mask are dropped, `bias` is added, and the `stops` are dropped while
   the log is shorter than `min_length`.
2. A token of the prompt or the output has its logit divided by the repetition penalty if positive, else
   multiplied by it. One that was output `count` times then loses `count * frequency + presence`. The drafts
   before a pick count as output. Results are held to ±LOGIT_LIMIT.
3. Temperature 0 picks the largest logit, and the lowest id among equals.
4. Otherwise z = (logit - largest) / temperature. min_p keeps z >= log(min_p), and top_k what is no smaller
   than the k-th largest. Of those, top_p keeps a token if the strictly likelier ones hold less than top_p
   of their mass. That order is vLLM's; transformers applies min_p last.
5. The pick is the largest z - log(-log(u)), where u is `uniforms(noise_key(seed_key(seed), position), id)`.

The *processed logits* are those after step 2, and unless the temperature is 0, divided by it and held again.
A token that step 1 or 4 has dropped has DROPPED. So their softmax is what the pick was drawn from.
"""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.int32]  # token i is bit i % 32 of word i // 32; it covers the vocabulary

NON_FINITE = -1
NO_TOKEN = -2
LOGIT_LIMIT = 1e38  # the difference of two logits stays finite in fp32
DROPPED = -float(np.finfo(np.float32).max)  # finite, so that a row with it can be scored
LEAST_KEPT_SCORE = -2.2 * LOGIT_LIMIT  # any score of a dropped token is less, and that of no other

# The columns of a seat's settings.
SEED_KEY, TOP_K, MIN_LENGTH, IS_PENALISED, IS_BIASED = range(INT_SETTINGS := 5)
TEMPERATURE, TOP_P, LOG_MIN_P, REPETITION, PRESENCE, FREQUENCY = range(FLOAT_SETTINGS := 6)
# An entry of a seat's token counts: how often the token was output, and two flags above that.
IN_PROMPT, IS_STOP = 1 << 29, 1 << 30
COUNT_MASK = IN_PROMPT - 1

# SplitMix64's increment, and the (shift, multiplier) rounds and last shift of its finaliser.
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31
_MASK = 2**64 - 1


class SamplingRow(msgspec.Struct, kw_only=True, gc=False):
    """How one lease picks its tokens."""

    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    allowed: Sequence[int] = ()  # empty allows all
    bias: Mapping[int, float] = {}
    stops: Sequence[int] = ()
    min_length: int = 0

    @property
    def is_penalised(self) -> bool:
        return (self.repetition, self.presence, self.frequency) != (1, 0, 0)

    @property
    def is_biased(self) -> bool:
        return bool(self.allowed or self.bias)

    def int_settings(self) -> tuple[int, ...]:
        signed_key = (seed_key(self.seed) + 2**63) % 2**64 - 2**63
        return signed_key, self.top_k, self.min_length, self.is_penalised, self.is_biased

    def float_settings(self) -> tuple[float, ...]:
        log_min_p = math.log(self.min_p) if self.min_p else -math.inf
        return self.temperature, self.top_p, log_min_p, self.repetition, self.presence, self.frequency


def seed_key(seed: int) -> int:
    return _mix(seed + GOLDEN)


def noise_key(key: int, position: int) -> int:
    """Hash a request's `seed_key` with the position of the new token."""
    return _mix(key + GOLDEN * (position + 1))


def uniforms(key: int, tokens: Ids) -> NDArray[np.float64]:
    """Hash a key with each token id, to a number strictly between 0 and 1."""
    bits = np.uint64(key) + np.uint64(GOLDEN) * (tokens + 1).astype(np.uint64)
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    bits ^= bits >> np.uint64(MIX_LAST_SHIFT)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _mix(bits: int) -> int:
    bits &= _MASK
    for shift, multiplier in MIX_ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier & _MASK
    return bits ^ (bits >> MIX_LAST_SHIFT)
