"""The one place that says how many pages a request needs. Start-up, validation and the pool all ask here."""

import msgspec

HEADROOM_PARTS = 16  # one in so many window pages is left for chunks to borrow


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    page_size: int
    num_pages: int
    num_slots: int = 0  # of recurrent state; a request of a model that has any needs one
    window: int = 0  # the largest, if the layers with a window have a pool of their own
    num_window_pages: int = 0
    has_full_layers: bool = True  # otherwise the `num_pages` take no memory, and only index prefixes
    whole_span_tokens: int = 0  # the longest span of a picture that no chunk may end inside

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def peak_pages(self, max_length: int) -> int:
        """The most that a log of this length ever holds. Its last token is sampled but never computed."""
        return self.pages_for(max_length - 1)

    @property
    def window_span(self) -> int:
        """The window pages with which a request can always go on: one to write, and those that it reads."""
        return self.pages_for(max(self.window - 1, 0)) + 1

    @property
    def least_window_pages(self) -> int:
        """The window pages that a lone request needs to make progress, even into a span that is not cut."""
        return self.window_span + self.pages_for(self.whole_span_tokens)

    @property
    def window_headroom(self) -> int:
        """The window pages that admission leaves for chunks to borrow. Two requests always fit beside them.

        With none, a prompt in a full pool would gain one page a step.
        """
        return max(self.num_window_pages - 2 * self.window_span, 0) // HEADROOM_PARTS

    @property
    def admitted_window_pages(self) -> int:
        return self.num_window_pages - self.window_headroom

    def window_start(self, page: int) -> int:
        """The first page that a token of this one may read, in a layer with a window."""
        return max(page + 1 - self.window_span, 0)

    @property
    def full_pages(self) -> int:
        """The pages of the layers that attend to the whole log."""
        return self.num_pages if self.has_full_layers else 0

    @property
    def longest_log(self) -> int:
        """The greatest length whose peak fits the pools."""
        is_cramped = self.window and self.num_window_pages < min(self.least_window_pages, self.num_pages)
        return (self.num_window_pages if is_cramped else self.num_pages) * self.page_size + 1

    def requests_of(self, max_length: int) -> int:
        """How many logs of this length fit at once."""
        peak = self.peak_pages(max_length)
        count = self.num_pages // peak
        return min(count, self.admitted_window_pages // min(peak, self.window_span)) if self.window else count
