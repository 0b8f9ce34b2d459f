import pytest

from ninelives.gpu.kernels.cpu import recordings
from ninelives.gpu.kernels.cpu.stream import Stream
from tests.gpu.worker.driving import Host, Request, random_tokens
from tests.support.tiny import write_tiny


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
