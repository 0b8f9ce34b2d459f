"""The block-pool actor. It lends pages and state slots to leases, and it alone knows their numbers."""

import sys
from collections.abc import Iterable
from itertools import chain

import msgspec

from ninelives.blocks.cache import PageCount, PrefixCache
from ninelives.blocks.lease import Lease
from ninelives.blocks.pages import Pages
from ninelives.blocks.slots import Slots
from ninelives.blocks.windows import LeaseWindow, Windows
from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.media import span_around, spans_from
from ninelives.messages.scheduling import (
    Commit,
    Release,
    Reserve,
    Reserved,
    Retire,
    Revoked,
)
from ninelives.messages.steps import Row
from ninelives.specs.capacity import Capacity

AUDITED_PAGES_PER_STEP = 256  # an idle pool is audited once enough steps have passed to pay for it

Contents = tuple[Pages, Slots, Windows | None]


class PoolCounts(msgspec.Struct, frozen=True):
    total: int
    free: int
    held: int
    cached: int
    draining: int

    @property
    def usage(self) -> float:
        """The share in use. Cached pages that no request holds count as free."""
        return (self.held + self.draining) / max(self.total, 1)


NO_POOL = PoolCounts(0, 0, 0, 0, 0)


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
        self._pages, self._slots, self._windows = contents or (
            Pages(capacity.num_pages),
            Slots(capacity.num_slots, capacity.page_size),
            Windows(capacity) if capacity.window else None,
        )
        self._cache = PrefixCache(capacity, self._pages, self._slots, self._windows, enabled=prefix_caching)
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
        if self._windows:
            self._windows.pages.check()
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
        has_window_pages = self._windows and self._windows.pages.ref_counts
        if self._pages.ref_counts or has_window_pages or self._slots.available < self._slots.total:
            raise InvariantError("a page or a slot is in use, but no lease is open")
        return self._pages, self._slots, self._windows

    def counts(self) -> PoolCounts:
        return _counts(self._pages, self._draining_pages()) if self._capacity.has_full_layers else NO_POOL

    def window_counts(self) -> PoolCounts:
        if not self._windows:
            return NO_POOL
        pages = self._windows.pages
        draining = chain.from_iterable(window.pages for window in _windows_of(self._draining))
        return _counts(pages, pages.returning(draining))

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
        if self._windows:
            self._windows.pages.audit(chain.from_iterable(window.pages for window in _windows_of(leases)))

    def _reserve(self, message: Reserve) -> list[Message]:
        """Running leases come first, then new ones, then drafts, and snapshots get what is left."""
        rows, refusals, missing = self._extend_leases(message)
        self._note_planned(rows)
        short = missing.pages > 0 and missing.pages > self._pages.available + self._draining_pages()
        first_rows: list[Row] = []
        refused, lacking = None, PageCount()
        if not short and missing.window_pages and missing.window_pages > self._coming_window_pages():
            short, lacking = True, PageCount(window_pages=missing.window_pages)
        elif not missing.pages and message.new_leases:
            first_rows, waiting, lacking = self._admit(message)
            refused = None if waiting is None else (waiting, lacking.pages or lacking.window_pages)
        if not any(missing) and (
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
        size = self._capacity.page_size
        if self._slots.total and self._prefix_caching:
            rows = [self._with_saves(row) if row.reach // size > row.start // size else row for row in rows]
        if self._windows:
            rows = [self._with_window_pages(row) if row.new_pages else row for row in rows]
        window_tokens = self._capacity.window_span * size if lacking.window_pages and not lacking.pages else 0
        return [*refusals, Reserved(self._epoch, rows, short, slots, refused, window_tokens)]

    def _extend_leases(self, message: Reserve) -> tuple[list[Row], list[Revoked], PageCount]:
        """Return a row for each granted extension, the illegal ones, and the pages that the rest lack."""
        rows, refusals, size, windows = [], [], self._capacity.page_size, self._windows
        missing = missing_in_window = 0
        spared = min(len(message.new_leases), 1)  # a window page for a newcomer, or all might stay borrowed
        for extension in message.extensions:
            lease, reach = self._leases.get(extension.lease), extension.end + extension.slack
            if lease and 0 <= len(lease.pages) * size - reach < size:  # most rows end in the last page held
                rows.append(Row(extension.lease, extension.start, extension.end, (), (), extension.slack))
                continue
            pages = self._capacity.pages_for(reach)
            if lease is None or pages > lease.peak_pages:
                reason = f"it asks for {pages} pages and may hold {lease.peak_pages if lease else 0}"
                refusals.append(Revoked(self._epoch, extension.lease, reason))
                continue
            end = self._cut(lease, extension.start, extension.end, spared)
            count = self._capacity.pages_for(reach - extension.end + end) - len(lease.pages)
            left_over = 0 if lease.key.media else spared  # a span that cannot be cut may need every page
            if count > self._pages.available:
                missing += count
            elif windows and lease.window and count > windows.allowance(lease.window, left_over):
                # With drafts in flight it can wait, as their step may show that it needs no more.
                missing_in_window += 0 if extension.slack else count
            else:
                self.over_allocations += count < 0
                new_pages = self._grow(lease, len(lease.pages) + count)
                rows.append(Row(extension.lease, extension.start, end, new_pages, (), extension.slack))
        return rows, refusals, PageCount(missing, missing_in_window)

    def _cut(self, lease: Lease, start: int, end: int, spared: int = 0) -> int:
        """Where a chunk must end for the window pages that it can have. It keeps a token, or a whole span."""
        if self._windows and lease.window:
            end = min(end, max(self._windows.reach(lease.window, spared), start + 1))
            if (
                self._capacity.whole_span_tokens
                and end > start
                and (span := span_around(lease.key.media, end))
            ):
                return span.start if span.start > start else span.end
        return end

    def _note_planned(self, rows: list[Row]) -> None:
        for row in rows if self._windows else ():
            if window := self._leases[row.lease].window:
                window.planned = row.end

    def _with_window_pages(self, row: Row) -> Row:
        window = self._leases[row.lease].window
        pages = window.pages[-len(row.new_pages) :] if window else ()
        return msgspec.structs.replace(row, window_pages=tuple(pages))

    def _with_saves(self, row: Row) -> Row:
        lease_slots = self._leases[row.lease].slots
        saves = lease_slots and self._slots.plan_saves(lease_slots, row.start, row.reach)
        return msgspec.structs.replace(row, saves=saves) if saves else row

    def _with_drafts(self, rows: list[Row], wanted: dict[int, int], spare_tokens: int) -> list[Row]:
        """Share the tokens evenly, since a row's first draft is the likeliest to be accepted."""
        size, share, granted = self._capacity.page_size, spare_tokens // len(wanted), []
        windows = self._windows
        for row in rows:
            lease = self._leases[row.lease]
            available = min(self._pages.available, (windows.pages if windows else self._pages).available)
            room = min(len(lease.pages) + available, lease.peak_pages) * size - row.reach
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
        if self._windows and lease.window:
            self._windows.grow(lease.window, len(taken))
        return taken

    def _admit(self, message: Reserve) -> tuple[list[Row], int | None, PageCount]:
        """Open leases in order, until one must wait. Return their first rows, that one, and what it lacks."""
        rows: list[Row] = []
        spare_tokens, prefill_budget = message.spare_tokens, message.prefill_budget
        window_room, promised = self._window_room(), message.promised_pages
        for new_lease in message.new_leases:
            fits = spare_tokens >= (1 if message.may_chunk else len(new_lease.key.tokens))
            if not fits or (prefill_budget and prefill_budget.is_spent):
                break
            room = PageCount(self._pages.available - promised, window_room)
            lease, need = self._cache.open(new_lease, room), self._cache.need
            if lease is None:
                lacking = need.pages - room.pages - self._draining_pages() if need.pages > room.pages else 0
                lacking_in_window = need.window_pages - window_room
                return rows, new_lease.lease, PageCount(max(lacking, 0), max(lacking_in_window, 0))
            self._leases[new_lease.lease] = lease
            start = lease.cached_tokens
            end = self._cut(lease, start, min(_text_end(lease), start + spare_tokens))
            if prefill_budget:
                end, prefill_budget = prefill_budget.take(start, end)
            self._grow(lease, self._capacity.pages_for(end))
            rows.append(Row(new_lease.lease, start, end, tuple(lease.pages)))
            self._note_planned(rows[-1:])
            spare_tokens -= end - start
            window_room -= need.window_pages
            promised += self._capacity.pages_for(len(lease.key.tokens)) - len(lease.pages)
        return rows, None, PageCount()

    def _retire(self, message: Retire) -> list[Message]:
        self._retired_step = message.step
        refusals = [self._commit(one) for one in message.commits if self._prefix_caching or self._windows]
        leases, self._draining = self._draining, []
        self._drain(leases)
        return [refusal for refusal in refusals if refusal]

    def _commit(self, commit: Commit) -> Revoked | None:
        lease, size = self._leases.get(commit.lease), self._capacity.page_size
        if lease is None or commit.start != lease.committed_pages * size:
            return Revoked(self._epoch, commit.lease, f"a commit at {commit.start} does not follow its last")
        if commit.start + len(commit.tokens) > len(lease.pages) * size:
            return Revoked(self._epoch, commit.lease, f"a commit runs past its {len(lease.pages)} pages")
        if self._prefix_caching:
            self._cache.commit(lease, commit.tokens)
        else:
            lease.committed_pages += len(commit.tokens) // size
        if self._windows and lease.window:
            self._windows.slide(lease.window, lease.committed_pages)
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
            if self._windows and lease.window:
                self._windows.deallocate(lease.window)

    def _draining_pages(self) -> int:
        """Pages that only released leases use, and that are therefore on their way back."""
        return self._pages.returning(chain.from_iterable(lease.pages for lease in self._draining))

    def _coming_window_pages(self) -> int:
        running, draining = _windows_of(self._leases.values()), _windows_of(self._draining)
        return self._windows.coming(running, draining) if self._windows else 0

    def _window_room(self) -> int:
        if not self._windows:
            return 0
        return self._windows.room(_windows_of(self._leases.values()), _windows_of(self._draining))


def _text_end(lease: Lease) -> int:
    """A first row stops before any span, since only its hit tells which ones must be encoded."""
    spans = spans_from(lease.key.media, lease.cached_tokens)
    return max(spans[0].start, lease.cached_tokens) if spans else len(lease.key.tokens)


def _windows_of(leases: Iterable[Lease]) -> list[LeaseWindow]:
    return [lease.window for lease in leases if lease.window]


def _counts(pages: Pages, draining: int) -> PoolCounts:
    return PoolCounts(pages.total, pages.free, len(pages.ref_counts) - draining, pages.cached, draining)
