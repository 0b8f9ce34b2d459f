"""The limits that a shell puts on a command's process."""

import resource
from contextlib import suppress

from ninelives.errors import StartupError
from ninelives.machine import address_limit_bytes

MIN_ADDRESS_KIB = 2 << 20


def allow_many_sockets() -> None:
    """Each open stream is a socket, and the usual limit is 1,024."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))


def check_address_space() -> None:
    """With too little, native libraries abort or spin as they are imported, and nothing can be caught."""
    limit = address_limit_bytes()
    if limit is not None and limit >> 10 < MIN_ADDRESS_KIB:
        raise StartupError(
            f"The address space is limited to {limit >> 10} KiB, which is too little memory for the "
            f"libraries alone; raise ulimit -v to {MIN_ADDRESS_KIB} or more."
        )
