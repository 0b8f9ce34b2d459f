"""How a Python child process is started, and how it makes sure to end with its parent."""

import ctypes
import os
import signal
import sys
from pathlib import Path

EXIT_WAIT_S = 10.0  # for a child that was killed, or that has closed its socket, to be gone
_PR_SET_PDEATHSIG = 1


def module_command(*arguments: str) -> list[str]:
    """Run a module, given with its own arguments. Nothing in the working folder can shadow its imports."""
    return [sys.executable, "-P", "-m", *arguments]


def child_environment() -> dict[str, str]:
    """The child finds the modules that this process does, however they came to be on its path."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}


def socket_arguments(descriptor: int) -> list[str]:
    """The end of the command of a child that calls `attach_to_parent`."""
    return [str(descriptor), str(os.getpid())]


def attach_to_parent() -> int:
    """Die with the parent from now on, and return the descriptor of the socket to it."""
    descriptor, parent_pid = map(int, sys.argv[-2:])
    die_with(parent_pid)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # to a terminal it is a background job, yet it may print
    return descriptor


def die_with(parent_pid: int) -> None:
    """A closed socket ends an idle child anywhere. On Linux the kernel also ends a busy or frozen one."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(0)
