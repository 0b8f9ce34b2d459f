"""The pool of window pages, with pages of 4 tokens and a window of 9: a request is owed 3 pages."""

from itertools import count

import pytest

from ninelives.blocks.pool import BlockPool
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Hints
from ninelives.messages.scheduling import Commit, ExtendLease, OpenLease, Release, Reserve, Retire
from ninelives.specs.capacity import Capacity

NO_HINTS = Hints()


class Driver:
    def __init__(self, window_pages, *, caching=True):
        capacity = Capacity(page_size=4, num_pages=500, window=9, num_window_pages=window_pages)
        self.pool = BlockPool(1, capacity, prefix_caching=caching)
        self.most_held = 0
        self._leases = count(100)

    def reserve(self, extensions=(), new_leases=(), tokens=8):
        (reserved,) = self.pool.handle(Reserve(1, list(extensions), list(new_leases), tokens))
        self.most_held = max(self.most_held, self.pool.window_counts().held)
        self.pool.audit()
        return reserved

    def commit(self, row, tokens):
        start, end = row.start // 4 * 4, row.end // 4 * 4
        assert not self.pool.handle(Retire(1, 0, [Commit(row.lease, start, list(tokens[start:end]))]))

    def prefill(self, lease, tokens, hints=NO_HINTS, between=lambda: None, max_cached=999):
        """Return the length of its hit."""
        (row,) = self.reserve(new_leases=[opening(lease, tokens, hints, max_cached)]).rows
        hit = row.start
        while True:
            between()
            self.commit(row, tokens)
            if row.end == len(tokens):
                return hit
            (row,) = self.reserve([ExtendLease(lease, row.end, min(row.end + 8, len(tokens)))]).rows

    def serve(self, tokens, hints=NO_HINTS):
        hit = self.prefill(lease := next(self._leases), tokens, hints)
        self.pool.handle(Release(1, lease, 0))
        return hit


def opening(lease, tokens, hints=NO_HINTS, max_cached=999):
    return OpenLease(
        lease, PromptKey(tuple(tokens)), 999, min(len(tokens) - 1, max_cached), len(tokens), hints
    )


def text(first, length):
    return list(range(first, first + length))


@pytest.mark.parametrize("caching", [True, False])
def test_a_long_prompt_holds_only_its_window_and_its_chunk(caching):
    driver = Driver(100, caching=caching)
    driver.prefill(1, text(0, 301))
    assert (driver.most_held, driver.pool.window_counts().held, driver.pool.counts().held) == (4, 3, 76)


def test_a_chunk_is_cut_to_the_smallest_pool():
    driver = Driver(3)
    driver.prefill(1, text(0, 101))
    assert driver.pool.counts().held == 26


def test_a_hit_ends_where_a_whole_window_is_cached():
    driver = Driver(20)
    driver.serve(text(0, 201))
    (row,) = driver.reserve(new_leases=[opening(1, text(0, 202))]).rows
    assert (row.start, len(row.new_pages), len(row.window_pages)) == (200, 51, 3)
    assert driver.serve(text(0, 150) + text(900, 9)) < 100  # the full layers have 148 tokens of it


def test_long_prompts_leave_the_windows_of_a_turn_and_a_system_prompt():
    driver, chat = Driver(30), text(0, 300)
    driver.serve(chat, Hints(anchor=241, preamble=150))
    driver.serve(text(1000, 600))
    assert driver.serve(chat[:241] + text(2000, 9)) == 240
    assert driver.serve(chat[:150] + text(3000, 9)) == 148


def test_a_shared_prefix_with_no_hint_hits_from_its_third_request():
    driver = Driver(30)
    hits = [driver.serve(text(0, 150) + text(1000 * own, 200)) for own in (1, 2, 3)]
    assert hits[1] < hits[2] == 148


def test_the_window_of_a_prefix_that_a_request_waits_for_is_kept():
    driver, waiter, rows = Driver(12), opening(2, text(0, 150) + text(900, 9)), []

    def ask():
        if driver.pool.counts().held < 25:
            rows.extend(driver.reserve(new_leases=[waiter]).rows)

    driver.prefill(1, text(0, 400), between=ask)
    assert rows == []
    assert driver.reserve(new_leases=[waiter]).rows[0].start == 148


def test_pages_that_a_step_in_flight_will_leave_behind_are_no_shortage():
    driver, tokens = Driver(3), text(0, 12)
    (row,) = driver.reserve(new_leases=[opening(1, tokens)], tokens=12).rows
    reserved = driver.reserve([ExtendLease(1, 12, 13)])
    assert (reserved.rows, reserved.short) == ([], False)
    driver.commit(row, tokens)
    assert driver.reserve([ExtendLease(1, 12, 13)]).rows[0].window_pages == row.window_pages[:1]


def test_a_stream_leaves_the_last_page_to_a_newcomer():
    driver = Driver(4)
    driver.reserve(new_leases=[opening(1, text(0, 12))], tokens=12)
    reserved = driver.reserve([ExtendLease(1, 12, 13)], [opening(2, [500])])
    assert ([row.lease for row in reserved.rows], reserved.short) == ([2], False)


def test_a_shortage_of_window_pages_is_told_with_what_a_request_holds_of_them():
    driver = Driver(3)
    driver.prefill(1, text(0, 3))
    driver.prefill(2, text(100, 7))
    refused = driver.reserve(new_leases=[opening(3, text(200, 90))])
    assert (refused.refused, refused.window_tokens) == ((3, 3), 12)
    short = driver.reserve([ExtendLease(2, 8, 9)])
    assert (short.short, short.window_tokens) == (True, 12)


def test_a_corrupt_lease_also_takes_the_windows_that_it_has_passed_out_of_the_cache():
    driver = Driver(100)
    driver.prefill(1, text(0, 101))
    driver.pool.handle(Release(1, 1, 0, evicts_pages=True))
    assert driver.pool.window_counts().free == 100


def test_a_corrupt_lease_leaves_no_window_of_a_prefix_that_it_computed_beside_another():
    driver = Driver(30)
    driver.prefill(1, text(0, 400))
    driver.prefill(2, text(0, 150) + text(900, 99), Hints(preamble=150), max_cached=0)
    driver.pool.handle(Release(1, 2, 0, evicts_pages=True))
    assert driver.serve(text(0, 150) + text(2000, 9)) < 148


def test_the_last_prompt_that_is_admitted_still_runs_in_chunks():
    driver, tokens, rows = Driver(150), text(0, 99), {}
    for lease in count(1):
        if not (first_rows := driver.reserve(new_leases=[opening(lease, tokens[lease:])], tokens=12).rows):
            break
        rows[lease] = first_rows[0]
    last = max(rows)
    driver.commit(rows[last], tokens[last:])
    assert last > 45
    assert driver.reserve([ExtendLease(last, 12, 28)]).rows[0].end == 28
