"""Seats, pages, tokens and time are shared among tenants, and among a tenant's calls."""

import pytest

from ninelives.messages.grammar import Grammar
from ninelives.specs.grammars import MAX_GRAMMAR_BYTES, MAX_MASK_S
from tests.scheduler.playing import Replica

GRAMMAR = Grammar("a grammar spec")
EITHER = pytest.mark.parametrize("tenant", ["", "other"], ids=["the same tenant", "another tenant"])


def first_step(replica, name):
    return next(number for number, step in enumerate(replica.steps) if name in step)


@EITHER
def test_a_lone_call_gets_every_seat_and_a_newcomer_gets_one_at_once(tenant):
    replica = Replica(seats=256, step_tokens=2048, pages=65536)
    replica.call("hog", n=256)
    replica.run(6)
    assert replica.steps[-1] == {"hog": 256}
    start = len(replica.steps)
    replica.call("new", tenant, output=1)
    replica.run(6)
    assert first_step(replica, "new") == start
    assert (replica.outputs["new"], replica.preempted) == (1, {"hog": 1})


def test_seats_are_shared_among_tenants_first_and_then_among_calls():
    replica = Replica(seats=12)
    for name, tenant in (("a1", "a"), ("a2", "a"), ("a3", "a"), ("b1", "b")):
        replica.call(name, tenant, n=20)
    replica.run(20)
    preempted = replica.preempted.total()
    replica.run(20)
    assert replica.preempted.total() == preempted
    seats = {name: max(step[name] for step in replica.steps[-20:]) for name in ("a1", "a2", "a3", "b1")}
    assert seats == {"a1": 2, "a2": 2, "a3": 2, "b1": 6}


def test_calls_of_one_request_wait_in_order_and_preempt_nobody():
    replica = Replica(seats=2)
    for name in "abcd":
        replica.call(name, output=5)
    replica.run(50)
    assert sorted("abcd", key=lambda name: first_step(replica, name)) == list("abcd")
    assert not replica.preempted


def test_a_priority_gains_nothing_over_another_tenant():
    replica = Replica(seats=4, by_priority=True)
    for number in range(8):
        replica.call(f"urgent {number}", "a", priority=-100)
    replica.call("patient", "b", n=8, priority=100)
    replica.run(10)
    assert replica.steps[-1]["patient"] == 2


def test_a_less_urgent_call_takes_no_seat_from_its_own_tenant():
    replica = Replica(seats=4, by_priority=True)
    replica.call("urgent", n=4)
    replica.call("patient", priority=1)
    replica.run(10)
    assert not replica.preempted


