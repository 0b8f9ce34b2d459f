"""The store's folder: who may read it, and which servers use it now.

Each server holds a lock on a file of its own, which the kernel releases when it dies. So a server that is
frozen is never taken for dead.
"""

import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ninelives import StartupError

OPEN_TIMEOUT_S = 30.0  # for another server, which is opening the same folder
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # the containers of one machine share it


def default_state_dir() -> Path:
    """The state folder by XDG's rules, which ignore a relative path.

    Raises RuntimeError if there is no home folder.
    """
    given = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (given if given.is_absolute() else Path.home() / ".local" / "state") / "ninelives"


class Folder:
    """A folder of its own within --state-dir, which may be a volume's root and so is left as it is."""

    def __init__(self, state_dir: Path) -> None:
        """Raises OSError."""
        self.path = state_dir.absolute() / "responses"
        self.database = self.path / "store.sqlite"
        self.server = secrets.token_hex(8)  # this one's name, for as long as it lives
        self._lock: int | None = None
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        if {self.path.lstat().st_uid, self.path.stat().st_uid} != {os.geteuid()}:
            raise PermissionError(errno.EPERM, "it is another user's")
        self.path.chmod(0o700)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Lock the folder while this server creates or checks the store.

        The server counts as alive from here until `close`.
        """
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            due = time.monotonic() + OPEN_TIMEOUT_S
            while not _try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > due:
                    raise StartupError(
                        f"Another server has been opening {self.path} for {OPEN_TIMEOUT_S:g} s; end it, or "
                        "use another --state-dir."
                    )
                time.sleep(0.02)
            self._join()
            yield
        finally:
            os.close(descriptor)

    def is_alive(self, server: str) -> bool:
        try:
            descriptor = os.open(self._lock_file(server), os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not _try_lock(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                self._lock_file(self.server).unlink()
            os.close(self._lock)
            self._lock = None

    def _join(self) -> None:
        machine = _BOOT_ID.read_bytes() if _BOOT_ID.exists() else b""
        for path in self.path.glob("*.lock"):
            with suppress(FileNotFoundError):
                if not self.is_alive(path.stem):
                    path.unlink()
                elif path.read_bytes() not in (machine, b""):  # SQLite's log needs memory that both can map
                    raise StartupError(
                        f"A server on another machine uses {self.path}, and SQLite cannot be shared over a "
                        "network; give each machine its own --state-dir."
                    )
        self._lock = os.open(self._lock_file(self.server), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with suppress(OSError):  # a store on a full disk is still to be read
            os.write(self._lock, machine)

    def _lock_file(self, server: str) -> Path:
        return self.path / f"{server}.lock"


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
