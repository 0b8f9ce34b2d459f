from itertools import repeat

from hypothesis import given
from hypothesis import strategies as st

from ninelives.gpu.worker.drafts.ngram import Haystack
from ninelives.gpu.worker.drafts.pace import Pace
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.work import RowState
from ninelives.messages.steps import Opening, Sampling

# As bytes, some of these pairs contain another pair across their seam.
TOKENS = st.sampled_from([0, 1, 256, 257, 65536])


@given(st.lists(TOKENS, min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 3))
def test_lookup_finds_the_latest_of_the_longest_matches(tokens, shortest, extra):
    haystack = Haystack()
    for log in (tokens[:end] for end in range(1, len(tokens) + 1, 2)):
        lengths = range(shortest, shortest + extra + 1)
        matches = [(n, at) for n in lengths for at in range(n, len(log)) if log[at - n : at] == log[-n:]]
        assert haystack.find(log, shortest, shortest + extra) == max(matches, default=(0, 0))


def decoding():
    return RowState(Lease(Opening(0, (1, 2), 1, Sampling(), 1)), 1, 2, tokens=[7])


def count(pace, row, batch=1, head_share=0.0):
    rows = [row, *(decoding() for _ in range(batch - 1))]
    return pace.choose(rows, {one: repeat(0, 8) for one in rows}, head_share)[row]


def test_a_fuller_batch_or_a_dearer_head_drafts_less():
    pace, row = Pace(16), decoding()
    counts = [count(pace, row, batch) for batch in (1, 4, 12, 64)]
    assert counts == sorted(set(counts), reverse=True)
    assert (counts[0], counts[-1]) == (8, 0)
    assert [pace.has_room([row] * batch) for batch in (12, 64)] == [True, False]
    assert 0 < count(pace, row, head_share=0.5) < 8


def test_misses_stop_a_lease_from_drafting_and_hits_bring_it_back():
    pace, missing, hitting = Pace(16), decoding(), decoding()
    for _ in range(40):
        pace.judge(missing, repeat(0), [8])
        pace.judge(hitting, repeat(0), [7])
    assert (count(pace, missing, 4), count(pace, hitting)) == (0, 8)
    for _ in range(10):
        pace.judge(missing, repeat(0), [7])
    assert count(pace, missing) >= 3


def test_a_new_lease_starts_from_the_workers_record_which_fades_without_tries():
    pace, old, new = Pace(16), decoding(), decoding()
    for _ in range(100):
        pace.judge(old, repeat(0), [8])
    assert count(pace, new, head_share=0.1) == 0
    for _ in range(200):
        pace.fade([new.lease], 0)
    assert count(pace, new, head_share=0.1) > 0
