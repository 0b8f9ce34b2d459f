"""Holds the scheduler to its promises about tenants, from its messages and from what clients see."""

import asyncio
from collections import Counter

from ninelives import Engine
from ninelives.chaos.sim.ledger import Ledger
from ninelives.config.resolve import Deployment
from ninelives.messages.base import Message
from ninelives.messages.requests import Deliver, Recall, Submit, Withdraw
from ninelives.messages.scheduling import Launch, Reserved

MAX_STEPS_PASSED_OVER = 100  # it may sit out some dozens, after steps that were all its own
MAX_STEPS_TO_START = 8
FILL_S = 0.25  # some twenty steps


class StarvationWatch:
    """A tenant starves if step after step leaves it out, and gives another two rows or more.

    Steps do not count while the pool is too full for the first in line, since the rest wait for that one.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._tenants: dict[int, str] = {}  # by request
        self._passed_over = Counter[str]()

    def see(self, message: Message, effects: list[Message]) -> None:
        if isinstance(message, Submit):
            self._tenants |= {job.request: job.tenant for job in message.jobs}
        for effect in effects:
            if isinstance(effect, Launch) and isinstance(message, Reserved):
                self._count(effect, is_full=message.short or message.refused is not None)
            elif isinstance(effect, Deliver):
                self._forget([event.request for event in effect.events if isinstance(event, Recall)])
        if isinstance(message, Withdraw):
            self._forget(message.requests)

    def _forget(self, requests: list[int]) -> None:
        for request in requests:
            self._tenants.pop(request, None)

    def _count(self, launch: Launch, *, is_full: bool) -> None:
        rows = Counter(self._tenants[request] for request in launch.requests)
        counts = not is_full and max(rows.values(), default=0) > 1
        left_out = sorted({*self._tenants.values()} - rows.keys())
        self._passed_over = Counter({tenant: self._passed_over[tenant] + counts for tenant in left_out})
        for tenant, steps in self._passed_over.items():
            self._ledger.require(steps != MAX_STEPS_PASSED_OVER, f"tenant {tenant!r} starves")


async def check_newcomers(engine: Engine, deployment: Deployment, ledger: Ledger) -> None:
    """One call fills the seats or the pool. Another tenant's, or its own next one, still starts at once."""
    settings, length = deployment.settings, min(engine.max_model_len, 64)
    seats = min(deployment.max_running, deployment.worker.max_step_tokens)
    if seats < 2 or settings.max_num_queued_reqs < 100 or settings.queue_timeout < 60 or length < 64:
        return
    ledger.reach("newcomers checked")
    everyone = {"data_parallel_rank": 0, "ignore_eos": True, "seed": 0}
    # Against its own tenant a call keeps its last request, which may need the whole pool.
    capacity = deployment.capacity
    has_room = capacity.num_pages > capacity.pages_for(length)
    if capacity.window:
        has_room = has_room and capacity.num_window_pages > capacity.window_span
    for tenant, priority in (("newcomer", 9), ("hog", 0))[: 1 + has_room]:
        hog = engine.stream([6] * 12, n=40, max_tokens=length - 12, tenant="hog", **everyone)
        async with hog:
            await asyncio.sleep(FILL_S)
            start = ledger.steps
            await engine.generate([7], max_tokens=1, tenant=tenant, priority=priority, **everyone)
            steps = ledger.steps - start
            ledger.require(steps <= MAX_STEPS_TO_START, f"a call of {tenant} waited {steps} steps to start")
