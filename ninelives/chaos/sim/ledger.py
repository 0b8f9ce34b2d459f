"""What one simulated run did, and what went wrong in it."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

# Each is counted where it is seen to happen, and a long run must reach them all.
BRANCHES = (
    "worker killed", "worker crashed", "worker hung", "worker failed to start", "canary refused",
    "spare promoted", "spare lost", "cold restart", "fault during a solo replay", "solo replay passed",
    "request quarantined", "duplicate refused", "request turned away", "gave up",
    "core raised", "core stalled", "audit failed", "lease revoked", "lease revoked twice",
    "out of memory", "non-finite row", "request raised", "stale reply", "preempted", "cache hit",
    "snapshot saved", "snapshot restored", "snapshot consumed", "hits checked",
    "window page used again", "hit past a window", "window hits checked", "window page spoilt",
    "chunk cut for window pages", "short of window pages",
    "draft accepted", "draft rejected", "draft failed", "more pages held than needed",
    "grammar compiled ahead", "launched before the last step was read", "mask skipped",
    "grammar too slow", "grammar too large", "newcomers checked",
    "one rank died", "one rank frozen", "collective failed", "one rank out of memory", "ranks disagreed",
    "node lost", "request moved", "queue shared", "pin yielded", "suspect held", "poison sent again",
    "replica gave up", "suspect refused", "quarantine lifted", "routes checked",
    "memory inherited", "unfinished page kept", "cache spoilt", "snapshot spoilt", "spare frozen",
    "replica came back", "replica added", "replica removed",
    "span encoded", "encoding evicted", "encoding given up", "encoding cut short by a fault",
    "hit inside a span", "step overdrawn for a span", "broken file", "encodings checked",
    "weights updated", "updated in place", "updated while paused", "updated asleep", "update refused",
    "update failed", "new worker killed", "call outlasted an update", "paused", "slept", "wake refused",
    "adapter replaced", "adapter crashed a worker", "adapter turns checked",
    "inputs pooled", "pooled from the cache", "step stretched for an input", "pooling poison isolated",
    "invalid request", "queue full",
    "tenant throttled", "queue timeout",
    "cancelled while preparing", "cancelled while queued", "cancelled while running",
    "cancelled while recovering", "cancelled after the end",
)  # fmt: skip


@dataclass
class Ledger:
    seed: int
    trace: list[str] | None = None
    violations: list[str] = field(default_factory=list)
    branches: Counter[str] = field(default_factory=Counter)
    injected: Counter[str] = field(default_factory=Counter)  # incidents that the harness caused, by cause
    pixels: dict[bytes, bytes] = field(default_factory=dict)  # that any worker was sent, by their digests
    requests: int = 0
    steps: int = 0

    def note(self, text: str) -> None:
        if self.trace is not None:
            self.trace.append(f"{asyncio.get_running_loop().time():9.3f}  {text}")

    def reach(self, branch: str) -> None:
        self.branches[branch] += 1

    def require(self, condition: object, violation: str) -> None:
        if not condition:
            self.violations.append(violation)
            self.note(f"VIOLATION: {violation}")
