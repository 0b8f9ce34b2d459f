"""The prefix cache: what a new lease can take from it, and what a running one adds to it."""

from collections import Counter, deque
from dataclasses import dataclass

from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.slots import Slots, decrement
from ninelives.errors import InvariantError
from ninelives.messages.prompt_key import ROOT_DIGEST
from ninelives.messages.scheduling import OpenLease, Release
from ninelives.specs.capacity import Capacity


@dataclass(slots=True)
class _Candidate:
    """The last lease that `open` tried. Its hashes are kept, since the queue's head may wait for long."""

    lease: int
    digests: list[bytes]
    needed_pages: int = 0  # at its last try


class PrefixCache:
    """A hit is a run of indexed pages. With recurrent state, it must also end at a snapshot.

    A request that a recovery has paused also finds its unfinished page, so it computes nothing twice.
    """

    def __init__(self, capacity: Capacity, pages: Pages, slots: Slots, *, enabled: bool) -> None:
        self._capacity = capacity
        self._pages = pages
        self._slots = slots
        self._has_state = slots.total > 0
        self._enabled = enabled
        self._pending = Counter[bytes]()  # pages that open leases are about to compute
        self._candidate = _Candidate(-1, [])

    def open(self, new_lease: OpenLease, room_pages: int) -> Lease | None:
        """Start a lease on its cached prefix. None means wait: for room, or for a longer prefix."""
        if self._candidate.lease != new_lease.lease:
            self._candidate = _Candidate(new_lease.lease, self._digests(new_lease))
        if self._has_state and not self._slots.available:
            return None
        if self._candidate.needed_pages > room_pages:
            return None
        digests = self._candidate.digests
        reachable = digests[: new_lease.max_cached // self._capacity.page_size]
        matched = self._pages.find(reachable)
        depth = self._slots.deepest(digests[: len(matched)]) if self._has_state else len(matched)
        if self._is_pending(reachable[depth:]):
            return None
        hits, digest = matched[:depth], digests[depth - 1] if depth else ROOT_DIGEST
        tail = self._find_tail(new_lease, depth, digest)
        hits += tail
        # Cached pages that no request holds count as free, so only the hits in use lower the need.
        in_use = sum(page in self._pages.ref_counts for page in hits)
        self._candidate.needed_pages = self._capacity.pages_for(len(new_lease.key.tokens)) - in_use
        if self._candidate.needed_pages > room_pages:
            return None
        for page in hits:
            self._pages.share(page)
        for page in tail:
            self._pages.remove_from_index(page)
        pending = deque(() if self._has_state else digests[depth:])
        self._pending.update(pending)
        return Lease(
            key=new_lease.key,
            pages=hits,
            peak_pages=self._capacity.peak_pages(new_lease.max_length),
            committed_pages=depth,
            digest=digest,
            slots=self._slots.open(new_lease, digests, len(matched), depth) if self._has_state else None,
            pending=pending,
            request=new_lease.request,
            cached_tokens=new_lease.max_cached if tail else depth * self._capacity.page_size,
        )

    @property
    def needed_pages(self) -> int:
        """Beyond its hit, by the last lease that `open` tried."""
        return self._candidate.needed_pages

    def commit(self, lease: Lease, tokens: list[int]) -> None:
        """Index the lease's next pages, which hold these tokens, and the snapshots at their ends."""
        size = self._capacity.page_size
        for digest in lease.key.chain_digests(lease.digest, lease.committed_pages * size, tokens, size):
            self._pages.add_to_index(lease.pages[lease.committed_pages], digest)
            lease.committed_pages += 1
            lease.digest = digest
            if lease.pending:
                decrement(self._pending, [lease.pending.popleft()])
            if lease.slots:
                self._slots.commit(lease.slots, lease.committed_pages * size, digest)

    def release(self, lease: Lease, message: Release) -> None:
        """The lease will add nothing more. If it is corrupt, all that it read or wrote leaves the cache."""
        spoilt_from = 0 if message.corrupt else message.spoilt_from
        if spoilt_from is not None:
            for page in lease.pages[spoilt_from // self._capacity.page_size :]:
                self._pages.remove_from_index(page)
        elif message.tail and self._enabled and not self._has_state:
            digest = lease.key.tail_digest(lease.digest, message.tail, lease.request)
            self._pages.add_to_index(lease.pages[lease.committed_pages], digest)
        decrement(self._pending, lease.pending)
        if lease.slots:
            is_spoilt = message.spoilt_from == lease.cached_tokens
            self._slots.release(lease.slots, corrupt=message.corrupt, has_spoilt_hit=is_spoilt)

    def audit_idle(self) -> None:
        if self._pending:
            raise InvariantError("a page is pending, but no lease is open")

    def _find_tail(self, new_lease: OpenLease, depth: int, parent: bytes) -> list[int]:
        """The unfinished page that the request left, if the hit reaches it."""
        start, end = depth * self._capacity.page_size, new_lease.max_cached
        if not 0 < end - start < self._capacity.page_size:
            return []
        key = new_lease.key
        return self._pages.find([key.tail_digest(parent, key.tokens[start:end], new_lease.request)])

    def _digests(self, new_lease: OpenLease) -> list[bytes]:
        if not self._enabled:
            return []
        return list(new_lease.key.page_digests(self._capacity.page_size))

    def _is_pending(self, beyond_hit: list[bytes]) -> bool:
        """Whether a running lease is about to lengthen the hit by enough to wait for, and not repeat."""
        if self._has_state:
            return self._slots.is_pending(beyond_hit)
        enough = (self._slots.spacing.min_gain - 1) // self._capacity.page_size
        return enough < len(beyond_hit) and beyond_hit[enough] in self._pending
