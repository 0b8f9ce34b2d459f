"""Shares the KV cache between the layers that attend to the whole log and those that have a window."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.specs.capacity import Capacity
from ninelives.specs.rounding import cdiv

PLANNED_WINDOWS = 4  # where memory is short, the pools fill together when logs are so many windows long
WINDOWS_PER_REQUEST = 4  # the live one, and cached ones at the ends of its hit, prompt and output
STEPS_OF_ROOM = 3  # two chunks are in flight, and a chunk borrows only half of what is left
LEAST_CHUNK = 256  # tokens of room beside a lone request's window
MIN_WINDOWS = 16  # past so many requests' windows, the full context is worth more than further ones
MAX_INDEX_PAGES = 1 << 19  # the most pages that only index prefixes, and take no device memory


class PageCost(NamedTuple):
    """Converts between pages and bytes. Each of the first `window_pages` pages also costs a window page."""

    page_bytes: int
    window_page_bytes: int = 0
    window_pages: int = 0

    def of(self, pages: int) -> int:
        return pages * self.page_bytes + min(pages, self.window_pages) * self.window_page_bytes

    def fitting(self, size_bytes: int) -> int:
        paired = size_bytes // (self.page_bytes + self.window_page_bytes)
        return max(paired, (size_bytes - self.window_pages * self.window_page_bytes) // self.page_bytes)


@dataclass(frozen=True)
class PageSplit:
    """The resolver sizes one pool of pages, and the other follows from it.

    That one is the window pool if every layer has a window. Otherwise it is the pool of the full layers.
    """

    geometry: Capacity  # with no pages
    page_bytes: int
    window_page_bytes: int
    peak: int  # the pages of a log of full length
    requests: int  # that the pools are planned for
    step_tokens: int

    @property
    def needed(self) -> int:
        """The pages that one log of full length takes."""
        return self.peak if self.page_bytes else self._least_window

    @property
    def least_cost(self) -> PageCost:
        if not self.page_bytes:
            return PageCost(self.window_page_bytes)
        return PageCost(self.page_bytes, self.window_page_bytes, self._least_window)

    def cost(self, planned_bytes: int, spare_bytes: int) -> PageCost:
        """Size the window pool for a KV cache of `planned_bytes`. It takes at most `spare_bytes`."""
        if not (self.page_bytes and self.window_page_bytes):
            return self.least_cost
        span, size_bytes = self.geometry.window_span, self.window_page_bytes
        pages = planned_bytes // (self._planned_pages * self.page_bytes + span * size_bytes) * span
        beside_context = (planned_bytes - self.peak * self.page_bytes) // size_bytes
        if beside_context >= MIN_WINDOWS * span:
            pages = min(pages, beside_context)
        chunks = STEPS_OF_ROOM * self.geometry.pages_for(self.step_tokens)
        pages = min(pages, WINDOWS_PER_REQUEST * self.requests * span + chunks, spare_bytes // size_bytes)
        return PageCost(self.page_bytes, size_bytes, max(pages, self._least_window))

    def bytes_beside(self, pages: int) -> int:
        """The KV cache in which so many pages would have their planned share."""
        window_pages = cdiv(pages, self._planned_pages) * self.geometry.window_span
        return pages * self.page_bytes + window_pages * self.window_page_bytes

    def capacity(self, cost: PageCost, pages: int, slots: int) -> Capacity:
        sized = replace(self.geometry, num_slots=slots)
        if self.page_bytes:
            return replace(sized, num_pages=pages, num_window_pages=min(pages, cost.window_pages))
        logs = min(cdiv(pages, sized.window_span), self.requests)
        indexed = max(min(self.peak * logs, MAX_INDEX_PAGES), self.peak, pages)
        return replace(sized, num_pages=indexed, num_window_pages=pages, has_full_layers=False)

    @property
    def _least_window(self) -> int:
        if not self.geometry.window:
            return 0
        chunk = self.geometry.pages_for(min(LEAST_CHUNK, self.step_tokens))
        return min(max(self.geometry.window_span + chunk, self.geometry.least_window_pages), self.peak)

    @property
    def _planned_pages(self) -> int:
        return min(PLANNED_WINDOWS * self.geometry.window_span, self.peak)
