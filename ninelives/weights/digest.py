"""The digest of every byte of a checkpoint's tensors. That of a large one is kept for the next start."""

import hashlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from ninelives.errors import UnreadableWeights
from ninelives.machine import cache_folder, thread_count, write_cached
from ninelives.weights.checkpoint import Found

PIECE_BYTES = 64 << 20  # of a tensor, for one thread; to change it changes every digest
READ_BYTES = 1 << 20
MAX_THREADS = 16
MIN_KEPT_BYTES = 256 << 20  # less is read in a moment
SETTLED_S = 2.0  # a file that changed more recently may change again, and keep its times

_DIGEST_BYTES = hashlib.sha256().digest_size


class _Piece(NamedTuple):
    path: Path
    offset: int
    size_bytes: int


class Stamp(NamedTuple):
    """Any write to a file changes it, as no program can set the time of a file's last change."""

    path: bytes
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int


def digest(tensors: Mapping[str, Found], is_abandoned: threading.Event) -> bytes:
    """The result does not depend on how the checkpoint is sharded. Raises UnreadableWeights or OSError."""
    named = sorted(tensors.items())
    heads = msgspec.json.encode([(name, found.spelling, found.shape) for name, found in named])
    pieces = [
        _Piece(found.path, found.offset + start, min(PIECE_BYTES, found.size_bytes - start))
        for _, found in named
        for start in range(0, found.size_bytes, PIECE_BYTES)
    ]
    kept = _kept_at(heads, pieces)
    with suppress(OSError):
        if kept and len(known := kept.read_bytes()) == _DIGEST_BYTES:
            return known
    with ThreadPoolExecutor(min(thread_count(), MAX_THREADS)) as pool:
        result = hashlib.sha256(heads + b"".join(pool.map(partial(_read, is_abandoned), pieces))).digest()
    if kept:
        write_cached(kept, result)
    return result


def _read(is_abandoned: threading.Event, piece: _Piece) -> bytes:
    hashed, left_bytes = hashlib.sha256(), piece.size_bytes
    with piece.path.open("rb", buffering=0) as file:
        file.seek(piece.offset)
        while left_bytes:
            if is_abandoned.is_set():
                raise CancelledError
            if not (data := file.read(min(READ_BYTES, left_bytes))):
                raise UnreadableWeights(f"{piece.path} is truncated; download it again.")
            hashed.update(data)
            left_bytes -= len(data)
    return hashed.digest()


def _kept_at(heads: bytes, pieces: list[_Piece]) -> Path | None:
    """The name stands for the files as they are now, so a change to one leaves what was kept unused."""
    if sum(piece.size_bytes for piece in pieces) < MIN_KEPT_BYTES:
        return None
    stamps = {path: stamp_of(path) for path in {piece.path for piece in pieces}}
    if any(time.time() - stamp.changed_ns / 1e9 < SETTLED_S for stamp in stamps.values()):
        return None
    places = [(stamps[path], offset, size_bytes) for path, offset, size_bytes in pieces]
    with suppress(RuntimeError):
        return cache_folder() / "digests" / hashlib.sha256(heads + msgspec.json.encode(places)).hexdigest()
    return None


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(bytes(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
