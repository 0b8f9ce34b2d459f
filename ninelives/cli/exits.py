"""How a command ends: with its own status, or with one sentence and no traceback."""

import errno
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from ninelives.cli.torchless import hide_torch
from ninelives.errors import NinelivesError
from ninelives.machine import address_limit_bytes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SIGNALLED = 128  # plus the signal's number, as a shell reports it


def reopen_closed_outputs() -> None:
    """Point a closed stdout or stderr at /dev/null.

    After `>&-`, Python leaves the stream None, and its descriptor goes to the next file or socket.
    """
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w"))


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Run a command and exit with its status. Only a bug of ours ends in a traceback."""
    try:
        with exit_on_signals():
            from ninelives.observe.console import configure_logging

            configure_logging()
            hide_torch()
        status = command()
        sys.stdout.flush()  # here, so that output that is lost is a failure
        _exit(status)
    except KeyboardInterrupt:
        exit_stopped(signal.SIGINT)
    except BrokenPipeError:  # as under `| head`
        _exit(SIGNALLED + signal.SIGPIPE)
    except Exception as error:
        if sentence := _error_message(error):
            _exit(1, sentence)
        raise


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Exit at once on a signal, for work that has nothing to undo.

    A KeyboardInterrupt would not do: libraries swallow it or turn it into other errors while they are being
    imported, and a download waits for its threads. A container's first process also ignores SIGTERM until
    it has a handler.
    """
    with _handling((*STOP_SIGNALS, *_not_ignored(signal.SIGHUP)), exit_stopped):
        yield


@contextmanager
def unwind_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP act as Ctrl-C does, for work that has results to keep or processes to end."""
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        current = signal.getsignal(signal.SIGINT)  # asyncio's, while its loop runs
        (current if callable(current) else signal.default_int_handler)(signal.SIGINT, frame)

    with _handling(_not_ignored(signal.SIGTERM, signal.SIGHUP), interrupt):
        try:
            yield
        except KeyboardInterrupt:
            if received:
                exit_stopped(received[0])
            raise


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, original in earlier.items():
            signal.signal(number, original)


def _not_ignored(*numbers: int) -> list[int]:
    """A signal that the parent has set to be ignored, as nohup does, stays so."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def exit_stopped(number: int, _frame: object = None) -> NoReturn:
    cause = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
    _exit(SIGNALLED + number, f"Stopped by {cause}.", is_mid_line=os.isatty(2))


def _error_message(error: Exception) -> str | None:
    """A sentence for what the user or the machine is to blame for."""
    if isinstance(error, NinelivesError):
        return str(error)
    if address_limit_bytes() and _may_lack_addresses(error):
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.200}".rstrip(":. ")
        return f"The limit on address space may be too low ({reason}); raise it with ulimit -v."
    if isinstance(error, MemoryError):
        return "There is too little memory; free some."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return None


def _may_lack_addresses(error: Exception) -> bool:
    """Past the limit a library cannot be mapped or a thread started, and neither raises MemoryError."""
    if isinstance(error, OSError):
        return error.errno in (None, errno.ENOMEM, errno.EAGAIN)
    if isinstance(error, RuntimeError):
        return re.search("new thread|alloc", str(error)) is not None
    return isinstance(error, MemoryError | ImportError)


def _exit(status: int, sentence: str = "", *, is_mid_line: bool = False) -> NoReturn:
    """Flush and exit. It may run as a signal's handler, in the middle of a write or an import."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    for flush in (logging.shutdown, sys.stdout.flush, sys.stderr.flush):  # the sentence is the last line
        with suppress(OSError, RuntimeError):
            flush()
    if sentence:
        with suppress(OSError):
            os.write(2, ("\n" * is_mid_line + f"ninelives: {sentence}\n").encode(errors="backslashreplace"))
    os._exit(status)  # an interrupted download would keep its threads, and the process, alive
