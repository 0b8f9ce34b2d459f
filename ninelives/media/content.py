"""What a source holds, as it is hashed and sent to the sandbox. The host decodes none of it."""

import asyncio
import hashlib
import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from ninelives.media.items import MediaKind
from ninelives.media.protocol import Encoding, Refused

if TYPE_CHECKING:
    from PIL.Image import Image

_PART_BYTES = 1 << 18  # in one pass of the event loop
_MAX_HEADER_CHARS = 256
_ORIENTATION = 0x0112
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
_TIFF_MODES = ("RGB", "RGBA", "CMYK", "I", "F", "I;16L", "LAB")


class Content(NamedTuple):
    encoding: Encoding
    data: str | memoryview
    start: int = 0  # a data URL is not copied to cut off its header

    @property
    def size(self) -> int:
        return len(self.data) - self.start

    @property
    def file_bytes(self) -> int:
        return self.size if self.encoding == "file" else self.size * 3 // 4

    def parts(self) -> Iterator[bytes | memoryview]:
        for at in range(self.start, len(self.data), _PART_BYTES):
            part = self.data[at : at + _PART_BYTES]
            yield part.encode("ascii", "replace") if isinstance(part, str) else part

    async def digest(self) -> bytes:
        digest = hashlib.sha256(f"{self.encoding}:".encode())
        for part in self.parts():
            digest.update(part)
            await asyncio.sleep(0)
        return digest.digest()


def is_data_url(source: object) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


def is_pillow_image(source: object) -> "TypeGuard[Image]":
    """Whether this is a Pillow image. It imports nothing, as a caller who has one has imported Pillow."""
    return (module := sys.modules.get("PIL.Image")) is not None and isinstance(source, module.Image)


def content_of(source: object, kind: MediaKind) -> Content:
    """A file's own bytes tell its format, so a MIME type counts only where it marks a list of frames."""
    if isinstance(source, bytes | bytearray):
        return Content("file", memoryview(source))
    if not isinstance(source, str) or not is_data_url(source):
        others = "a file's bytes or a Pillow image" if kind == "image" else "or a file's bytes"
        raise Refused(f"is of the type {type(source).__name__:.40}; give a URL, {others}")
    header, comma, _ = source[:_MAX_HEADER_CHARS].partition(",")
    mime_type, *parameters = (word.strip() for word in header[5:].lower().split(";"))
    if not comma or "base64" not in parameters:
        raise Refused(f"is a data URL that is not in base64; start it as in data:{kind}/TYPE;base64,")
    is_list = kind == "video" and mime_type == "video/jpeg"
    return Content("frames" if is_list else "base64", source, len(header) + 1)


def as_file(image: "Image") -> bytes:
    """Save a Pillow image uncompressed, with all that decides how it looks. It blocks."""
    from PIL.Image import Exif

    file = io.BytesIO()
    try:
        image.load()
        exif = Exif()
        with suppress(Exception):  # a viewer ignores broken EXIF too
            if (orientation := image.getexif()[_ORIENTATION]) in range(2, 9):
                exif[_ORIENTATION] = int(orientation)
        if image.mode not in _PNG_MODES + _TIFF_MODES:
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        options = {"exif": exif, "icc_profile": image.info.get("icc_profile")}
        if image.mode in _TIFF_MODES and "transparency" not in image.info:  # which is the quicker
            image.save(file, "TIFF", compression="raw", **options)
        else:
            image.save(file, "PNG", compress_level=0, **options)
    except Exception:
        raise Refused("is a Pillow image that is closed, empty or cut short") from None
    return file.getvalue()
