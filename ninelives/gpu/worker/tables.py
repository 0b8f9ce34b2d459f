"""Writes the leases' new pages to the device's tables, and sees that none of them holds a NaN."""

from collections.abc import Sequence
from typing import Any

from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.gpu.worker.verifier import Verifier
from ninelives.messages.steps import Row
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec


class PageTables:
    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[Any], verifier: Verifier | None) -> None:
        self._spec = spec
        self._loaded = loaded
        self._verifier = verifier
        # Pages of a failed lease, to be zeroed before reuse in any epoch, by `in_window`.
        self._tainted: dict[bool, set[int]] = {False: set(), True: set()}

    def extend(self, rows: Sequence[tuple[Row, Lease]]) -> None:
        """Each of the rows has new pages."""
        self._write(rows, in_window=False)
        if self._spec.num_window_pages:
            self._write(rows, in_window=True)
        for row, lease in rows:
            lease.pages += row.new_pages
            lease.window_pages += row.window_pages
            lease.capacity = min(len(lease.pages) * self._spec.page_size, self._spec.max_length)
            if lease.fault:
                self.taint(lease)

    def taint(self, lease: Lease) -> None:
        """Window pages that it has passed may be another's by now. To zero them later does no harm."""
        self._tainted[False].update(lease.pages)
        self._tainted[True].update(lease.window_pages)

    def _write(self, rows: Sequence[tuple[Row, Lease]], *, in_window: bool) -> None:
        """A page is fresh unless it holds a cached prefix, which other leases may be reading."""
        additions = []
        fresh = list[int]()
        size = self._spec.page_size
        for row, lease in rows:
            pages = row.window_pages if in_window else row.new_pages
            place = len(lease.pages) + len(row.new_pages) - len(pages)
            additions.append((lease.seat, place, pages))
            fresh += pages[max(cdiv(row.start, size) - place, 0) :]
        if (tainted := self._tainted[in_window]) and (reused := tainted.intersection(fresh)):
            self._loaded.caches.zero(sorted(reused), in_window=in_window)
            tainted -= reused
        self._loaded.buffers.add_pages(additions, in_window=in_window)
        if self._verifier:
            self._verifier.claim_pages(fresh, in_window=in_window)
