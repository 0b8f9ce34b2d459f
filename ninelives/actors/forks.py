"""Inside a sandbox process: runs each job in a fork of its own, with limits on its time and memory.

The process itself never reads a job, so no job can harm it, or find another's data in its memory. The host's
side is in `sandbox.py`.
"""

import os
import resource
import signal
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BufferedRWPair
from pathlib import Path
from typing import NoReturn

import psutil

from ninelives.actors.child import attach_to_parent, die_with

HEADER = struct.Struct("<Q")  # the length of the frame that follows
ORDER = struct.Struct("<?Q")  # whether to start a fork or to end it, and its number; a socket comes with it


class Channel:
    """A fork's connection to the host."""

    def __init__(self, file: BufferedRWPair) -> None:
        self._file = file

    def receive(self) -> bytes:
        (size,) = HEADER.unpack(self._file.read(HEADER.size))
        return self._file.read(size)

    def send(self, frame: bytes) -> None:
        self._file.write(HEADER.pack(len(frame)))
        self._file.write(frame)
        self._file.flush()


Work = Callable[[Channel], None]


def serve_forks(prepare: Callable[[bytes], Work]) -> None:
    """`prepare` gets the sandbox's setup, and loads what all jobs share. Returns when the host hangs up."""
    with socket.socket(fileno=attach_to_parent()) as control:
        work, pids = prepare(sys.stdin.buffer.read()), dict[int, int]()
        while (order := socket.recv_fds(control, ORDER.size, 1))[1]:
            is_start, number = ORDER.unpack(order[0])
            with socket.socket(fileno=order[1][0]) as peer:
                if is_start:
                    pids[number] = _fork(work, peer, control)
                    continue
                os.kill(pid := pids.pop(number), signal.SIGKILL)  # one that has died keeps its own exit code
                code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                with suppress(OSError):
                    peer.sendall(b"%d" % code)


def set_limits(cpu_s: float, memory_bytes: int, others: Mapping[int, int]) -> None:
    """The deadline is in processor time, so that a busy machine does not change the result."""
    address_bytes = psutil.Process().memory_info().vms + memory_bytes
    for kind, limit in {resource.RLIMIT_AS: address_bytes, resource.RLIMIT_CORE: 0, **others}.items():
        with suppress(ValueError, OSError):  # it is lower already, or the system has no such limit
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)


def _fork(work: Work, peer: socket.socket, control: socket.socket) -> int:
    parent_pid = os.getpid()
    return os.fork() or _run(work, peer, control, parent_pid)


def _run(work: Work, peer: socket.socket, control: socket.socket, parent_pid: int) -> NoReturn:
    try:
        control.close()
        die_with(parent_pid)
        with suppress(OSError):  # if memory runs out, the kernel would else kill the worker, which has more
            Path("/proc/self/oom_score_adj").write_bytes(b"1000")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # it may quote a client's input
        channel = Channel(peer.makefile("rwb"))
        channel.send(b"")  # the job's own time starts here
        work(channel)
        os._exit(0)
    finally:
        os._exit(1)
