"""What a worker tells its supervisor, and what that supervisor tells the core."""

from typing import Literal

from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan, StepResult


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


class Dying(Message, frozen=True):
    """The error that a worker reports just before it exits."""

    reason: str


class Stranded(Message, frozen=True):
    """A rank exits because a collective failed. The cause is a peer or the network."""

    reason: str


ToWorker = Join | Load | Plan
FromWorker = Rendezvous | Starting | Loaded | StepResult | OutOfMemory | Dying | Stranded


# The worker supervisor to its core


class WorkerReady(Message, frozen=True):
    pass


class WorkerLost(Message, frozen=True):
    cause: Literal["worker killed", "worker crashed", "worker hung", "worker failed to start"]
    detail: str


class Exited(Message, frozen=True):
    """A transport's last message: the worker has gone, and its memory with it."""

    code: int  # negative for a signal
    loss: WorkerLost | None = None  # if the transport knows more than the code tells
