"""On the `cpu` kernels a decode step, sampler included, is one recording."""

import pytest

from ninelives.errors import InvariantError
from ninelives.kernels import buffers
from ninelives.kernels.cpu.library import host_library
from ninelives.kernels.cpu.stream import Stream
from ninelives.kernels.interface import Eager
from ninelives.messages.steps import Sampling
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import SCORED, Host, Request, random_tokens
from tests.support.tiny import write_tiny

SETTINGS = (SCORED, Sampling(temperature=0, logprobs=0, frequency_penalty=1), Sampling(top_p=0.5, logprobs=1))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe"])
def test_replayed_steps_give_the_same_bits_and_are_seldom_recorded(kind, tmp_path, monkeypatch):
    folder, record, recorded = write_tiny(tmp_path, kind), Stream.record, []
    monkeypatch.setattr(Stream, "record", lambda stream, work: recorded.append(0) or record(stream, work))
    monkeypatch.setattr(buffers, "MAX_KEPT_SHAPES", 2)

    def generate(host):
        prompts = map(random_tokens, (3, 240, 9))
        requests = [Request(*pair, save_at=(8, 250)) for pair in zip(prompts, SETTINGS, strict=True)]
        for count, running in ((5, requests), (40, requests[:2]), (50, requests[1:]), (60, requests)):
            host.generate(running, count, chunk=30)
        return [(request.tokens, request.scores) for request in requests]

    replayed, eager = generate(Host(folder)), Host(folder)
    assert 0 < len(recorded) < 20
    eager.runner.stepper.replays = Eager()
    assert generate(eager) == replayed


@pytest.mark.parametrize(("method", "drafts"), [(None, 0), ("ngram", 2), ("mtp", 2)])
def test_a_decode_step_queues_nothing_but_its_recording(method, drafts, tmp_path, monkeypatch):
    speculation = method and Speculation(method=method, drafts=drafts)
    host = Host(write_tiny(tmp_path, "qwen3_5_moe"), speculation=speculation)
    requests = [Request(random_tokens(4, seed), sampling) for seed, sampling in enumerate(SETTINGS)]
    host.step(requests)
    host.step(requests[:2], drafts=drafts)
    monkeypatch.delattr(Stream, "push")
    assert all(result.tokens for result in host.step(requests[:0:-1], drafts=drafts))


def test_a_pass_that_waits_is_refused_and_not_recorded_in_part():
    stream = Stream(host_library(), 1, "float32")
    with pytest.raises(InvariantError, match="waited for the queue"):
        stream.record(stream.finish)
    stream.finish()
