"""The messages between the host and the media sandbox.

The host sends a `Task` and then the file. The fork answers with a `Layout` or a `Refusal`. After a `Layout`
it sends a frame of pixels for each span.
"""

from typing import Literal

import msgspec

from ninelives.media.items import MediaKind

DAMAGED = "is cut short or damaged; send the whole file"

Encoding = Literal["file", "base64", "frames"]  # the last is images in base64, with commas between


class Task(msgspec.Struct, frozen=True, kw_only=True):
    kind: MediaKind
    encoding: Encoding
    max_tokens: int
    cpu_s: float
    memory_bytes: int


class Span(msgspec.Struct, frozen=True):
    digest: bytes
    frames: int
    height: int
    width: int

    @property
    def size_bytes(self) -> int:
        return 3 * self.frames * self.height * self.width


class Layout(msgspec.Struct, frozen=True, tag=True):
    placeholder: str
    text: str
    spans: list[Span]


class Refusal(msgspec.Struct, frozen=True, tag=True):
    reason: str  # follows the field's name in a sentence
    is_too_large: bool


class Refused(Exception):
    """What is wrong with an image, a video or its URL, in our own words, which follow the field's name."""

    def __init__(self, reason: str, *, is_too_large: bool = False) -> None:
        super().__init__(reason)
        self.refusal = Refusal(reason, is_too_large)


def check_tokens(tokens: int, max_tokens: int) -> None:
    if tokens > max_tokens:
        raise Refused(
            f"takes {tokens} tokens, and the prompt has room for {max(max_tokens, 0)}; send less, or lower "
            "its size with --mm-processor-kwargs",
            is_too_large=True,
        )


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if not width or not height:
        raise Refused("has no pixels")
    if width * height > max_pixels:
        raise Refused(
            f"has {width} x {height} pixels, and the limit is {max_pixels:,} in all; scale it down",
            is_too_large=True,
        )


def file_too_large(max_bytes: int) -> Refused:
    return Refused(f"is over the limit of {max_bytes:,} bytes; send a smaller file", is_too_large=True)
