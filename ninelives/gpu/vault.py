"""Keeps descriptors of memory for as long as the host lives, with no work of the host's.

A vault is a socket pair that the host opens, and that each of its workers inherits. The worker that has
filled some memory sends the descriptors into it, in one message that nobody ever takes out. Later workers
peek at that message, which gives them copies. So the host maps nothing, and when it and its workers have
gone, however they ended, the kernel frees the memory.
"""

import fcntl
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self

import msgspec

VARIABLE = "NINELIVES_VAULTS"  # the descriptors of a worker's vaults
_MAX_DESCRIPTORS = 253  # that one message can carry


class Deposit(NamedTuple):
    """Some memory. Whoever is given the descriptor closes it."""

    descriptor: int
    size_bytes: int


class Vault:
    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """A new one, or one that was inherited."""
        ends = [socket.socket(fileno=one) for one in descriptors]
        self._sending, self._peeking = ends or socket.socketpair(type=socket.SOCK_DGRAM)
        for end in ends:
            end.set_inheritable(False)

    @property
    def descriptors(self) -> list[int]:
        return [self._sending.fileno(), self._peeking.fileno()]

    @property
    def is_empty(self) -> bool:
        try:
            return not self._peeking.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True

    @contextmanager
    def locked(self) -> Iterator[list[Deposit]]:
        """Yield what it holds. If that is nothing, nobody else fills it before the block ends."""
        fcntl.lockf(self._sending, fcntl.LOCK_EX)  # the host's deadline for a start bounds the wait
        try:
            yield [] if self.is_empty else self._peek()
        finally:
            fcntl.lockf(self._sending, fcntl.LOCK_UN)

    def fill(self, deposits: Sequence[Deposit]) -> None:
        descriptors, sizes = zip(*deposits, strict=True)
        socket.send_fds(self._sending, [msgspec.msgpack.encode(sizes)], descriptors)

    def close(self) -> None:
        self._sending.close()
        self._peeking.close()

    def _peek(self) -> list[Deposit]:
        """`socket.recv_fds` drops its flags."""
        room, flags = socket.CMSG_LEN(4 * _MAX_DESCRIPTORS), socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
        sizes, ((_, _, rights),), _, _ = self._peeking.recvmsg(1 << 12, room, flags)
        descriptors = memoryview(rights).cast("i")
        return [Deposit(*both) for both in zip(descriptors, msgspec.msgpack.decode(sizes), strict=True)]


class Vaults(NamedTuple):
    """Of one rank. The replicas on one CPU share that of the weights."""

    weights: Vault
    pools: Vault

    @classmethod
    def inherit(cls) -> Self | None:
        """Those that this process was started with. They are given out once."""
        descriptors = list(map(int, os.environ.pop(VARIABLE, "").split()))
        return cls(Vault(descriptors[:2]), Vault(descriptors[2:])) if descriptors else None

    @property
    def descriptors(self) -> list[int]:
        return self.weights.descriptors + self.pools.descriptors

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: " ".join(map(str, self.descriptors))}
