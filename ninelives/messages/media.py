"""Pictures and video frames in a log.

A *span* is the run of pad tokens that one pass of the vision tower fills: a picture, a tile of one, or a pair
of a video's frames. Past the decoder, nothing knows of files, pictures or videos, but only of spans.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter

from ninelives.messages.base import Record

Pixels = Mapping[bytes, bytes]
"""What the tower is given for each span, by its digest: 8-bit RGB, as [frames, height, width, 3]."""


class MediaSpan(Record, frozen=True):
    start: int  # the position of its first pad token
    length: int
    digest: bytes  # SHA-256 of its pixels and their shape
    frames: int
    height: int  # in pixels, as is the next
    width: int

    @property
    def end(self) -> int:
        return self.start + self.length


def spans_from(spans: Sequence[MediaSpan], position: int) -> Sequence[MediaSpan]:
    """Those that have a token at this position or after it."""
    return spans[bisect_right(spans, position, key=attrgetter("end")) :]


def span_around(spans: Sequence[MediaSpan], end: int) -> MediaSpan | None:
    """The one that a chunk with this end would cut in two."""
    return next((span for span in spans_from(spans, end)[:1] if span.start < end), None)
