"""The two levels at which the engine is shared out: a tenant, and each of its calls."""

from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Tenant:
    name: str
    turn: int  # the step of its last prefill; the lowest is served first
    calls: int = 0
    seats: int = 0
    waits_since: int = 0  # see `Tenants`
    lane_turns: dict[int, int] = field(default_factory=dict)  # when it last got each of the encoder's lanes


@dataclass(slots=True, eq=False)
class Call:
    number: int
    tenant: Tenant
    priority: int
    seats: int = 0
    turn: int = 0  # as a tenant's, but a turn lasts several steps; 0 until it is first in line for a seat
    prefill_steps: int = 0
    waits_since: int = 0

    @property
    def rank(self) -> tuple[int, int, int]:
        """Within its tenant, the lowest gets the next seat."""
        return self.priority, self.seats, self.number
