import pytest

from ninelives.blocks.pool import BlockPool, PoolCounts
from ninelives.errors import InvariantError
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.scheduling import Commit, ExtendLease, OpenLease, Release, Reserve, Retire, Revoked
from ninelives.messages.steps import Row
from ninelives.specs.capacity import Capacity


def make_pool(pages=8):
    return BlockPool(1, Capacity(page_size=4, num_pages=pages), prefix_caching=True)


def admit(pool, lease, tokens, *, max_length=33, salt=""):
    new_lease = OpenLease(lease, PromptKey(tuple(tokens), salt), max_length, len(tokens) - 1)
    (reserved,) = pool.handle(Reserve(1, [], [new_lease], 100))
    return reserved.rows[0] if reserved.rows else None


def serve(pool, lease, tokens, step, **options):
    """Compute a prompt, commit it and release it."""
    row = admit(pool, lease, tokens, **options)
    pool.handle(Retire(1, step, [Commit(lease, row.start, list(tokens[row.start : len(tokens) // 4 * 4]))]))
    pool.handle(Release(1, lease, step))
    return row


def test_needing_less_than_is_held_is_legal():
    pool = make_pool()
    admit(pool, 1, range(20))
    (reserved,) = pool.handle(Reserve(1, [ExtendLease(1, 12, 13)], [], 0))
    assert reserved.rows == [Row(1, 12, 13, ())]
    assert pool.counts().held == 5


def test_a_released_lease_drains_until_its_last_step_retires():
    pool = make_pool()
    admit(pool, 1, range(9))
    pool.handle(Release(1, 1, last_step=2))
    pool.handle(Release(1, 1, last_step=2))
    pool.handle(Retire(1, 1, []))
    assert pool.counts() == PoolCounts(total=8, free=5, held=0, cached=0, draining=3)
    pool.handle(Retire(1, 2, []))
    assert pool.counts().free == 8


def test_draining_pages_count_as_on_their_way():
    pool = make_pool(pages=4)
    admit(pool, 1, range(8))
    admit(pool, 2, range(10, 18))
    grow = Reserve(1, [ExtendLease(1, 8, 9)], [], 0)
    assert pool.handle(grow)[0].short
    pool.handle(Release(1, 2, last_step=1))
    (reserved,) = pool.handle(grow)
    assert (reserved.rows, reserved.short) == ([], False)


def test_a_hit_stops_short_of_the_last_token_and_at_another_salt():
    pool = make_pool()
    serve(pool, 1, range(12), 1)
    assert serve(pool, 2, range(12), 2).start == 8
    assert serve(pool, 3, range(13), 3).start == 12
    assert serve(pool, 4, range(13), 4, salt="other").start == 0


def test_the_end_of_a_prefix_is_evicted_before_its_start():
    pool = make_pool(pages=4)
    serve(pool, 1, range(13), 1)
    serve(pool, 2, range(100, 108), 2)
    assert admit(pool, 3, range(13)).start == 8


def test_a_corrupt_lease_leaves_nothing_cached():
    pool = make_pool()
    admit(pool, 1, range(12))
    pool.handle(Retire(1, 1, [Commit(1, 0, list(range(12)))]))
    pool.handle(Release(1, 1, 1, evicts_pages=True))
    assert pool.counts().free == 8


@pytest.mark.parametrize(
    "illegal",
    [
        Reserve(1, [ExtendLease(1, 4, 9)], [], 0),
        Reserve(1, [ExtendLease(2, 0, 1)], [], 0),
        Retire(1, 1, [Commit(1, 4, [1, 2, 3, 4])]),
        Retire(1, 1, [Commit(1, 0, list(range(8)))]),
    ],
)
def test_an_illegal_operation_is_refused_before_it_changes_anything(illegal):
    pool = make_pool()
    admit(pool, 1, range(4), max_length=9)
    before = pool.counts()
    assert isinstance(pool.handle(illegal)[0], Revoked)
    assert pool.counts() == before
    pool.audit()


def test_the_pool_finds_a_leak_once_it_is_idle():
    pool = make_pool()
    pool._pages.allocate()
    with pytest.raises(InvariantError, match="leases hold"):
        serve(pool, 1, range(5), 1)


def test_a_head_that_does_not_fit_is_not_looked_up_again_until_it_could(monkeypatch):
    pool, lookups = make_pool(), []
    admit(pool, 1, range(12))
    admit(pool, 2, range(100, 112))
    find = pool._pages.find
    monkeypatch.setattr(pool._pages, "find", lambda digests: lookups.append(digests) or find(digests))
    assert [admit(pool, 3, range(200, 220)) for _ in range(5)] == [None] * 5
    assert len(lookups) == 1
    pool.handle(Release(1, 1, last_step=0))
    assert admit(pool, 3, range(200, 220)).end == 20
