"""Subclasses of the real actors that inject faults into the host and check its messages."""

from dataclasses import dataclass, field

import msgspec

from ninelives.blocks.lease import Lease
from ninelives.blocks.pool import BlockPool
from ninelives.blocks.slots import Spacing
from ninelives.chaos.sim.adapters import PACE
from ninelives.chaos.sim.fairness import StarvationWatch
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark, grammar_of
from ninelives.chaos.sim.pictures import cache_tokens
from ninelives.core.epoch import ActorClasses
from ninelives.lifecycle.request import Request
from ninelives.messages.base import Message
from ninelives.messages.requests import Admission, Job, Output, PoisonDetected, Recall, Refusal, RequestEvent
from ninelives.messages.scheduling import (
    ExtendLease,
    Launch,
    PrefillBudget,
    Release,
    Reserve,
    Reserved,
    Retire,
)
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.scheduler import Scheduler

# Both are in proportion to the simulator's short logs. The budget gives chunks of 20 tokens down to 8.
SPACING = Spacing(min_gain=4, prompt_tail=2, prompt_interval=16, output_interval=6)
PREFILL_BUDGETS = (None, PrefillBudget(200, per_token=5, per_context=0.5), None)
HOST_FAULTS = (
    "scheduler raises",
    "pool raises",
    "pool leaks a page",
    "pool falls silent",
    "illegal extension",
)


class InjectedFault(Exception):
    pass


@dataclass
class HostFaults:
    """Set `armed` to one of HOST_FAULTS, and it is injected at the next chance."""

    ledger: Ledger
    armed: str | None = None
    broken_pool: BlockPool | None = None  # a stall or a leak takes a while to show
    revoked: set[int] = field(default_factory=set)  # seeds of the requests that lost a lease twice
    schedulers: int = 0  # that have been made

    def fires(self, fault: str, cause: str) -> bool:
        if self.armed != fault:
            return False
        self.armed = None
        self.ledger.note(fault)
        self.ledger.injected[cause] += 1
        return True

    def actor_classes(self) -> ActorClasses:
        return ActorClasses(scheduler=_scheduler(self), pool=_pool(self))

    def request_actor(self) -> type[Request]:
        return _request(self)


def _scheduler(host_faults: HostFaults) -> type[Scheduler]:
    class FaultyScheduler(Scheduler):
        adapter_pace = PACE

        def __init__(self, epoch: int, policy: Policy, step_tokens: int) -> None:
            prefill_budget = (
                PREFILL_BUDGETS[host_faults.ledger.seed % len(PREFILL_BUDGETS)]
                if policy.chunks_prompts
                else None
            )
            replace = msgspec.structs.replace
            encoder = replace(policy.encoder, cache_tokens=cache_tokens(host_faults.ledger.seed))
            super().__init__(
                epoch, replace(policy, prefill_budget=prefill_budget, encoder=encoder), step_tokens
            )
            host_faults.schedulers += 1
            self.starvation = StarvationWatch(host_faults.ledger)

        def handle(self, message: Message) -> list[Message]:
            effects = super().handle(message)
            self.starvation.see(message, effects)
            if host_faults.fires("scheduler raises", "core raised"):
                raise InjectedFault
            for launch in (effect for effect in effects if isinstance(effect, Launch)):
                if any(Mark.RAISE_IN_SCHEDULER in opening.tokens for opening in launch.plan.openings):
                    host_faults.ledger.injected["core raised"] += 1
                    raise InjectedFault
            return effects

    return FaultyScheduler


