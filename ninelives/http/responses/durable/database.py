"""Every statement that the store runs. Each method blocks, so it runs in a thread."""

import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from ninelives import DeltaRecord
from ninelives.http.responses.durable.schema import BUSY_TIMEOUT_S, PAGE_BYTES, connect
from ninelives.http.responses.output import Status, last_event
from ninelives.http.responses.store import batch_of

PART_BYTES = 2 * PAGE_BYTES  # what a part is charged beside its data: its padding, rows and indexes
RESERVED_BYTES = 64 << 20  # of the disk, or an eighth of a small one, for deleting and for what still runs
EXPIRED_PER_COMMIT = 8

Kind = Literal["conversation", "response", "call", "deltas", "events"]


class Row(NamedTuple):
    """A row of the table `responses`."""

    number: int
    id: str
    owner: str
    is_background: bool
    is_streamed: bool
    is_over: bool
    events: int
    deltas: int
    fingerprint: str | None
    server: str | None
    orphaned_at: float | None
    deaths: int
    is_cancelled: bool


class Part(NamedTuple):
    kind: Kind
    data: bytes
    stop: int = 1


class Progress(NamedTuple):
    """The tail of a running response. Whatever of it is stored already is skipped."""

    number: int
    first_delta: int
    deltas: Sequence[DeltaRecord]
    first_event: int
    events: Sequence[bytes]


class NoRoom(Exception):
    """The quota or the disk is full, and the message says which."""


class BadChecksum(Exception):
    """A part is not what was written."""


_ROWS = f"SELECT {', '.join(Row._fields)} FROM responses"
_IS_EXPIRED = "expires_at <= ? AND server IS NULL"  # one that runs gets its time when it ends


