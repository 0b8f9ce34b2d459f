"""A snapshot of the engine, as `Engine.status` and `GET /engine` give it."""

from typing import Literal

import msgspec

from ninelives.blocks.pool import PoolCounts, SlotCounts
from ninelives.messages.reports import Incident

State = Literal["serving", "recovering", "starting", "stuck", "failed"]  # the best first


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    replica: int
    rank: int
    pid: int


class ReplicaStatus(msgspec.Struct, frozen=True, kw_only=True):
    replica: int
    state: State
    epoch: int
    pool: PoolCounts  # KV pages
    slots: SlotCounts  # recurrent state
    running: int  # requests that hold a lease
    waiting: int
    worker_restarts: int
    core_restarts: int


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """The counts are totals over the replicas."""

    state: State  # of the replica that is best off
    epoch: int  # 1, and one more for each recovery
    replicas: list[ReplicaStatus]
    workers: list[WorkerStatus]
    spares: list[WorkerStatus]
    pool: PoolCounts
    slots: SlotCounts
    requests: dict[str, int]  # by state; the ended states count all that ever ended
    worker_restarts: int
    core_restarts: int
    requests_resumed: int
    requests_quarantined: int
    incidents: list[Incident]  # the latest, oldest first
