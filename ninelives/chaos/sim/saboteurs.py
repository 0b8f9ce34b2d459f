"""The real actors, with the harness between them and their messages."""

from dataclasses import dataclass, field

import msgspec

from ninelives.blocks.lease import Lease
from ninelives.blocks.pool import BlockPool
from ninelives.blocks.slots import Spacing
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark
from ninelives.core.epoch import Cast
from ninelives.lifecycle.request import Request
from ninelives.messages.base import Message
from ninelives.messages.requests import Admission, Conviction, Output, Recall, Refusal, RequestEvent
from ninelives.messages.scheduling import Allowance, ExtendLease, Launch, Release, Reserve, Retire
from ninelives.scheduler.scheduler import Policy, Scheduler

SPACING = Spacing(worth=4, cue=2, prompt=16, trail=6)  # in proportion to the simulator's short logs
ALLOWANCES = (None, Allowance(200, per_token=5, per_context=0.5), None)  # chunks of 20 tokens down to 8
HOST_FAULTS = ("scheduler raises", "pool raises", "pool leaks a page", "pool falls silent", "illegal want")


class Sabotage(Exception):
    pass


@dataclass
class Saboteurs:
    """Set `armed` to one of HOST_FAULTS, and it strikes at the next chance."""

    ledger: Ledger
    armed: str | None = None
    sick_pool: BlockPool | None = None  # a stall or a leak takes a while to show
    revoked: set[int] = field(default_factory=set)  # seeds of the requests that lost a lease twice

    def fires(self, fault: str, cause: str) -> bool:
        if self.armed != fault:
            return False
        self.armed = None
        self.ledger.note(fault)
        self.ledger.provoked[cause] += 1
        return True

    def cast(self) -> Cast:
        return Cast(scheduler=_scheduler(self), pool=_pool(self))

    def request_actor(self) -> type[Request]:
        return _request(self)


def _scheduler(saboteurs: Saboteurs) -> type[Scheduler]:
    class SabotagedScheduler(Scheduler):
        def __init__(self, epoch: int, policy: Policy, step_tokens: int) -> None:
            allowance = ALLOWANCES[saboteurs.ledger.seed % len(ALLOWANCES)] if policy.chunks_prompts else None
            super().__init__(epoch, msgspec.structs.replace(policy, allowance=allowance), step_tokens)

        def handle(self, message: Message) -> list[Message]:
            effects = super().handle(message)
            if saboteurs.fires("scheduler raises", "core raised"):
                raise Sabotage
            for launch in (effect for effect in effects if isinstance(effect, Launch)):
                if any(Mark.RAISE_IN_SCHEDULER in opening.tokens for opening in launch.plan.openings):
                    saboteurs.ledger.provoked["core raised"] += 1
                    raise Sabotage
            return effects

    return SabotagedScheduler


def _pool(saboteurs: Saboteurs) -> type[BlockPool]:
    class SabotagedPool(BlockPool):
        """It is also audited in full after every message, unless it has a leak to find by itself."""

        is_leaky = False
        marked: frozenset[int] = frozenset()

        def handle(self, message: Message) -> list[Message]:
            self._slots.spacing = SPACING
            if saboteurs.fires("pool raises", "core raised"):
                raise Sabotage
            can_leak = isinstance(message, Retire) and 0 < self._pages.available <= self._pages.total <= 256
            if can_leak and saboteurs.fires("pool leaks a page", "core raised"):
                saboteurs.ledger.provoked["core stalled"] += 1  # if a request needs the whole pool
                self.is_leaky, saboteurs.sick_pool = True, self
                self._pages.take()
            if isinstance(message, Reserve):
                if saboteurs.fires("pool falls silent", "core stalled"):
                    saboteurs.sick_pool = self
                    return []
                self.marked |= {one.lease for one in message.applications if Mark.ILLEGAL_WANT in one.tokens}
                if self.marked or saboteurs.armed:
                    message = msgspec.structs.replace(message, wants=list(map(self._tamper, message.wants)))
            spoiled = (
                self._leases.get(message.lease) if isinstance(message, Release) and message.spoiled else None
            )
            effects = super().handle(message)
            saboteurs.ledger.branches["more pages held than needed"] += self.surpluses
            self.surpluses = 0
            if spoiled:
                self._check_scrubbed(spoiled)
            if not self.is_leaky:
                self.audit()
            return effects

        def _check_scrubbed(self, lease: Lease) -> None:
            is_indexed = not self._pages._digest_of.keys().isdisjoint(lease.pages)
            has_state = lease.holding and self._slots.deepest(lease.holding.kept)
            saboteurs.ledger.require(
                not is_indexed and not has_state, "part of a non-finite row stays cached"
            )

        def _tamper(self, want: ExtendLease) -> ExtendLease:
            if want.lease in self.marked:
                saboteurs.ledger.provoked["lease revoked"] += 1
            elif not saboteurs.fires("illegal want", "lease revoked"):
                return want
            return msgspec.structs.replace(want, end=1 << 20)

    return SabotagedPool


def _request(saboteurs: Saboteurs) -> type[Request]:
    ledger = saboteurs.ledger

    class WatchedRequest(Request):
        revocations = 0

        def handle(self, event: RequestEvent, now: float) -> None:
            if not isinstance(event, Output):
                self._watch(event)
            elif event.result.fault:
                ledger.reach("non-finite row")
                ledger.provoked["request failed"] += 1
            elif Mark.RAISE_IN_REQUEST in self.valid.prompt:
                ledger.reach("request raised")
                ledger.provoked["request failed"] += 1
                raise Sabotage
            elif drafted := event.result.drafted:
                ledger.branches["draft accepted"] += len(event.result.tokens) - 1
                ledger.branches["draft rejected"] += drafted + 1 - len(event.result.tokens)
            super().handle(event, now)

        def _watch(self, event: RequestEvent) -> None:
            ledger.note(repr(event))
            if isinstance(event, Admission) and self.valid.replica not in (None, event.replica):
                ledger.reach("pin yielded")
            match event:
                case Admission() if event.cached_tokens:
                    ledger.reach("cache hit")
                case Recall(cause="preempted" | "probe passed"):
                    ledger.reach(event.cause)
                case Recall(cause="lease revoked"):
                    self.revocations += 1
                    if self.revocations == 2:
                        ledger.reach("lease revoked twice")
                        ledger.provoked["request failed"] += 1
                        saboteurs.revoked.add(self.valid.sampling.seed)
                case Conviction(is_repeat=True):
                    ledger.reach("repeat refused")
                case Refusal():
                    ledger.reach("suspect refused")

    return WatchedRequest
