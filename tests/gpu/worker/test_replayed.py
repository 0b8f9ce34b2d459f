import ctypes
import mmap
import sys
from itertools import permutations

import numpy as np
import pytest

from ninelives.errors import InvariantError
from ninelives.kernels.cpu import recordings
from ninelives.kernels.cpu.library import host_library
from ninelives.kernels.cpu.stream import Stream
from tests.gpu.worker.driving import Host, Request, random_tokens
from tests.support.tiny import write_tiny

MAP_32BIT = 0x40 if sys.platform == "linux" else 0  # where the heap of Debian's Python lies


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe"])
def test_replayed_steps_give_the_same_bits_and_are_seldom_recorded(kind, tmp_path, monkeypatch):
    folder, record, recorded = write_tiny(tmp_path, kind), Stream.record, []
    monkeypatch.setattr(Stream, "record", lambda stream, work: recorded.append(0) or record(stream, work))
    monkeypatch.setattr(recordings, "MAX_RECORDINGS", 2)

    def generate():
        host = Host(folder)
        requests = [Request(random_tokens(length), save_at=(8, 250)) for length in (3, 240, 9)]
        for count, running in ((5, requests), (40, requests[:2]), (50, requests[1:]), (60, requests)):
            host.generate(running, count, chunk=30)
        return [request.scores for request in requests]

    replayed = generate()
    assert 0 < len(recorded) < 20
    monkeypatch.setattr(recordings, "MAX_TOKENS", 0)
    assert generate() == replayed


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe"])
def test_one_recording_serves_the_same_lengths_in_any_order(kind, tmp_path, monkeypatch):
    folder, record, recorded = write_tiny(tmp_path, kind), Stream.record, []
    monkeypatch.setattr(Stream, "record", lambda stream, work: recorded.append(0) or record(stream, work))

    def prefill():
        host, orders = Host(folder), permutations((1, 4, 30))
        return [host.step([Request(random_tokens(n, n), save_at=(2,)) for n in order]) for order in orders]

    replayed = prefill()
    assert len(recorded) == 1
    monkeypatch.setattr(recordings, "MAX_TOKENS", 0)
    assert prefill() == replayed


def test_staged_tables_last_the_step_at_addresses_that_no_size_could_be():
    stream = Stream(host_library(), 1, False)
    table = np.frombuffer(mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE | MAP_32BIT), np.int64)
    addresses = {}
    for size in (1, 2, 3, 100, 5, 8000):
        table[:size] = size
        addresses[size] = stream.stage(table[:size])
    assert min(addresses.values()) >= 1 << 32
    for size, address in addresses.items():
        assert list((ctypes.c_int64 * size).from_address(address)) == [size] * size


def test_a_pass_that_waits_is_refused_and_not_recorded_in_part():
    stream = Stream(host_library(), 1, False)
    with pytest.raises(InvariantError, match="waited for the queue"):
        stream.record(stream.finish)
    stream.finish()
