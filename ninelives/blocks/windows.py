"""Pages of the layers with a window. A lease holds only those that its next rows can read.

A page leaves a lease when the tokens that it has committed put the page out of the window. Every step in
flight starts after those tokens, so the page need not drain. It stays cached until its room is needed, and
a prefix hits only where the whole window before its end is cached.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from ninelives.blocks.pages import Pages
from ninelives.messages.scheduling import OpenLease
from ninelives.specs.capacity import Capacity

PROMPT_TAIL = 16  # tokens of a prompt's end that the next prompt may rewrite


@dataclass(slots=True)
class LeaseWindow:
    """The window pages of one lease. They stand beside the last of its other pages."""

    first: int  # the place in the page table of the first that it holds
    pages: list[int]
    digests: list[bytes]  # of its hit and of what it has committed, from the log's start
    log_pages: int  # of its log when it opened
    kept: list[range]  # places whose pages later prompts are expected to hit
    planned: int = 0  # where its last row ends


class Windows:
    """A lease is owed `window_span` pages. A chunk borrows more, which come back when it retires."""

    def __init__(self, capacity: Capacity) -> None:
        self.pages = Pages(capacity.num_window_pages)
        self._capacity = capacity
        self._span = capacity.window_span
        self._awaited: set[bytes] = set()  # the window of a prefix for which a request has waited

    def deepest(self, digests: Sequence[bytes]) -> int:
        """How many of these matched pages are at or before the last end of a window that is cached."""
        depth = place = len(digests)
        while place > self._capacity.window_start(depth):
            place -= 1
            if digests[place] not in self.pages:
                depth = place
        return depth

    def find(self, digests: Sequence[bytes]) -> list[int]:
        """The window at the end of a prefix that hits."""
        return self.pages.find(digests[self._capacity.window_start(len(digests)) :])

    def keep_for_waiter(self, digests: Sequence[bytes]) -> None:
        """A request waits for this prefix, whose window the lease that computes it would run past."""
        self._awaited = set(digests[self._capacity.window_start(len(digests)) :])

    def need(self, new_lease: OpenLease, depth: int, hits: Sequence[int]) -> int:
        """For the last window of its log. Hits that are in use lower that, if they lie in that window."""
        log_pages = self._capacity.pages_for(len(new_lease.key.tokens))
        start = self._capacity.window_start(log_pages - 1)
        lasting = hits[max(start - self._capacity.window_start(depth), 0) :]
        return log_pages - start - sum(page in self.pages.ref_counts for page in lasting)

    def can_start(self, hits: Sequence[int], *, has_tail: bool) -> bool:
        """Whether a first row would have a page to write now, whatever is on its way back."""
        return has_tail or self.pages.available > sum(page not in self.pages.ref_counts for page in hits)

    def open(self, new_lease: OpenLease, hits: list[int], matched: int, digests: list[bytes]) -> LeaseWindow:
        """The first `matched` pages of the log are in the index, and `digests` are those of its hit."""
        for page in hits:
            self.pages.share(page)
        size, start, depth = self._capacity.page_size, self._capacity.window_start, len(digests)
        end, hints = new_lease.prompt_length - 1, new_lease.hints
        positions = [hints.preamble, hints.anchor, end - PROMPT_TAIL, end]
        positions += [span.end for span in new_lease.key.media[-1:]]
        reuse_points = {depth, matched, *(position // size for position in positions)}
        return LeaseWindow(
            first=start(depth),
            pages=hits,
            digests=digests,
            log_pages=self._capacity.pages_for(len(new_lease.key.tokens)),
            kept=[range(start(point), point) for point in reuse_points],
        )

    def allowance(self, lease: LeaseWindow, spared: int) -> int:
        """The pages that it may take now. Beyond those that it is owed, it leaves so many to others."""
        available = self.pages.available
        return min(max(self._span - len(lease.pages), available - spared, 0), available)

    def reach(self, lease: LeaseWindow, spared: int) -> int:
        """How far its next chunk may go. It borrows half of what is left, so that the cache keeps some."""
        taken = self.allowance(lease, max(self.pages.available // 2, spared))
        return (lease.first + len(lease.pages) + taken) * self._capacity.page_size

    def grow(self, lease: LeaseWindow, count: int) -> None:
        lease.pages += [self.pages.allocate() for _ in range(count)]

    def commit(self, lease: LeaseWindow, digest: bytes) -> None:
        self.pages.add_to_index(lease.pages[len(lease.digests) - lease.first], digest)
        lease.digests.append(digest)

    def slide(self, lease: LeaseWindow, committed_pages: int) -> None:
        """Take back the pages that no row after the committed ones can read."""
        count = self._capacity.window_start(committed_pages) - lease.first
        for place, page in enumerate(lease.pages[:count], lease.first):
            is_kept = any(place in kept for kept in lease.kept) or self.pages.digest_of(page) in self._awaited
            self.pages.deallocate(page, is_expendable=not is_kept)
        del lease.pages[:count]
        lease.first += count

    def forget(self, lease: LeaseWindow, place: int) -> None:
        """Its pages from this place on leave the index, as do those that it has passed."""
        for page in lease.pages[max(place - lease.first, 0) :]:
            self.pages.remove_from_index(page)
        for digest in lease.digests[place:]:
            self.pages.discard(digest)

    def deallocate(self, lease: LeaseWindow) -> None:
        for page in reversed(lease.pages):
            self.pages.deallocate(page)

    def coming(self, running: Iterable[LeaseWindow], draining: Iterable[LeaseWindow]) -> int:
        """The pages that are available once the steps in flight have retired."""
        passed = (lease.pages[: self._passing(lease)] for lease in running)
        uses = chain(*passed, *(lease.pages for lease in draining))
        return self.pages.available + self.pages.returning(uses)

    def room(self, running: Collection[LeaseWindow], draining: Iterable[LeaseWindow]) -> int:
        """What is left of those for new leases, when each running one can finish its prompt and go on."""
        owed = 0
        for lease in running:
            pages = min(max(lease.log_pages, self._capacity.pages_for(lease.planned + 1)), self._span)
            owed += max(pages - len(lease.pages) + self._passing(lease), 0)
        return self.coming(running, draining) - owed - self._capacity.window_headroom

    def _passing(self, lease: LeaseWindow) -> int:
        """How many of its pages its rows in flight will leave behind, if they accept no draft."""
        return max(self._capacity.window_start(lease.planned // self._capacity.page_size) - lease.first, 0)
