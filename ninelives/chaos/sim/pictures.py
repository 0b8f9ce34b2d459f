"""Pictures for the simulator: their files, a decoder and a tower made of hashes, and prompts that hold them.

A file is a height, a width and pixels, each of which makes a token. A first value other than 0 is a mark.
"""

import asyncio
import zlib
from collections.abc import Sequence
from hashlib import sha256

from ninelives.actors.memory import Charge
from ninelives.chaos.sim.model import BYTES, VOCAB_SIZE, Mark
from ninelives.media.content import Content
from ninelives.media.items import Media, TowerInput
from ninelives.media.loader import MediaLoader
from ninelives.media.protocol import Refused, Task

PAD = 35  # an ordinary byte, which the model samples too
MAX_SPAN_TOKENS = 20
CACHE_TOKENS = (5, 24, 100)  # by seed
DECODE_S = 0.004
BROKEN_FILE = b"broken"


class Prompt(list[int]):
    """Token ids, and the files whose spans begin at some of their positions."""

    def __init__(self, tokens: Sequence[int], files: dict[int, bytes]) -> None:
        super().__init__(tokens)
        self.files = files


class FakeLoader(MediaLoader):
    """Only its sandbox is fake."""

    async def _decode(self, task: Task, content: Content, token_size: int, charge: Charge) -> Media:
        file = b"".join(content.parts())
        await charge.reserve(len(file))
        await asyncio.sleep(DECODE_S)
        if file == BROKEN_FILE:
            raise Refused("is cut short")
        height, width = file[:2]
        return Media(
            "image", "", "", (TowerInput(height * width, sha256(file).digest(), 1, height, width, file[2:]),)
        )


def cache_tokens(seed: int) -> int:
    return CACHE_TOKENS[seed // 8 % len(CACHE_TOKENS)]


def picture(height: int, width: int, variant: int, mark: Mark | None = None) -> bytes:
    pixels = bytes([mark - BYTES + 1 if mark else 0, variant])
    return bytes([height, width]) + pixels.ljust(3 * height * width, b"x")


def mark_of(pixels: bytes) -> Mark | None:
    return Mark(BYTES + pixels[0] - 1) if pixels[0] else None


def encoding_of(pixels: bytes) -> list[int]:
    """What takes the place of each pad token."""
    if mark_of(pixels) is Mark.NON_FINITE:
        return [Mark.NON_FINITE] * (len(pixels) // 3)
    return [VOCAB_SIZE + zlib.crc32(pixels, row) for row in range(len(pixels) // 3)]


def as_seen(tokens: Sequence[int], pixels: dict[int, bytes]) -> list[int]:
    """The tokens as the model takes them, with the pixels whose spans begin at these positions."""
    seen = list(tokens)
    for start, own in pixels.items():
        seen[start : start + len(own) // 3] = encoding_of(own)
    return seen


def prompt_as_seen(prompt: list[int]) -> list[int]:
    files = prompt.files if isinstance(prompt, Prompt) else {}
    return as_seen(prompt, {start: file[2:] for start, file in files.items()})
