"""How many drafts a step verifies."""

import numpy as np

from ninelives.gpu.worker.drafts.policy import DraftPolicy
from ninelives.messages.steps import Sampling
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import Host, Request, random_tokens


def count(policy, seat, batch=1, head_share=0.0):
    seats = np.array([seat, *range(2, 1 + batch)], np.int32)
    return policy.choose(batch, seats, np.zeros((batch, 8), np.int32), head_share)[0]


def record(policy, seat, is_hit):
    policy.record(np.array([seat]), np.zeros((1, 1), np.int32), np.array([[is_hit]]))


def test_a_fuller_batch_or_a_dearer_head_drafts_less():
    policy = DraftPolicy(16, 65, 1)
    counts = [count(policy, 0, batch) for batch in (1, 4, 12, 64)]
    assert counts == sorted(set(counts), reverse=True)
    assert (counts[0], counts[-1]) == (8, 0)
    assert [policy.has_room(batch) for batch in (12, 64)] == [True, False]
    assert 0 < count(policy, 0, head_share=0.5) < 8


def test_misses_stop_a_lease_from_drafting_and_hits_bring_it_back():
    policy, missing, hitting = DraftPolicy(16, 5, 1), 0, 1
    for _ in range(40):
        record(policy, missing, False)
        record(policy, hitting, True)
    assert (count(policy, missing, 4), count(policy, hitting)) == (0, 8)
    for _ in range(10):
        record(policy, missing, True)
    assert count(policy, missing) >= 3


def test_a_new_lease_starts_from_the_workers_record_which_fades_without_tries():
    policy, old, new = DraftPolicy(16, 2, 1), 0, 1
    for _ in range(100):
        record(policy, old, False)
    assert count(policy, new, head_share=0.1) == 0
    for _ in range(200):
        policy.decay(np.array([new]))
    assert count(policy, new, head_share=0.1) > 0


def test_lookup_drafts_for_a_log_that_repeats_and_not_for_one_that_does_not(tiny):
    host = Host(tiny, speculation=Speculation(method="ngram", drafts=4))
    host.runner.takes_every_draft = False
    looping = Request([7] * 9, Sampling(allowed_token_ids=(7,)))
    varied = Request(random_tokens(1), Sampling(temperature=0, frequency_penalty=100))
    host.step([looping, varied])
    results = [host.step([looping, varied], drafts=4) for _ in range(6)]
    assert [len(one.tokens) for one, _ in results] == [5] * 6
    assert not any(other.drafted for _, other in results)
