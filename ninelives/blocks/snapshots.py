"""The snapshots of recurrent state that no lease is writing, and the order in which they are given up."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

TRAIL_SHARE = 4  # trails may push landmarks out of at most one slot in so many


class Kind(Enum):
    SPARE = auto()  # in the middle of a prompt, or superseded by a later landmark
    TRAIL = auto()  # behind the end of an output
    LANDMARK = auto()  # where a later request is expected to diverge


class _Entry(NamedTuple):
    slot: int
    used_at: int


class Snapshots:
    """Spares go first. After them the least recently used goes, unless trails are over their share."""

    def __init__(self, total_slots: int) -> None:
        self.branches: set[bytes] = set()  # landmarks that several requests share; none supersedes them
        self._max_trails = max(1, total_slots // TRAIL_SHARE)
        self._kinds: dict[bytes, Kind] = {}
        self._queues: dict[Kind, OrderedDict[bytes, _Entry]] = {kind: OrderedDict() for kind in Kind}
        self._clock = count()

    def __len__(self) -> int:
        return len(self._kinds)

    def __contains__(self, digest: object) -> bool:
        return digest in self._kinds

    def slots(self) -> Iterator[int]:
        return (entry.slot for queue in self._queues.values() for entry in queue.values())

    def slot_of(self, digest: bytes) -> int:
        return self._queues[self._kinds[digest]][digest].slot

    def kind_of(self, digest: bytes | None) -> Kind | None:
        return None if digest is None else self._kinds.get(digest)

    def add(self, digest: bytes, slot: int, kind: Kind) -> None:
        self._kinds[digest] = kind
        self._queues[kind][digest] = _Entry(slot, next(self._clock))

    def touch(self, digest: bytes, kind: Kind) -> None:
        """Mark it as just used, and as being of this kind from now on. An absent one is ignored."""
        if digest in self._kinds:
            self.add(digest, self._queues[self._kinds[digest]].pop(digest).slot, kind)

    def remove(self, digest: bytes) -> int:
        self.branches.discard(digest)
        return self._queues[self._kinds.pop(digest)].pop(digest).slot

    def next_victim(self) -> bytes | None:
        spares, trails, landmarks = self._queues.values()
        if spares or len(trails) >= self._max_trails:
            return next(iter(spares or trails))
        heads = [next(iter(queue.items())) for queue in (trails, landmarks) if queue]
        return min(heads, key=lambda head: head[1].used_at)[0] if heads else None
