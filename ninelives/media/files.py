"""Reads the file that a `file:` URL names, if it lies under --allowed-local-media-path. Its calls block."""

import os
import stat
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote

from yarl import URL

from ninelives.media.protocol import Refused

_UNREADABLE = "names no regular file that can be read under --allowed-local-media-path"
_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)


def find_file(url: URL, folder: str) -> tuple[Path, int]:
    """The file's real path and its size. A refusal does not tell what exists outside the folder."""
    try:
        path = Path(os.path.realpath(unquote(url.raw_path, errors="surrogateescape"), strict=True))
        is_local = url.raw_host in (None, "", "localhost") and url.raw_path.startswith("/")
        if is_local and path.is_relative_to(folder) and stat.S_ISREG((status := path.stat()).st_mode):
            return path, status.st_size
    except (OSError, ValueError):
        pass
    raise Refused(_UNREADABLE)


def read_file(path: Path, size_bytes: int) -> bytes:
    """Read a file. It follows no link and waits for no pipe, as either may have taken the name since."""
    try:
        with ExitStack() as opened:
            descriptor = None
            for name in path.parts[:-1]:
                descriptor = os.open(name, _FOLDER, dir_fd=descriptor)
                opened.callback(os.close, descriptor)
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            descriptor = os.open(path.name, flags, dir_fd=descriptor)
            opened.callback(os.close, descriptor)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    return file.read(size_bytes)
    except OSError:
        pass
    raise Refused(_UNREADABLE)
