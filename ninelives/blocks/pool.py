"""The block-pool actor. It lends pages and state slots to leases, and it alone knows their numbers."""

from collections import Counter
from itertools import chain

import msgspec

from ninelives.blocks.cache import PrefixCache
from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.slots import Slots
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

    An illegal want or commit changes nothing, and is answered with `Revoked`. A failed check of the pool
    itself raises InvariantError.
    """

    accepts = (Reserve, Retire, Release)

    def __init__(self, epoch: int, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.surpluses = 0  # wants for fewer pages than the lease held, as after rejected drafts
        self._epoch = epoch
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._pages = Pages(capacity.num_pages)
        self._slots = Slots(capacity.num_slots, capacity.page_size)
        self._cache = PrefixCache(capacity, self._pages, self._slots, is_on=prefix_caching)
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

    def counts(self) -> PoolCounts:
        pages, draining = self._pages, self._draining_pages()
        return PoolCounts(pages.total, pages.free, len(pages.users) - draining, pages.cached, draining)

    def slot_counts(self) -> SlotCounts:
        slots = self._slots
        return SlotCounts(slots.total, slots.free, slots.total - slots.available, slots.cached)

    def audit(self) -> None:
        self._audited_step = self._retired_step
        leases = [*self._leases.values(), *self._draining]
        self._slots.audit(lease.holding for lease in leases if lease.holding)
        if not self._leases:
            self._cache.audit_idle()
        self._pages.audit(chain.from_iterable(lease.pages for lease in leases))

    def _reserve(self, message: Reserve) -> list[Message]:
        """Running leases come first, then new ones, then drafts, and snapshots get what is left."""
        rows, refusals, missing = self._meet(message.wants)
        first_rows = [] if missing else self._admit(message)
        if not missing and (wanted := {want.lease: want.drafts for want in message.wants if want.drafts}):
            spare_tokens = message.spare_tokens - sum(row.end - row.start for row in first_rows)
            rows = self._with_drafts(rows, wanted, spare_tokens)
        slots = {}
        for row in first_rows:
            if holding := self._leases[row.lease].holding:
                slots[row.lease] = holding.slot, holding.restored_from
        rows += first_rows
        if self._slots.total and self._prefix_caching:
            size = self._capacity.page_size
            rows = [self._with_saves(row) if row.reach // size > row.start // size else row for row in rows]
        short = missing > 0 and missing > self._pages.available + self._draining_pages()
        return [*refusals, Reserved(self._epoch, rows, short, slots)]

    def _meet(self, wants: list[ExtendLease]) -> tuple[list[Row], list[Revoked], int]:
        """Return a row for each want that is met, the illegal ones, and the pages that the others lack."""
        rows, refusals, missing, size = [], [], 0, self._capacity.page_size
        for want in wants:
            lease, reach = self._leases.get(want.lease), want.end + want.slack
            if lease and 0 <= len(lease.pages) * size - reach < size:  # most rows end in the last page held
                rows.append(Row(want.lease, want.start, want.end, (), (), want.slack))
                continue
            pages = self._capacity.pages_for(reach)
            if lease is None or pages > lease.peak_pages:
                reason = f"it wants {pages} pages and may hold {lease.peak_pages if lease else 0}"
                refusals.append(Revoked(self._epoch, want.lease, reason))
            elif pages - len(lease.pages) > self._pages.available:
                missing += pages - len(lease.pages)
            else:
                self.surpluses += pages < len(lease.pages)
                rows.append(Row(want.lease, want.start, want.end, self._grow(lease, pages), (), want.slack))
        return rows, refusals, missing

    def _with_saves(self, row: Row) -> Row:
        holding = self._leases[row.lease].holding
        saves = holding and self._slots.plan_saves(holding, row.start, row.reach)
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
        taken = tuple([self._pages.take() for _ in range(pages - len(lease.pages))])
        lease.pages += taken
        return taken

    def _admit(self, message: Reserve) -> list[Row]:
        """Open leases in order, until one must wait. Return the first row of each."""
        rows: list[Row] = []
        spare_tokens, allowance = message.spare_tokens, message.allowance
        for application in message.applications:
            fits = spare_tokens >= (1 if message.may_chunk else len(application.tokens))
            if not fits or (allowance and allowance.is_spent):
                break
            if (lease := self._cache.open(application)) is None:
                break
            self._leases[application.lease] = lease
            start = len(lease.pages) * self._capacity.page_size
            end = min(len(application.tokens), start + spare_tokens)
            if allowance:
                end, allowance = allowance.take(start, end)
            self._grow(lease, self._capacity.pages_for(end))
            rows.append(Row(application.lease, start, end, tuple(lease.pages)))
            spare_tokens -= end - start
        return rows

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
        self._cache.release(lease, spoiled=message.spoiled)
        lease.last_step = message.last_step
        self._drain([lease])

    def _drain(self, leases: list[Lease]) -> None:
        """Take back what these released leases hold, or keep them for later if a step still names them."""
        for lease in leases:
            if lease.last_step > self._retired_step:
                self._draining.append(lease)
                continue
            for page in reversed(lease.pages):  # so that a prefix outlives what follows it
                self._pages.give_back(page)
            if lease.holding:
                self._slots.give_back(lease.holding)

    def _draining_pages(self) -> int:
        """Pages that only released leases use, and that are therefore on their way back."""
        uses = Counter(chain.from_iterable(lease.pages for lease in self._draining))
        return sum(self._pages.users.get(page) == count for page, count in uses.items())
