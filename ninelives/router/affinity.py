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


class AffinityKeys(NamedTuple):
    """Hashes of what a call may share with others that have its key."""

    prefixes: dict[int, int]  # each with the bytes that it adds to the one before
    ids: list[int]
    session: int | None

    @property
    def size_bytes(self) -> int:
        return 128 * (len(self.prefixes) + len(self.ids))


def affinity_keys(caller: bytes, fields: Mapping[str, msgspec.Raw], path: str, session: str) -> AffinityKeys:
    longest = heapq.nlargest(MAX_FIELDS, fields, key=lambda name: len(fields[name]))
    prefixes = {key: size for name in longest for key, size in _prefixes(caller, memoryview(fields[name]))}
    short = [value for value in fields.values() if len(value) < MIN_PREFIX_BYTES][:MAX_IDS]
    ids = [bytes(value).strip(b'"').decode("latin-1") for value in short] + path.split("/")[:MAX_IDS]
    return AffinityKeys(
        prefixes, [hash((caller, one)) for one in ids], hash((session, caller, 0)) if session else None
    )


def _prefixes(caller: bytes, value: memoryview) -> Iterator[tuple[int, int]]:
    start, end, checksum = 0, MIN_PREFIX_BYTES, 0
    while end <= min(len(value), MAX_PREFIX_BYTES):
        checksum = zlib.crc32(value[start:end], checksum)
        yield hash((caller, end, checksum)), end - start
        start, end = end, max(end + MIN_PREFIX_BYTES, int(end * PREFIX_GROWTH))


class Affinity:
    """Remembers which server has seen what.

    That is only a hint: a server that lacks a stored response says so, and the next is asked.
    """

    def __init__(self) -> None:
        self._server_of = OrderedDict[int, Server]()

    def pick(self, servers: Sequence[Server], keys: AffinityKeys) -> Server:
        servers = [server for server in servers if not server.is_slow] or servers
        server_of, shared = self._server_of, Counter[Server | None]()
        best = next(iter(self.holders_among(servers, keys)), None)
        if best is None:
            for key, size_bytes in keys.prefixes.items():
                shared[server_of.get(key)] += size_bytes
            if keys.session is not None:
                shared[server_of.get(keys.session)] += MAX_FIELDS * MAX_PREFIX_BYTES
            most = LOAD_FACTOR * min(server.load for server in servers) + LOAD_SLACK
            allowed = (server for server in servers if server.load <= most)
            best = min(allowed, key=lambda server: (-shared[server], server.load, server.picked_at))
        best.picked_at = time.monotonic()
        self._remember([*keys.prefixes, *([] if keys.session is None else [keys.session])], best)
        return best

    def holders_among(self, servers: Sequence[Server], keys: AffinityKeys) -> list[Server]:
        """The servers that have stored something which the call names."""
        return [holder for key in keys.ids if (holder := self._server_of.get(key)) and holder in servers]

    def note_stored(self, caller: bytes, stored_id: str, server: Server) -> None:
        self._remember([hash((caller, stored_id))], server)

    def _remember(self, keys: Iterable[int], server: Server) -> None:
        for key in keys:
            self._server_of[key] = server
            self._server_of.move_to_end(key)
        while len(self._server_of) > MAX_KEYS:
            self._server_of.popitem(last=False)
