"""Finds a NaN or an infinity among a checkpoint's values. A canary meets only a few rows and experts."""

import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError

import numpy as np

from ninelives.weights.checkpoint import Found

READ_BYTES = 4 << 20

# By a dtype's spelling: its bits as an integer, all but the sign, and the least of those that is not finite.
_FORMATS = {
    "F32": (np.uint32, 0x7FFFFFFF, 0x7F800000),
    "F16": (np.uint16, 0x7FFF, 0x7C00),
    "BF16": (np.uint16, 0x7FFF, 0x7F80),
    "F8_E4M3": (np.uint8, 0x7F, 0x7F),
}


def first_non_finite(tensors: Mapping[str, Found], is_abandoned: threading.Event) -> str | None:
    """Return the tensor's name. Scalars are skipped, as a clipping bound may be infinite. Raises OSError."""
    for name, found in tensors.items():
        if found.shape and found.spelling in _FORMATS and not _is_finite(found, is_abandoned):
            return name
    return None


def _is_finite(found: Found, is_abandoned: threading.Event) -> bool:
    kind, magnitude, least = _FORMATS[found.spelling]
    with found.path.open("rb") as file:
        file.seek(found.offset)
        for done_bytes in range(0, found.size_bytes, READ_BYTES):
            if is_abandoned.is_set():
                raise CancelledError
            count = min(READ_BYTES, found.size_bytes - done_bytes) // np.dtype(kind).itemsize
            if (np.fromfile(file, kind, count) & kind(magnitude)).max(initial=0) >= least:
                return False
    return True