def _pool(host_faults: HostFaults) -> type[BlockPool]:
    class FaultyPool(BlockPool):
        """It is also audited in full after every message, unless it has a leak to find by itself."""

        is_leaky = False
        marked: frozenset[int] = frozenset()

        def handle(self, message: Message) -> list[Message]:
            self._slots.spacing = SPACING
            if host_faults.fires("pool raises", "core raised"):
                raise InjectedFault
            can_leak = isinstance(message, Retire) and 0 < self._pages.available <= self._pages.total <= 256
            if can_leak and host_faults.fires("pool leaks a page", "core raised"):
                host_faults.ledger.injected["core stalled"] += 1  # if a request needs the whole pool
                self.is_leaky, host_faults.broken_pool = True, self
                self._pages.allocate()
            if isinstance(message, Reserve):
                if host_faults.fires("pool falls silent", "core stalled"):
                    host_faults.broken_pool = self
                    return []
                self.marked |= {
                    one.lease for one in message.new_leases if Mark.ILLEGAL_EXTENSION in one.key.tokens
                }
                if self.marked or host_faults.armed:
                    message = msgspec.structs.replace(
                        message, extensions=list(map(self._make_illegal, message.extensions))
                    )
            evicted = (
                self._leases.get(message.lease)
                if isinstance(message, Release) and message.evicts_pages
                else None
            )
            effects = super().handle(message)
            host_faults.ledger.branches["more pages held than needed"] += self.over_allocations
            self.over_allocations = 0
            if evicted:
                self._check_scrubbed(evicted)
            if self._windows:
                self._check_windows(message, effects)
            if not self.is_leaky:
                self.audit()
            return effects

        def _check_scrubbed(self, lease: Lease) -> None:
            is_indexed = not self._pages._digest_of.keys().isdisjoint(lease.pages)
            if self._windows and lease.window:
                is_indexed = is_indexed or any(map(self._windows.pages.digest_of, lease.window.pages))
            has_state = lease.slots and self._slots.deepest(lease.slots.kept)
            host_faults.ledger.require(
                not is_indexed and not has_state, "part of a non-finite row stays cached"
            )

        def _check_windows(self, message: Message, effects: list[Message]) -> None:
            ledger, size = host_faults.ledger, self._capacity.page_size
            for number, lease in self._leases.items():
                held = len(lease.window.pages) if lease.window else 0
                behind = held - (len(lease.pages) - lease.committed_pages)
                is_bounded = (behind - 1) * size < self._capacity.window - 1
                ledger.require(is_bounded, f"lease {number} holds a page that has left its window")
            if isinstance(message, Reserve) and isinstance(reserved := effects[-1], Reserved):
                ends = {extension.lease: extension.end for extension in message.extensions}
                is_cut = any(row.end < ends.get(row.lease, 0) for row in reserved.rows)
                ledger.branches["chunk cut for window pages"] += is_cut
                ledger.branches["short of window pages"] += reserved.short and reserved.window_tokens > 0

        def _make_illegal(self, extension: ExtendLease) -> ExtendLease:
            if extension.lease in self.marked:
                host_faults.ledger.injected["lease revoked"] += 1
            elif not host_faults.fires("illegal extension", "lease revoked"):
                return extension
            return msgspec.structs.replace(extension, end=1 << 20)

    return FaultyPool


def _request(host_faults: HostFaults) -> type[Request]:
    ledger = host_faults.ledger

    class WatchedRequest(Request):
        revocations = 0
        failed_drafts = 0  # since it last met a new scheduler
        schedulers = 0  # as of its last admission

        def job(self) -> Job:
            """The grammar is added here, since a real one would first go to the sandbox process."""
            job, replace = super().job(), msgspec.structs.replace
            return replace(job, sampling=replace(job.sampling, grammar=grammar_of(self.valid.prompt)))

        def handle(self, event: RequestEvent, now: float) -> None:
            if not isinstance(event, Output):
                self._watch(event)
            elif event.result.fault in ("grammar too slow", "grammar too large"):
                ledger.reach(event.result.fault)
            elif event.result.fault:
                ledger.reach("non-finite row")
                ledger.injected["request failed"] += 1
            elif Mark.RAISE_IN_REQUEST in self.valid.prompt:
                ledger.reach("request raised")
                ledger.injected["request failed"] += 1
                raise InjectedFault
            elif drafted := event.result.drafted:
                ledger.branches["draft accepted"] += len(event.result.tokens) - 1
                ledger.branches["draft rejected"] += drafted + 1 - len(event.result.tokens)
            super().handle(event, now)

        def _watch(self, event: RequestEvent) -> None:
            ledger.note(repr(event))
            if isinstance(event, Admission) and self.valid.replica not in (None, event.replica):
                ledger.reach("pin yielded")
            is_moved = isinstance(event, Admission) and event.replica != self.replica
            if is_moved or (isinstance(event, Recall) and event.cause == "solo replay passed"):
                self.failed_drafts = 0
            if isinstance(event, Admission) and self.schedulers != host_faults.schedulers:
                self.failed_drafts, self.schedulers = 0, host_faults.schedulers
            match event:
                case Admission() if event.cached_tokens:
                    ledger.reach("cache hit")
                case Recall(detail="mask skipped"):
                    ledger.reach("mask skipped")
                case Recall(detail="draft failed"):
                    ledger.reach("draft failed")
                    self.failed_drafts += 1
                    ledger.require(self.failed_drafts == 1, f"request {self.id} drafted again in vain")
                case Recall(cause="preempted" | "solo replay passed"):
                    ledger.reach(event.cause)
                case Recall(cause="lease revoked"):
                    self.revocations += 1
                    if self.revocations == 2:
                        ledger.reach("lease revoked twice")
                        ledger.injected["request failed"] += 1
                        host_faults.revoked.add(self.valid.sampling.seed)
                case PoisonDetected(is_duplicate=True):
                    ledger.reach("duplicate refused")
                case Refusal():
                    ledger.reach("suspect refused")

    return WatchedRequest
