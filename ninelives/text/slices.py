"""Tokenizes a long text in slices, as the tokenizer takes up to 300 bytes for each byte that it is given.

Slices overlap, and two are joined only where they have the same tokens at the same places. A sequence is
what BPE gives if every pair of neighbours in it is, so the result is that of the whole text. The exception
is a split that looks further ahead than the overlap, as in hundreds of spaces before a line break. There
the tokens may differ, but they spell the same text.
"""

from collections.abc import Iterator
from typing import Any

import tokenizers

from ninelives.actors.threads import checkpoint
from ninelives.errors import TooLarge

SLICE_CHARS = 1 << 14
MAX_SHIFTS = 16  # of a slice's start, for tokenizers that put a space before every text


class _Slice:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        checkpoint()
        self.start, self.end = start, min(start + size, len(text))
        # The batch call is the one that releases the GIL.
        (encoding,) = backend.encode_batch([text[start : self.end]], add_special_tokens=False)
        self._encoding: Any = encoding  # its lookups are typed for tokens that may not exist
        self.ids: list[int] = encoding.ids

    def index(self, position: int) -> int:
        """The index of the first token that starts at this position of the text, or after it."""
        low, high = 0, len(self.ids)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.position(middle) < position else (low, middle)
        return low

    def position(self, index: int) -> int:
        return self.start + int(self._encoding.token_to_chars(index)[0])

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        return [(self.ids[i], self.position(i)) for i in range(self.index(start), self.index(end))]

    def next_starts(self, position: int, margin: int) -> Iterator[int]:
        """Where the next slice may start, shortly before `position`: best at a word, else at a token."""
        if (index := self.index(position) - 1) >= 0:
            word_start = self.start + self._encoding.word_to_chars(self._encoding.token_to_word(index))[0]
            position = word_start if word_start > position - margin else self.position(index)
        yield from range(position, max(position - MAX_SHIFTS, self.start), -1)


def encode_in_slices(backend: tokenizers.Tokenizer, text: str, longest_token: int) -> Iterator[list[int]]:
    """The text's token ids, a part at a time, with no special tokens added."""
    margin = max(256, 2 * longest_token)
    size = max(SLICE_CHARS, 8 * margin)
    current, first = _Slice(backend, text, 0, size), 0
    while current.end < len(text):
        seam = current.end - 2 * margin
        wanted = current.between(seam, seam + margin)
        for start in current.next_starts(seam - margin, margin):
            following = _Slice(backend, text, start, size)
            if following.between(seam, seam + margin) == wanted:
                break
        else:
            raise TooLarge(
                f"The text has a run of over {margin} characters that cannot be split; shorten it."
            )
        yield current.ids[first : current.index(seam)]
        current, first = following, following.index(seam)
    yield current.ids[first:]
