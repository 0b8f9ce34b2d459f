"""Picks a server for a call: the one that has seen most of it before, unless that one is much busier.

The router has no tokenizer and knows no protocol's fields. So a prefix is of the bytes of any long value at
the top of the body, and an id is any short one.
"""

import heapq
import time
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from ninelives.router.servers import Server

MAX_KEYS = 1 << 14  # the least recently used go first
MIN_PREFIX_BYTES = 128
MAX_PREFIX_BYTES = 1 << 20
PREFIX_GROWTH = 1.25  # from one remembered length to the next
MAX_FIELDS = 3  # the longest
MAX_IDS = 64
# A server keeps its affinity with so many times the calls of the least busy, and so many more.
LOAD_FACTOR, LOAD_SLACK = 1.25, 4


class Traits(NamedTuple):
    """Hashes of what a call may share with others that have its key."""

    prefixes: dict[int, int]  # each with the bytes that it adds to the one before
    ids: list[int]
    session: int | None

    @property
    def size_bytes(self) -> int:
        return 128 * (len(self.prefixes) + len(self.ids))


def traits_of(caller: bytes, fields: Mapping[str, msgspec.Raw], path: str, session: str) -> Traits:
    longest = heapq.nlargest(MAX_FIELDS, fields, key=lambda name: len(fields[name]))
    prefixes = {key: size for name in longest for key, size in _prefixes(caller, memoryview(fields[name]))}
    short = [value for value in fields.values() if len(value) < MIN_PREFIX_BYTES][:MAX_IDS]
    ids = [bytes(value).strip(b'"').decode("latin-1") for value in short] + path.split("/")[:MAX_IDS]
    return Traits(
        prefixes, [hash((caller, one)) for one in ids], hash((session, caller, 0)) if session else None
    )


def _prefixes(caller: bytes, value: memoryview) -> Iterator[tuple[int, int]]:
    start, end, checksum = 0, MIN_PREFIX_BYTES, 0
    while end <= min(len(value), MAX_PREFIX_BYTES):
        checksum = zlib.crc32(value[start:end], checksum)
        yield hash((caller, end, checksum)), end - start
        start, end = end, max(end + MIN_PREFIX_BYTES, int(end * PREFIX_GROWTH))


class Affinity:
    """It only gives hints. A server that lacks a stored response says so, and the next is asked."""

    def __init__(self) -> None:
        self._homes = OrderedDict[int, Server]()

    def pick(self, servers: Sequence[Server], traits: Traits) -> Server:
        servers = [server for server in servers if not server.is_slow] or servers
        homes, shared = self._homes, Counter[Server | None]()
        best = next(iter(self.homes_among(servers, traits)), None)
        if best is None:
            for key, size_bytes in traits.prefixes.items():
                shared[homes.get(key)] += size_bytes
            if traits.session is not None:
                shared[homes.get(traits.session)] += MAX_FIELDS * MAX_PREFIX_BYTES
            most = LOAD_FACTOR * min(server.load for server in servers) + LOAD_SLACK
            allowed = (server for server in servers if server.load <= most)
            best = min(allowed, key=lambda server: (-shared[server], server.load, server.picked_at))
        best.picked_at = time.monotonic()
        self._remember([*traits.prefixes, *([] if traits.session is None else [traits.session])], best)
        return best

    def homes_among(self, servers: Sequence[Server], traits: Traits) -> list[Server]:
        """Those that have stored something which the call names."""
        return [home for key in traits.ids if (home := self._homes.get(key)) and home in servers]

    def note_stored(self, caller: bytes, stored_id: str, server: Server) -> None:
        self._remember([hash((caller, stored_id))], server)

    def _remember(self, keys: Iterable[int], server: Server) -> None:
        for key in keys:
            self._homes[key] = server
            self._homes.move_to_end(key)
        while len(self._homes) > MAX_KEYS:
            self._homes.popitem(last=False)
