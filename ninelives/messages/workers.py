"""What a worker tells its supervisor, and what that supervisor tells the core."""

from typing import Literal

import msgspec

from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan, StepResult

PoolsOrigin = Literal["own", "kept", "inherited"]
"""A worker's pools die with it, or are new and will outlive it, or are those of an earlier worker."""


class Join(Message, frozen=True):
    """The first message to a rank that has peers. Rank 0 answers it with a `Rendezvous`."""

    rank: int
    ranks: int


class Rendezvous(Message, frozen=True):
    """Where the ranks of one group find each other. It is already listening."""

    address: str
    port: int


class Load(Message, frozen=True):
    spec: bytes  # an encoded WorkerSpec
    rendezvous: Rendezvous | None = None  # for a rank that has peers


class Starting(Message, frozen=True):
    """The heartbeat of a worker that is importing, compiling or loading."""

    done_bytes: int
    total_bytes: int


class Loaded(Message, frozen=True):
    canary: list[float]  # logprobs of a fixed input, which every later worker must repeat
    canary_s: float = 0.0  # that it took
    fingerprints: dict[str, int] = msgspec.field(default_factory=dict)  # of the weights, by their names
    memory: PoolsOrigin = "own"


class Ping(Message, frozen=True):
    """An idle spare sends it back, unless it is frozen."""


class Neighbours(Message, frozen=True):
    """A new value for `WorkerSpec.neighbours`."""

    count: int


class Dying(Message, frozen=True):
    """The error that a worker reports just before it exits."""

    reason: str
    is_startup_error: bool = False  # see `WorkerLost`


class Stranded(Message, frozen=True):
    """A rank exits because a collective failed. The cause is a peer or the network."""

    reason: str


ToWorker = Join | Load | Plan | Ping | Neighbours
FromWorker = Rendezvous | Starting | Loaded | Ping | StepResult | OutOfMemory | Dying | Stranded


# The worker supervisor to its core


class WorkerReady(Message, frozen=True):
    has_old_pools: bool = False  # so the prefix index still holds
    canary_s: float = 0.0


class WorkerLost(Message, frozen=True):
    cause: Literal["worker killed", "worker crashed", "worker hung", "worker failed to start"]
    detail: str
    may_be_slow: bool = False  # a hang that a longer wait might have disproved
    is_startup_error: bool = (
        False  # `detail` is a whole sentence for the user, and another try would end alike
    )


def reported_loss(dying: Dying) -> WorkerLost:
    return WorkerLost("worker crashed", dying.reason, is_startup_error=dying.is_startup_error)


class Exited(Message, frozen=True):
    """A transport's last message: the worker has gone, and writes nothing more."""

    code: int  # negative for a signal
    loss: WorkerLost | None = None  # if the transport knows more than the code tells
    drops_memory: bool = False  # it may linger after all, or the machine needs the room
