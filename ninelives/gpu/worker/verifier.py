"""Checks what an earlier worker left in the pools, before a step reads it. It may have been corrupted.

A page is trusted once it has been verified, or zeroed for a new use. A snapshot is verified when a lease
starts from it. A live recurrent state has no checksum, and the host never names one after a death.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.checksums import Labels, cell_labels, snapshot_label
from ninelives.messages.steps import Row
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec

Least = Callable[[list[int]], list[int]]
"""Gives the least of each value among the ranks."""

_SOUND = 2**62


class Pools(Protocol):
    def page_labels(self, pages: Sequence[int], *, in_window: bool = False) -> list[Labels]:
        """Return each pool's labels for these pages, as [pages, page size]."""

    def slot_labels(self, slots: Sequence[int]) -> list[Labels]: ...
    def zero(self, pages: Sequence[int], first_cell: int = 0, *, in_window: bool = False) -> None: ...


class Hit(NamedTuple):
    """What a new lease takes from the cache."""

    tokens: Sequence[int]  # its log
    row: Row  # its first, which starts after the cached prefix
    snapshot: int  # a slot, or -1


class Verifier:
    def __init__(self, pools: Pools, spec: WorkerSpec) -> None:
        self.unverified_slots = set(range(spec.pool_slots))
        self.least: Least = lambda own: own
        self._pools = pools
        self._pages = [PageTrust(pools, spec.page_size, spec.pool_pages, in_window=False)]
        if spec.num_window_pages:
            self._pages.append(PageTrust(pools, spec.page_size, spec.pool_window_pages, in_window=True))

    def claim_pages(self, pages: Sequence[int], *, in_window: bool = False) -> None:
        """Prepare pages for new tokens. Some kernels read a whole page, so it must hold no NaN."""
        self._pages[in_window].claim(pages)

    def claim_slots(self, slots: Iterable[int]) -> None:
        self.unverified_slots.difference_update(slots)

    def verify(self, hits: Sequence[Hit]) -> list[int | None]:
        """Return where each is spoilt from, or None. For a spoilt snapshot, that is the hit's length."""
        if not hits:
            return []
        checks = [wrong for pages in self._pages if (wrong := pages.check(hits))]
        if slots := sorted(self.unverified_slots.intersection(hit.snapshot for hit in hits)):
            labels = self._pools.slot_labels(slots)
            checks.append([_check_snapshot(hit, slots, labels) for hit in hits])
        if not checks:
            return [None] * len(hits)
        verdicts = self.least([min(wrong) for wrong in zip(*checks, strict=True)])
        for hit, verdict in zip(hits, verdicts, strict=True):
            if verdict == _SOUND:
                for pages in self._pages:
                    pages.trust(hit)
                self.unverified_slots.discard(hit.snapshot)
        return [None if verdict == _SOUND else verdict for verdict in verdicts]


class PageTrust:
    """Tracks which pages of one pool are trusted."""

    def __init__(self, pools: Pools, page_size: int, num_pages: int, *, in_window: bool) -> None:
        self._pools = pools
        self._page_size = page_size
        self._in_window = in_window
        self._is_trusted = np.zeros(num_pages, np.bool_)

    def claim(self, pages: Sequence[int]) -> None:
        if unknown := [page for page in pages if not self._is_trusted[page]]:
            self._pools.zero(unknown, in_window=self._in_window)
            self._is_trusted[unknown] = True

    def check(self, hits: Sequence[Hit]) -> list[int]:
        """Return each hit's first wrong position, or nothing if all their pages are trusted."""
        tables = [self._table(hit) for hit in hits]
        pages = np.unique(np.concatenate([table[~self._is_trusted[table]] for table in tables]))
        if not len(pages):
            return []
        found = self._pools.page_labels(pages.tolist(), in_window=self._in_window)
        return [
            min((self._first_wrong_cell(hit, table, pages, labels) for labels in found), default=_SOUND)
            for hit, table in zip(hits, tables, strict=True)
        ]

    def trust(self, hit: Hit) -> None:
        table, cells = self._table(hit), hit.row.start % self._page_size
        if cells and not self._is_trusted[table[-1]]:
            self._pools.zero([int(table[-1])], cells, in_window=self._in_window)
        self._is_trusted[table] = True

    def _table(self, hit: Hit) -> NDArray[np.int64]:
        """The cached pages. They end with the prefix, and only window pages may begin after its start."""
        row = hit.row
        pages = row.window_pages if self._in_window else row.new_pages
        fresh = len(row.new_pages) - cdiv(row.start, self._page_size)
        return np.array(pages[: len(pages) - fresh], np.int64)

    def _first_wrong_cell(
        self, hit: Hit, table: NDArray[np.int64], pages: NDArray[np.int64], labels: Labels
    ) -> int:
        """`labels` are those of `pages`, which are sorted."""
        size = self._page_size
        length = hit.row.start
        places = np.flatnonzero(~self._is_trusted[table])
        first = cdiv(length, size) - len(table)
        positions = np.add.outer((first + places) * size, np.arange(size)).ravel()
        found = labels[np.searchsorted(pages, table[places])].ravel()[positions < length]
        positions = positions[positions < length]
        wrong = positions[found != cell_labels(hit.tokens[:length])[positions]]
        return int(wrong[0]) if len(wrong) else _SOUND


def _check_snapshot(hit: Hit, slots: list[int], labels: list[Labels]) -> int:
    """`labels` are those of `slots`, for each pool."""
    if hit.snapshot not in slots:
        return _SOUND
    place, length = slots.index(hit.snapshot), hit.row.start
    return length if any(found[place] != snapshot_label(length) for found in labels) else _SOUND
