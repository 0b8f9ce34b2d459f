"""One epoch of a core: a scheduler, a block pool and a GPU-step actor that live and die together."""

from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ninelives.actors.mailbox import Mailbox
from ninelives.blocks.pool import BlockPool
from ninelives.config.resolve import Deployment
from ninelives.gpu.step import GpuStep
from ninelives.machine import thread_count
from ninelives.messages.requests import Job
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.prefill_budget import default_prefill_budget, encoder_policy
from ninelives.scheduler.scheduler import Scheduler

RowRange = tuple[int, int] | None
"""Where a request's first unretired row ends and its drafts may reach, or None for a fault in no step."""

_machine_threads = cache(thread_count)  # it reads files, which an actor must not wait for


class Withdrawal(NamedTuple):
    last_step: int  # the last step that may have a row of the request
    job: Job
    is_excused: bool  # as in `Withdraw`


@dataclass(frozen=True)
class ActorClasses:
    """The classes of a core's actors. The simulator passes subclasses that inject faults."""

    scheduler: type[Scheduler] = Scheduler
    pool: type[BlockPool] = BlockPool
    gpu: type[GpuStep] = GpuStep


class Epoch:
    """All that a core throws away when it recovers, but for what the pool has cached."""

    def __init__(
        self,
        number: int,
        deployment: Deployment,
        step_tokens: int,
        actor_classes: ActorClasses,
        replica: int = 0,
        predecessor: "Epoch | None" = None,
    ) -> None:
        """It takes over the cache of a `predecessor` whose worker has died. That may raise."""
        settings, prefill_budget = deployment.settings, default_prefill_budget(deployment, _machine_threads())
        is_encoder = deployment.worker.model.is_encoder
        has_cache = (settings.enable_prefix_caching or deployment.worker.device.outlives) and not is_encoder
        policy = Policy(
            max_running=deployment.max_running,
            max_steps_in_flight=2 if settings.async_scheduling else 1,
            page_size=deployment.capacity.page_size,
            by_priority=settings.scheduling_policy == "priority",
            drafts=deployment.worker.speculation.drafts if deployment.worker.speculation else 0,
            chunks_prompts=settings.enable_chunked_prefill,
            shares_pages=settings.enable_prefix_caching,
            prefill_budget=prefill_budget,
            encoder=encoder_policy(deployment.worker.local, prefill_budget),
            replica=replica,
            keeps_rows_whole=is_encoder,
            adapter_slots=deployment.worker.lora.slots if deployment.worker.lora else 0,
        )
        self.number = number
        self.follows_oom = False  # it began because a step ran out of memory
        self.runs_health_check = False  # the scheduler has HEALTH_CHECK_JOB, and nothing else
        # An idle scheduler launches a new request at once, or it has stalled, even if the request has left.
        self.owes_step = False
        self.scheduler: Scheduler = actor_classes.scheduler(number, policy, step_tokens)
        self.cache_epoch: int = predecessor.cache_epoch if predecessor else number  # in which it was empty
        self.pool: BlockPool = actor_classes.pool(
            number,
            deployment.capacity,
            prefix_caching=has_cache,
            contents=predecessor.pool.hand_over(predecessor.scheduler.suspend_all()) if predecessor else None,
        )
        self.gpu = actor_classes.gpu()
        self.withdrawn: deque[Withdrawal] = deque()
        actors = (self.scheduler, self.pool, self.gpu)
        self.mailbox = Mailbox({kind: actor.handle for actor in actors for kind in actor.accepts})

    def note_withdrawal(self, job: Job, is_excused: bool) -> None:
        """A request that has gone may still be what crashes a step in flight."""
        if unretired := self.gpu.unretired:
            while self.withdrawn and self.withdrawn[0].last_step < unretired[0].plan.step:
                self.withdrawn.popleft()
            self.withdrawn.append(Withdrawal(unretired[-1].plan.step, job, is_excused))

    def in_flight(self) -> dict[int, RowRange]:
        """The requests that the worker is busy with, for a row or a grammar, and how far their rows go."""
        in_flight: dict[int, RowRange] = dict.fromkeys(self.scheduler.compiling_or_loading())
        for launch in self.gpu.unretired:
            # A request has got past an encoding only when it has computed a token of that span.
            encoded = {encode.lease: encode.span.start for encode in launch.plan.encodes}
            for request, row in zip(launch.requests, launch.plan.rows, strict=True):
                first, last = in_flight.get(request) or (row.end, row.end)
                reach = max(encoded[row.lease], row.end) + 1 if row.lease in encoded else row.reach
                in_flight[request] = first, max(last, reach)
        return in_flight
