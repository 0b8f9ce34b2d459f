"""The block-pool actor. It lends pages and state slots to leases, and it alone knows their numbers."""

from collections import Counter, deque
from dataclasses import dataclass
from itertools import chain

import msgspec

from ninelives.blocks.pages import Pages
from ninelives.blocks.prefixes import page_digests, root_digest
from ninelives.blocks.slots import Holding, Slots
from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.scheduling import (
    Application,
    Commit,
    Release,
    Reserve,
    Reserved,
    Retire,
    Revoked,
    Want,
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
    cached: int  # checkpoints


@dataclass(slots=True)
class Lease:
    pages: list[int]
    peak_pages: int
    committed_pages: int
    digest: bytes  # of the last committed page
    holding: Holding | None  # None for a model with no recurrent state
    promised: deque[bytes]  # the pages of its log that it has yet to commit, if pages alone make a hit
    last_step: int = 0  # set on release


@dataclass(slots=True)
class Applicant:
    """The last lease that was applied for. It is remembered, since the queue's head may wait for long."""

    lease: int
    path: list[bytes]  # the digests of its pages
    needed_pages: int = 0  # at its last try


class BlockPool:
    accepts = (Reserve, Retire, Release)

    def __init__(self, epoch: int, capacity: Capacity, *, prefix_caching: bool) -> None:
        self.surpluses = 0  # wants for fewer pages than the lease held, as after rejected drafts
        self._epoch = epoch
        self._capacity = capacity
        self._prefix_caching = prefix_caching
        self._pages = Pages(capacity.num_pages)
        self._slots = Slots(capacity.num_slots, capacity.page_size)
        self._leases: dict[int, Lease] = {}
        self._draining: list[Lease] = []
        self._promised = Counter[bytes]()
        self._retired_step = 0
        self._audited_step = 0
        self._applicant = Applicant(-1, [])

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
        if self._promised and not self._leases:
            raise InvariantError("a page is promised, but no lease is open")
        self._pages.audit(chain.from_iterable(lease.pages for lease in leases))

    def _reserve(self, message: Reserve) -> list[Message]:
        rows, refusals, missing = self._meet(message.wants)
        firsts = [] if missing else self._admit(message)
        if not missing and (wishes := {want.lease: want.drafts for want in message.wants if want.drafts}):
            spare_tokens = message.spare_tokens - sum(row.end - row.start for row in firsts)
            rows = self._with_drafts(rows, wishes, spare_tokens)
        slots = {}
        for row in firsts:
            if holding := self._leases[row.lease].holding:
                slots[row.lease] = holding.slot, holding.restored_from
        rows += firsts
        if self._slots.total and self._prefix_caching:  # last, so that checkpoints get only what is left
            size = self._capacity.page_size
            rows = [self._with_saves(row) if row.reach // size > row.start // size else row for row in rows]
        short = missing > 0 and missing > self._pages.available + self._draining_pages()
        return [*refusals, Reserved(self._epoch, rows, short, slots)]

    def _meet(self, wants: list[Want]) -> tuple[list[Row], list[Revoked], int]:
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

    def _with_drafts(self, rows: list[Row], wishes: dict[int, int], spare_tokens: int) -> list[Row]:
        """Share the tokens evenly, since a row's first draft is the likeliest to be accepted."""
        size, share, granted = self._capacity.page_size, spare_tokens // len(wishes), []
        for row in rows:
            lease = self._leases[row.lease]
            room = min(len(lease.pages) + self._pages.available, lease.peak_pages) * size - row.reach
            if drafts := min(wishes.get(row.lease, 0), share, room):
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
        rows: list[Row] = []
        spare_tokens, allowance = message.spare_tokens, message.allowance
        for application in message.applications:
            fits = spare_tokens >= (1 if message.may_chunk else len(application.tokens))
            lease = self._open(application) if fits and not (allowance and allowance.is_spent) else None
            if lease is None:
                break
            start = len(lease.pages) * self._capacity.page_size
            end = min(len(application.tokens), start + spare_tokens)
            if allowance:
                end, allowance = allowance.take(start, end)
            self._grow(lease, self._capacity.pages_for(end))
            rows.append(Row(application.lease, start, end, tuple(lease.pages)))
            spare_tokens -= end - start
        return rows

    def _open(self, application: Application) -> Lease | None:
        """Lease the cached prefix, if the rest of the log would fit beside it as things stand."""
        if self._slots.total and not self._slots.available:
            return None
        if self._applicant.lease != application.lease:
            self._applicant = Applicant(application.lease, self._path(application))
        if self._applicant.needed_pages > self._pages.available:
            return None
        path = self._applicant.path
        reachable = path[: application.max_cached // self._capacity.page_size]
        matched = self._pages.find(reachable)
        depth = self._slots.deepest(path[: len(matched)]) if self._slots.total else len(matched)
        if self._is_coming(reachable[depth:]):
            return None
        hits = matched[:depth]
        in_use = sum(page in self._pages.users for page in hits)
        self._applicant.needed_pages = self._capacity.pages_for(len(application.tokens)) - in_use
        if self._applicant.needed_pages > self._pages.available:
            return None
        for page in hits:
            self._pages.share(page)
        lease = self._leases[application.lease] = Lease(
            pages=hits,
            peak_pages=self._capacity.peak_pages(application.max_length),
            committed_pages=depth,
            digest=path[depth - 1] if depth else root_digest(application.salt),
            holding=self._slots.open(application, path, len(matched), depth) if self._slots.total else None,
            promised=deque(() if self._slots.total else path[depth:]),
        )
        self._promised.update(lease.promised)
        return lease

    def _is_coming(self, beyond_hit: list[bytes]) -> bool:
        """Whether a running lease is about to lengthen the hit by enough to wait for, and not repeat."""
        if self._slots.total:
            return self._slots.is_coming(beyond_hit)
        enough = (self._slots.spacing.worth - 1) // self._capacity.page_size
        return enough < len(beyond_hit) and beyond_hit[enough] in self._promised

    def _settle_promise(self, lease: Lease) -> None:
        digest = lease.promised.popleft()
        self._promised[digest] -= 1
        if not self._promised[digest]:
            del self._promised[digest]

    def _path(self, application: Application) -> list[bytes]:
        if not self._prefix_caching:
            return []
        return list(page_digests(root_digest(application.salt), application.tokens, self._capacity.page_size))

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
        for digest in page_digests(lease.digest, commit.tokens, size):
            self._pages.publish(lease.pages[lease.committed_pages], digest)
            lease.committed_pages += 1
            lease.digest = digest
            if lease.promised:
                self._settle_promise(lease)
            if lease.holding:
                self._slots.commit(lease.holding, lease.committed_pages * size, digest)
        return None

    def _release(self, message: Release) -> None:
        if (lease := self._leases.pop(message.lease, None)) is None:
            return
        if message.spoiled:
            for page in lease.pages:
                self._pages.unpublish(page)
        while lease.promised:
            self._settle_promise(lease)
        if lease.holding:
            self._slots.release(lease.holding, spoiled=message.spoiled)
        lease.last_step = message.last_step
        self._drain([lease])

    def _drain(self, leases: list[Lease]) -> None:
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
