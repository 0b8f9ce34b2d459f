"""What a kind of fault is, and the incidents that a server may make of it."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ninelives.chaos.live.record import Fault, Record
from ninelives.core.quarantine import MAX_QUARANTINES, QUARANTINE_WINDOW_S

# Any faster, and suspects are refused without a solo replay.
POISON_INTERVAL_S = QUARANTINE_WINDOW_S / (MAX_QUARANTINES - 2)

KILLED = "worker killed"
CRASHED = "worker crashed"
HUNG = "worker hung"
START_FAILED = "worker failed to start"
OUT_OF_MEMORY = "out of memory"
SPOILT = "cache spoilt"


class FaultKind(NamedTuple):
    name: str
    inject: Callable[[Fault], Awaitable[None]]
    causes: tuple[str, ...] = ()  # of the incidents that it may lead to
    max_incidents: int = 0
    max_replicas: int = 1  # that may have one


def check_incidents(kind: FaultKind, fault: Fault, record: Record) -> None:
    """A fault must lead to the incidents of its kind, and stay on the replica that it struck."""
    causes = [incident.cause for incident in fault.incidents]
    replicas = {one.replica for one in fault.incidents} | {replica for replica, _ in fault.targets}
    if (
        len(causes) > kind.max_incidents
        or not set(causes) <= set(kind.causes)
        or len(replicas) > kind.max_replicas
    ):
        told = "; ".join(f"{one.cause} on replica {one.replica} ({one.detail})" for one in fault.incidents)
        record.add_violation("unexplained", f"{kind.name} led to {told}")
    # It must leave a trace. Only a shortage may miss, if an earlier one has made the steps small.
    is_throttled = any(one.cause == OUT_OF_MEMORY for earlier in record.faults for one in earlier.incidents)
    must_show = bool(kind.causes) and not (is_throttled and OUT_OF_MEMORY in kind.causes)
    if len(causes) < max(fault.hits, must_show):
        record.add_violation("mishandled", f"{kind.name} hit {fault.hits} workers, but led to {causes}")
