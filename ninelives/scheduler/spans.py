"""The spans that one running request has yet to compute."""

from collections import deque
from dataclasses import dataclass, field

from ninelives.messages.media import MediaSpan, Pixels
from ninelives.scheduler.encoder_cache import Encoding


@dataclass(slots=True, eq=False)
class Spans:
    left: deque[MediaSpan]  # with scoped digests, as `pixels` has
    pixels: Pixels
    is_bidirectional: bool
    turn: int  # the lowest is the next to get a lane
    # The encodings of the first spans in `left`. All but the last are finished.
    held: deque[Encoding] = field(default_factory=deque)
    work: int = 0  # the encoding that its next row stands for, in tokens; with none, that row is a chunk

    @property
    def first_unheld(self) -> MediaSpan | None:
        return self.left[len(self.held)] if len(self.held) < len(self.left) else None

    def chunk_end(self, end: int) -> int:
        """Move a chunk's end back to a span with no encoding, or on to the end of one that cannot be cut."""
        if self.is_bidirectional:
            for span, _ in zip(self.left, self.held, strict=False):
                if span.start < end < span.end:
                    return span.end
        return min(end, unheld.start) if (unheld := self.first_unheld) else end
