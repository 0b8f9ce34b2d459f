"""Pictures and video frames in a log.

A *span* is the run of pad tokens that one pass of the vision tower fills: a picture, a tile of one, or a pair
of a video's frames. Past the decoder, nothing knows of files, pictures or videos, but only of spans.
"""

from collections.abc import Mapping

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
