"""What all the replicas remember of requests that have gone, so that a repeat does no further harm."""

import hashlib
from typing import NamedTuple

import msgspec

from ninelives.actors.budget import RateLimit
from ninelives.messages.requests import Job

MAX_CONVICTIONS = 10  # in the window; past that, a suspect is turned away without proof
CONVICTION_WINDOW_S = 600.0
QUARANTINE_S = 3600.0
CONFINEMENT_S = 600.0
MAX_REMEMBERED = 1024


class _Entry(NamedTuple):
    replica: int
    ends_at: float


class _Register:
    """Fingerprints, each for so long. The oldest give way."""

    def __init__(self, term_s: float) -> None:
        self.entries: dict[bytes, _Entry] = {}
        self._term_s = term_s

    def add(self, job: Job, replica: int, now: float) -> None:
        key = fingerprint(job)
        self.entries.pop(key, None)
        self.entries[key] = _Entry(replica, now + self._term_s)
        if len(self.entries) > MAX_REMEMBERED:
            del self.entries[next(iter(self.entries))]

    def current(self, now: float) -> dict[bytes, _Entry]:
        while self.entries and next(iter(self.entries.values())).ends_at <= now:
            del self.entries[next(iter(self.entries))]
        return self.entries


class Quarantine:
    """The repeats of a convict are barred. Those of a suspect that left untried stay on its replica."""

    def __init__(self) -> None:
        self.convictions = RateLimit(MAX_CONVICTIONS, CONVICTION_WINDOW_S)
        self._barred = _Register(QUARANTINE_S)
        self._confined = _Register(CONFINEMENT_S)

    def bar(self, job: Job, replica: int, now: float) -> None:
        self.convictions.record(now)
        self._barred.add(job, replica, now)

    def is_barred(self, job: Job, now: float) -> bool:
        barred = self._barred.current(now)
        return bool(barred) and fingerprint(job) in barred

    def pardon(self, job: Job) -> None:
        self._barred.entries.pop(fingerprint(job), None)

    def confine(self, job: Job, replica: int, now: float) -> None:
        self._confined.add(job, replica, now)

    def confinements(self, now: float) -> dict[bytes, _Entry]:
        """The replica that each confined fingerprint must go to."""
        return self._confined.current(now)


def fingerprint(job: Job) -> bytes:
    """A repeat gets a new seed, so the seed is left out. The salt keeps one tenant from barring another."""
    sampling = msgspec.structs.replace(job.sampling, seed=0)
    return hashlib.sha256(
        msgspec.msgpack.encode((job.tokens[: job.prompt_length], sampling, job.salt))
    ).digest()


def are_twins(one: Job, other: Job) -> bool:
    """Whether they have one fingerprint. Most pairs differ in length, and cost no hashing."""
    length = one.prompt_length
    return (
        length == other.prompt_length
        and one.salt == other.salt
        and one.tokens[:length] == other.tokens[:length]
        and msgspec.structs.replace(one.sampling, seed=other.sampling.seed) == other.sampling
    )
