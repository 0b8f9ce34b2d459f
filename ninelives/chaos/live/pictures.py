"""The calls of a run that hold pictures and video frames, and the broken files that must be refused."""

import json
import struct
import zlib
from base64 import b64encode
from io import BytesIO
from random import Random

from PIL import Image, ImageDraw

from ninelives.chaos.live.catalogue import CHAT, BadBody, Call, Json

PICTURES = 5  # few, so that calls share them
_SIZES = ((96, 64), (64, 128), (150, 100))
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_QUESTIONS = ("What is this?", "Name its colours.", "Count the shapes.")


def with_pictures(catalogue: list[Call], seed: int, *, has_video: bool) -> list[Call]:
    """Every other chat gets media. Some differ in nothing else, and logprobs show any wrong encoding."""
    random = Random(f"{seed} pictures")
    files = [_file(_draw(random, _SIZES[n % 3]), _FORMATS[n % 4]) for n in range(PICTURES)]
    chats = [place for place, call in enumerate(catalogue) if call.path == CHAT]
    changed = list(catalogue)
    for turn, place in enumerate(chats[::2]):
        parts = [_part("image", random.choice(files)) for _ in range(1 + turn % 2)]
        if has_video and turn % 3 == 2:
            parts = [_part("video", *(_file(_draw(random, _SIZES[0]), "JPEG") for _ in range(4)))]
        content = [*parts, {"type": "text", "text": random.choice(_QUESTIONS)}]
        call = catalogue[place]._replace(name=f"{catalogue[place].name}, with media")
        changed[place] = call.with_fields(messages=[{"role": "user", "content": content}], logprobs=True)
    return changed


def broken_files() -> list[BadBody]:
    picture = _draw(Random(0), _SIZES[2])
    png, jpeg = _file(picture, "PNG"), _file(picture, "JPEG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    parts = [
        _part("image", data) for data in (png[: len(png) // 2], jpeg[:-200], huge, b"not a picture", b"")
    ]
    parts += [_part("video", jpeg, jpeg[:100]), {"type": "image_url", "image_url": {"url": "data:;base64,@"}}]
    bodies = ({"messages": [{"role": "user", "content": [part]}]} for part in parts)
    return [(CHAT, json.dumps(body).encode(), 400) for body in bodies]


def _draw(random: Random, size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size, tuple(random.randbytes(3)))
    for _ in range(6):
        corners = [(random.randrange(size[0]), random.randrange(size[1])) for _ in range(3)]
        ImageDraw.Draw(picture).polygon(corners, tuple(random.randbytes(3)))
    return picture


def _file(picture: Image.Image, file_format: str) -> bytes:
    picture.save(saved := BytesIO(), file_format)
    return saved.getvalue()


def _part(kind: str, *files: bytes) -> Json:
    """A video is a list of JPEG frames."""
    url = f"data:{kind}/jpeg;base64," + ",".join(b64encode(data).decode() for data in files)
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
