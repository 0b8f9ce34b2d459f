"""A snapshot of the engine, as `Engine.status` and `GET /engine` give it."""

from collections.abc import Container, Sequence
from typing import Literal, Self, TypeVar, get_args

import msgspec

from ninelives.blocks.pool import NO_POOL, PoolCounts, SlotCounts
from ninelives.messages.reports import Incident

State = Literal["serving", "updating", "recovering", "paused", "sleeping", "starting", "stuck", "failed"]
"""The best first. Only the whole engine is updating or paused."""


class TokenCounts(msgspec.Struct, frozen=True):
    """Totals since the start. What is recomputed after a fault or a preemption is not counted again."""

    prompt: int
    cached: int  # the prompt tokens that were found in the cache
    output: int


Counts = TypeVar("Counts", PoolCounts, SlotCounts, TokenCounts)


class HostMemory(msgspec.Struct, frozen=True):
    budget_bytes: int = 0
    used_bytes: int = 0
    by_tenant: dict[str, int] = {}  # of those that hold any
    refusals: int = 0  # since the start

    def of_tenants(self, tenants: Container[str] | None) -> Self:
        """The same totals, with only these tenants in `by_tenant`. None keeps them all."""
        shown = {name: size for name, size in self.by_tenant.items() if tenants is None or name in tenants}
        return msgspec.structs.replace(self, by_tenant=shown)


class WorkerStatus(msgspec.Struct, frozen=True, kw_only=True):
    replica: int
    rank: int
    pid: int  # on its node; 0 while Ray looks for one
    node: str = ""  # Ray's id for it


class ReplicaStatus(msgspec.Struct, frozen=True, kw_only=True):
    replica: int
    state: State
    epoch: int
    pool: PoolCounts  # KV pages
    window_pool: PoolCounts = NO_POOL  # those of the layers with a window, which `pool` then leaves out
    slots: SlotCounts  # recurrent state
    running: int  # requests that hold a lease
    waiting: int
    steps_in_flight: int
    tokens: TokenCounts
    prefilled_tokens: int = 0  # prompt tokens, counted as their chunks are computed
    preemptions: int
    worker_restarts: int
    core_restarts: int
    has_standby: bool = False  # its spare is loaded, and can take over at once

    @property
    def cache_usage(self) -> float:
        """The share of pages in use, in the fuller pool."""
        return max(self.pool.usage, self.window_pool.usage)


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """The counts are totals over the replicas."""

    model: str  # its first served name
    unix_time: float  # of this snapshot
    uptime_s: float  # by a clock that is never set, so that two snapshots give a rate
    state: State  # of the replica that is best off, unless the engine holds its requests
    epoch: int  # 1, and one more for each recovery, each emptying of the cache and each change of workers
    replicas: list[ReplicaStatus]
    workers: list[WorkerStatus]
    spares: list[WorkerStatus]
    pool: PoolCounts
    window_pool: PoolCounts = NO_POOL
    slots: SlotCounts
    tokens: TokenCounts
    requests: dict[str, int]  # by state; the ended states count all that ever ended
    worker_restarts: int
    core_restarts: int
    requests_resumed: int
    requests_quarantined: int
    host_memory: HostMemory = HostMemory()
    is_scaling: bool = False
    weight_version: str = ""  # that a new call gets
    weight_updates: dict[str, int] = {}  # by outcome: done or failed
    is_updating: bool = False
    is_paused: bool = False
    sleep_level: int | None = None
    incidents: list[Incident]  # the latest, oldest first


def best_state(replicas: Sequence[ReplicaStatus]) -> State:
    return min((replica.state for replica in replicas), key=get_args(State).index)


def total(counts: Sequence[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*map(msgspec.structs.astuple, counts), strict=True)))
