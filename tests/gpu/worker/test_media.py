"""Pictures in the runner: replays, positions that outlast a request, and plans that break the rules."""

import math

import pytest
from msgspec.structs import replace

from ninelives.errors import InvariantError
from ninelives.gpu.worker.startup import canary
from ninelives.gpu.worker.warm_up import warm_up
from ninelives.messages.media import MediaSpan
from ninelives.messages.steps import Encode, Opening, Plan, Row, Sampling
from tests.gpu.worker.driving import Host, Request, load, random_tokens, worker_spec
from tests.support.tiny_vision import draw_prompt, write_tiny_vision


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_vision(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def test_a_step_of_one_pad_token_is_not_replayed_and_text_is_as_before_afterwards(qwen):
    host, (tokens, spans, pixels) = Host(qwen), draw_prompt(qwen)
    whole, single = (Request(tokens, spans=spans, pixels=pixels) for _ in range(2))
    before, beside, after = (Request(random_tokens(9)) for _ in range(3))
    host.generate([before], 60)
    host.generate([whole], 5)
    host.generate([single, beside], 5, chunk=1)
    host.runner.execute(Plan(0, 0, [whole.lease, single.lease], [], []))
    host.generate([after], 60)
    assert single.scores == whole.scores
    assert after.scores == before.scores
    assert beside.scores.items() <= before.scores.items()


def test_the_warm_up_changes_no_answer_and_leaves_no_encoding(qwen):
    runner = load(worker_spec(qwen, "reference", max_step_tokens=40))
    cold = canary(runner)
    warm_up(runner)
    assert not runner.media.encodings.finished
    assert canary(runner) == cold


def test_plans_that_would_read_the_wrong_memory_are_refused(tmp_path):
    runner = load(worker_spec(write_tiny_vision(tmp_path, "gemma4"), "reference"))
    tokens, (span,), pixels = draw_prompt(tmp_path, spans=1)
    sound = Encode(0, span, 1, 1.0, pixels[span.digest], 1e9)
    cases = [
        ((span,), span.end, (), "has not been encoded"),
        ((span,), span.end - 2, (sound,), "inside a span"),
        ((span, span), span.end, (sound,), "overlap"),
        ((replace(span, length=span.length + 1),), span.end, (sound,), "do not suit the tower"),
        ((span,), span.end, (replace(sound, pixels=sound.pixels[3:]),), "pixels unlike their span"),
        ((span,), span.end, (replace(sound, pixels=b""),), "has not begun"),
    ]
    for epoch, (media, end, encodes, words) in enumerate(cases):
        opening = Opening(0, tuple(tokens), len(tokens), Sampling(), len(tokens), media=media)
        with pytest.raises(InvariantError, match=words):
            runner.execute(Plan(epoch, 0, [], [opening], [Row(0, 0, end, (0, 1))], encodes=encodes))


def test_pictures_of_ever_new_sizes_leave_no_memory_behind_on_the_cpu(qwen):
    runner = Host(qwen, "cpu").runner
    kernels, encodings = runner.loaded.kernels, runner.media.encodings

    def fill_and_empty_the_cache(count, side):
        """Return the bytes that the backend then keeps."""
        for number in range(count):
            span = MediaSpan(0, side**2, b"%d" % number, 1, 8 * side, 8 * side)
            encodings.advance(Encode(0, span, 1, 1.0, bytes(3 * span.height * span.width), math.inf))
        encodings.clear()
        kernels.finish()
        return sum(map(len, kernels._stream._blocks))

    for side in (2, 4, 8):
        assert fill_and_empty_the_cache(1, side) == fill_and_empty_the_cache(8, side)
