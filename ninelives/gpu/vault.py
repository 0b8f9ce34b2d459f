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
        """Yield what it holds. If that is nothing, nobody else fills it before the block ends.

        It is filled only once, so a reader takes no lock, and holds up no other replica if it freezes.
        Run no collective in the block. A peer may be waiting for the lock of its own vault, and another
        replica that holds that one may be waiting for this one.
        """
        if self.is_empty:
            fcntl.lockf(self._sending, fcntl.LOCK_EX)  # the host's deadline for a start bounds the wait
            try:
                if self.is_empty:
                    yield []
                    return
            finally:
                fcntl.lockf(self._sending, fcntl.LOCK_UN)
        yield self._peek()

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
    offloaded: Vault | None = None  # a copy of a GPU's weights in the host's memory

    @classmethod
    def inherit(cls) -> Self | None:
        """Those that this process was started with. They are given out once."""
        descriptors = list(map(int, os.environ.pop(VARIABLE, "").split()))
        vaults = [Vault(descriptors[first : first + 2]) for first in range(0, len(descriptors), 2)]
        return cls(*vaults) if vaults else None

    @property
    def descriptors(self) -> list[int]:
        return [descriptor for vault in self if vault for descriptor in vault.descriptors]

    def close(self) -> None:
        for vault in filter(None, self):
            vault.close()

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: " ".join(map(str, self.descriptors))}


class MemoryIds(NamedTuple):
    """Names the `Vaults` that a worker gets. A number that has been released is never used again."""

    weights: int = 0
    pools: int = 1
    offloaded: int = 2


class VaultStore:
    """The vaults of one machine. Each is opened when a worker first needs it."""

    def __init__(self, *, shares_weights: bool) -> None:
        self._shares_weights = shares_weights
        self._vaults: dict[tuple[int, int | None, int], Vault] = {}  # by number, replica or None, and rank

    def vaults(self, memory: MemoryIds, replica: int, rank: int) -> Vaults:
        return Vaults(
            self._vault(memory.weights, None if self._shares_weights else replica, rank),
            self._vault(memory.pools, replica, rank),
            self._vault(memory.offloaded, None, rank),
        )

    def drop(self, replica: int) -> None:
        """What the replicas share stays. Nothing can have written to it."""
        self._close([key for key in self._vaults if key[1] == replica])

    def release(self, numbers: Sequence[int]) -> None:
        self._close([key for key in self._vaults if key[0] in numbers])

    def close(self) -> None:
        self._close(list(self._vaults))

    def _vault(self, number: int, replica: int | None, rank: int) -> Vault:
        if (key := (number, replica, rank)) not in self._vaults:
            self._vaults[key] = Vault()
        return self._vaults[key]

    def _close(self, keys: list[tuple[int, int | None, int]]) -> None:
        for key in keys:
            self._vaults.pop(key).close()


FIRST_MEMORY = MemoryIds()
