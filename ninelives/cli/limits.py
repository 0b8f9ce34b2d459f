"""Limits that several commands deal with: those of a numeric flag, and the process's own on open files."""

import argparse
import math
import resource
from collections.abc import Callable
from contextlib import suppress


def at_least(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    """A `type` for argparse."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number of at least {least:g}")
        if value > most:
            raise argparse.ArgumentTypeError(f"{text} is over the limit of {most}")
        return value

    return number


def allow_many_sockets() -> None:
    """Each open stream is a socket, and the usual limit is 1,024."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
