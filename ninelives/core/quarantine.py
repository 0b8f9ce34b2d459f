"""Remembers poison requests, and where suspects ran, by what their duplicates share. See core/recovery.py."""

import hashlib
from typing import NamedTuple

import msgspec

from ninelives.actors.budget import RateLimit
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job
from ninelives.messages.steps import Sampling

QUARANTINE_S = 3600.0
PIN_S = 600.0
MAX_REMEMBERED = 1024
MAX_QUARANTINES = 10  # in the window; past that, a suspect is turned away without proof
QUARANTINE_WINDOW_S = 600.0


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
    """The fingerprints that are blocked, and those that are pinned to a replica. All replicas share it."""

    def __init__(self) -> None:
        self.rate_limit = RateLimit(MAX_QUARANTINES, QUARANTINE_WINDOW_S)
        self._blocked = _ExpiringTable(QUARANTINE_S)
        self._pinned = _ExpiringTable(PIN_S)

    def block(self, job: Job, replica: int, now: float) -> None:
        self.rate_limit.record(now)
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
    """What duplicates share. It covers the tenant, except under --share-prefix-cache."""
    return hashlib.sha256(msgspec.msgpack.encode(_identity(job))).digest()


def are_duplicates(one: Job, other: Job) -> bool:
    """Whether they have one fingerprint. Most pairs differ in length, and cost nothing more."""
    return one.prompt_length == other.prompt_length and _identity(one) == _identity(other)


def _identity(job: Job) -> tuple[PromptKey, Sampling]:
    """A retry gets a new seed and has no output yet, so both are left out. Poison outlasts the weights."""
    key = msgspec.structs.replace(job.key.prefix(job.prompt_length), weights=0)
    return key, msgspec.structs.replace(job.sampling, seed=0)
