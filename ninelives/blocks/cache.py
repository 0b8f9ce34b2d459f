"""The prefix cache: what a new lease can take from it, and what a running one adds to it."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.slots import Slots, decrement
from ninelives.blocks.windows import Windows
from ninelives.errors import InvariantError
from ninelives.messages.prompt_key import ROOT_DIGEST
from ninelives.messages.scheduling import OpenLease, Release
from ninelives.specs.capacity import Capacity


class PageCount(NamedTuple):
    pages: int = 0
    window_pages: int = 0

    def exceeds(self, other: "PageCount") -> bool:
        return self.pages > other.pages or self.window_pages > other.window_pages


@dataclass(slots=True)
class _Candidate:
    """The last lease that `open` tried. Its hashes are kept, since the queue's head may wait for long."""

    lease: int
    digests: list[bytes]
    need: PageCount  # at its last try


class PrefixCache:
    """A hit is a run of indexed pages. It must also end at a snapshot, or a cached window, if there are any.

    A request that a recovery has paused also finds its unfinished page, so it computes nothing twice.
    """

    def __init__(
        self, capacity: Capacity, pages: Pages, slots: Slots, windows: Windows | None, *, enabled: bool
    ) -> None:
        self._capacity = capacity
        self._pages = pages
        self._slots = slots
        self._windows = windows
        self._has_state = slots.total > 0
        self._enabled = enabled
        self._pending = Counter[bytes]()  # pages that open leases are about to compute
        self._candidate = _Candidate(-1, [], PageCount())

    def open(self, new_lease: OpenLease, room: PageCount) -> Lease | None:
        """Start a lease on its cached prefix. None means wait: for room, or for a longer prefix."""
        if self._candidate.lease != new_lease.lease:
            self._candidate = _Candidate(new_lease.lease, self._digests(new_lease), PageCount())
        if (self._has_state and not self._slots.available) or self.need.exceeds(room):
            return None
        digests, windows = self._candidate.digests, self._windows
        reachable = digests[: new_lease.max_cached // self._capacity.page_size]
        matched = self._pages.find(reachable)
        depth = self._deepest(digests[: len(matched)])
        if self._must_wait(reachable, depth):
            return None
        hits, digest = matched[:depth], digests[depth - 1] if depth else ROOT_DIGEST
        window_hits = windows.find(digests[:depth]) if windows else []
        if tail := self._find_tail(new_lease, depth, digest):
            hits += self._pages.find([tail])
            window_hits += windows.pages.find([tail]) if windows else []
        # Cached pages that no request holds count as free, so only the hits in use lower the need.
        in_use = sum(page in self._pages.ref_counts for page in hits)
        self._candidate.need = PageCount(
            self._capacity.pages_for(len(new_lease.key.tokens)) - in_use,
            windows.need(new_lease, depth, window_hits) if windows else 0,
        )
        if self.need.exceeds(room) or (windows and not windows.can_start(window_hits, has_tail=bool(tail))):
            return None
        for page in hits:
            self._pages.share(page)
        pending = deque(() if self._has_state else digests[depth:])
        self._pending.update(pending)
        lease = Lease(
            key=new_lease.key,
            pages=hits,
            peak_pages=self._capacity.peak_pages(new_lease.max_length),
            committed_pages=depth,
            digest=digest,
            slots=self._slots.open(new_lease, digests, len(matched), depth) if self._has_state else None,
            window=windows.open(new_lease, window_hits, len(matched), digests[:depth]) if windows else None,
            pending=pending,
            request=new_lease.request,
            cached_tokens=new_lease.max_cached if tail else depth * self._capacity.page_size,
        )
        if tail:  # the lease goes on writing it
            self._forget(lease, depth)
        return lease

    @property
    def need(self) -> PageCount:
        """Beyond its hit, of the last lease that `open` tried."""
        return self._candidate.need

    def commit(self, lease: Lease, tokens: list[int]) -> None:
        """Index the lease's next pages, which hold these tokens, and the snapshots at their ends."""
        size = self._capacity.page_size
        for digest in lease.key.chain_digests(lease.digest, lease.committed_pages * size, tokens, size):
            self._index_next(lease, digest)
            lease.committed_pages += 1
            lease.digest = digest
            if lease.pending:
                decrement(self._pending, [lease.pending.popleft()])
            if lease.slots:
                self._slots.commit(lease.slots, lease.committed_pages * size, digest)

    def release(self, lease: Lease, message: Release) -> None:
        """The lease will add nothing more. With `evicts_pages`, all that it used leaves the cache."""
        spoilt_from = 0 if message.evicts_pages else message.spoilt_from
        if spoilt_from is not None:
            self._forget(lease, spoilt_from // self._capacity.page_size)
        elif message.tail and self._enabled and not self._has_state:
            self._index_next(lease, lease.key.tail_digest(lease.digest, message.tail, lease.request))
        decrement(self._pending, lease.pending)
        if lease.slots:
            is_spoilt = message.spoilt_from == lease.cached_tokens
            self._slots.release(lease.slots, evicts_all=message.evicts_pages, has_spoilt_hit=is_spoilt)

    def audit_idle(self) -> None:
        if self._pending:
            raise InvariantError("a page is pending, but no lease is open")

    def _index_next(self, lease: Lease, digest: bytes) -> None:
        """The page after those that it has committed."""
        self._pages.add_to_index(lease.pages[lease.committed_pages], digest)
        if self._windows and lease.window:
            self._windows.commit(lease.window, digest)

    def _forget(self, lease: Lease, place: int) -> None:
        """Its pages from this place on leave the index."""
        if self._windows and lease.window:
            self._windows.forget(lease.window, place)
        for page in lease.pages[place:]:
            self._pages.remove_from_index(page)

    def _deepest(self, matched: list[bytes]) -> int:
        """How many of the matched pages make a hit, which needs the part of every cache group."""
        while True:
            depth = self._slots.deepest(matched) if self._has_state else len(matched)
            if not self._windows or (whole := self._windows.deepest(matched[:depth])) == depth:
                return depth
            matched = matched[:whole]

    def _find_tail(self, new_lease: OpenLease, depth: int, parent: bytes) -> bytes | None:
        """The digest of the unfinished page that the request left, if the hit reaches it."""
        start, end = depth * self._capacity.page_size, new_lease.max_cached
        if not 0 < end - start < self._capacity.page_size:
            return None
        digest = new_lease.key.tail_digest(parent, new_lease.key.tokens[start:end], new_lease.request)
        has_window = not self._windows or digest in self._windows.pages
        return digest if has_window and digest in self._pages else None

    def _digests(self, new_lease: OpenLease) -> list[bytes]:
        if not self._enabled:
            return []
        return list(new_lease.key.page_digests(self._capacity.page_size))

    def _must_wait(self, reachable: list[bytes], depth: int) -> bool:
        """Whether a running lease is about to lengthen the hit by enough to wait for, and not repeat."""
        if self._has_state:
            return self._slots.is_pending(reachable[depth:])
        enough = depth + (self._slots.spacing.min_gain - 1) // self._capacity.page_size
        if enough >= len(reachable) or reachable[enough] not in self._pending:
            return False
        if self._windows:
            shared = enough + sum(1 for _ in takewhile(self._pending.__contains__, reachable[enough:]))
            self._windows.keep_for_waiter(reachable[:shared])
        return True
