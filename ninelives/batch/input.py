"""A batch's input file, with an index on disk, so that memory stays flat however many lines there are."""

import codecs
import hashlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from zlib import crc32

from ninelives import StartupError
from ninelives.batch.lines import MAX_LINE_BYTES, find_custom_id, prefix_key

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE lines (
    ordinal INTEGER PRIMARY KEY, number, offset, size, checksum, custom_id, prefix, first_number,
    is_done DEFAULT 0
);
"""
_MARK_REPEATS = """
CREATE INDEX by_id ON lines (custom_id, number);
UPDATE lines SET first_number = (SELECT min(number) FROM lines AS one WHERE one.custom_id = lines.custom_id);
"""
_OTHER_FORMATS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "is UTF-32; save it as UTF-8",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{"): "is UTF-16; save it as UTF-8",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\3\4"): "is compressed; unpack it",
}


class Entry(NamedTuple):
    """Where one line is."""

    ordinal: int  # among the lines that are not blank, from 1
    number: int  # as an editor shows it
    offset: int
    size: int
    checksum: int
    custom_id: str | None
    first_number: int | None  # of the first line that has this custom_id

    @property
    def is_repeat(self) -> bool:
        return self.first_number not in (None, self.number)


class InputFile:
    def __init__(self, path: Path, file: IO[bytes], index: sqlite3.Connection) -> None:
        """Reads it all once. Raises StartupError for a file that is not one JSON object a line."""
        self.path, self._file, self._index = path, file, index
        self.count = 0
        self._hash = hashlib.sha256()
        self._first = self._last = b""  # the ends of those lines
        start = os.pread(file.fileno(), 4, 0)
        for marks, problem in _OTHER_FORMATS.items():
            if start.startswith(marks):
                raise StartupError(f"{path} {problem}.")
        index.executescript(_SCHEMA)
        index.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, NULL, 0)", self._rows())
        self._refuse_other_json()
        index.executescript(_MARK_REPEATS)

    @property
    def digest(self) -> str:
        """A digest of the requests. Blank lines, line ends and a BOM do not change it."""
        return self._hash.hexdigest()

    def mark_done(self, ordinals: Iterable[int]) -> int:
        """Mark these lines as done, and return how many were not marked before."""
        update = "UPDATE lines SET is_done = 1 WHERE ordinal = ? AND NOT is_done"
        return self._index.executemany(update, ((one,) for one in ordinals)).rowcount

    def pending(self) -> Iterator[Entry]:
        """The lines that are not done, with those that share a prefix together."""
        query = f"SELECT {', '.join(Entry._fields)} FROM lines WHERE NOT is_done ORDER BY prefix, ordinal"
        return map(Entry._make, self._index.execute(query))

    def read(self, entry: Entry) -> bytes:
        data = os.pread(self._file.fileno(), entry.size, entry.offset)
        if crc32(data) != entry.checksum:
            raise StartupError(f"{self.path} was changed at line {entry.number} during the run; put it back.")
        return _stripped(data)

    def _rows(self) -> Iterator[tuple[object, ...]]:
        for number, (offset, data) in enumerate(self._lines(), 1):
            if line := _stripped(data):
                self.count += 1
                self._hash.update(line + b"\n")
                if self.count == 1 and b"}\r{" in line:
                    raise StartupError(f"{self.path} ends its lines with CR alone; save it with LF or CRLF.")
                self._first, self._last = self._first or line[:2], line[-2:]
                place = self.count, number, offset, len(data), crc32(data)
                yield *place, find_custom_id(line), prefix_key(line)

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset. A line that is too long is cut, but stays over the limit."""
        offset = self._file.seek(0)
        while data := self._file.readline(2 * MAX_LINE_BYTES):
            yield offset, data
            offset, rest = offset + len(data), data
            while not rest.endswith(b"\n") and (rest := self._file.readline(MAX_LINE_BYTES)):
                offset += len(rest)

    def _refuse_other_json(self) -> None:
        way_out = "write one request on each line, as this does: jq -c"
        if self._first.startswith(b"[") and self._last.endswith(b"]"):
            raise StartupError(f"{self.path} is one JSON array; {way_out} '.[]'")
        if (self._first, self._last) == (b"{", b"}"):
            raise StartupError(f"{self.path} spreads its JSON over several lines; {way_out} .")


@contextmanager
def open_input(path: Path) -> Iterator[InputFile]:
    """A pipe is first copied to a temporary file. Neither that nor the index outlives a kill."""
    with ExitStack() as held:
        file: IO[bytes] = held.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, held.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.flush()
        try:
            yield InputFile(path, file, held.enter_context(closing(sqlite3.connect(""))))
        except sqlite3.OperationalError as error:
            raise StartupError(
                f"The index of {path} cannot be kept ({error}); set TMPDIR to a folder with room."
            ) from None


def _stripped(data: bytes) -> bytes:
    """Strip whitespace and a BOM, which files that were joined have on a later line too."""
    return data.removeprefix(codecs.BOM_UTF8).strip()
