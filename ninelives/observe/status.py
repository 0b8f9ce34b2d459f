"""A snapshot of the engine, as `Engine.status` and `GET /engine` give it."""

from typing import Literal

import msgspec

from ninelives.blocks.pool import PoolCounts, SlotCounts
from ninelives.messages.reports import Incident


class WorkerStatus(msgspec.Struct, frozen=True):
    rank: int
    pid: int


class SpareStatus(msgspec.Struct, frozen=True):
    pid: int


class Status(msgspec.Struct, frozen=True, kw_only=True):
    state: Literal["starting", "serving", "recovering", "stuck", "failed"]
    epoch: int
    workers: list[WorkerStatus]
    spares: list[SpareStatus]
    pool: PoolCounts  # KV pages
    slots: SlotCounts  # recurrent state
    requests: dict[str, int]  # by state; the ended states count all that ever ended
    worker_restarts: int
    core_restarts: int
    requests_resumed: int
    requests_quarantined: int
    incidents: list[Incident]  # the latest, oldest first
