"""The definition of keyed sampling, which every backend follows.

1. Tokens outside `allowed` or `mask` are dropped, `bias` is added, and `banned` tokens are dropped.
2. A seen token's logit is divided by the repetition penalty if positive, else multiplied by it. One that
   was output `count` times then loses `count * frequency + presence`. Results are held to ±LOGIT_LIMIT.
3. Temperature 0 picks the largest logit, and the lowest id among equals.
4. Otherwise z = (logit - largest) / temperature. top_k keeps what is no smaller than the k-th largest.
   Of those, top_p keeps a token if the strictly likelier ones hold less than top_p of the mass. min_p
   keeps z >= log(min_p).
5. The pick is the largest z - log(-log(u)), where u is `uniforms(noise_key(seed, position), id)`.
"""

import msgspec
import numpy as np
from msgspec import field
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Mask = NDArray[np.int32]  # token i is bit i % 32 of word i // 32; it covers the vocabulary

NON_FINITE = -1
NO_TOKEN = -2
LOGIT_LIMIT = 1e38  # the difference of two logits stays finite in fp32

# SplitMix64's increment, and the (shift, multiplier) rounds and last shift of its finaliser.
GOLDEN = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
MIX_LAST_SHIFT = 31
_MASK = 2**64 - 1
_NO_IDS: Ids = np.empty(0, np.int64)


def _no_ids() -> Ids:
    return _NO_IDS


class SamplingRow(msgspec.Struct, kw_only=True, gc=False):
    """One row's pick. The ids within `bias_ids`, and within `seen_ids`, are distinct."""

    key: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    allowed: Ids = field(default_factory=_no_ids)  # empty allows all
    mask: Mask | None = None
    banned: Ids = field(default_factory=_no_ids)
    bias_ids: Ids = field(default_factory=_no_ids)
    bias: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    seen_ids: Ids = field(default_factory=_no_ids)
    seen_counts: Ids = field(default_factory=_no_ids)  # in the output; 0 for a token of the prompt alone


def noise_key(seed: int, position: int) -> int:
    """Hash a request's seed with the position of the new token."""
    return _mix(_mix(seed + GOLDEN) + GOLDEN * (position + 1))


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