@pytest.mark.parametrize(("tenant", "n"), [("other", 1), ("other", 4), ("", 4)])
def test_a_newcomer_gets_pages_from_whoever_fills_the_pool(tenant, n):
    replica = Replica(pages=104)
    replica.call("hog", n=n, prompt=400 // n, output=16 // n)
    replica.run(2)
    start = len(replica.steps)
    replica.call("new", tenant, prompt=24, output=2)
    replica.run(200)
    assert first_step(replica, "new") <= start + 3
    assert replica.outputs == {"hog": 16, "new": 2}


def test_a_request_that_needs_the_whole_pool_finishes_among_endless_newcomers():
    replica = Replica(pages=126, step_tokens=64)
    replica.call("long", "a", prompt=480, output=20)
    for _ in range(100):
        replica.call("short", "b", prompt=30, output=2)
        replica.run(3)
    assert replica.outputs["long"] == 20


@pytest.mark.parametrize(("tenant", "steps"), [("other", 1), ("", 4)])
def test_a_short_prompt_does_not_wait_for_a_long_one(tenant, steps):
    replica = Replica(step_tokens=64)
    replica.call("long", prompt=6400, output=1)
    replica.run(3)
    start = len(replica.steps)
    replica.call("short", tenant, prompt=20, output=1)
    replica.run(200)
    assert first_step(replica, "short") <= start + steps
    assert all(step.total() == 64 for step in replica.steps[:-1] if "long" in step)


@EITHER
@pytest.mark.parametrize("hog", [{"n": 128}, {"prompt": 15_000}], ids=["many choices", "a long prompt"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_stream_keeps_half_its_speed_where_tokens_are_dear(tenant, hog, is_first):
    replica = Replica(seats=256, pages=65536, step_s=0.025, token_s=0.005)
    for name in ("stream", "hog") if is_first else ("hog", "stream"):
        replica.call(name, **hog) if name == "hog" else replica.call(name, tenant)
        replica.run(4)
    start, start_s = len(replica.steps), replica.clock_s
    assert replica.speeds(900)["stream"] > 0.5 / 0.030
    assert sum(step["hog"] for step in replica.steps[start:]) * 0.005 > 0.25 * (replica.clock_s - start_s)


@pytest.mark.parametrize(("prompt", "steps"), [(30, 30), (2000, 250)])
def test_a_call_that_sits_out_is_not_starved_by_endless_short_ones(prompt, steps):
    replica = Replica(seats=256, pages=65536, step_s=0.02, token_s=0.002)
    replica.call("stream")
    replica.run(4)
    for step in range(steps):
        replica.call(f"short {step}", prompt=100, output=1)
        if step == 4:
            replica.call("late", prompt=prompt, output=20)
        replica.run(1)
    assert replica.outputs["late"] == 20


@pytest.mark.parametrize("calls", [1, 10])
def test_short_calls_in_a_row_keep_half_their_speed_too(calls):
    replica = Replica(seats=256, pages=1 << 17, step_s=0.011, token_s=0.0017)
    for number in range(calls):
        replica.call(f"hog {number}", n=128, output=4000)
    replica.run(4)
    began_s, before = replica.clock_s, replica.outputs.total()
    for name in "abcd":
        replica.call(name, "other", prompt=4, output=100)
        while replica.outputs[name] < 100:
            replica.run(1)
    assert 400 * (0.011 + 0.0017) / (replica.clock_s - began_s) > 0.5
    assert (replica.outputs.total() - before - 400) * 0.0017 / (replica.clock_s - began_s) > 0.2


def test_nobody_sits_out_where_a_large_step_costs_little_more():
    replica = Replica(seats=256, pages=65536, step_s=0.01, token_s=0.00002)
    replica.call("stream", "other")
    replica.run(4)
    replica.call("hog", n=128)
    replica.run(100)
    assert sum("hog" in step for step in replica.steps[-80:]) > 70


@EITHER
@pytest.mark.parametrize(("n", "mask_s"), [(128, 0.004), (1, 0.2)])
def test_a_costly_grammar_slows_only_its_own_rows(tenant, n, mask_s):
    replica = Replica(seats=256, pages=1 << 17)
    replica.grammar_costs = {"costly": (mask_s, 0), "ordinary": (0.0002, 0)}
    for _ in range(20):
        replica.call("ordinary", tenant, grammar=GRAMMAR)
    replica.run(10)
    replica.call("costly", n=n, grammar=GRAMMAR)
    replica.run(100)
    speeds = replica.speeds(800)
    assert speeds["ordinary"] > 0.65 * 20 / 0.014
    assert speeds["costly"] > 0.1 / mask_s


def test_a_costly_grammar_that_slows_nobody_is_not_held_back():
    replica = Replica()
    replica.grammar_costs = {"costly": (0.1, 0)}
    replica.call("costly", grammar=GRAMMAR, output=20)
    replica.run(20)
    assert replica.outputs["costly"] == 20


@pytest.mark.parametrize(
    ("cost", "fault"),
    [((2 * MAX_MASK_S, 0), "grammar too slow"), ((0, MAX_GRAMMAR_BYTES // 4), "grammar too large")],
)
def test_past_a_limit_the_largest_holder_fails_and_no_bystander(cost, fault):
    replica = Replica()
    replica.grammar_costs = {"hog": cost, "bystander": (0, MAX_GRAMMAR_BYTES // 3)}
    replica.call("bystander", "other", grammar=GRAMMAR)
    replica.call("hog", n=4, grammar=GRAMMAR)
    replica.run(20)
    assert replica.faults == {"hog": fault}
