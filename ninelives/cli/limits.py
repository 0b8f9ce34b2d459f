"""The limits that a shell puts on a command's process."""

import resource
import sys
from contextlib import suppress

from ninelives.errors import StartupError
from ninelives.machine import address_limit_bytes

MIN_ADDRESS_KIB = 2 << 20
RESERVED_FILES = 96  # for the log, the listeners, the sandboxes, downloads of models and media, and traces
FILES_PER_WORKER = 20  # its socket and its spare's, the vaults of two versions, and starting a successor
MIN_CONNECTIONS = 16
SCALING_SHARE = 16  # one file in so many is kept for the workers of replicas that an operator adds


def allow_many_sockets() -> None:
    """Raise the limit on open files. Each open stream is a socket, and the usual limit is 1,024."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def max_connections(workers: int, *, may_scale: bool = False) -> int:
    """What the limit on open files leaves, once the workers can always be replaced. Raises StartupError."""
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = RESERVED_FILES + FILES_PER_WORKER * workers
    if max_files == resource.RLIM_INFINITY:
        return sys.maxsize
    if max_files < (least := reserved + MIN_CONNECTIONS):
        raise StartupError(f"The server may open only {max_files} files; raise ulimit -n to {least} or more.")
    if may_scale:
        reserved += max_files // SCALING_SHARE
    return max(max_files - reserved, MIN_CONNECTIONS)


def check_address_space() -> None:
    """Refuse a low `ulimit -v`, under which native libraries abort or spin as they are imported."""
    limit = address_limit_bytes()
    if limit is not None and limit >> 10 < MIN_ADDRESS_KIB:
        raise StartupError(
            f"The address space is limited to {limit >> 10} KiB, which is too little memory for the "
            f"libraries alone; raise ulimit -v to {MIN_ADDRESS_KIB} or more."
        )
