"""The prefix cache: what a new lease can take from it, and what a running one adds to it."""

from collections import Counter, deque
from dataclasses import dataclass

from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.prefixes import count_out, page_digests, root_digest
from ninelives.blocks.slots import Slots
from ninelives.errors import InvariantError
from ninelives.messages.scheduling import OpenLease
from ninelives.specs.capacity import Capacity


@dataclass(slots=True)
class _Applicant:
    """The last lease that was applied for. It is remembered, since the queue's head may wait for long."""

    lease: int
    path: list[bytes]
    needed_pages: int = 0  # at its last try


class PrefixCache:
    """A hit is a run of indexed pages. With recurrent state, it must also end at a snapshot."""

    def __init__(self, capacity: Capacity, pages: Pages, slots: Slots, *, is_on: bool) -> None:
        self._capacity = capacity
        self._pages = pages
        self._slots = slots
        self._has_state = slots.total > 0
        self._is_on = is_on
        self._promised = Counter[bytes]()  # pages that open leases are about to compute
        self._applicant = _Applicant(-1, [])

    def open(self, application: OpenLease) -> Lease | None:
        """Start a lease on its cached prefix. None means wait: for room, or for a longer prefix."""
        if self._has_state and not self._slots.available:
            return None
        if self._applicant.lease != application.lease:
            self._applicant = _Applicant(application.lease, self._path(application))
        if self._applicant.needed_pages > self._pages.available:
            return None
        path = self._applicant.path
        reachable = path[: application.max_cached // self._capacity.page_size]
        matched = self._pages.find(reachable)
        depth = self._slots.deepest(path[: len(matched)]) if self._has_state else len(matched)
        if self._is_coming(reachable[depth:]):
            return None
        hits = matched[:depth]
        in_use = sum(page in self._pages.users for page in hits)  # the other hits count as available
        self._applicant.needed_pages = self._capacity.pages_for(len(application.tokens)) - in_use
        if self._applicant.needed_pages > self._pages.available:
            return None
        for page in hits:
            self._pages.share(page)
        promised = deque(() if self._has_state else path[depth:])
        self._promised.update(promised)
        return Lease(
            pages=hits,
            peak_pages=self._capacity.peak_pages(application.max_length),
            committed_pages=depth,
            digest=path[depth - 1] if depth else root_digest(application.salt),
            holding=self._slots.open(application, path, len(matched), depth) if self._has_state else None,
            promised=promised,
        )

    def commit(self, lease: Lease, tokens: list[int]) -> None:
        """Index the lease's next pages, which hold these tokens, and the snapshots at their ends."""
        size = self._capacity.page_size
        for digest in page_digests(lease.digest, tokens, size):
            self._pages.publish(lease.pages[lease.committed_pages], digest)
            lease.committed_pages += 1
            lease.digest = digest
            if lease.promised:
                count_out(self._promised, [lease.promised.popleft()])
            if lease.holding:
                self._slots.commit(lease.holding, lease.committed_pages * size, digest)

    def release(self, lease: Lease, *, spoiled: bool) -> None:
        """The lease will add nothing more. If it is spoiled, all that it read or wrote leaves the cache."""
        if spoiled:
            for page in lease.pages:
                self._pages.unpublish(page)
        count_out(self._promised, lease.promised)
        if lease.holding:
            self._slots.release(lease.holding, spoiled=spoiled)

    def audit_idle(self) -> None:
        if self._promised:
            raise InvariantError("a page is promised, but no lease is open")

    def _path(self, application: OpenLease) -> list[bytes]:
        if not self._is_on:
            return []
        return list(page_digests(root_digest(application.salt), application.tokens, self._capacity.page_size))

    def _is_coming(self, beyond_hit: list[bytes]) -> bool:
        """Whether a running lease is about to lengthen the hit by enough to wait for, and not repeat."""
        if self._has_state:
            return self._slots.is_coming(beyond_hit)
        enough = (self._slots.spacing.worth - 1) // self._capacity.page_size
        return enough < len(beyond_hit) and beyond_hit[enough] in self._promised
