"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopScanner:
    """Holds back text that may turn out to begin a stop string, so that none of it is ever sent."""

    __slots__ = ("_first_chars", "_held", "_keep_match", "_stops")

    def __init__(self, sorted_stops: Sequence[str], *, keep_match: bool) -> None:
        self._stops = sorted_stops
        self._first_chars = frozenset(stop[0] for stop in sorted_stops)
        self._keep_match = keep_match
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> tuple[str, str | None]:
        """Return the text that is now safe to send, and the stop string that this piece completed, if any."""
        if not self._held and self._first_chars.isdisjoint(piece):
            return piece, None
        seen, text = len(self._held), self._held + piece
        if armed and (match := self._first_match(text, seen)):
            end, start, stop = match
            self._held = ""
            return text[: end if self._keep_match else start], stop
        safe = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The match that ends first, which is the same however the text was split."""
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _begins_a_stop(self, tail: str) -> bool:
        index = bisect_left(self._stops, tail)
        return index < len(self._stops) and self._stops[index].startswith(tail)
