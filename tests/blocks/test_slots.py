from ninelives.blocks.pool import BlockPool
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Hints
from ninelives.messages.scheduling import Commit, OpenLease, Release, Reserve, Retire
from ninelives.specs.capacity import Capacity


def make_pool(slots):
    return BlockPool(1, Capacity(page_size=16, num_pages=64, num_slots=slots), prefix_caching=True)


def new_lease(lease, length, anchor=0):
    return OpenLease(
        lease, PromptKey(tuple(range(lease, lease + length))), 500, length - 1, length, Hints(anchor)
    )


def saved(row):
    return [position for position, _ in row.saves]


def test_the_anchor_gets_the_last_slot_before_the_prompts_end_does():
    for slots, positions in ((1, []), (2, [32]), (3, [32, 80])):
        (reserved,) = make_pool(slots).handle(Reserve(1, [], [new_lease(1, 100, anchor=40)], 999))
        assert saved(reserved.rows[0]) == positions


def test_snapshots_never_keep_a_request_from_running():
    pool = make_pool(2)
    (reserved,) = pool.handle(Reserve(1, [], [new_lease(1, 40), new_lease(2, 40), new_lease(3, 40)], 999))
    assert [saved(row) for row in reserved.rows] == [[], []]
    assert pool.slot_counts().held == 2


def test_a_corrupt_lease_leaves_no_snapshot():
    for corrupt, left in ((False, 1), (True, 0)):
        pool = make_pool(4)
        pool.handle(Reserve(1, [], [new_lease(1, 40)], 999))
        pool.handle(Retire(1, 1, [Commit(1, 0, list(range(1, 33)))]))
        pool.handle(Release(1, 1, 1, corrupt))
        assert pool.slot_counts().cached == left
