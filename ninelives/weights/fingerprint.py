"""Tells whether a weight that is read again is the one that was read before."""

import zlib
from collections.abc import Iterable

import numpy as np

from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_SLICE_BYTES = 4 << 20  # it is read twice, so it should stay in the cache
_LINE_WORDS = 512


def fingerprint(weights: Iterable[Weight]) -> int:
    """Checksum every byte at the speed of memory. It catches accidents, and is no defence against forgery."""
    total = 0
    for weight in weights:
        if isinstance(weight, Stored):
            parts: list[Stored | None] = [weight]
        else:
            parts = [weight.codes, weight.scales, weight.zeros, weight.g_idx]
            total = zlib.crc32(repr(weight.global_scale).encode(), total)
        origins = {id(origin): origin for part in parts if part for origin in [part.origin()]}
        for stored in origins.values():
            total = _add(stored, zlib.crc32(f"{stored.dtype} {stored.shape}".encode(), total))
    return total


def _add(stored: Stored, total: int) -> int:
    """The words are laid out in lines, and summed along both axes. So moving one changes the result too."""
    step = max(1, _SLICE_BYTES * stored.shape[0] // max(stored.size_bytes, 1))
    for first in range(0, stored.shape[0], step):
        octets = np.ascontiguousarray(stored.read(slice(first, first + step))).view(np.uint8).ravel()
        whole = len(octets) - len(octets) % (8 * _LINE_WORDS)
        lines = octets[:whole].view(np.uint64).reshape(-1, _LINE_WORDS)
        for part in (lines.sum(0), lines.sum(1), octets[whole:]):
            total = zlib.crc32(part.data, total)
    return total
