"""Keeps decoded media for the next turn of a chat, in what is left over of the host's budget."""

from collections import OrderedDict
from typing import NamedTuple

from ninelives.actors.memory import MAX_SHARE, Account, Charge, MemoryBudget
from ninelives.media.items import Media, MediaKind

_SPAN_BYTES = 1024  # beside its pixels: its objects and its text


class Key(NamedTuple):
    """A key holds the tenant and the salt, since the speed of a hit would reveal another's images."""

    tenant: str
    salt: str
    kind: MediaKind
    digest: bytes  # of the file


def held_bytes(pixel_bytes: list[int]) -> int:
    """What to charge for media with spans of these sizes."""
    return sum(pixel_bytes) + _SPAN_BYTES * len(pixel_bytes)


class MediaCache:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self.size_bytes = 0
        self._entries: OrderedDict[Key, tuple[Media, Charge]] = OrderedDict()

    def get(self, key: Key) -> Media | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Key, media: Media, budget: MemoryBudget) -> None:
        """Cache this media if it fits.

        Room is made only by dropping the cache's least recently used entries.
        """
        size = held_bytes([len(one.pixels) for one in media.inputs]) + 4 * len(key.salt)
        room = min(self._limit_bytes, budget.limit_bytes - budget.used_bytes + self.size_bytes)
        if key in self._entries or size > min(room, budget.limit_bytes * MAX_SHARE):
            return
        while self.size_bytes + size > room:
            self.drop_oldest()
        budget.drop_cached = self.drop_oldest
        self._entries[key] = media, Account(budget, key.tenant, is_idle=True).charge(size)
        self.size_bytes += size

    def drop_oldest(self) -> bool:
        if not self._entries:
            return False
        _, (_, charge) = self._entries.popitem(last=False)
        self.size_bytes -= charge.size_bytes
        charge.release()
        return True

    def clear(self) -> None:
        while self.drop_oldest():
            pass
