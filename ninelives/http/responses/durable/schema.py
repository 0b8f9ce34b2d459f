"""The stored format, and how a file of it is created, checked and opened.

To change the tables or what a part holds, raise VERSION and convert older files as they are opened. The file
of each version in tests/http/durable/ must open whole in every later release.
"""

import os
import secrets
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from ninelives import StartupError

VERSION = 1
APPLICATION_ID = int.from_bytes(b"9LIV")
PAGE_BYTES = 1024
CHECK_S = 5.0  # of a larger store only so much is checked at the start, and the rest as it is used
BUSY_TIMEOUT_S = 0.05
MAX_LOG_PAGES = 1 << 16  # the commit that passes it waits for the disk; a checkpoint usually comes sooner

# SQLite moves the start of a row between pages, and may leave a copy that `secure_delete` never clears. The
# rest lies in pages of its own, which are cleared. So all of a user's text comes after a page of padding.
TABLES = """
CREATE TABLE salt (salt BLOB NOT NULL);  -- of the digests of keys
CREATE TABLE owners (owner TEXT PRIMARY KEY, size_bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE responses (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL,
    owner TEXT NOT NULL,
    expires_at REAL NOT NULL,
    is_background INTEGER NOT NULL,
    is_streamed INTEGER NOT NULL,  -- its events are kept
    is_over INTEGER NOT NULL,
    events INTEGER NOT NULL DEFAULT 0,
    -- The rest are for a background response that is not over.
    deltas INTEGER NOT NULL DEFAULT 0,  -- of its request record
    fingerprint TEXT,  -- of the model that may continue it
    server TEXT,  -- that runs it
    orphaned_at REAL,  -- when a server that cannot continue it found it with none
    deaths INTEGER NOT NULL DEFAULT 0,  -- of its servers, since its last token
    is_cancelled INTEGER NOT NULL DEFAULT 0,
    UNIQUE (id, owner)
);
CREATE INDEX responses_by_expiry ON responses (expires_at);
CREATE INDEX running_responses ON responses (number) WHERE NOT is_over;
CREATE TABLE parts (
    response INTEGER NOT NULL,
    kind TEXT NOT NULL,  -- conversation, response or call, as JSON; deltas, as msgpack; events, as sent
    stop INTEGER NOT NULL,  -- how many deltas or events there are up to its end, and else 1
    size_bytes INTEGER NOT NULL,
    crc32 INTEGER NOT NULL,
    padding BLOB NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (response, kind, stop)
);
"""


def is_damage(error: sqlite3.Error) -> bool:
    return primary_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def prepare(path: Path) -> None:
    """Create or check the file.

    It raises StartupError for a file that must be left alone, and otherwise OSError or sqlite3.Error.
    """
    log = path.with_name(f"{path.name}-wal")
    if not path.exists():
        if log.exists() and log.stat().st_size:  # SQLite would apply it to a new file
            raise _damaged(path, "only its log is there")
        _create(path)
    if path.stat().st_size < PAGE_BYTES:  # SQLite would take an empty file for a new one
        raise _damaged(path, "it is cut short")
    try:
        with closing(connect(path, is_read_only=True)) as connection:
            _check(path, connection)
    except sqlite3.Error as error:
        if is_damage(error) or primary_code(error) == sqlite3.SQLITE_ERROR:
            raise _damaged(path, str(error)) from None
        raise
    for one in path.parent.glob(f"{path.name}*"):
        with suppress(FileNotFoundError):
            one.chmod(0o600)


def connect(path: Path, *, is_read_only: bool = False) -> sqlite3.Connection:
    """A commit hands its pages to the kernel, so it outlives the process. A checkpoint syncs them."""
    uri = f"{path.as_uri()}?mode={'ro' if is_read_only else 'rw'}"
    connection = sqlite3.connect(uri, CHECK_S, isolation_level=None, check_same_thread=False, uri=True)
    try:
        connection.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;"
            f"PRAGMA cell_size_check = ON; PRAGMA wal_autocheckpoint = {MAX_LOG_PAGES};"
        )
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _create(path: Path) -> None:
    """Create the file under another name first, so that an incomplete file under its own is always damage."""
    for left in path.parent.glob("new.sqlite*"):
        left.unlink()
    new = path.with_name("new.sqlite")
    os.close(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))  # its log gets the same mode
    with closing(sqlite3.connect(new, isolation_level=None)) as connection:
        connection.executescript(
            f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = FULL; BEGIN; {TABLES}"
            f"INSERT INTO salt VALUES (x'{secrets.token_hex(16)}');"
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; COMMIT;"
            "PRAGMA journal_mode = WAL;"
        )
    new.rename(path)


def _check(path: Path, connection: sqlite3.Connection) -> None:
    ((application, version),) = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version")
    if application != APPLICATION_ID or version < 1:
        raise _damaged(path, "it is not a store of responses")
    if version > VERSION:
        raise StartupError(
            f"{path} has version {version} of the stored format, and this release reads up to version "
            f"{VERSION}; upgrade ninelives, or use another --state-dir."
        )
    if len(connection.execute("SELECT salt FROM salt").fetchall()) != 1:
        raise _damaged(path, "it has no salt")
    connection.execute("SELECT 1 FROM owners, responses, parts LIMIT 0")
    due = time.monotonic() + CHECK_S
    connection.set_progress_handler(lambda: time.monotonic() > due, 1000)
    try:
        ((verdict,),) = connection.execute("PRAGMA quick_check(1)")
    except sqlite3.Error as error:
        if primary_code(error) != sqlite3.SQLITE_INTERRUPT:
            raise
    else:
        if verdict != "ok":
            raise _damaged(path, verdict.splitlines()[-1])


def _damaged(path: Path, reason: str) -> StartupError:
    return StartupError(
        f"{path} is damaged ({reason}), and was left as it is; restore it, move the folder {path.parent} "
        "away to start afresh, or pass --state-dir none."
    )
