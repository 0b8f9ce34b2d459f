"""How the encoding of pictures shares the steps with streams, prompts and other pictures."""

from ninelives.messages.scheduling import PrefillBudget
from ninelives.scheduler.encoder import MAX_PIXEL_BYTES_PER_STEP, EncoderPolicy
from tests.scheduler.playing import Replica

PHOTO = ("photo", 11844)
WORK = 8  # for each of a span's tokens


def make(cache_tokens=16384, **settings):
    encoder = EncoderPolicy(span_flops=lambda tokens: WORK * tokens, cache_tokens=cache_tokens)
    return Replica(**{"pages": 1 << 14, "encoder": encoder} | settings)


def begun(replica):
    return [encode.span.length for plan in replica.plans for encode in plan.encodes if encode.pixels]


def steps_until(replica, name):
    before = len(replica.plans)
    while not replica.outputs[name]:
        assert len(replica.plans) < 5000
        replica.run(1)
    return len(replica.plans) - before


def test_a_lone_picture_fills_every_step_and_its_pixels_cross_once():
    replica = make()
    replica.ask("lone", 5, PHOTO, 9)
    assert steps_until(replica, "lone") <= (WORK + 1) * PHOTO[1] / 256 + 3
    assert max(plan.tokens for plan in replica.plans) == 256
    assert begun(replica) == [PHOTO[1]]


def test_beside_a_stream_it_keeps_to_the_prefill_budget_and_to_its_share_of_the_time():
    replica = make(token_s=0.004, prefill_budget=PrefillBudget(100, per_token=1, per_context=0))
    replica.call("stream", tenant="light", output=10**4)
    alone = replica.speeds(20)["stream"]
    replica.ask("photo", PHOTO, 1, tenant="heavy")
    assert replica.speeds(3000)["stream"] > alone / 2
    assert all(step["stream"] for step in replica.steps)
    assert 0 < max(encode.work for plan in replica.plans for encode in plan.encodes) <= 100


def test_a_small_picture_does_not_wait_for_the_large_ones_of_its_own_tenant():
    replica = make()
    for name in "abc":
        replica.ask(name, (name, PHOTO[1]), 1)
    replica.run(5)
    replica.ask("small", ("small", 64), 1)
    assert steps_until(replica, "small") < 20
    assert begun(replica) == [PHOTO[1], 64]


def test_tenants_take_turns_at_a_lane_however_many_pictures_each_has():
    replica = make()
    for index in range(6):
        replica.ask("many", (f"many {index}", 200), 1, tenant="many")
    replica.run(3)
    replica.ask("one", ("one", 201), 1, tenant="one")
    replica.run(200)
    assert begun(replica) == [200, 200, 201, 200, 200, 200, 200]


def test_the_queue_passes_a_request_that_waits_for_a_picture_s_prefix():
    replica = make(prefix_caching=True)
    replica.ask("first", 100, PHOTO, 9)
    replica.ask("second", 100, PHOTO, 30)
    replica.ask("same text", 110)
    assert steps_until(replica, "same text") < 10
    steps_until(replica, "second")
    assert sum(step["second"] for step in replica.steps) < 40
    assert sum(step["same text"] for step in replica.steps) == 10


def test_a_step_finishes_many_small_spans_as_far_as_its_pixels_allow():
    replica = make(step_tokens=1 << 17, cache_tokens=1 << 16)
    replica.ask("video", *((f"pair {index}", 100) for index in range(300)), 1)
    assert steps_until(replica, "video") < 10
    sent = [sum(len(encode.pixels) for encode in plan.encodes) for plan in replica.plans]
    assert MAX_PIXEL_BYTES_PER_STEP <= max(sent) < MAX_PIXEL_BYTES_PER_STEP + 3072 * 100


def test_pictures_that_the_cache_cannot_hold_are_served_all_the_same():
    replica = make(cache_tokens=50)
    for name in "abcd":
        replica.ask(name, (name, 60), 1, ("shared", 60), 1, (name, 60), 1)
    replica.run(200)
    assert replica.outputs == dict.fromkeys("abcd", 1)


def test_an_encoding_is_made_again_after_it_gave_non_finite_logits():
    replica = make()
    replica.non_finite.add("glitched")
    for name in ("glitched", "retry", "repeat"):
        replica.ask(name, ("picture", 64), 1)
        replica.run(20)
    assert replica.outputs == {"glitched": 0, "retry": 1, "repeat": 1}
    assert begun(replica) == [64, 64]
