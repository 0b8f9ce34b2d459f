"""The one place that says how many pages a request needs. Start-up, validation and the pool all ask here."""

import msgspec


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    page_size: int
    num_pages: int
    num_slots: int = 0  # of recurrent state; a request of a model that has any needs one

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def peak_pages(self, max_length: int) -> int:
        """The most that a log of this length ever holds. Its last token is sampled but never computed."""
        return self.pages_for(max_length - 1)

    @property
    def longest_log(self) -> int:
        """The greatest length whose peak fits the pool."""
        return self.num_pages * self.page_size + 1
