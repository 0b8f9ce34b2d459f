"""Between the host and its Ray driver. A child is a process on some node, under a number of the host's."""

import os

import msgspec

from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds
from ninelives.messages.base import Message
from ninelives.messages.workers import Exited

JOIN_ADVICE = "Run `ray start` on this machine, and set RAY_ADDRESS to its head."


def cluster_address() -> str:
    return os.environ.get("RAY_ADDRESS") or "auto"


# The host to the driver


class Connect(Message, frozen=True):
    """Join the cluster, and reserve a placement group for each replica."""

    replicas: int
    ranks: int
    bundle: dict[str, float]  # what a rank reserves
    timeout_s: float  # for a place to be found, now and after the loss of a node
    environment: dict[str, str]  # for the children, where their node does not say otherwise
    threads: int


class Spawn(Message, frozen=True):
    child: int
    replica: int
    rank: int
    arguments: list[str]  # a module and its own arguments
    stdin: bytes | None = None  # makes it a plain command, which answers on its standard output
    memory: MemoryIds = FIRST_MEMORY


class Kill(Message, frozen=True):
    child: int


class Drop(Message, frozen=True):
    """End a replica's relays, and with them its children and its memory."""

    replica: int
    is_for_good: bool  # its placement group goes too


class Release(Message, frozen=True):
    """Every relay closes the vaults that have these numbers."""

    numbers: tuple[int, ...]


# Either way


class ChildData(Message, frozen=True):
    """Part of the stream to or from a child."""

    child: int
    data: bytes


# The driver to the host


class Connected(Message, frozen=True):
    shortfall: str  # what the cluster lacks just now, if anything


class Placed(Message, frozen=True):
    """The wait for the placement groups is over."""

    problem: str  # empty if every rank has a place
    has_joined: bool = True


class Spawned(Message, frozen=True):
    child: int
    pid: int
    node: str


class ChildExited(Message, frozen=True):
    child: int
    exited: Exited


ToDriver = Connect | Spawn | Kill | Drop | Release | ChildData
FromDriver = Connected | Placed | Spawned | ChildData | ChildExited

TO_DRIVER: msgspec.msgpack.Decoder[ToDriver] = msgspec.msgpack.Decoder(ToDriver)
FROM_DRIVER: msgspec.msgpack.Decoder[FromDriver] = msgspec.msgpack.Decoder(FromDriver)
