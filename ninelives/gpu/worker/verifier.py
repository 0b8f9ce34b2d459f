"""Checks what an earlier worker left in the pools, before a step reads it. That worker may have run wild.

A page is trusted once it has been verified, or zeroed for a new use. A snapshot is verified when a lease
starts from it. A live recurrent state has no checksum, and the host never names one after a death.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.checksums import Labels, cell_labels, snapshot_label

Least = Callable[[list[int]], list[int]]
"""Gives the least of each value among the ranks."""

_SOUND = 2**62


class Pools(Protocol):
    def page_labels(self, pages: Sequence[int]) -> list[Labels]:
        """For each pool of pages, as [pages, page size]."""

    def slot_labels(self, slots: Sequence[int]) -> list[Labels]: ...
    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None: ...


class Hit(NamedTuple):
    """What a new lease takes from the cache."""

    tokens: Sequence[int]  # its log
    length: int  # of the prefix that is cached
    pages: Sequence[int]  # its page table so far
    snapshot: int  # a slot, or -1


class Verifier:
    def __init__(self, pools: Pools, page_size: int, num_pages: int, num_slots: int) -> None:
        self.unverified_slots = set(range(num_slots))
        self.least: Least = lambda own: own
        self._pools = pools
        self._page_size = page_size
        self._is_trusted = np.zeros(num_pages, np.bool_)

    def claim_pages(self, pages: Sequence[int]) -> None:
        """They are lent for new tokens. Some kernels read a whole page, and so it must hold no NaN."""
        if unknown := [page for page in pages if not self._is_trusted[page]]:
            self._pools.zero(unknown)
            self._is_trusted[unknown] = True

    def claim_slots(self, slots: Iterable[int]) -> None:
        self.unverified_slots.difference_update(slots)

    def verify(self, hits: Sequence[Hit]) -> list[int | None]:
        """Return where each is spoilt from, or None. For a spoilt snapshot, that is the hit's length."""
        if not hits:
            return []
        size = self._page_size
        tables = [np.array(hit.pages[: -(-hit.length // size)], np.int64) for hit in hits]
        pages = np.unique(np.concatenate([table[~self._is_trusted[table]] for table in tables]))
        slots = sorted(self.unverified_slots.intersection(hit.snapshot for hit in hits))
        if not (len(pages) or slots):
            return [None] * len(hits)
        page_labels = self._pools.page_labels(pages.tolist()) if len(pages) else []
        slot_labels = self._pools.slot_labels(slots) if slots else []
        verdicts = []
        for hit, table in zip(hits, tables, strict=True):
            wrong = [self._first_wrong_cell(hit, table, pages, labels) for labels in page_labels]
            if hit.snapshot in slots:
                found = (labels[slots.index(hit.snapshot)] for labels in slot_labels)
                wrong += (hit.length for label in found if label != snapshot_label(hit.length))
            verdicts.append(min(wrong, default=_SOUND))
        verdicts = self.least(verdicts)
        for hit, table, verdict in zip(hits, tables, verdicts, strict=True):
            if verdict == _SOUND:
                if hit.length % size and not self._is_trusted[table[-1]]:
                    self._pools.zero([int(table[-1])], hit.length % size)
                self._is_trusted[table] = True
                self.unverified_slots.discard(hit.snapshot)
        return [None if verdict == _SOUND else verdict for verdict in verdicts]

    def _first_wrong_cell(
        self, hit: Hit, table: NDArray[np.int64], pages: NDArray[np.int64], labels: Labels
    ) -> int:
        """`labels` are those of `pages`, which are sorted."""
        size, places = self._page_size, np.flatnonzero(~self._is_trusted[table])
        positions = np.add.outer(places * size, np.arange(size)).ravel()
        found = labels[np.searchsorted(pages, table[places])].ravel()[positions < hit.length]
        positions = positions[positions < hit.length]
        wrong = positions[found != cell_labels(hit.tokens[: hit.length])[positions]]
        return int(wrong[0]) if len(wrong) else _SOUND
