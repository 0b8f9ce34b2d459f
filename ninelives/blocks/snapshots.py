"""The snapshots of recurrent state that no lease is writing, and the order in which they are given up."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

OUTPUT_SHARE = 4  # output snapshots may take at most one slot in so many from reuse points


class Kind(Enum):
    EXPENDABLE = auto()  # in the middle of a prompt, or superseded by a later reuse point
    OUTPUT = auto()  # behind the end of an output
    REUSE_POINT = auto()  # where a later request is expected to diverge


class _Entry(NamedTuple):
    slot: int
    used_at: int


class Snapshots:
    """Expendable ones go first, then output ones that are over their share, then the least recently used."""

    def __init__(self, total_slots: int) -> None:
        self.branches: set[bytes] = set()  # reuse points that several requests share; none is superseded
        self._max_outputs = max(1, total_slots // OUTPUT_SHARE)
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
        expendable, outputs, reuse_points = self._queues.values()
        if expendable or len(outputs) >= self._max_outputs:
            return next(iter(expendable or outputs))
        heads = [next(iter(queue.items())) for queue in (outputs, reuse_points) if queue]
        return min(heads, key=lambda head: head[1].used_at)[0] if heads else None
