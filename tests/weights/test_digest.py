"""The digest covers every byte of the tensors, and one that was kept is used only for the same files."""

import os
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
from safetensors.numpy import save_file

from ninelives.weights import digest
from ninelives.weights.checkpoint import find_tensors
from tests.support.engines import until


def digest_of(folder, *, may_read=True):
    is_abandoned = threading.Event()
    if not may_read:
        is_abandoned.set()
    return digest.digest(find_tensors(folder), is_abandoned)


def flip(path, offset):
    """In place, and with the time of its last modification put back."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_bit_anywhere_changes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "PIECE_BYTES", 16)
    monkeypatch.setattr(digest, "READ_BYTES", 5)
    path = tmp_path / "model.safetensors"
    save_file({"a": np.zeros(37, np.uint8), "b": np.zeros(32, np.uint8), "c": np.zeros(0, np.uint8)}, path)
    seen = {digest_of(tmp_path)}
    for offset in range(path.stat().st_size - 69, path.stat().st_size):
        flip(path, offset)
        seen.add(digest_of(tmp_path))
        flip(path, offset)
    assert len(seen) == 70


async def test_it_is_kept_until_a_file_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(digest, "MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(digest, "SETTLED_S", 1e6)
    path = tmp_path / "model.safetensors"
    save_file({"a": np.zeros(64, np.uint8)}, path)
    first, before = digest_of(tmp_path), path.stat()
    with pytest.raises(CancelledError):
        digest_of(tmp_path, may_read=False)  # the file is too new for that
    monkeypatch.setattr(digest, "SETTLED_S", -1)
    assert digest_of(tmp_path) == digest_of(tmp_path, may_read=False) == first

    def has_clock_ticked():
        (tmp_path / "clock").touch()
        return (tmp_path / "clock").stat().st_ctime_ns > before.st_ctime_ns

    await until(has_clock_ticked)
    flip(path, before.st_size - 1)
    assert digest_of(tmp_path) != first


def test_a_cache_that_cannot_be_written_changes_nothing(tmp_path, monkeypatch):
    save_file({"a": np.zeros(64, np.uint8)}, tmp_path / "model.safetensors")
    wanted = digest_of(tmp_path)
    monkeypatch.setenv("NINELIVES_CACHE_DIR", str(tmp_path / "model.safetensors"))
    monkeypatch.setattr(digest, "MIN_KEPT_BYTES", 0)
    monkeypatch.setattr(digest, "SETTLED_S", -1)
    assert digest_of(tmp_path) == wanted
