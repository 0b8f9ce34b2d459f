from operator import is_
from types import SimpleNamespace

import msgspec
import pytest

from ninelives.core.epoch import Withdrawal
from ninelives.core.isolator import CrashIsolator
from ninelives.core.quarantine import MAX_QUARANTINES, QUARANTINE_S, Quarantine
from ninelives.core.recovery import MIN_GROWTH_STEPS, Recovery, StepTokenLimit
from ninelives.core.request_table import RequestTable
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job, PoisonDetected, SuspectLeft
from ninelives.messages.steps import Sampling


def job(request, tokens=(1, 2, 3), salt=""):
    return Job(request, 0, PromptKey(tokens, salt), len(tokens), 99, len(tokens), Sampling(seed=request))


def crash_twice(isolator, culprit, now=0.0):
    isolator.record_fault({culprit.request: (3, 4)}, at_once=True)
    return [isolator.record_solo_crash(culprit, (3, 4), now, from_outside=False) for _ in range(2)]


def test_a_first_death_from_outside_makes_no_suspect_but_a_second_fault_does():
    isolator = CrashIsolator(Quarantine(), 0)
    isolator.record_fault({1: (5, 6), 2: (5, 6)}, at_once=False)
    assert isolator.suspect is None
    isolator.record_fault({2: (5, 6)}, at_once=False)
    assert isolator.suspect == 2


def test_stray_kills_at_different_positions_quarantine_nobody():
    isolator = CrashIsolator(Quarantine(), 0)
    isolator.record_fault({1: (9, 9)}, at_once=True)
    assert not any(
        isolator.record_solo_crash(job(1), (end, end), 0, from_outside=True) for end in range(1, 9)
    )


def test_a_request_that_crashes_only_in_decode_cannot_pass_by_prefill():
    isolator = CrashIsolator(Quarantine(), 0)
    isolator.record_fault({1: (4, 4)}, at_once=True)
    isolator.note_submission(msgspec.structs.replace(job(1), key=PromptKey((1, 2, 3, 4))))
    assert not isolator.has_passed(1, 4)
    assert isolator.has_passed(1, 5)


def test_a_quarantine_blocks_duplicates_for_a_while_and_within_one_tenant():
    quarantine = Quarantine()
    isolator = CrashIsolator(quarantine, 0)
    assert crash_twice(isolator, job(1)) == [None, PoisonDetected(1, confirmed=True)]
    assert quarantine.is_blocked(job(2), 1)
    assert not quarantine.is_blocked(job(3, tokens=(1, 2)), 1)
    assert not quarantine.is_blocked(job(4, salt="other"), 1)
    assert not quarantine.is_blocked(job(5), QUARANTINE_S)


def test_past_the_rate_limit_no_reload_is_spent_on_proof():
    isolator = CrashIsolator(Quarantine(), 0)
    for request in range(MAX_QUARANTINES):
        crash_twice(isolator, job(request, tokens=(request,)))
    assert crash_twice(isolator, job(99))[0] == PoisonDetected(99, confirmed=False)


@pytest.mark.parametrize("from_outside", [False, True])
@pytest.mark.parametrize(("others", "was_alone"), [("ann", False), ("bob", True)])
async def test_suspects_that_leave_count_once_against_their_tenant(others, was_alone, from_outside):
    table = RequestTable()
    jobs = [msgspec.structs.replace(job(n), tenant=name) for n, name in enumerate(["bob", "bob", others], 1)]
    for one in jobs:
        table.add(one)
    in_flight = dict.fromkeys((1, 2, 3), (4, 4))
    epoch = SimpleNamespace(in_flight=lambda: in_flight, withdrawn=[], follows_oom=False, note_withdrawal=is_)
    recovery = Recovery(0, table, Quarantine(), 64, lambda: 0.0)
    assert not recovery.on_worker_lost(epoch, from_outside=from_outside, is_recovering=False).leavers
    counted = [one for leaver in jobs[:2] for one in recovery.on_withdraw(epoch, leaver)]
    assert counted == ([] if from_outside else [SuspectLeft("bob", was_alone)])


@pytest.mark.parametrize("is_excused", [False, True])
async def test_a_suspect_that_the_engine_ends_does_not_count_before_its_crash_or_after(is_excused):
    early, late = (msgspec.structs.replace(job(n), tenant=name) for n, name in enumerate(["ann", "bob"], 1))
    table, withdrawn = RequestTable(), [Withdrawal(1, early, is_excused)]
    table.add(late)
    epoch = SimpleNamespace(in_flight=lambda: dict.fromkeys((1, 2)), withdrawn=withdrawn, follows_oom=False)
    recovery = Recovery(0, table, Quarantine(), 64, lambda: 0.0)
    counted = [
        *recovery.on_worker_lost(epoch, from_outside=False, is_recovering=False).leavers,
        *recovery.on_withdraw(epoch, late, is_excused=is_excused),
    ]
    assert counted == ([] if is_excused else [SuspectLeft("ann", False), SuspectLeft("bob", False)])


def test_the_step_budget_is_won_back_more_slowly_after_each_relapse():
    step_limit = StepTokenLimit(64)
    waits = []
    for _ in range(3):
        step_limit.shrink(64)
        assert step_limit.step_tokens == 32
        waits.append(
            next(n for n in range(1, 999) if step_limit.note_useful_step() or step_limit.step_tokens == 64)
        )
    assert waits == [MIN_GROWTH_STEPS, 2 * MIN_GROWTH_STEPS, 4 * MIN_GROWTH_STEPS]


def test_a_shortage_long_past_is_not_held_against_the_step_budget():
    step_limit = StepTokenLimit(64)
    for _ in range(5):
        step_limit.shrink(64)
        for step in range(3 * MIN_GROWTH_STEPS):
            step_limit.note_useful_step()
            assert (step_limit.step_tokens == 64) == (step + 1 >= MIN_GROWTH_STEPS)
