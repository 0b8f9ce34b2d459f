"""One epoch of a core: a scheduler, a block pool and a GPU-step actor that live and die together."""

from collections import deque
from dataclasses import dataclass
from functools import cache

from ninelives.actors.mailbox import Mailbox
from ninelives.blocks.pool import BlockPool
from ninelives.config.resolve import Deployment
from ninelives.core.inquest import Span
from ninelives.gpu.step import GpuStep
from ninelives.machine import thread_count
from ninelives.messages.requests import Job
from ninelives.scheduler.allowance import default_allowance
from ninelives.scheduler.scheduler import Policy, Scheduler

_machine_threads = cache(thread_count)  # it reads files, which an actor must not wait for


@dataclass(frozen=True)
class Cast:
    """The classes that play a core's actors. The chaos harness hands in faulty ones."""

    scheduler: type[Scheduler] = Scheduler
    pool: type[BlockPool] = BlockPool
    gpu: type[GpuStep] = GpuStep


class Epoch:
    """All that a core throws away when it recovers."""

    def __init__(
        self, number: int, deployment: Deployment, step_tokens: int, cast: Cast, replica: int = 0
    ) -> None:
        settings = deployment.settings
        policy = Policy(
            max_running=deployment.max_running,
            max_steps_in_flight=2 if settings.async_scheduling else 1,
            page_size=deployment.capacity.page_size,
            by_priority=settings.scheduling_policy == "priority",
            drafts=deployment.worker.speculation.drafts if deployment.worker.speculation else 0,
            chunks_prompts=settings.enable_chunked_prefill,
            allowance=default_allowance(deployment, _machine_threads()),
            replica=replica,
        )
        self.number = number
        self.follows_shortage = False  # it began because a step ran out of memory
        self.runs_control = False  # the scheduler has the harmless request of core/trust.py, and no other
        # An idle scheduler launches what it is given at once. If not, it has stalled, even if that leaves.
        self.owes_step = False
        self.scheduler = cast.scheduler(number, policy, step_tokens)
        self.pool = cast.pool(number, deployment.capacity, prefix_caching=settings.enable_prefix_caching)
        self.gpu = cast.gpu()
        self.departed: deque[tuple[int, Job]] = deque()  # withdrawn, with the last step that may name each
        actors = (self.scheduler, self.pool, self.gpu)
        self.mailbox = Mailbox({kind: actor.handle for actor in actors for kind in actor.accepts})

    def note_departure(self, job: Job) -> None:
        """A request that has gone may still be what crashes a step in flight."""
        if unretired := self.gpu.unretired:
            while self.departed and self.departed[0][0] < unretired[0].plan.step:
                self.departed.popleft()
            self.departed.append((unretired[-1].plan.step, job))

    def spans(self) -> dict[int, Span]:
        """The requests in the unretired steps, and how far their rows go."""
        spans: dict[int, Span] = {}
        for launch in self.gpu.unretired:
            for request, row in zip(launch.requests, launch.plan.rows, strict=True):
                first, last = spans.get(request) or (row.end, row.end)
                spans[request] = first, max(last, row.reach)
        return spans
