"""What a run was asked to do, and all that it saw. Times are seconds since the faults began."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ninelives.messages.reports import Incident
from ninelives.observe.status import Status

MIB = 1 << 20
MAX_EXAMPLES = 10
ABORTING_PAUSE = "pause that aborts"

Violation = Literal[
    "lost", "changed", "malformed", "misfiled", "mishandled", "disobeyed", "unexplained", "broken"
]


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    duration_s: float = 600.0
    seed: int = 0
    clients: int = 8
    calls: int = 30
    pages: int = 40
    slots: int = 16
    speculative_config: str | None = None
    ranks: int = 1
    replicas: int = 1
    fault_interval_s: float = 2.0
    step_timeout_s: float = 6.0
    faults_per_minute: float = 3.0
    budget_mib: int = 256
    case: str = ""
    servers: int = 0
    media: Literal["image", "video"] | None = None
    serve_args: Sequence[str] = ()
    tenants: int = 0
    adapters: Sequence[str] = ()
    new_weights: str = ""
    admin: bool = False
    reasoning: bool = False
    hostile: bool = False
    logs: Path | None = None

    def log_path(self, name: str) -> Path | None:
        return self.logs / f"{name}.log" if self.logs else None


@dataclass
class Fault:
    name: str
    began_s: float
    ended_s: float | None = None
    hits: int = 0  # signals that reached the serving worker, or 1 for a poison request
    targets: list[tuple[int, int]] = field(default_factory=list)  # the replica and rank of each such signal
    pause_s: float = 0.0  # the longest that any one stream waited for a token, up to the next fault
    incidents: list[Incident] = field(default_factory=list)


@dataclass(frozen=True)
class Sample:
    at_s: float
    tokens: int  # generated so far
    host_bytes: int  # of the process that the clients call
    worker_bytes: int | None  # of the largest that serves
    is_healthy: bool


@dataclass
class Record:
    options: Options
    baseline_tokens_per_s: float = 0.0
    elapsed_s: float = 0.0
    longest_pause_s: float = 0.0  # of any stream, over however many faults
    samples: list[Sample] = field(default_factory=list)  # the sampling period bounds them
    faults: list[Fault] = field(default_factory=list)
    traffic: Counter[str] = field(default_factory=Counter)  # as the clients counted it
    served: Counter[str] = field(default_factory=Counter)  # as the server's metrics did
    formats: Counter[str] = field(default_factory=Counter)  # the answers that were tested against each
    features: Counter[str] = field(default_factory=Counter)  # the finished calls that had each
    violations: Counter[Violation] = field(default_factory=Counter)
    examples: dict[Violation, list[str]] = field(default_factory=dict)
    open_files: list[int] = field(default_factory=list)  # of that process at rest, before and after
    finals: list[Status] = field(default_factory=list)  # of each server, if the run reached its end
    origin: float = field(default_factory=time.monotonic)

    @property
    def worker_faults(self) -> int:
        return sum(fault.hits for fault in self.faults)

    def now_s(self) -> float:
        return time.monotonic() - self.origin

    def has_aborted_since(self, since_s: float) -> bool:
        aborts = (fault for fault in self.faults if fault.name == ABORTING_PAUSE)
        return any(fault.ended_s is None or fault.ended_s >= since_s for fault in aborts)

    def add_violation(self, violation: Violation, detail: str) -> None:
        self.violations[violation] += 1
        if self.violations[violation] <= MAX_EXAMPLES:
            self.examples.setdefault(violation, []).append(f"at {self.now_s():.1f} s: {detail:.600}")

    def record_pause(self, since_s: float) -> None:
        """A stream got a token, its first since `since_s`. Each fault is charged its part of the wait."""
        until_s = self.now_s()
        self.longest_pause_s = max(self.longest_pause_s, until_s - since_s)
        for fault in reversed(self.faults):
            if fault.ended_s is not None and fault.ended_s <= since_s:
                break
            fault.pause_s = max(fault.pause_s, until_s - max(since_s, fault.began_s))
            until_s = fault.began_s
