"""An image or a video, as a client gives it and as a prompt takes it."""

from typing import NamedTuple

import msgspec

from ninelives.specs.media import MediaKind as MediaKind


class MediaSource(NamedTuple):
    kind: MediaKind
    field: str  # names it in an error, as in "messages[0].content[1]"
    source: object  # unchecked: a URL or a file's bytes, and from the library also a Pillow image


class TowerInput(msgspec.Struct, frozen=True):
    """The pixels of one span. `MediaSpan` has the same fields."""

    length: int
    digest: bytes
    frames: int
    height: int
    width: int
    pixels: bytes


class Media(msgspec.Struct, frozen=True):
    kind: MediaKind
    placeholder: str  # what the chat template writes for it
    text: str  # takes the placeholder's place, and has one pad token for each of the inputs
    inputs: tuple[TowerInput, ...]