class Database:
    """One connection, for one thread at a time. A change needs a `transaction`."""

    def __init__(self, path: Path, ttl_s: float, quota_bytes: int, *, is_read_only: bool = False) -> None:
        self.has_deleted = False  # in its last transaction
        self._path = path
        self._ttl_s = ttl_s
        self._quota_bytes = quota_bytes
        self._connection = connect(path, is_read_only=is_read_only)
        self._run = self._connection.execute
        self._run(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_S * 1000:.0f}")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        self.has_deleted = False
        with self._connection:
            yield

    def salt(self) -> bytes:
        return bytes(self._run("SELECT salt FROM salt").fetchall()[0][0])

    def find(self, response_id: str, owners: Sequence[str]) -> Row | None:
        rows = self._rows(f"id = ? AND NOT ({_IS_EXPIRED})", response_id, time.time())
        return next((row for row in rows if row.owner in owners), None)

    def find_all(self, response_id: str, owners: Sequence[str]) -> list[Row]:
        """The responses of these owners that have this id, expired or not."""
        return [row for row in self._rows("id = ?", response_id) if row.owner in owners]

    def row(self, number: int) -> Row | None:
        return next(iter(self._rows("number = ?", number)), None)

    def running(self) -> list[Row]:
        return self._rows("NOT is_over ORDER BY number")

    def expired(self) -> list[Row]:
        return self._rows(f"{_IS_EXPIRED} LIMIT {EXPIRED_PER_COMMIT}", time.time())

    def parts(self, number: int, kind: Kind, start: int, max_bytes: int) -> tuple[list[Part], int]:
        """Return as many parts past `start` as fit, and the size of the next one, or 0 if there is none."""
        parts: list[Part] = []
        query = (
            "SELECT rowid, stop, size_bytes, crc32 FROM parts WHERE response = ? AND kind = ? AND stop > ? "
            "ORDER BY stop"
        )
        self._run("BEGIN")
        with self._connection, closing(self._run(query, (number, kind, start))) as found:
            for rowid, stop, size_bytes, crc32 in found:
                if (max_bytes := max_bytes - size_bytes) < 0:
                    return parts, size_bytes
                ((data,),) = self._run("SELECT data FROM parts WHERE rowid = ?", (rowid,))
                if not isinstance(data, bytes) or zlib.crc32(data) != crc32:
                    raise BadChecksum
                parts.append(Part(kind, data, stop))
        return parts, 0

    def room_bytes(self, owners: Mapping[str, Sequence[str]]) -> dict[str, int]:
        """What each tenant may add."""
        held, free_bytes = dict(self._run("SELECT owner, size_bytes FROM owners")), self._free_bytes()
        return {
            tenant: min(self._room_bytes(sum(held.get(owner, 0) for owner in own), free_bytes))
            for tenant, own in owners.items()
        }

    def insert(
        self,
        response_id: str,
        owners: Sequence[str],
        parts: Sequence[Part],
        *,
        server: str | None = None,
        fingerprint: str | None = None,
        is_streamed: bool = False,
    ) -> int:
        """Add a response that has ended, or a background one that `server` runs. Raises NoRoom."""
        size_bytes = sum(PART_BYTES + len(part.data) for part in parts)
        query = f"SELECT total(size_bytes) FROM owners WHERE owner IN ({', '.join('?' * len(owners))})"
        ((held_bytes,),) = self._run(query, owners)
        in_quota_bytes, on_disk_bytes = self._room_bytes(int(held_bytes), self._free_bytes())
        if size_bytes > in_quota_bytes:
            raise NoRoom(f"this tenant's share of the store, {self._quota_bytes} bytes, is full")
        if size_bytes > on_disk_bytes:
            raise NoRoom("this tenant's share of the disk is full")
        expires_at, is_background = time.time() + self._ttl_s, server is not None
        cursor = self._run(
            "INSERT INTO responses (id, owner, expires_at, is_background, is_streamed, is_over, server, "
            "fingerprint) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (response_id, owners[0], expires_at, is_background, is_streamed, not server, server, fingerprint),
        )
        number = cursor.lastrowid or 0
        self._add_parts(number, owners[0], parts)
        return number

    def append(self, progress: Progress, server: str | None) -> Row | None:
        """Add to a running response, and return its row.

        If it has ended or is no longer this server's, write nothing and return None.
        """
        row = self.row(progress.number)
        if row is None or row.is_over or row.server != server:
            return None
        deltas = progress.deltas[row.deltas - progress.first_delta :]
        events = progress.events[row.events - progress.first_event :]
        if deltas:
            row = row._replace(deltas=row.deltas + len(deltas), deaths=0)
            part = Part("deltas", msgspec.msgpack.encode(deltas), row.deltas)
            self._add_parts(row.number, row.owner, [part])
        self._add_parts(row.number, row.owner, _event_parts(events, row.events))
        row = row._replace(events=row.events + len(events))
        self._update(row.number, deltas=row.deltas, events=row.events, deaths=row.deaths)
        return row

    def finish(self, row: Row, response: bytes, status: Status) -> None:
        """End a background response. Its last event follows those that are stored."""
        self._remove_parts(row, "kind IN ('response', 'call', 'deltas')")
        last_events = [last_event(status, row.events, msgspec.Raw(response))] if row.is_streamed else []
        parts = [Part("response", response), *_event_parts(last_events, row.events)]
        self._add_parts(row.number, row.owner, parts)
        events, expires_at = row.events + len(last_events), time.time() + self._ttl_s
        self._update(
            row.number, is_over=True, server=None, orphaned_at=None, events=events, expires_at=expires_at
        )

    def assign(self, seen: Row, server: str | None) -> Row | None:
        """Give a response whose server has gone to this one, or to none. None if another was first."""
        row = self.row(seen.number)
        if row is None or row.is_over or row.server != seen.server:
            return None
        deaths = row.deaths + (row.server not in (None, server))
        row = row._replace(server=server, deaths=deaths, orphaned_at=None if server else time.time())
        self._update(row.number, server=server, deaths=deaths, orphaned_at=row.orphaned_at)
        return row

    def release(self, server: str) -> None:
        self._run("UPDATE responses SET server = NULL WHERE NOT is_over AND server = ?", (server,))

    def mark_cancelled(self, number: int) -> None:
        self._update(number, is_cancelled=True)

    def delete(self, number: int) -> None:
        """Delete a response. Its text stays in the file and the write-ahead log until `truncate_log`."""
        if row := self.row(number):
            self._remove_parts(row, "TRUE")
            self._run("DELETE FROM responses WHERE number = ?", (number,))
            self.has_deleted = True

    def checkpoint(self) -> bool:
        """Sync the log, and copy it into the file. It holds up no commit. Returns whether it copied all."""
        ((is_busy, pages, copied),) = self._run("PRAGMA wal_checkpoint(PASSIVE)")
        return not is_busy and pages == copied

    def truncate_log(self) -> bool:
        """Empty the write-ahead log, and return False if someone still reads it.

        Commits wait for this, so a checkpoint does most of the work first.
        """
        return self.checkpoint() and not self._run("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]

    def _room_bytes(self, held_bytes: int, free_bytes: int) -> tuple[int, int]:
        """What a tenant may add within its quota, and on the disk.

        It may hold no more than it leaves free there, so the largest holder is refused first.
        """
        return self._quota_bytes - held_bytes, (free_bytes - held_bytes) // 2

    def _free_bytes(self) -> int:
        disk = shutil.disk_usage(self._path)
        return disk.free - min(RESERVED_BYTES, disk.total // 8)

    def _rows(self, condition: str, *values: object) -> list[Row]:
        return list(map(Row._make, self._run(f"{_ROWS} WHERE {condition}", values)))

    def _update(self, number: int, **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self._run(f"UPDATE responses SET {changes} WHERE number = ?", (*columns.values(), number))

    def _add_parts(self, number: int, owner: str, parts: Iterable[Part]) -> None:
        size_bytes = 0
        for kind, data, stop in parts:
            self._run(
                f"INSERT INTO parts VALUES (?, ?, ?, ?, ?, zeroblob({PAGE_BYTES}), ?)",
                (number, kind, stop, len(data), zlib.crc32(data), data),
            )
            size_bytes += PART_BYTES + len(data)
        self._charge(owner, size_bytes)

    def _remove_parts(self, row: Row, condition: str) -> None:
        where = f"FROM parts WHERE response = ? AND {condition}"
        ((size_bytes,),) = self._run(f"SELECT total(size_bytes + {PART_BYTES}) {where}", (row.number,))
        self._run(f"DELETE {where}", (row.number,))
        self._charge(row.owner, -int(size_bytes))

    def _charge(self, owner: str, size_bytes: int) -> None:
        if size_bytes:
            self._run(
                "INSERT INTO owners VALUES (?, ?) "
                "ON CONFLICT (owner) DO UPDATE SET size_bytes = size_bytes + excluded.size_bytes",
                (owner, size_bytes),
            )


def _event_parts(events: Sequence[bytes], first: int) -> Iterator[Part]:
    cursor = 0
    while cursor < len(events):
        batch = batch_of(events, cursor)
        cursor += len(batch)
        yield Part("events", b"".join(batch), first + cursor)
