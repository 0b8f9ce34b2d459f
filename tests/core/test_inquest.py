import msgspec

from ninelives.core.inquest import Inquest
from ninelives.core.quarantine import MAX_CONVICTIONS, QUARANTINE_S, Quarantine
from ninelives.core.throttle import FIRST_PATIENCE, Throttle
from ninelives.messages.requests import Conviction, Job
from ninelives.messages.steps import Sampling


def job(request, tokens=(1, 2, 3), salt=""):
    return Job(request, 0, tokens, len(tokens), 99, len(tokens), Sampling(seed=request), salt)


def convict(inquest, culprit, now=0.0):
    inquest.implicate({culprit.request: (3, 4)}, at_once=True)
    return [inquest.judge(culprit, (3, 4), now, from_outside=False) for _ in range(2)]


def test_a_first_death_from_outside_makes_no_suspect_but_a_second_strike_does():
    inquest = Inquest(Quarantine(), 0)
    inquest.implicate({1: (5, 6), 2: (5, 6)}, at_once=False)
    assert inquest.suspect is None
    inquest.implicate({2: (5, 6)}, at_once=False)
    assert inquest.suspect == 2


def test_stray_kills_at_different_positions_convict_nobody():
    inquest = Inquest(Quarantine(), 0)
    inquest.implicate({1: (9, 9)}, at_once=True)
    assert not any(inquest.judge(job(1), (end, end), 0, from_outside=True) for end in range(1, 9))


def test_a_request_that_crashes_only_in_decode_cannot_pass_by_prefill():
    inquest = Inquest(Quarantine(), 0)
    inquest.implicate({1: (4, 4)}, at_once=True)
    inquest.see(msgspec.structs.replace(job(1), tokens=(1, 2, 3, 4)))
    assert not inquest.has_passed(1, 4)
    assert inquest.has_passed(1, 5)


def test_a_conviction_bars_repeats_for_a_while_and_within_one_tenant():
    quarantine = Quarantine()
    inquest = Inquest(quarantine, 0)
    assert convict(inquest, job(1)) == [None, Conviction(1, proven=True)]
    assert quarantine.is_barred(job(2), 1)
    assert not quarantine.is_barred(job(3, tokens=(1, 2)), 1)
    assert not quarantine.is_barred(job(4, salt="other"), 1)
    assert not quarantine.is_barred(job(5), QUARANTINE_S)


def test_past_the_rate_limit_no_reload_is_spent_on_proof():
    inquest = Inquest(Quarantine(), 0)
    for request in range(MAX_CONVICTIONS):
        convict(inquest, job(request, tokens=(request,)))
    assert convict(inquest, job(99))[0] == Conviction(99, proven=False)


def test_the_step_budget_is_won_back_more_slowly_after_each_relapse():
    throttle = Throttle(64)
    waits = []
    for _ in range(3):
        throttle.shrink(64)
        assert throttle.step_tokens == 32
        waits.append(
            next(n for n in range(1, 999) if throttle.note_useful_step() or throttle.step_tokens == 64)
        )
    assert waits == [FIRST_PATIENCE, 2 * FIRST_PATIENCE, 4 * FIRST_PATIENCE]


def test_a_shortage_long_past_is_not_held_against_the_step_budget():
    throttle = Throttle(64)
    for _ in range(5):
        throttle.shrink(64)
        for step in range(3 * FIRST_PATIENCE):
            throttle.note_useful_step()
            assert (throttle.step_tokens == 64) == (step + 1 >= FIRST_PATIENCE)
