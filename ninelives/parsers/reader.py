"""Lets a parser be written as if its whole input were there. A generator yields to wait for more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_NOT_SPACE = re.compile(r"\S")


def discard(text: str) -> None:
    pass


class Reader:
    """No result depends on how the input was split."""

    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self.is_exhausted = False  # a read has wanted more than there will ever be
        self.record: list[str] | None = None  # while it is a list, it gets all that is read

    def take(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(text)
        return text

    def put_back(self, taken: str) -> None:
        """Undo the last `take`, unless `taken` is empty."""
        self.unread = taken + self.unread
        if taken and self.record:
            self.record.pop()

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self.unread and not self.has_ended:
            yield
        self.is_exhausted |= not self.unread
        return self.unread[:1]

    def skip_space(self) -> Reading[str]:
        """Read whitespace, and peek at what follows."""
        while (character := (yield from self.peek())).isspace():
            self.take(len(self.unread) - len(self.unread.lstrip()))
        return character

    def accept(self, word: str) -> Reading[bool]:
        """Read this word, if it comes next."""
        while len(self.unread) < len(word) and word.startswith(self.unread) and not self.has_ended:
            yield
        return self.unread.startswith(word) and bool(self.take(len(word)))

    def look(self, words: tuple[str, ...], offset: int = 0) -> Reading[tuple[str | None, int]]:
        """Which word follows the whitespace at `offset`, and where it ends. Nothing is read.

        It is None if none does, and "" if the input ends before or within one.
        """
        while True:
            offset = found.start() if (found := _NOT_SPACE.search(self.unread, offset)) else len(self.unread)
            if word := next((word for word in words if self.unread.startswith(word, offset)), None):
                return word, offset + len(word)
            rest = self.unread[offset : offset + max(map(len, words))]
            if not any(word.startswith(rest) for word in words):
                return None, offset
            if self.has_ended:
                return "", len(self.unread)
            yield

    def expect(self, words: tuple[str, ...]) -> Reading[str | None]:
        """As `look`, but read the word, or the part of one with which the input ends."""
        word, end = yield from self.look(words)
        if word is not None:
            self.take(end - len(word))
            self.take(len(word))  # apart from the whitespace, so that it can be put back
            self.is_exhausted |= not word
        return word

    def look_for(self, pattern: re.Pattern[str], max_chars: int, offset: int = 0) -> Reading[str]:
        """The text at `offset` that the pattern matches, within so many characters. Nothing is read."""
        while not (match := pattern.match(self.unread, offset, offset + max_chars)):
            if self.has_ended or len(self.unread) >= offset + max_chars:
                return ""
            yield
        return match[0]

    def until(self, markers: tuple[str, ...], sink: Sink = discard) -> Reading[str]:
        """Hand the text before the first marker to `sink` as it comes. Return the marker, or "" at the end.

        One marker may lie within another only at its end.
        """
        whole, partial, longest = _patterns(markers)
        while not (match := whole.search(self.unread)):
            size = len(self.unread)
            held = None if self.has_ended else partial.search(self.unread, max(0, size - longest))
            sink(self.take(held.start() if held else size))
            if self.has_ended:
                self.is_exhausted = True
                return ""
            yield
        sink(self.take(match.start()))
        return self.take(len(match[0]))


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    starts = (marker[:length] for marker in markers for length in range(len(marker)))
    partial = "|".join(map(re.escape, starts))
    return (
        re.compile("|".join(map(re.escape, markers))),
        re.compile(rf"(?:{partial})\Z"),
        max(map(len, markers)),
    )
