"""The host's record of the encodings on the device. It alone decides which are kept, so all ranks agree.

A span is encoded in a *lane*, one for each class of lengths, and then moves to the cache. So a small picture
never waits behind a large one, and work in progress has a bound. An encoding for which held ones leave no
room stays in its lane until it has been read, so nobody ever waits for room in the cache.
"""

from dataclasses import dataclass

from ninelives.messages.media import MediaSpan
from ninelives.specs.encoder import lane_of


@dataclass(slots=True, eq=False)
class Encoding:
    digest: bytes
    length: int
    work: int  # all that it takes, in tokens of the step's budget
    done: int = 0  # of that, by the steps that have been launched
    holders: int = 1
    is_closed: bool = False  # it takes no new holder, and goes with its last

    @property
    def is_finished(self) -> bool:
        return self.done == self.work


class EncoderCache:
    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens = capacity_tokens
        self._encodings: dict[bytes, Encoding] = {}
        self._lanes: dict[int, Encoding] = {}
        self._cached_tokens = 0  # of those that are in no lane
        self._idle: dict[bytes, Encoding] = {}  # those of them with no holder, the least recently used first
        self._idle_tokens = 0
        self._evictions: list[bytes] = []

    def __contains__(self, span: MediaSpan) -> bool:
        return span.digest in self._encodings

    def hold(self, span: MediaSpan) -> Encoding | None:
        """Keep its encoding until `release`, if one is finished or under way."""
        encoding = self._encodings.get(span.digest)
        if encoding is None or encoding.is_closed:
            return None
        encoding.holders += 1
        if self._idle.pop(span.digest, None):
            self._idle_tokens -= encoding.length
        return encoding

    def can_begin(self, span: MediaSpan) -> bool:
        occupant = self._lanes.get(lane_of(span.length))
        return span not in self and not (occupant and occupant.holders)

    def begin(self, span: MediaSpan, work: int) -> Encoding:
        """Work that nobody holds keeps its lane until now, in case a preempted request comes back for it."""
        if occupant := self._lanes.get(lane := lane_of(span.length)):
            self._evict(occupant)
        encoding = self._encodings[span.digest] = self._lanes[lane] = Encoding(span.digest, span.length, work)
        return encoding

    def advance(self, encoding: Encoding, work: int) -> None:
        encoding.done += work
        if not encoding.is_finished:
            return
        if self._cached_tokens - self._idle_tokens + encoding.length > self._capacity_tokens:
            encoding.is_closed = True
            return
        del self._lanes[lane_of(encoding.length)]
        self._cached_tokens += encoding.length
        while self._cached_tokens > self._capacity_tokens:
            self._evict(next(iter(self._idle.values())))

    def release(self, encoding: Encoding) -> None:
        encoding.holders -= 1
        if encoding.holders:
            return
        if encoding.is_closed:
            self._evict(encoding)
        elif encoding.is_finished:
            self._idle[encoding.digest] = encoding
            self._idle_tokens += encoding.length

    def discard(self, span: MediaSpan) -> None:
        """Its encoding may not be finite, so the next request gets a new one."""
        if encoding := self.hold(span):
            encoding.is_closed = encoding.is_finished
            self.release(encoding)

    def take_evictions(self) -> tuple[bytes, ...]:
        """What the worker must forget before it does anything that was planned since the last call."""
        evictions, self._evictions = tuple(self._evictions), []
        return evictions

    def _evict(self, encoding: Encoding) -> None:
        del self._encodings[encoding.digest]
        if self._lanes.get(lane := lane_of(encoding.length)) is encoding:
            del self._lanes[lane]
        else:
            self._cached_tokens -= encoding.length
        if self._idle.pop(encoding.digest, None):
            self._idle_tokens -= encoding.length
        if encoding.done:
            self._evictions.append(encoding.digest)
