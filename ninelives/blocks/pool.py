"""The block-pool actor. It lends pages and state slots to leases, and it alone knows their numbers."""

import sys
from collections import Counter
from itertools import chain

import msgspec

from ninelives.blocks.cache import PrefixCache
from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.slots import Slots
from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.scheduling import (
    Commit,
    ExtendLease,
    Release,
    Reserve,
    Reserved,
    Retire,
    Revoked,
)
from ninelives.messages.steps import Row
from ninelives.specs.capacity import Capacity

AUDITED_PAGES_PER_STEP = 256  # an idle pool is audited once enough steps have passed to pay for it

Contents = tuple[Pages, Slots]


class PoolCounts(msgspec.Struct, frozen=True):
    total: int
    free: int
    held: int
    cached: int
    draining: int


class SlotCounts(msgspec.Struct, frozen=True):
    total: int
    free: int
    held: int  # by leases, live or draining
    cached: int  # snapshots


class BlockPool:
    """A lease opens on a cached prefix, grows with its rows, and drains after its release.

    An illegal extension or commit changes nothing, and is answered with `Revoked`. A failed check of the pool
    itself raises InvariantError.
    """

    accepts = (Reserve, Retire, Release)

    def __init__(
        self, epoch: int, capacity: Capacity, *, prefix_caching: bool, contents: Contents | None = None
    ) -> None:
        self.over_allocations = 0  # extensions to fewer pages than are held, as after rejected drafts
        self._epoch = epoch
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._pages, self._slots = contents or (
            Pages(capacity.num_pages),
            Slots(capacity.num_slots, capacity.page_size),
        )
        self._cache = PrefixCache(capacity, self._pages, self._slots, enabled=prefix_caching)
        self._leases: dict[int, Lease] = {}
        self._draining: list[Lease] = []
        self._retired_step = 0
        self._audited_step = 0

    def handle(self, message: Message) -> list[Message]:
        effects: list[Message] = []
        match message:
            case Reserve():
                effects = self._reserve(message)
            case Retire():
                effects = self._retire(message)
            case Release():
                self._release(message)
        self._pages.check()
        self._slots.check()
        unaudited = (self._retired_step - self._audited_step) * AUDITED_PAGES_PER_STEP
        if not self._leases and not self._draining and unaudited >= self._pages.total:
            self.audit()
        return effects

    def hand_over(self, releases: list[Release]) -> Contents:
        """The worker is dead, so no step will retire. Return what is cached, for the next epoch's pool."""
        self._retired_step = sys.maxsize
        for release in releases:
            self._release(release)
        leases, self._draining = self._draining, []
        self._drain(leases)
        if self._pages.available < self._pages.total or self._slots.available < self._slots.total:
            raise InvariantError("a page or a slot is in use, but no lease is open")
        return self._pages, self._slots

    def counts(self) -> PoolCounts:
        pages, draining = self._pages, self._draining_pages()
        return PoolCounts(pages.total, pages.free, len(pages.ref_counts) - draining, pages.cached, draining)

    def slot_counts(self) -> SlotCounts:
        slots = self._slots
        return SlotCounts(slots.total, slots.free, slots.total - slots.available, slots.cached)

    def audit(self) -> None:
        self._audited_step = self._retired_step
        leases = [*self._leases.values(), *self._draining]
        self._slots.audit(lease.slots for lease in leases if lease.slots)
        if not self._leases:
            self._cache.audit_idle()
        self._pages.audit(chain.from_iterable(lease.pages for lease in leases))

    def _reserve(self, message: Reserve) -> list[Message]:
        """Running leases come first, then new ones, then drafts, and snapshots get what is left."""
        rows, refusals, missing = self._extend_leases(message.extensions)
        first_rows, refused = ([], None) if missing else self._admit(message)
        if not missing and (
            wanted := {
                extension.lease: extension.drafts for extension in message.extensions if extension.drafts
            }
        ):
            spare_tokens = message.spare_tokens - sum(row.end - row.start for row in first_rows)
            rows = self._with_drafts(rows, wanted, spare_tokens)
        slots = {}
        for row in first_rows:
            if lease_slots := self._leases[row.lease].slots:
                slots[row.lease] = lease_slots.slot, lease_slots.restored_from
        rows += first_rows
        if self._slots.total and self._prefix_caching:
            size = self._capacity.page_size
            rows = [self._with_saves(row) if row.reach // size > row.start // size else row for row in rows]
        short = missing > 0 and missing > self._pages.available + self._draining_pages()
        return [*refusals, Reserved(self._epoch, rows, short, slots, refused)]

    def _extend_leases(self, extensions: list[ExtendLease]) -> tuple[list[Row], list[Revoked], int]:
        """Return a row for each granted extension, the illegal ones, and the pages that the rest lack."""
        rows, refusals, missing, size = [], [], 0, self._capacity.page_size
        for extension in extensions:
            lease, reach = self._leases.get(extension.lease), extension.end + extension.slack
            if lease and 0 <= len(lease.pages) * size - reach < size:  # most rows end in the last page held
                rows.append(Row(extension.lease, extension.start, extension.end, (), (), extension.slack))
                continue
            pages = self._capacity.pages_for(reach)
            if lease is None or pages > lease.peak_pages:
                reason = f"it asks for {pages} pages and may hold {lease.peak_pages if lease else 0}"
                refusals.append(Revoked(self._epoch, extension.lease, reason))
            elif pages - len(lease.pages) > self._pages.available:
                missing += pages - len(lease.pages)
            else:
                self.over_allocations += pages < len(lease.pages)
                rows.append(
                    Row(
                        extension.lease,
                        extension.start,
                        extension.end,
                        self._grow(lease, pages),
                        (),
                        extension.slack,
                    )
                )
        return rows, refusals, missing

    def _with_saves(self, row: Row) -> Row:
        lease_slots = self._leases[row.lease].slots
        saves = lease_slots and self._slots.plan_saves(lease_slots, row.start, row.reach)
        return msgspec.structs.replace(row, saves=saves) if saves else row

    def _with_drafts(self, rows: list[Row], wanted: dict[int, int], spare_tokens: int) -> list[Row]:
        """Share the tokens evenly, since a row's first draft is the likeliest to be accepted."""
        size, share, granted = self._capacity.page_size, spare_tokens // len(wanted), []
        for row in rows:
            lease = self._leases[row.lease]
            room = min(len(lease.pages) + self._pages.available, lease.peak_pages) * size - row.reach
            if drafts := min(wanted.get(row.lease, 0), share, room):
                pages = row.new_pages + self._grow(lease, self._capacity.pages_for(row.reach + drafts))
                row = Row(row.lease, row.start, row.end, pages, (), row.slack, drafts)
            granted.append(row)
        return granted

    def _grow(self, lease: Lease, pages: int) -> tuple[int, ...]:
        """Hold at least so many pages, and return the new ones. Holding more already is legal."""
        if pages <= len(lease.pages):
            return ()
        taken = tuple([self._pages.allocate() for _ in range(pages - len(lease.pages))])
        lease.pages += taken
        return taken

    def _admit(self, message: Reserve) -> tuple[list[Row], tuple[int, int] | None]:
        """Open leases in order, until one must wait. Return the first row of each, and `Reserved.refused`."""
        rows: list[Row] = []
        spare_tokens, prefill_budget = message.spare_tokens, message.prefill_budget
        for new_lease in message.new_leases:
            fits = spare_tokens >= (1 if message.may_chunk else len(new_lease.key.tokens))
            if not fits or (prefill_budget and prefill_budget.is_spent):
                break
            room_pages = self._pages.available - message.promised_pages
            if (lease := self._cache.open(new_lease, room_pages)) is None:
                lacking = self._cache.needed_pages - room_pages
                return rows, (new_lease.lease, max(lacking - self._draining_pages(), 0) if lacking > 0 else 0)
            self._leases[new_lease.lease] = lease
            start = lease.cached_tokens
            end = min(len(new_lease.key.tokens), start + spare_tokens)
            if prefill_budget:
                end, prefill_budget = prefill_budget.take(start, end)
            self._grow(lease, self._capacity.pages_for(end))
            rows.append(Row(new_lease.lease, start, end, tuple(lease.pages)))
            spare_tokens -= end - start
        return rows, None

    def _retire(self, message: Retire) -> list[Message]:
        self._retired_step = message.step
        refusals = [self._commit(commit) for commit in message.commits if self._prefix_caching]
        leases, self._draining = self._draining, []
        self._drain(leases)
        return [refusal for refusal in refusals if refusal]

    def _commit(self, commit: Commit) -> Revoked | None:
        lease, size = self._leases.get(commit.lease), self._capacity.page_size
        if lease is None or commit.start != lease.committed_pages * size:
            return Revoked(self._epoch, commit.lease, f"a commit at {commit.start} does not follow its last")
        if commit.start + len(commit.tokens) > len(lease.pages) * size:
            return Revoked(self._epoch, commit.lease, f"a commit runs past its {len(lease.pages)} pages")
        self._cache.commit(lease, commit.tokens)
        return None

    def _release(self, message: Release) -> None:
        if (lease := self._leases.pop(message.lease, None)) is None:
            return
        self._cache.release(lease, message)
        lease.last_step = message.last_step
        self._drain([lease])

    def _drain(self, leases: list[Lease]) -> None:
        """Take back what these released leases hold, or keep them for later if a step still names them."""
        for lease in leases:
            if lease.last_step > self._retired_step:
                self._draining.append(lease)
                continue
            for page in reversed(lease.pages):  # so that a prefix outlives what follows it
                self._pages.deallocate(page)
            if lease.slots:
                self._slots.deallocate(lease.slots)

    def _draining_pages(self) -> int:
        """Pages that only released leases use, and that are therefore on their way back."""
        uses = Counter(chain.from_iterable(lease.pages for lease in self._draining))
        return sum(self._pages.ref_counts.get(page) == count for page, count in uses.items())
