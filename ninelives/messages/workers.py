"""A worker's life: what it tells its keeper, and what the keeper tells the core."""

from typing import Literal

from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan, StepResult


class Load(Message, frozen=True):
    spec: bytes  # an encoded WorkerSpec


class Starting(Message, frozen=True):
    """The heartbeat of a worker that is importing, compiling or loading."""

    done_bytes: int
    total_bytes: int


class Loaded(Message, frozen=True):
    canary: list[float]  # logprobs of a fixed input, which every later worker must repeat


class Dying(Message, frozen=True):
    """A worker's last words."""

    reason: str


ToWorker = Load | Plan
FromWorker = Starting | Loaded | StepResult | OutOfMemory | Dying


# The keeper of the workers to its core


class Exited(Message, frozen=True):
    code: int  # negative for a signal


class WorkerReady(Message, frozen=True):
    pass


class WorkerLost(Message, frozen=True):
    cause: Literal["worker killed", "worker crashed", "worker hung", "worker failed to start"]
    detail: str
