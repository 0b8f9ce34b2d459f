"""What all the replicas remember of requests that have gone, so that a repeat does no further harm."""

import hashlib
from typing import NamedTuple

import msgspec

from ninelives.actors.budget import RateLimit
from ninelives.messages.requests import Job

MAX_CONVICTIONS = 10  # in the window; past that, a suspect is turned away without proof
CONVICTION_WINDOW_S = 600.0
QUARANTINE_S = 3600.0
PIN_S = 600.0
MAX_REMEMBERED = 1024


class _Entry(NamedTuple):
    replica: int
    expires_at: float


class _ExpiringTable:
    """Fingerprints that expire. When the table is full, the oldest is dropped."""

    def __init__(self, ttl_s: float) -> None:
        self.entries: dict[bytes, _Entry] = {}
        self._ttl_s = ttl_s

    def add(self, job: Job, replica: int, now: float) -> None:
        key = fingerprint(job)
        self.entries.pop(key, None)
        self.entries[key] = _Entry(replica, now + self._ttl_s)
        if len(self.entries) > MAX_REMEMBERED:
            del self.entries[next(iter(self.entries))]

    def current(self, now: float) -> dict[bytes, _Entry]:
        while self.entries and next(iter(self.entries.values())).expires_at <= now:
            del self.entries[next(iter(self.entries))]
        return self.entries


class Quarantine:
    """Duplicates of a poison request are blocked. Those of a suspect that left are pinned to its replica."""

    def __init__(self) -> None:
        self.detections = RateLimit(MAX_CONVICTIONS, CONVICTION_WINDOW_S)
        self._blocked = _ExpiringTable(QUARANTINE_S)
        self._pinned = _ExpiringTable(PIN_S)

    def block(self, job: Job, replica: int, now: float) -> None:
        self.detections.record(now)
        self._blocked.add(job, replica, now)

    def is_blocked(self, job: Job, now: float) -> bool:
        blocked = self._blocked.current(now)
        return bool(blocked) and fingerprint(job) in blocked

    def unblock(self, job: Job) -> None:
        self._blocked.entries.pop(fingerprint(job), None)

    def pin_to_replica(self, job: Job, replica: int, now: float) -> None:
        self._pinned.add(job, replica, now)

    def pins(self, now: float) -> dict[bytes, _Entry]:
        """The replica that each pinned fingerprint must go to."""
        return self._pinned.current(now)


def fingerprint(job: Job) -> bytes:
    """A repeat gets a new seed, so the seed is left out. The salt keeps one tenant from blocking another."""
    sampling = msgspec.structs.replace(job.sampling, seed=0)
    return hashlib.sha256(
        msgspec.msgpack.encode((job.tokens[: job.prompt_length], sampling, job.salt))
    ).digest()


def are_duplicates(one: Job, other: Job) -> bool:
    """Whether they have one fingerprint. Most pairs differ in length, and cost no hashing."""
    length = one.prompt_length
    return (
        length == other.prompt_length
        and one.salt == other.salt
        and one.tokens[:length] == other.tokens[:length]
        and msgspec.structs.replace(one.sampling, seed=other.sampling.seed) == other.sampling
    )
