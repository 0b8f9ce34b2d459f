"""Slots of recurrent state: one live for each lease, and the rest as snapshots of cached prefixes.

State cannot be cut back to an earlier token as KV can, so a prefix hits only where a snapshot was taken.
A snapshot stands at the end of a page, under that page's digest, and never changes. It is best effort: a
live state always takes its slot.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ninelives.blocks.snapshots import Kind, Snapshots
from ninelives.blocks.windows import PROMPT_TAIL
from ninelives.errors import InvariantError
from ninelives.messages.scheduling import OpenLease


@dataclass(frozen=True)
class Spacing:
    """Distances between snapshots, in tokens."""

    min_gain: int = 32  # a second snapshot, or a wait for one, must save this much
    prompt_tail: int = PROMPT_TAIL  # in a tool loop, the next call may rewrite this much of a prompt's end
    prompt_interval: int = 4096  # between the expendable snapshots of a long prompt
    output_interval: int = 48  # between those that follow a log, each replacing the last, for a recovery


@dataclass(slots=True)
class LeaseSlots:
    """The slots and snapshots of one lease."""

    slot: int
    restored_from: int  # a slot, or -1
    prompt_length: int
    digests: Sequence[bytes]  # the digests of its log when it opened
    pending: dict[int, bytes]  # reuse points still to save, by position, the most valuable first
    kept: list[bytes]  # the reuse points that it keeps from eviction, whichever lease saves them
    hit: bytes | None  # the snapshot that it started from
    branches: list[bytes]  # those of its reuse points that other conversations share
    saved_until: int  # the position of its hit, or of its latest save
    planned_until: int = 0  # saves are planned up to this position
    last_output: bytes | None = None  # its last snapshot in the output
    last_chunk: bytes | None = None  # likewise in the prompt, until a later one is made
    expendable: list[bytes] = field(default_factory=list)  # those that it made in the middle of its prompt
    saves: dict[int, int] = field(default_factory=dict)  # slots being written, by position


class Slots:
    """Every slot is free, a snapshot, or allocated: as a live state, or for a snapshot being written."""

    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.spacing = Spacing()
        self._page_size = page_size
        self._free = list(range(total - 1, -1, -1))
        self._snapshots = Snapshots(total)
        self._allocated = 0
        self._pending: set[bytes] = set()  # reuse points that some lease is about to make
        self._open_digests: Counter[bytes] = Counter()  # of the open leases, computed or not

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._snapshots)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def deepest(self, digests: Sequence[bytes]) -> int:
        """How many of these matched pages are at or before the deepest snapshot."""
        return next((n for n in range(len(digests), 0, -1) if digests[n - 1] in self._snapshots), 0)

    def is_pending(self, beyond_hit: Sequence[bytes]) -> bool:
        """Whether a running lease is about to make a snapshot that is worth waiting for."""
        return not self._pending.isdisjoint(beyond_hit[(self.spacing.min_gain - 1) // self._page_size :])

    def open(self, new_lease: OpenLease, digests: Sequence[bytes], matched: int, hit: int) -> LeaseSlots:
        """Lend a live slot, and decide which snapshots the lease should make and which it should keep.

        Of the pages in `digests`, the first `matched` are in the index and the first `hit` are taken.
        """
        branches = self._branch_points(new_lease, digests, matched, hit)
        wanted = dict.fromkeys([*self._reuse_points(new_lease), *branches])
        reuse_points = {page: digests[page - 1] for page in wanted if 0 < page <= len(digests)}
        pending = {
            page * self._page_size: digest
            for page, digest in reuse_points.items()
            if page > hit and digest not in self._pending
        }
        # A tool loop hits far past its turn's anchor, and any chat far past its system prompt. Both are kept.
        kept = [*reuse_points.values(), *(one for one in digests[:hit] if one in self._snapshots.branches)]
        restored = digests[hit - 1] if hit else None
        source = self._snapshots.slot_of(restored) if restored else -1  # before `_allocate` can evict it
        self._touch([*kept, restored] if restored else kept)
        self._pending.update(pending.values())
        self._open_digests.update(digests)
        return LeaseSlots(
            slot=self._allocate(),
            restored_from=source,
            prompt_length=new_lease.prompt_length,
            digests=digests,
            pending=pending,
            kept=kept,
            hit=restored,
            branches=[digests[page - 1] for page in branches],
            saved_until=hit * self._page_size,
        )

    def _branch_points(
        self, new_lease: OpenLease, digests: Sequence[bytes], matched: int, hit: int
    ) -> list[int]:
        """In pages: where the log leaves the cached and running ones, and where its system prompt ends."""
        size = self._page_size
        limit = min(len(digests), new_lease.max_cached // size)
        while matched < limit and digests[matched] in self._open_digests:
            matched += 1
        shared = (matched, min(new_lease.hints.preamble // size, len(digests)))
        return [page for page in shared if (page - hit) * size >= self.spacing.min_gain]

    def _reuse_points(self, new_lease: OpenLease) -> list[int]:
        """In pages: the anchor, the prompt's end unless the anchor is near, and the last picture's end."""
        end, anchor = new_lease.prompt_length - 1, new_lease.hints.anchor
        if not anchor:
            positions = [end]
        elif end - anchor < self.spacing.min_gain:
            positions = [min(anchor, end)]
        else:
            positions = [anchor, end - self.spacing.prompt_tail]
        positions += [min(span.end, end) for span in new_lease.key.media[-1:]]
        return [position // self._page_size for position in positions]

    def plan_saves(self, lease: LeaseSlots, start: int, end: int) -> tuple[tuple[int, int], ...]:
        """Lend slots for the snapshots that a row may be the first to pass, as far as there are any."""
        size, start = self._page_size, max(start, lease.planned_until)
        end = lease.planned_until = max(start, end)
        if end // size == start // size:
            return ()
        positions = [position for position in lease.pending if start < position <= end]
        latest, regular = end - end % size, end - end % self._in_pages(self.spacing.prompt_interval)
        if start < regular and end <= lease.prompt_length and regular not in positions:
            positions.append(regular)
        if latest - max([lease.saved_until, *positions]) >= self._in_pages(self.spacing.output_interval):
            positions.append(latest)
        for position in positions:
            self._touch(lease.kept)
            if self._free or self._may_evict(lease, position):
                lease.saves[position] = self._allocate()
                lease.saved_until = max(lease.saved_until, position)
            elif position in lease.pending:
                self._pending.remove(lease.pending.pop(position))
        return tuple((at, lease.saves[at]) for at in sorted(positions) if at in lease.saves)

    def _in_pages(self, tokens: int) -> int:
        return max(1, tokens // self._page_size) * self._page_size

    def _may_evict(self, lease: LeaseSlots, position: int) -> bool:
        victim = self._snapshots.next_victim()
        if position in lease.pending:
            return victim is not None
        if position <= lease.prompt_length:
            # One long prompt must not flush the reuse points.
            return self._snapshots.kind_of(victim) is Kind.EXPENDABLE
        return victim is not None and victim not in lease.kept

    def commit(self, lease: LeaseSlots, position: int, digest: bytes) -> None:
        """The page that ends at `position` has been computed. So has the snapshot there, if any."""
        if (slot := lease.saves.pop(position, None)) is None:
            return
        self._allocated -= 1
        snapshots, is_new = self._snapshots, digest not in self._snapshots
        if is_new:
            snapshots.add(digest, slot, Kind.EXPENDABLE)
        else:
            self._free.append(slot)
        if snapshots.kind_of(lease.last_chunk) is Kind.EXPENDABLE:
            self._evict([lease.last_chunk])
        lease.last_chunk = None
        if position in lease.pending:
            self._pending.remove(lease.pending.pop(position))
            snapshots.touch(digest, Kind.REUSE_POINT)
            if digest in lease.branches:
                snapshots.branches.add(digest)
            if lease.hit and lease.hit not in lease.kept:
                snapshots.touch(lease.hit, Kind.EXPENDABLE)  # its conversation has moved on
        elif is_new and position > lease.prompt_length:
            if snapshots.kind_of(lease.last_output) is Kind.OUTPUT:
                self._evict([lease.last_output])
            snapshots.touch(digest, Kind.OUTPUT)
            lease.last_output = digest
        elif is_new and position % self._in_pages(self.spacing.prompt_interval):
            lease.last_chunk = digest
        elif is_new:
            lease.expendable.append(digest)

    def release(self, lease: LeaseSlots, *, evicts_all: bool, has_spoilt_hit: bool) -> None:
        """The lease will make nothing more. Its slots come back once it has drained."""
        self._pending.difference_update(lease.pending.values())
        decrement(self._open_digests, lease.digests)
        self._touch(lease.kept)
        if evicts_all:
            self._evict([*lease.kept, *lease.expendable, lease.hit, lease.last_chunk, lease.last_output])
        elif has_spoilt_hit:
            self._evict([lease.hit])

    def deallocate(self, lease: LeaseSlots) -> None:
        self._free += [lease.slot, *lease.saves.values()]
        self._allocated -= 1 + len(lease.saves)

    def check(self) -> None:
        if self.available + self._allocated != self.total:
            raise InvariantError(
                f"{self.available} available and {self._allocated} allocated slots are not {self.total}"
            )

    def audit(self, leases: Iterable[LeaseSlots]) -> None:
        allocated = [slot for lease in leases for slot in (lease.slot, *lease.saves.values())]
        if sorted([*self._free, *self._snapshots.slots(), *allocated]) != list(range(self.total)):
            raise InvariantError("the slots in use are not those that the leases hold")
        if not allocated and (self._pending or self._open_digests):
            raise InvariantError("a snapshot is pending, but no lease is open")

    def _allocate(self) -> int:
        if not self._free:
            self._evict([self._snapshots.next_victim()])
        self._allocated += 1
        return self._free.pop()

    def _touch(self, reuse_points: Sequence[bytes]) -> None:
        """Put these last in line for eviction, and the first of them last of all."""
        for digest in reversed(reuse_points):
            self._snapshots.touch(digest, Kind.REUSE_POINT)

    def _evict(self, digests: Iterable[bytes | None]) -> None:
        for digest in digests:
            if digest is not None and digest in self._snapshots:
                self._free.append(self._snapshots.remove(digest))


def decrement(counts: Counter[bytes], digests: Iterable[bytes]) -> None:
    """Undo `counts.update(digests)`. Unlike `Counter.subtract`, it leaves no key with a count of zero."""
    for digest in digests:
        counts[digest] -= 1
        if not counts[digest]:
            del counts[digest]
