"""What the request supervisor knows of tenants."""

import pytest

from ninelives import EngineBusy, TenantThrottled
from ninelives.errors import NoRoom
from ninelives.http.errors import translate
from ninelives.lifecycle.calls import Timings
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.tenants import MAX_STRIKES, THROTTLE_S
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.reports import Interrupted
from ninelives.messages.requests import Admission, Deliver, Hints, Output, PoisonDetected, Recall, SuspectLeft
from ninelives.messages.steps import RowResult, Sampling
from ninelives.messages.weights import WeightVersion
from ninelives.text.tokenizer import byte_tokenizer

VALID = ValidRequest((1,) * 16, 0, 9, Sampling(), frozenset(), (), False, True, 0, "", Hints())


@pytest.mark.parametrize("shares", [False, True])
def test_a_job_names_its_tenant_and_call_and_only_its_tenant_hits_its_pages(shares):
    supervisor = RequestSupervisor(byte_tokenizer(), 9, lambda: 0.0, shares_prefixes=shares)
    first, second = (supervisor.spawn([VALID] * 2, tenant)[1].jobs for tenant in ("ann", "bob"))
    assert [(job.tenant, job.call) for job in first + second] == [("ann", 1)] * 2 + [("bob", 3)] * 2
    assert (list(first[0].key.page_digests(16)) == list(second[0].key.page_digests(16))) == shares
    assert supervisor.handle(Deliver([Recall(4, "preempted")]))[0].jobs == [second[1]]


class Door:
    """A supervisor on a clock that the test sets. The test plays the core."""

    def __init__(self, limit=10):
        self.now = 0.0
        self.supervisor = RequestSupervisor(byte_tokenizer(), limit, lambda: self.now)

    def submit(self, tenant, count=1):
        self.supervisor.make_room(tenant, count)
        return self.supervisor.spawn([VALID] * count, tenant)[0]

    def deliver(self, now, *events):
        self.now = now
        return self.supervisor.handle(Deliver(list(events)))

    def poison(self, tenant, **kind):
        self.deliver(self.now, PoisonDetected(self.submit(tenant)[0].id, confirmed=True, **kind))


def errors(*calls):
    return [type(call[0].error) if call[0].error else None for call in calls]


def test_a_full_queue_refuses_the_largest_holder_and_spares_what_has_begun():
    door = Door()
    first, waiting, newest = (door.submit("bob", 3) for _ in range(3))
    door.deliver(0, Admission(newest[0].id, 0))
    bystander = door.submit("ann")
    with pytest.raises(EngineBusy, match="limit of 10"):
        door.submit("bob", 3)
    door.supervisor.begin_preparing("ann")
    door.supervisor.end_preparing("ann")
    assert errors(first, waiting, newest) == [None] * 3
    door.submit("ann", 2)
    assert errors(first, waiting, newest, bystander) == [None, NoRoom, None, None]
    with pytest.raises(EngineBusy):
        door.submit("ann", 4)


def test_within_a_tenant_a_small_call_displaces_only_a_larger_one_that_has_not_begun():
    door = Door()
    running, waiting = door.submit("", 5), door.submit("", 5)
    door.deliver(0, Admission(running[0].id, 0))
    for _ in range(5):
        door.submit("")
    assert errors(running, waiting) == [None, NoRoom]
    with pytest.raises(EngineBusy):
        door.submit("")


def test_poison_is_rationed_by_tenant_for_a_while():
    door = Door()
    own, other = door.submit("bob"), door.submit("ann")
    for _ in range(MAX_STRIKES):
        assert errors(own) == [None]
        door.poison("bob", is_duplicate=True)  # it cost no crash
        door.poison("bob")
        door.poison("")
    assert errors(own, other) == [TenantThrottled, None]
    door.now = THROTTLE_S - 5
    with pytest.raises(TenantThrottled) as refusal:
        door.supervisor.begin_preparing("bob")
    failure = translate(refusal.value)
    assert (failure.status, failure.headers) == (429, {"Retry-After": "5"})
    assert errors(door.submit("ann"), door.submit("")) == [None, None]
    door.now = THROTTLE_S
    door.poison("bob")
    assert errors(door.submit("bob")) == [None]


@pytest.mark.parametrize(("was_alone", "times"), [(True, 3), (False, 12)])
def test_leaving_before_a_solo_replay_does_not_dodge_the_crash_limit(was_alone, times):
    door = Door()
    own = door.submit("bob")
    for _ in range(times):
        assert errors(own) == [None]
        door.supervisor.handle(SuspectLeft("bob", was_alone))
    assert errors(own) == [TenantThrottled]


def test_only_what_an_operator_or_an_update_ends_is_excused():
    door = Door()
    cancelled, evicted, aborted, begun = (door.submit("bob") for _ in range(4))
    door.deliver(0, Admission(begun[0].id, 0))
    endings = [
        door.supervisor.stop(cancelled),
        door.supervisor.stop(evicted, NoRoom("It holds the most.")),
        door.supervisor.abort(aborted[0].id),
        door.supervisor.change_weights(WeightVersion()),
    ]
    assert [effects[0].is_excused for effects in endings] == [False, False, True, True]


def test_a_calls_time_is_split_at_its_pauses_and_a_prefill_counts_chunk_by_chunk():
    door = Door()
    (request,) = door.submit("ann")
    door.deliver(1, Admission(1, 4))
    chunks = [door.deliver(3, Output(1, 10, RowResult())), door.deliver(4, Output(1, 16, RowResult((65,))))]
    assert [progress.prefilled_tokens for (progress,) in chunks] == [6, 6]
    door.deliver(6, Output(1, 17, RowResult((65,))))
    door.deliver(16, Recall(1, "recovery"))
    door.supervisor.handle(Interrupted(77, [1, 2]))
    door.deliver(20, Admission(1, 0))
    door.deliver(21, Output(1, 18, RowResult((65,))))
    door.now = 26
    assert [(one.id, one.tenant, one.output_tokens) for one in door.supervisor.open_requests()] == [
        (1, "ann", 3)
    ]
    _, ended = door.supervisor.abort(1)
    assert (ended.reason, door.supervisor.abort(1)) == ("abort", [])
    assert door.supervisor.timings(request) == Timings(1, 3, 2 + 5, 15, [77])
